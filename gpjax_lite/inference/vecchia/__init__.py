"""Vecchia's approximation: each row depends on a few near ones."""
