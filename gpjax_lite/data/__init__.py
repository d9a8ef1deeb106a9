"""Checked data, and how users' arrays and tables become it."""
