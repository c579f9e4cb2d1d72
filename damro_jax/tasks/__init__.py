"""The benchmarks: how each is read, prompted and scored. Nothing here imports JAX, so scoring starts at once."""
