"""Tools that compare, examine and average models."""
