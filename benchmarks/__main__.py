"""Time damro-jax, and PyTorch on the same weights and inputs. Full size on an accelerator; smaller on a CPU."""

import json
import os
import platform
import shutil
import sys
import tempfile
import time
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.isolation import installed_versions, isolated
from damro_jax.cli import Parser, run
from damro_jax.support.errors import DamroError

FORMAT_VERSION = 1
FAMILIES = ("llava-next", "instructblip", "smolvlm")
# Name: the function that measures it, and its arguments.
WORKLOADS: dict[str, tuple[str, ...]] = {
    "conversation": ("workloads:conversation",),
    "pope": ("workloads:pope",),
    "captions": ("workloads:captions",),
    "conversation-int8": ("workloads:conversation", "llava", "int8"),
    "conversation-cost": ("workloads:conversation_cost",),
    "captions-cost": ("workloads:captions_cost",),
    **{f"{family}-{task}": (f"workloads:{task}", family) for family in FAMILIES for task in ("pope", "conversation")},
    "smolvlm-tiled-conversation": ("workloads:conversation", "smolvlm", "tiled"),
    **{f"qwen2.5-vl-{task}": (f"workloads:{task}", "qwen2.5-vl") for task in ("pope", "captions")},
    **{task: ("workloads:varied", task) for task in ("mme", "custom")},
    "forward": ("workloads:forward",),
    "products": ("workloads:products",),
    "methods": ("workloads:methods",),
    "grid": ("workloads:grid",),
    **{f"each-method-{task}": ("workloads:each_method", task) for task in ("pope", "captions")},
    "python-calls": ("workloads:python_calls",),
    "scaling": ("workloads:scaling",),
    "growth": ("workloads:growth",),
    "startup": ("commands:startup",),
    "loading": ("commands:loading",),
    "scoring": ("commands:scoring",),
    "tables": ("commands:tables",),
    "study": ("commands:study",),
    "inspect": ("commands:inspect",),
}
# `h100` models all of these, and `h100-NAME` one.
MODELLED = ("pope", "captions", "conversation", "conversation-int8", "qwen2.5-vl-pope", "qwen2.5-vl-captions")


def count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"must be a whole number of at least {least}, not {text!r}")
    return int(text)


def interpreter(text: str) -> str:
    if not (found := shutil.which(text)):
        raise ArgumentTypeError(f"{text!r} is not a program that can be run")
    return found


def parse(argv: Sequence[str]) -> Namespace:
    parser = Parser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    timed = f"all, or of: {', '.join(WORKLOADS)} (default: the first 3)"
    modelled = "h100 models the first 4 and Qwen's on an H100, with no GPU, and h100-pope and so on model one"
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"{timed}. {modelled}")
    add("--layers", type=count, metavar="N", help="decoder layers, with the ViT cut to match (default: 32; 4 on a CPU)")
    add("--images", type=count, metavar="N", help="default: 500; on a CPU, by workload")
    tokens = "a conversation's length (default: 256; CPU 128), or the captions' mean (120)"
    add("--tokens", type=partial(count, least=2), metavar="N", help=tokens)
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: 16-bit; SmolVLM on a CPU, float32")
    baselines = "default: all; on a CPU, released and the best"
    add("--baselines", nargs="+", choices=("released", "tuned", "cached", "best", "none"), help=baselines)
    add("--sample", type=count, metavar="N", help="time the baselines on the first N requests")
    add("--repeats", type=count, metavar="N", help="warm runs, of which the median counts (default: 3; 1 on a CPU)")
    also = "also time damro-jax under this interpreter, which may have another JAX, against the same baselines"
    add("--also", type=interpreter, action="append", default=[], metavar="PYTHON", help=also)
    add("--pope", type=Path, metavar="DIR", help="take the questions from the coco_pope_*.jsonl files in DIR")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--trace", type=Path, metavar="DIR", help="profile one more warm run, for Perfetto or XProf")
    options = parser.parse_args(argv)
    asked = options.workloads or list(WORKLOADS)[:3]
    known = ("all", *WORKLOADS, "h100", *(f"h100-{name}" for name in MODELLED))
    if unknown := [name for name in asked if name not in known]:
        parser.error(f"unknown workload {unknown[0]!r}")
    options.workloads = list(WORKLOADS) if "all" in asked else [name for name in asked if name in WORKLOADS]
    options.modelled = [name for name in MODELLED if "h100" in asked or f"h100-{name}" in asked]
    if options.json and not options.json.parent.is_dir():
        raise DamroError(f"--json: {options.json.parent} is not a folder")
    return options


def time_workloads(options: Namespace, scratch: Path, console: Any, record: dict[str, Any]) -> Iterator[None]:
    """Fills in `record`, and pauses after each workload."""
    from pkgutil import resolve_name

    from benchmarks.bench import Bench
    from benchmarks.report import Figure
    from benchmarks.timing import others_cpu_seconds

    ceilings = isolated("benchmarks.ceilings:measure")
    record |= {"machine": ceilings | {"cores": os.cpu_count(), "processor": platform.machine()}, "workloads": {}}
    console.print(
        f"{ceilings['devices']} x {ceilings['device']}, {os.cpu_count()} cores. Ceilings: "
        f"{ceilings['flops']['bfloat16'] / 1e12:.3g} TFLOP/s in 16 bits, {ceilings['flops']['float32'] / 1e12:.3g} in "
        f"float32, {ceilings['bandwidth'] / 1e9:.0f} GB/s"
    )
    record["also"] = [
        {"versions": isolated("benchmarks.isolation:installed_versions", python=python), "workloads": {}}
        for python in options.also
    ]
    interpreters = [(sys.executable, record), *zip(options.also, record["also"], strict=True)]
    for name in options.workloads:
        function, *arguments = WORKLOADS[name]
        measure: Callable = resolve_name(f"benchmarks.{function}")
        baselines: dict[str, Any] = {}
        for number, (python, own) in enumerate(interpreters):
            (folder := scratch / str(number)).mkdir(exist_ok=True)
            start, others = time.perf_counter(), others_cpu_seconds()
            outcome = measure(Bench(options, ceilings, folder, name, python, baselines), *arguments)
            # One busy core can slow PyTorch's spinning threads several times over, which would flatter us.
            busy = max(0, others_cpu_seconds() - others) / (time.perf_counter() - start)
            outcome.figures.append(Figure("other programs kept busy", round(busy, 2), "cores"))
            outcome.show(f"{name}, JAX {own['versions']['jax']}", console)
            own["workloads"][name] = outcome.as_json()
            yield


def model_workloads(options: Namespace, scratch: Path, console: Any, record: dict[str, Any]) -> Iterator[None]:
    """As `time_workloads`, for a modelled H100."""
    from benchmarks.h100.table import show

    record["h100"] = {}
    for name in options.modelled:
        record["h100"][name] = isolated("benchmarks.h100.workloads:model", name, options, scratch)
        show(name, record["h100"][name], console)
        yield


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    from rich.console import Console

    console = Console(markup=False, highlight=False, width=120)
    record = {"format_version": FORMAT_VERSION, "versions": installed_versions()}
    parts = [model_workloads] * bool(options.modelled) + [time_workloads] * bool(options.workloads)
    with tempfile.TemporaryDirectory(prefix="damro-benchmarks-") as scratch:
        for part in parts:
            for _ in part(options, Path(scratch), console, record):
                if options.json:
                    options.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    run(main)
