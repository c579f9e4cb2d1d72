"""What `inspect` and `study` have in common."""

from typing import Any


def add_layer_option(parser: Any) -> None:
    parser.add_argument(
        "--layer", default=-1, type=int, metavar="N", help="decoder layer to read, from 0 (default: -1, the last)"
    )
