"""The work behind the methods of `Posterior`."""
