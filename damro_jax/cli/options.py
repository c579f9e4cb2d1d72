"""The model and decoding options of every command that generates."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from damro_jax import DEFAULT_MODEL
from damro_jax.errors import DamroError
from damro_jax.paths import EXAMPLE

if TYPE_CHECKING:
    from damro_jax.methods import Decoding

METHOD_NAMES = ("damro", "original", "vcd", "m3id", "outliers-only", "cutoff-only", "random-tokens")
METHOD_SETTINGS = ("alpha", "beta", "outliers", "noise_step", "forgetting", "threshold")
SAMPLING_SETTINGS = ("greedy", "temperature", "top_k", "top_p", "seed", "max_new_tokens")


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


def add_model_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", default=DEFAULT_MODEL, help="hub id, Hugging Face folder or Orbax folder (default: %(default)s)")
    add("--dtype", type=str.lower, choices=("float32", "bfloat16", "float16"), help="default: by device and memory")
    add("--quantize", type=str.lower, choices=("int8",), help="hold the decoder's weights in 8 bits; changes results")
    add("--mesh", metavar="DATAxMODEL", help="how to split the local devices, as in 2x4 (default: by memory)")
    add("--no-tiles", dest="tiles", action="store_false", help="SmolVLM: show the whole picture only, without tiles")
    add("--pad", action="store_true", help="LLaVA-1.5: pad the picture to a square instead of cropping it")
    add("--released-indexing", action="store_true", help="InstructBLIP: take the state before each outlier")
    add("--as-released", action="store_true", help="the prompt ids, outliers and tiles of the DAMRO authors' scripts")


def add_decoding_options(parser: ArgumentParser, *, several: bool = False) -> None:
    """With `several`, --method, --alpha, --beta, --outliers and --seed each take a list."""
    add = parser.add_argument_group("decoding").add_argument
    many: dict[str, Any] = {"nargs": "+"} if several else {}
    add("--method", type=str.lower, choices=METHOD_NAMES, metavar="NAME", help=", ".join(METHOD_NAMES), **many)
    add("--alpha", type=float, metavar="A", help="strength of the contrast (default: by family and task)", **many)
    add("--beta", type=float, metavar="B", help="cutoff, as a share of the top probability (default: 0.1)", **many)
    add("--outliers", type=int, metavar="K", help="tokens that the negative branch sees (default: by family)", **many)
    add("--noise-step", type=int, metavar="T", help="VCD: diffusion step, 0 to 999 (default: 999)")
    add("--forgetting", type=float, metavar="L", help="M3ID: forgetting rate (default: 0.2 on POPE, else 0.01)")
    add("--threshold", type=float, metavar="P", help="M3ID: contrast below this top probability (default: 0.9)")
    add("--greedy", action="store_true", help="take the likeliest token instead of sampling")
    add("--temperature", type=float, metavar="T", help="default: 1")
    add("--top-k", type=int, metavar="N", help="sample among the N likeliest tokens (default: all)")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest tokens that hold P (default: 1)")
    add("--seed", type=int, metavar="S", help="default: 42", **many)
    add("--max-new-tokens", type=int, metavar="N", help="default: 1024")


def given(args: Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """Those of the named options that have a value."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def picture_settings(args: Namespace) -> dict[str, Any]:
    """Keywords for `open_checkpoint`."""
    return given(args, ("tiles", "pad", "released_indexing", "as_released"))


def device_settings(args: Namespace) -> dict[str, Any]:
    """Keywords for `load`."""
    return given(args, ("dtype", "quantize", "mesh"))


def decoding_from(args: Namespace) -> "Decoding":
    from damro_jax.methods import only_decoding

    return only_decoding(args.method or "damro", given(args, METHOD_SETTINGS + SAMPLING_SETTINGS))
