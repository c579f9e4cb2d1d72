"""Write an Orbax checkpoint, also from .bin shards, and compare it with transformers stage by stage."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec

from damro_jax.cli import Parser, run
from damro_jax.support.errors import DamroError
from damro_jax.support.paths import EXAMPLE


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="python -m convert", description=__doc__)
    add = parser.add_argument
    add("source", metavar="SRC", help="hub id or folder, in Hugging Face's format or LLaVA's original one")
    add("destination", metavar="DST", help="a new or empty folder")
    add("--verify", action="store_true", help="then compare DST with transformers on SRC; exit 1 on a mismatch")
    add("--verify-only", action="store_true", help="compare a DST that exists already")
    add("--image", default=str(EXAMPLE), metavar="FILE", help="to verify on")
    add("--prompt", default="Describe this image.", metavar="TEXT", help="to verify on (default: %(default)s)")
    args = parser.parse_args(argv)
    if not (find_spec("torch") and find_spec("transformers")):
        raise DamroError("this command needs PyTorch and transformers: pip install '.[torch]'")

    from convert.bin_files import read_bin
    from damro_jax import Request
    from damro_jax.checkpoint import open_checkpoint
    from damro_jax.checkpoint.orbax_format import check_destination, is_orbax
    from damro_jax.engine.host.backend import use_only_the_cpu
    from damro_jax.inputs.pictures import read_image
    from damro_jax.methods import make_decoding

    use_only_the_cpu()
    if not args.verify_only:
        check_destination(args.destination)
    origin, verifies = open_checkpoint(args.source, read_bin=read_bin), args.verify or args.verify_only
    if verifies:
        if is_orbax(origin.location.folder):
            raise DamroError(f"{args.source} is an Orbax folder, which transformers cannot read; verify its source")
        picture = read_image(args.image)
        origin.check([Request(picture, args.prompt)], [make_decoding("damro")])
        if spelled := [token for token in origin.processor.tokenizer.special if token in args.prompt]:
            raise DamroError(f"--prompt must not hold {spelled[0]}, which transformers would read as a special token")
    if not args.verify_only:
        origin.convert(args.destination)
        print(f"Wrote {origin.parameter_count:,} weights to {args.destination}", file=sys.stderr)
    if verifies:
        from convert.verify import TOLERANCE, compare

        stages = compare(origin, open_checkpoint(args.destination), picture, args.prompt)
        for stage in stages:
            print(f"{stage.name:<17}{'ok' if stage.agrees else 'MISMATCH':<10}{stage.detail}")
        if wrong := [stage.name for stage in stages if not stage.agrees]:
            raise DamroError(f"{args.destination} differs from transformers, first at: {wrong[0]}")
        print(f"Every stage agrees with transformers, within a relative error of {TOLERANCE:g}.")


if __name__ == "__main__":
    run(main)
