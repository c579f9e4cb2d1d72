"""The `damro` script, and what every command shares. Nothing here imports JAX."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NoReturn

from damro_jax import __version__
from damro_jax.support.errors import DamroError

# Each is a module here, with `main(argv)`.
COMMANDS = {
    "generate": "answer a prompt about a picture",
    "evaluate": "run a model on a benchmark, or on your own prompts",
    "score": "score an answers file from any tool",
    "compare": "the paired difference between two runs or answers files",
    "table": "one table across runs, as text, Markdown, LaTeX or CSV",
    "judge": "have a hosted model rate two sets of answers",
    "reproduce": "run the paper's evaluations and write a report",
    "inspect": "show what the model attends to in one picture",
    "study": "measure attention against hallucination over many pictures",
    "convert": "write a self-contained Orbax checkpoint",
}


class _Store(argparse.Action):
    """An option that takes a list adds to it when it is given again, where argparse would drop the first values."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        adds = self.nargs == "+" and earlier is not self.default
        setattr(namespace, self.dest, [*earlier, *values] if adds else values)  # type: ignore[misc]


class Parser(argparse.ArgumentParser):
    """Reports a bad option in one line, like any other bad input."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.register("action", None, _Store)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def run(command: Callable[[Sequence[str]], None], argv: Sequence[str] | None = None) -> None:
    """Run a command's `main`, turning bad input into a message and a non-zero exit."""
    # A command has the GPU to itself, and JAX would leave a quarter of it unused. JAX refuses both names at once.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    # A terminal or a pipe that lacks a character gets its escape.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command(sys.argv[1:] if argv is None else argv)
    except BrokenPipeError:
        # The reader left, as `head` does; Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (DamroError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> None:
    parser = Parser(
        prog="damro",
        usage="damro COMMAND [options]",
        description="commands:\n" + "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"damro-jax {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see `damro COMMAND --help`")
    name = parser.parse_args(sys.argv[1:2]).command
    run(import_module(f"damro_jax.cli.{name}").main, sys.argv[2:])
