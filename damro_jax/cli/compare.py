"""The paired difference between two runs or answers files, ours or another tool's."""

import json
from collections.abc import Sequence

from damro_jax.cli import Parser
from damro_jax.cli.options import given
from damro_jax.cli.run_options import add_sides_options, add_task_options
from damro_jax.tasks.registry import BENCHMARKS, reading_options


def make_parser() -> Parser:
    parser = Parser(prog="damro compare", description=__doc__)
    add_sides_options(parser)
    add = parser.add_argument
    tasks = ", ".join(each.task.name for each in BENCHMARKS)
    add("--task", type=str.lower, metavar="NAME", help=f"one of {tasks} (default: as the files show)")
    add("--questions", nargs="+", metavar="PATH", help="needed if neither side carries labels")
    add_task_options(parser, reading_options())
    add("--show", type=int, default=10, metavar="N", help="disagreements to list (default: 10)")
    add("--json", action="store_true", help="print one object, with every disagreement")
    return parser


def main(argv: Sequence[str]) -> None:
    args = make_parser().parse_args(argv)

    from damro_jax.reports.comparison import Comparison
    from damro_jax.reports.findings import with_findings
    from damro_jax.reports.sides import pair_sides

    reading = given(args, ("task", "questions", "answer_key", *(option.name for option in reading_options())))
    comparisons = [Comparison(*pair, **reading) for pair in pair_sides(args.a, args.b, args.method)]
    if args.json:
        print(json.dumps({"comparisons": [comparison.as_json() for comparison in comparisons]}))
    else:
        tables = [table for comparison in comparisons for table in comparison.tables(max(args.show, 0))]
        print(with_findings([each.finding() for each in comparisons if each.scores], tables))
