"""The model and decoding options of every command that generates."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from dataclasses import fields
from typing import TYPE_CHECKING, Any, get_args

from damro_jax import DEFAULT_MODEL
from damro_jax.inputs.settings import DeviceOptions, MethodOptions, PictureOptions, Sampling, names_of
from damro_jax.support.errors import DamroError
from damro_jax.support.files import as_path, read_json
from damro_jax.support.paths import EXAMPLE

if TYPE_CHECKING:
    from damro_jax.inputs.requests import Request
    from damro_jax.methods import Decoding

METHOD_NAMES = (
    "damro",
    "original",
    "vcd",
    "m3id",
    "pai",
    "vista",
    "dola",
    "deco",
    "icd",
    "outliers-only",
    "cutoff-only",
    "random-tokens",
)
DECODING_SETTINGS = (*names_of(MethodOptions, Sampling), "set")


def add_request_options(parser: ArgumentParser, *, conversations: bool = False) -> None:
    add = parser.add_argument
    add("--image", action="append", metavar="FILE", help="the picture" + "; give it again for several" * conversations)
    add("--example", dest="image", action="append_const", const=str(EXAMPLE), help="use the bundled photograph")
    add("--prompt", action="append", metavar="TEXT", help="what to ask")
    add("--system", metavar="TEXT", help="the system prompt (default: the family's own)")
    if conversations:
        add("--messages", metavar="FILE", help="instead of these: a JSON list of messages in transformers' chat form")


def request_from(args: Namespace) -> "Request":
    from damro_jax.inputs.messages import read_messages
    from damro_jax.inputs.requests import Request

    if not getattr(args, "messages", None):
        if not args.prompt:
            raise DamroError("--prompt is required" + ", or else --messages" * ("messages" in args))
        if not args.image:
            raise DamroError("give --image or --example" + "; for text alone, use --messages" * ("messages" in args))
        return Request(tuple(args.image), args.prompt[-1]).with_system(args.system)
    if args.image or args.prompt or args.system is not None:
        raise DamroError("--messages takes the place of --image, --prompt and --system")
    path = as_path(args.messages)
    listed = read_json(path)
    try:
        names, conversation = read_messages(listed.get("messages") if isinstance(listed, dict) else listed)
    except DamroError as error:
        raise DamroError(f"{path}: {error}") from None
    # A picture is looked for beside the file, and then in the working folder.
    places = ((path.parent / as_path(str(name)), str(name)) for name in names)
    return Request(tuple(beside if os.path.isfile(beside) else name for beside, name in places), conversation)  # noqa: PTH113


def refuse_several_prompts(args: Namespace) -> None:
    if len(args.prompt or ()) > 1:
        raise DamroError(
            f"--prompt is given {len(args.prompt)} times, and takes one; `damro evaluate custom` takes many"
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
            option |= {"action": "append"} if isinstance(field.default, tuple) else {}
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
    add = group.add_argument
    add("--method", nargs="+" if several else None, metavar="NAME", help=f"{', '.join(METHOD_NAMES)}, or FILE.py:CLASS")
    grids = "; several values for one field make a grid" * several
    add("--set", action="append", metavar="METHOD.FIELD=VALUE", help=f"set a field of one method{grids}")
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
    from damro_jax.methods.assignments import only_decoding

    return only_decoding(args.method or "damro", given(args, DECODING_SETTINGS))
