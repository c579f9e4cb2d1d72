"""Score an answers file from any tool."""

import json
from collections.abc import Sequence

from damro_jax.cli import Parser
from damro_jax.cli.run_options import add_answer_key_option, add_task_options, named_paths
from damro_jax.reports.tables import scores_table
from damro_jax.scoring.scores import count, plain_values, score
from damro_jax.support.files import as_path, json_lines, refuse_to_replace, write_file
from damro_jax.support.progress import remark
from damro_jax.tasks.answered import line_up
from damro_jax.tasks.base import Option
from damro_jax.tasks.registry import BENCHMARKS, Benchmark, benchmark_named, reader_for
from damro_jax.tasks.replies import AnswerSet


def input_options(benchmark: Benchmark) -> list[Option]:
    questions = Option("questions", "PATH", benchmark.reader.questions_help, many=True)
    return [questions, *(option for option in benchmark.task.options if option.scoring)]


def make_parser() -> Parser:
    parser = Parser(prog="damro score", description=__doc__)
    commands = parser.add_subparsers(dest="task", required=True, metavar="TASK", help="see `TASK --help`")
    for benchmark in (each for each in BENCHMARKS if each.task.columns):
        command = commands.add_parser(benchmark.task.name, help=benchmark.task.about)
        command.add_argument("--answers", required=True, metavar="PATH", help=benchmark.reader.answers_help)
        add_task_options(command, filter(None, [*input_options(benchmark), benchmark.reader.findings_option]))
        add_answer_key_option(command)
        command.add_argument("--json", action="store_true", help="print one object of metrics")
    return parser


def main(argv: Sequence[str]) -> None:
    args = make_parser().parse_args(argv)
    given = AnswerSet(as_path(args.answers), args.answer_key)
    reader = reader_for([given], vars(args), args.task)
    if findings := reader.findings_option and getattr(args, reader.findings_option.name):
        named = named_paths(args, input_options(benchmark_named(args.task)))
        refuse_to_replace(as_path(findings), [*given.files, *named])
    answered = line_up(reader, [given])
    task, (answers,) = answered.task, answered.answers
    if findings:
        write_file(as_path(findings), json_lines(task.findings(*pair) for pair in task.pairs(answers)))
    counts = count(task, answers)
    notes = [*task.caveats(answers), *answered.gaps, *answered.notes, *task.warnings(answers)]
    if not args.json:
        print(scores_table(score(task, {"": counts})[""], notes))
        return
    for note in notes:
        remark(note)
    print(json.dumps(task.summary(plain_values(task, counts), by_split=len(answered.asked) > 1)))
