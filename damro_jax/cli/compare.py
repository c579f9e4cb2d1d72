"""The paired difference between two runs or answers files, ours or another tool's."""

import json
from collections.abc import Sequence

from damro_jax.cli import Parser
from damro_jax.cli.data_options import add_parser_option, add_sides_options, add_truth_options
from damro_jax.cli.options import given

READING_OPTIONS = ("task", "questions", "parser", "answer_key", "annotations", "objects", "synonyms", "lemmatizer")


def make_parser() -> Parser:
    parser = Parser(prog="damro compare", description=__doc__)
    add_sides_options(parser)
    add = parser.add_argument
    add("--task", type=str.lower, metavar="NAME", help="pope, chair, mme or custom (default: as the files show)")
    add("--questions", nargs="+", action="extend", metavar="PATH", help="needed if neither side carries labels")
    add_parser_option(parser)
    add_truth_options(parser)
    add("--show", type=int, default=10, metavar="N", help="disagreements to list (default: 10)")
    add("--json", action="store_true", help="print one object, with every disagreement")
    return parser


def main(argv: Sequence[str]) -> None:
    args = make_parser().parse_args(argv)

    from damro_jax.reports.comparison import Comparison
    from damro_jax.reports.sides import pair_sides
    from damro_jax.reports.tables import as_text

    comparisons = [
        Comparison(*pair, **given(args, READING_OPTIONS)) for pair in pair_sides(args.a, args.b, args.method)
    ]
    if args.json:
        print(json.dumps({"comparisons": [comparison.as_json() for comparison in comparisons]}))
    else:
        print(as_text([table for comparison in comparisons for table in comparison.tables(max(args.show, 0))]))
