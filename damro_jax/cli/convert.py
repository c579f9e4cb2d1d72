"""Write a self-contained Orbax checkpoint, in the source's types, without loading the whole model."""

import sys
from collections.abc import Sequence

from damro_jax.cli import Parser


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="damro convert", description=__doc__)
    parser.add_argument("source", metavar="SRC", help="hub id, Hugging Face folder or Orbax folder")
    parser.add_argument("destination", metavar="DST", help="a new or empty folder")
    args = parser.parse_args(argv)

    from damro_jax.checkpoint import open_checkpoint, orbax_format
    from damro_jax.engine.host.backend import use_only_the_cpu

    use_only_the_cpu()
    orbax_format.check_destination(args.destination)
    checkpoint = open_checkpoint(args.source)
    checkpoint.convert(args.destination)
    print(f"Wrote {checkpoint.parameter_count:,} weights to {args.destination}", file=sys.stderr)
