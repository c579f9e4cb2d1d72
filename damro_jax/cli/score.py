"""Score an answers file from any tool."""

import json
from argparse import Namespace
from collections.abc import Sequence

from damro_jax.cli import Parser
from damro_jax.cli.run_options import add_answer_key_option, add_task_options, named_paths
from damro_jax.reports.board_tables import board_tables
from damro_jax.reports.findings import findings, with_findings
from damro_jax.reports.saved import read_board
from damro_jax.reports.scoreboard import SAMPLED
from damro_jax.reports.sides import run_sides
from damro_jax.reports.tables import scores_table
from damro_jax.runs.folder import RECORD
from damro_jax.scoring.scores import count, score
from damro_jax.support.errors import DamroError
from damro_jax.support.files import as_path, json_lines, refuse_to_replace, write_file
from damro_jax.support.progress import remark
from damro_jax.tasks.answered import line_up
from damro_jax.tasks.base import Option
from damro_jax.tasks.registry import BENCHMARKS, Benchmark, benchmark_named, reader_for
from damro_jax.tasks.replies import AnswerSet


def input_options(benchmark: Benchmark) -> list[Option]:
    questions = Option("questions", "PATH", benchmark.reader.questions_help, many=True)
    return [questions, *(option for option in benchmark.task.options if option.scoring), *benchmark.reader.own_options]


def make_parser() -> Parser:
    parser = Parser(prog="damro score", description=__doc__)
    commands = parser.add_subparsers(dest="task", required=True, metavar="TASK", help="see `TASK --help`")
    for benchmark in (each for each in BENCHMARKS if each.task.columns):
        command = commands.add_parser(benchmark.task.name, help=benchmark.task.about)
        command.add_argument(
            "--answers", required=True, metavar="PATH", help=f"{benchmark.reader.answers_help}; or a run"
        )
        add_task_options(command, filter(None, [*input_options(benchmark), benchmark.reader.findings_option]))
        add_answer_key_option(command)
        command.add_argument("--json", action="store_true", help="print one object of metrics")
    return parser


def score_run(args: Namespace) -> None:
    """Every method in a run's folder, which stays as it is."""
    sides, findings_option = run_sides(as_path(args.answers)), benchmark_named(args.task).reader.findings_option
    if sides[0].answers.run_task != args.task:
        raise DamroError(f"{args.answers}: is a run of {sides[0].answers.run_task}, not of {args.task}")
    if findings_option and getattr(args, findings_option.name):
        raise DamroError(f"{args.answers}: is a run, whose answers files hold their findings already")
    board, notes = read_board(sides, vars(args))
    if args.json:
        task = board.task
        scores = {name: found.values() for name, found in board.measured[SAMPLED].items()}
        print(json.dumps({name: task.summary(found, by_split=len(task.splits) > 1) for name, found in scores.items()}))
    else:
        print(with_findings(findings(board, {}), board_tables(board)))
    for note in notes:
        remark(note)


def main(argv: Sequence[str]) -> None:
    args = make_parser().parse_args(argv)
    if (as_path(args.answers) / RECORD).is_file():
        score_run(args)
        return
    given = AnswerSet(as_path(args.answers), args.answer_key)
    reader = reader_for([given], vars(args), args.task)
    if wanted := reader.findings_option and getattr(args, reader.findings_option.name):
        named = named_paths(args, input_options(benchmark_named(args.task)))
        refuse_to_replace(as_path(wanted), [*given.files, *named])
    answered = line_up(reader, [given])
    task, (answers,) = answered.task, answered.answers
    if wanted:
        write_file(as_path(wanted), json_lines(task.findings(*pair) for pair in task.pairs(answers)))
    scores = score(task, {"": count(task, answers)})[""]
    notes = [*task.caveats(answers), *answered.gaps, *answered.notes, *task.warnings(answers)]
    if not args.json:
        print(scores_table(scores, notes))
        return
    for note in notes:
        remark(note)
    print(json.dumps(task.summary(scores.values(), by_split=len(answered.asked) > 1)))
