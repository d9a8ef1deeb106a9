"""How observations arise from the latent function."""
