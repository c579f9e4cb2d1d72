"""The options that several commands share: a task's own, the answers to read, and where a run is kept."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import Any

from damro_jax.tasks.base import Option


def add_task_options(group: Any, options: Iterable[Option]) -> None:
    """Each name once. One that the user leaves out stays None."""
    for option in {each.name: each for each in options}.values():
        form: dict[str, Any] = {"action": "store_true", "default": None}
        if option.metavar:
            form = {"metavar": option.metavar, "nargs": "+" if option.many else None}
            form["type"] = str.lower if option.metavar == "NAME" else str
        group.add_argument(f"--{option.name.replace('_', '-')}", help=option.help, **form)


def named_paths(args: Namespace, options: Iterable[Option]) -> list[str]:
    """The files and folders that these options name."""
    values = (getattr(args, each.name) for each in options if each.metavar in ("FILE", "DIR", "PATH"))
    return [name for value in values if value for name in (value if isinstance(value, list) else [value])]


def add_layer_option(parser: Any) -> None:
    parser.add_argument("--layer", default=-1, type=int, metavar="N", help="decoder layer, from 0 (default: the last)")


def add_answer_key_option(parser: Any) -> None:
    parser.add_argument("--answer-key", metavar="KEY", help="the key that holds the reply, where that is not clear")


def add_sides_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="a run's folder, a folder of answers, or an answers file from any tool")
    add("b", metavar="B", nargs="?", help="the same; leave it out to compare the methods within run A")
    add("--method", nargs="+", action="extend", metavar="NAME", help="of a run: one for both sides, or one for each")
    add_answer_key_option(parser)


def add_paper_model_option(parser: ArgumentParser) -> None:
    parser.add_argument("--paper-model", action="store_true", help="--model is one of the paper's, under another name")


def add_run_options(parser: ArgumentParser) -> None:
    """Where a run is kept, and what it runs on."""
    add = parser.add_argument_group("run").add_argument
    add("--out", required=True, metavar="DIR", help="the run's folder; the same command resumes in it")
    add("--batch-size", type=int, metavar="N", help="images in flight (default: by free memory)")
    add("--distributed", action="store_true", help="share the images among hosts that all run this command")
    add("--coordinator", metavar="HOST:PORT", help="with --distributed: host 0's address (default: JAX finds it)")
    add("--num-processes", type=int, metavar="N", help="with --coordinator: how many hosts")
    add("--process-id", type=int, metavar="I", help="with --coordinator: this host's number, from 0")
