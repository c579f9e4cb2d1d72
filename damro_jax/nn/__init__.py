"""The Flax modules that every family is built from."""
