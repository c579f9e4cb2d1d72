"""Run a model on POPE, CHAIR, MME, QA90 or your own prompts."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from damro_jax.cli import Parser, options, released
from damro_jax.cli.data_options import add_data_options, add_paper_model_option, add_run_options
from damro_jax.support.errors import DamroError
from damro_jax.support.files import refuse_to_replace
from damro_jax.support.progress import remark

if TYPE_CHECKING:
    from damro_jax.reports.results import Evaluation

TASKS = {
    "pope": "yes-or-no questions about objects",
    "chair": "hallucinated objects in captions",
    "mme": "MME's yes-or-no tasks",
    "qa90": "the 90 open questions that `damro judge` rates",
    "custom": "your own images and prompts",
}


def make_parser() -> Parser:
    parser = Parser(
        prog="damro evaluate",
        description=__doc__,
        epilog="Command lines of the released scripts (--model_path, --question_file, ...) work as they are.",
    )
    commands = parser.add_subparsers(dest="task", required=True, metavar="TASK")
    for task, summary in TASKS.items():
        command = commands.add_parser(task, help=summary, description=f"Evaluate a model on {summary}.")
        add_run_options(command)
        add_data_options(command, task)
        options.add_model_options(command)
        options.add_decoding_options(command, several=True)
        description = "The methods default to original and damro. Several values of a setting make a grid."
        add = command.add_argument_group("comparison", description).add_argument
        add("--controls", action="store_true", help="add greedy, cutoff only, random tokens and the matched yes-bias")
        if task in ("pope", "chair", "mme"):
            add_paper_model_option(command)
        if task in ("pope", "mme"):
            add("--expected-only", action="store_true", help="expected scores from the first token, and no answers")
    return parser


def evaluate(args: Namespace, answers_file: Path | None = None) -> "Evaluation":
    """`answers_file` is that of a released script's command line."""
    from damro_jax.runs.hosts import join
    from damro_jax.tasks.catalog import load_task

    with join(args.distributed, args.coordinator, args.num_processes, args.process_id) as hosts:
        # run_chair.py only writes captions, so its command line is not made to wait for annotations.
        only_captions = answers_file and args.task == "chair" and not (args.annotations or args.objects)
        task = load_task(args.task, vars(args), **({"scored": False} if only_captions else {}))

        # Imported only now, so that bad data is reported before JAX starts.
        from damro_jax.runs.lazy_model import LazyModel
        from damro_jax.runs.runner import DEFAULT_METHODS, Run

        subject = LazyModel.from_arguments(args)
        decoding = options.given(args, options.DECODING_SETTINGS)
        expected_only = getattr(args, "expected_only", False)
        planned = Run(
            subject, task, args.method or DEFAULT_METHODS, decoding, controls=args.controls, expected_only=expected_only
        )
        if answers_file:
            named = (getattr(args, name, None) for name in ("data", "annotations", "objects", "synonyms"))
            model = [
                *(subject.checkpoint.location.folder / name for name in subject.checkpoint.files),
                *(subject.checkpoint.weight_files() or ()),
            ]
            refuse_to_replace(
                answers_file, [*named, *model, *task.files, *{question.path for question in task.questions}]
            )
        if answers_file and (len(planned.variants) > 1 or len(task.files) > 1 or expected_only):
            raise DamroError("--answers_file holds one method's answers to one file; for more, use --out and --method")
        return planned.complete(args.out, hosts, args.batch_size)


def main(argv: Sequence[str]) -> None:
    translation = released.translate(argv, TASKS) if released.is_released(argv) else None
    args = make_parser().parse_args(translation.argv if translation else argv)
    evaluation = evaluate(args, translation.answers_file if translation else None)
    if not evaluation.answers:  # Another host has the results.
        return
    if translation:
        answers = evaluation.folder / "answers" / next(iter(evaluation.answers))
        released.deliver(next(answers.glob("*.jsonl")), translation.answers_file)
    if evaluation.measured:
        print(evaluation)
    remark(f"results are in {translation.answers_file if translation else evaluation.folder}")
