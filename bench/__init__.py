"""Benchmarks beside other GP libraries."""
