"""The parts of a model: kernels, means and likelihoods, and the distributions that they predict."""
