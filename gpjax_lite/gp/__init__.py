"""The model and its posterior, as users call them."""
