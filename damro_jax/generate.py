"""`python -m damro_jax.generate` is `damro generate`."""

from damro_jax.cli import run
from damro_jax.cli.generate import main

if __name__ == "__main__":
    run(main)
