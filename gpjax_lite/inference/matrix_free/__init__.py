"""`Iterative` and `KISS`: the methods that only multiply by the covariance."""
