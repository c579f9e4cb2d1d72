"""What a model attends to, for `damro inspect` and `damro study`."""
