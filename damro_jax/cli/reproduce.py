"""Run the paper's benchmarks for its four methods at its settings, and write a report."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from damro_jax.cli import Parser, options, run_options
from damro_jax.inputs.settings import Sampling
from damro_jax.runs.folder import OUTPUTS, load_task_for
from damro_jax.runs.hosts import join
from damro_jax.support.files import as_path, refuse_to_replace
from damro_jax.support.progress import remark
from damro_jax.tasks.base import IMAGES, Option, Task
from damro_jax.tasks.records import Problems
from damro_jax.tasks.registry import BENCHMARKS, benchmark_named, scoring_options

SAMPLING = ("seed", "max_new_tokens")
TASKS = [each.task for each in BENCHMARKS if each.task.paper_splits]


def questions_option(task: type[Task]) -> Option:
    return task.options[0]._replace(name=f"{task.name}_{task.options[0].name}")


SHARED_OPTIONS = [IMAGES, *scoring_options()]
DATA_OPTIONS = [*map(questions_option, TASKS), *SHARED_OPTIONS]


def make_parser() -> Parser:
    parser = Parser(prog="damro reproduce", description=__doc__)
    run_options.add_run_options(parser)
    group = parser.add_argument_group("data", "Whatever is not named here is fetched.")
    names = [task.name for task in TASKS]
    group.add_argument("--tasks", nargs="+", type=str.lower, choices=names, default=names, help="default: all")
    run_options.add_task_options(group, DATA_OPTIONS)
    options.add_model_options(parser)
    run_options.add_paper_model_option(parser)
    options.add_settings(parser.add_argument_group("decoding"), Sampling, grids=True, only=SAMPLING)
    return parser


def data_for(task: type[Task], args: Namespace) -> dict[str, Any]:
    shared = {option.name: getattr(args, option.name) for option in SHARED_OPTIONS}
    return shared | {task.options[0].name: getattr(args, questions_option(task).name)}


def spare_inputs(out: Path, args: Namespace) -> None:
    inputs = run_options.named_paths(args, DATA_OPTIONS)
    for name in ("report.md", "report.html"):
        refuse_to_replace(out / name, inputs)
    # A new run refuses a folder that holds any of these, but a resumed one writes them again.
    for pattern in (*OUTPUTS, "answers/*/*"):
        for written in filter(Path.is_file, out.glob(f"*/{pattern}")):
            refuse_to_replace(written, [name for name in inputs if as_path(name).is_file()])


def main(argv: Sequence[str]) -> None:
    args = make_parser().parse_args(argv)
    out, kinds = as_path(args.out), [task for task in TASKS if task.name in args.tasks]
    for kind in kinds:
        benchmark_named(kind.name).precheck(getattr(args, questions_option(kind).name))
    with join(args.distributed, args.coordinator, args.num_processes, args.process_id) as hosts:
        problems = Problems()
        tasks = problems.each(
            lambda kind: load_task_for(out / kind.name, kind.name, data_for(kind, args), hosts), kinds
        )
        problems.check()

        from damro_jax.reports.paper import PAPER_METHODS
        from damro_jax.reports.report import Report
        from damro_jax.reports.results import complete
        from damro_jax.runs.lazy_model import LazyModel
        from damro_jax.runs.runner import Run

        spare_inputs(out, args)
        model = LazyModel.from_arguments(args)
        runs = [Run(model, task, PAPER_METHODS, options.given(args, SAMPLING)) for task in tasks]
        evaluations = [complete(run, out / run.task.name, hosts, args.batch_size) for run in runs]
        if hosts.index == 0:
            report = Report(evaluations)
            report.save(out)
            print(report)
            remark(f"the report is {out / 'report.html'}, with its tables in report.md")
