"""One table across runs: a row for each model and method, and columns for tasks and metrics."""

from collections.abc import Sequence

from damro_jax.cli import Parser
from damro_jax.cli.options import given
from damro_jax.cli.run_options import add_task_options
from damro_jax.support.progress import remark
from damro_jax.tasks.registry import reading_options

FORMATS = ("text", "markdown", "latex", "csv")


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="damro table", description=__doc__)
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run's folder, or a folder of runs")
    add("--format", type=str.lower, choices=FORMATS, default="text", help="LaTeX needs booktabs (default: text)")
    add("--metrics", nargs="+", metavar="NAME", help="as scores.json names them (default: those that papers print)")
    add("--method", nargs="+", metavar="NAME", help="show only these, in this order (default: all)")
    add("--splits", action="store_true", help="give each split its columns too")
    add("--intervals", action="store_true", help="show each score's 95%% interval")
    add_task_options(parser.add_argument_group("scoring", "By default, as each run was scored."), reading_options())
    args = parser.parse_args(argv)

    from damro_jax.reports.results_table import results_table

    names = ("metrics", "method", "splits", "intervals", *(option.name for option in reading_options()))
    table = results_table(args.runs, **given(args, names))
    print(getattr(table, args.format)().rstrip("\n"))
    for note in table.remarks:
        remark(note)
