"""Parameters: how they are declared, stored, transformed and started."""
