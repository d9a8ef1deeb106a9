"""Ways to condition a model on data, one method to a file."""
