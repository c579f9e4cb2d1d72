"""damro-jax against PyTorch, on random weights and generated inputs: `python -m benchmarks --help`."""
