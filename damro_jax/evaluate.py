"""`python -m damro_jax.evaluate` is `damro evaluate`."""

from damro_jax.cli import run
from damro_jax.cli.evaluate import main

if __name__ == "__main__":
    run(main)
