"""The steps of conversion that need PyTorch: `python -m convert --help`."""
