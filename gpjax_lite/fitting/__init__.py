"""Hyperparameter search, for one dataset or many."""
