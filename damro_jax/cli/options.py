"""The model and decoding options of every command that generates."""

from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from dataclasses import fields
from typing import TYPE_CHECKING, Any, get_args

from damro_jax import DEFAULT_MODEL
from damro_jax.inputs.settings import DeviceOptions, MethodOptions, PictureOptions, Sampling, names_of
from damro_jax.support.errors import DamroError
from damro_jax.support.paths import EXAMPLE

if TYPE_CHECKING:
    from damro_jax.methods import Decoding

METHOD_NAMES = ("damro", "original", "vcd", "m3id", "outliers-only", "cutoff-only", "random-tokens")
DECODING_SETTINGS = names_of(MethodOptions, Sampling)


def add_request_options(parser: ArgumentParser) -> None:
    picture = parser.add_mutually_exclusive_group(required=True).add_argument
    picture("--image", action="append", metavar="FILE", help="the picture")
    picture("--example", dest="image", action="append_const", const=str(EXAMPLE), help="use the bundled photograph")
    parser.add_argument("--prompt", action="append", required=True, metavar="TEXT", help="what to ask about it")


def refuse_several_requests(args: Namespace) -> None:
    for option in ("image", "prompt"):
        if len(values := getattr(args, option)) > 1:
            raise DamroError(
                f"--{option} is given {len(values)} times, and takes one; `damro evaluate custom` takes many"
            )


def add_settings(group: Any, kind: Any, *, grids: bool = False, only: Collection[str] | None = None) -> None:
    """An option for each field of a dataclass of settings. One that the user leaves out stays None."""
    for field in (each for each in fields(kind) if only is None or each.name in only):
        about, value_type = field.metadata, (get_args(field.type) or [field.type])[0]
        option = {"dest": field.name, "default": None, "help": about["help"]}
        if value_type is bool:
            option["action"] = "store_false" if field.default else "store_true"
        else:
            option |= {"type": str.lower if "choices" in about else value_type, "choices": about.get("choices")}
            option |= {"metavar": about["metavar"], "nargs": "+" if grids and about.get("sweeps") else None}
            option["help"] += f" (default: {field.default:g})" if isinstance(field.default, int | float) else ""
        group.add_argument(f"--{'no-' * (field.default is True)}{field.name.replace('_', '-')}", **option)


def add_model_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model", default=DEFAULT_MODEL, help="hub id, Hugging Face folder or Orbax folder (default: %(default)s)"
    )
    add_settings(group, DeviceOptions)
    add_settings(group, PictureOptions)


def add_decoding_options(parser: ArgumentParser, *, several: bool = False) -> None:
    """With `several`, --method and the settings that can be swept each take a list."""
    group = parser.add_argument_group("decoding")
    group.add_argument(
        "--method",
        type=str.lower,
        choices=METHOD_NAMES,
        nargs="+" if several else None,
        metavar="NAME",
        help=", ".join(METHOD_NAMES),
    )
    add_settings(group, MethodOptions, grids=several)
    add_settings(group, Sampling, grids=several)


def given(args: Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """Those of the named options that have a value."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def picture_settings(args: Namespace) -> dict[str, Any]:
    """Keywords for `open_checkpoint`."""
    return given(args, names_of(PictureOptions))


def device_settings(args: Namespace) -> dict[str, Any]:
    """Keywords for `load`."""
    return given(args, names_of(DeviceOptions))


def decoding_from(args: Namespace) -> "Decoding":
    from damro_jax.methods import only_decoding

    return only_decoding(args.method or "damro", given(args, DECODING_SETTINGS))
