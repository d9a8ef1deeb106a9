"""How the library runs on JAX: compilation, chunks, devices and memory. It knows no GPs."""
