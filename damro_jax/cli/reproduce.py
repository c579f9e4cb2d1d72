"""Run POPE, CHAIR and MME for the paper's four methods at its settings, and write a report."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from damro_jax.cli import Parser, options
from damro_jax.cli.data_options import add_images_option, add_paper_model_option, add_run_options, add_truth_options
from damro_jax.support.files import as_path, refuse_to_replace
from damro_jax.support.progress import remark

TASKS = ("pope", "chair", "mme")


def make_parser() -> Parser:
    parser = Parser(prog="damro reproduce", description=__doc__)
    add_run_options(parser)
    group = parser.add_argument_group("data", "Whatever is not named here is fetched.")
    add = group.add_argument
    add("--tasks", nargs="+", action="extend", type=str.lower, choices=TASKS, help="default: all three")
    add("--pope-questions", nargs="+", action="extend", metavar="FILE", help="default: the paper's three files")
    add(
        "--chair-questions",
        metavar="FILE",
        help="default: the paper's 500 images, or all of a folder that is not val2014",
    )
    add_images_option(group)
    add_truth_options(group)
    add("--mme-data", metavar="PATH", help="MME's folder, or its parquet files")
    options.add_model_options(parser)
    add_paper_model_option(parser)
    add = parser.add_argument_group("decoding").add_argument
    add("--seed", type=int, metavar="S", help="default: 42")
    add("--max-new-tokens", type=int, metavar="N", help="default: 1024")
    return parser


def data_for(task: str, args: Namespace) -> dict[str, Any]:
    own = {"questions": getattr(args, f"{task}_questions", None), "data": args.mme_data, "tasks": None}
    return vars(args) | own


def spare_inputs(out: Path, args: Namespace) -> None:
    from damro_jax.reports.results import OUTPUTS

    files = [*(args.pope_questions or ()), args.chair_questions, args.objects, args.synonyms]
    for name in ("report.md", "report.html"):
        refuse_to_replace(out / name, [*files, args.images, args.annotations, args.mme_data])
    # A new run refuses a folder that holds any of these, but a resumed one writes them again.
    for pattern in (*OUTPUTS, "answers/*/*"):
        for written in filter(Path.is_file, out.glob(f"*/{pattern}")):
            refuse_to_replace(written, files)


def main(argv: Sequence[str]) -> None:
    args = make_parser().parse_args(argv)

    from damro_jax.runs.hosts import join
    from damro_jax.tasks.catalog import load_task
    from damro_jax.tasks.mme_data import check_source
    from damro_jax.tasks.records import Problems

    out, names = as_path(args.out), [name for name in TASKS if name in (args.tasks or TASKS)]
    if "mme" in names:
        check_source(args.mme_data)
    with join(args.distributed, args.coordinator, args.num_processes, args.process_id) as hosts:
        problems = Problems()
        tasks = problems.each(lambda name: load_task(name, data_for(name, args)), names)
        problems.check()

        from damro_jax.reports.paper import PAPER_METHODS
        from damro_jax.reports.report import Report
        from damro_jax.reports.tables import as_text
        from damro_jax.runs.lazy_model import LazyModel
        from damro_jax.runs.runner import Run

        spare_inputs(out, args)
        subject = LazyModel.from_arguments(args)
        runs = [Run(subject, task, PAPER_METHODS, options.given(args, ("seed", "max_new_tokens"))) for task in tasks]
        evaluations = [each.complete(out / each.task.name, hosts, args.batch_size) for each in runs]
        if hosts.index == 0:
            report = Report(evaluations)
            report.save(out)
            print(as_text([section.tables()[0] for section in report.sections]))
            print("\nWhere the protocol differs:", *report.departures, sep="\n- ")
            remark(f"the report is {out / 'report.html'}, with its tables in report.md")
