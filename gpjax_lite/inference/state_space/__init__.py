"""`StateSpace`: Kalman filtering and smoothing along one column."""
