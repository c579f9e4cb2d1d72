"""Write one self-contained page: what the model attends to in a picture, and which tokens contrast changed."""

from collections.abc import Sequence

from damro_jax.cli import Parser, options
from damro_jax.cli.run_options import add_layer_option
from damro_jax.support.errors import DamroError
from damro_jax.support.files import as_path, refuse_to_replace


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="damro inspect", description=__doc__)
    options.add_request_options(parser)
    add = parser.add_argument
    add("--out", default="report.html", type=as_path, metavar="FILE", help="the page (default: %(default)s)")
    add("--maps", type=as_path, metavar="DIR", help="also write every map as a PNG file into this new folder")
    add_layer_option(parser)
    options.add_model_options(parser)
    options.add_decoding_options(parser)
    args = parser.parse_args(argv)
    if args.out.suffix.lower() not in (".html", ".htm") or args.out.is_dir():
        raise DamroError(f"--out must name an .html file, not {args.out}")

    from damro_jax.attention_maps.heatmaps import check_maps_folder
    from damro_jax.attention_maps.inspection import observe, plan
    from damro_jax.checkpoint import open_checkpoint
    from damro_jax.model import load

    if args.maps:
        check_maps_folder(args.maps)
    request, decoding = options.request_from(args), options.decoding_from(args)
    refuse_to_replace(args.out, args.image)
    checkpoint = open_checkpoint(args.model, **options.picture_settings(args))
    planned = plan(checkpoint, request, decoding, args.layer)
    options.refuse_several_prompts(args)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    inspection = observe(load(checkpoint, **{"mesh": "1x", **options.device_settings(args)}), planned)
    if args.maps:
        inspection.save_maps(args.maps)
    inspection.save(args.out)
    print(args.out)
