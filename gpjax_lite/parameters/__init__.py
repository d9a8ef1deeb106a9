"""Parameters: how they are declared, stored, transformed and given starting values."""
