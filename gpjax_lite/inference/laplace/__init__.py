"""`Laplace`: a Gaussian at the mode of the latent values."""
