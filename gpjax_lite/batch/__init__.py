"""Many datasets at once: reading them, scheduling them, and their results."""
