"""Run a model on a benchmark, or on your own prompts."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from damro_jax.cli import Parser, options, released, run_options
from damro_jax.runs.folder import load_task_for
from damro_jax.runs.hosts import join
from damro_jax.support.errors import DamroError
from damro_jax.support.files import refuse_to_replace
from damro_jax.support.progress import remark
from damro_jax.tasks.base import IMAGES, YesNoTask
from damro_jax.tasks.registry import BENCHMARKS

if TYPE_CHECKING:
    from damro_jax.runs.runner import Run


def make_parser() -> Parser:
    epilog = "Command lines of the released scripts (--model_path, --question_file, ...) work as they are."
    parser = Parser(prog="damro evaluate", description=__doc__, epilog=epilog)
    commands = parser.add_subparsers(dest="task", required=True, metavar="TASK", help="see `TASK --help`")
    for task, *_ in BENCHMARKS:
        command = commands.add_parser(task.name, help=task.about, description=f"Evaluate a model on {task.about}.")
        run_options.add_run_options(command)
        run_options.add_task_options(command.add_argument_group("data"), task.options)
        options.add_model_options(command)
        options.add_decoding_options(command, several=True)
        description = "The methods default to original and damro. Several values of a setting make a grid."
        add = command.add_argument_group("comparison", description).add_argument
        add("--controls", action="store_true", help="add greedy, cutoff only, random tokens and the matched yes-bias")
        command.set_defaults(expected_only=False)
        if task.paper_splits:
            run_options.add_paper_model_option(command)
        if issubclass(task, YesNoTask):
            add("--expected-only", action="store_true", help="expected scores from the first token, and no answers")
    return parser


def check_answers_file(answers_file: Path, run: "Run", args: Namespace) -> None:
    """That of a released script's command line."""
    task, checkpoint = run.task, run.model.checkpoint
    data = run_options.named_paths(args, (option for option in task.options if option != IMAGES))
    model = [*(checkpoint.location.folder / name for name in checkpoint.files), *(checkpoint.weight_files() or ())]
    refuse_to_replace(answers_file, [*data, *model, *task.pictures])
    if len(run.variants) > 1 or len(task.files) > 1 or run.expected_only:
        raise DamroError("--answers_file holds one method's answers to one file; for more, use --out and --method")


def main(argv: Sequence[str]) -> None:
    argv, answers_file = released.translate(argv) if released.is_released(argv) else (argv, None)
    args = make_parser().parse_args(argv)
    with join(args.distributed, args.coordinator, args.num_processes, args.process_id) as hosts:
        task = load_task_for(args.out, args.task, vars(args) | {"released_script": bool(answers_file)}, hosts)

        # Imported only now, so that bad data is reported before JAX starts.
        from damro_jax.reports.results import complete
        from damro_jax.runs.lazy_model import LazyModel
        from damro_jax.runs.runner import DEFAULT_METHODS, Run

        model, methods = LazyModel.from_arguments(args), args.method or DEFAULT_METHODS
        decoding = options.given(args, options.DECODING_SETTINGS)
        run = Run(model, task, methods, decoding, controls=args.controls, expected_only=args.expected_only)
        if answers_file:
            check_answers_file(answers_file, run, args)
        evaluation = complete(run, args.out, hosts, args.batch_size)
    if not evaluation.answers:  # Another host has the results.
        return
    if answers_file:
        released.deliver(next((evaluation.folder / "answers" / run.variants[0].name).glob("*.jsonl")), answers_file)
    if evaluation.measured:
        print(evaluation)
    remark(f"results are in {answers_file or evaluation.folder}")
