"""Score an answers file from any tool. This never imports JAX."""

import json
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from damro_jax.cli import Parser, run
from damro_jax.cli.data_options import add_answer_key_option, add_parser_option, add_truth_options
from damro_jax.files import as_path, json_lines, refuse_to_replace, write_file
from damro_jax.progress import remark

if TYPE_CHECKING:
    from damro_jax.tasks.base import Answers, Task


def make_parser() -> Parser:
    parser = Parser(prog="damro score", description="Score an answers file from any tool.")
    commands = parser.add_subparsers(dest="task", required=True, metavar="TASK")
    pope = commands.add_parser("pope", help="accuracy, precision, recall and F1")
    pope.add_argument("--answers", required=True, metavar="FILE", help="JSON lines or an array")
    pope.add_argument("--questions", required=True, metavar="FILE", help="each must have one answer")
    add_parser_option(pope)
    chair = commands.add_parser("chair", help="hallucinated objects in captions")
    chair.add_argument("--answers", required=True, metavar="FILE", help="rows of `image_id` and `caption`")
    chair.add_argument("--questions", metavar="FILE", help="a list of images, each of which must have one caption")
    chair.add_argument("--per-caption", metavar="FILE", help="write each caption's hallucinated words, as JSON lines")
    add_truth_options(chair)
    mme = commands.add_parser("mme", help="a score for each task, and their total")
    mme.add_argument(
        "--answers", required=True, metavar="PATH", help="an answers file, or official result files' folder"
    )
    for command in (pope, chair, mme):
        add_answer_key_option(command)
        command.add_argument("--json", action="store_true", help="print one object of metrics")
    return parser


def write_findings(task: Any, answers: "Answers", args: Namespace) -> None:
    path = as_path(args.per_caption)
    refuse_to_replace(path, [args.answers, args.questions, args.objects, args.synonyms])
    pairs = zip(task.questions, *answers.values(), strict=True)
    write_file(path, json_lines({"image_id": q.id, "caption": a.text} | task.findings(q, a) for q, a in pairs))


def read(args: Namespace) -> tuple["Task", "Answers"]:
    from damro_jax.tasks import answered, mme

    path = as_path(args.answers)
    if args.task == "pope":
        return answered.read_pope(path, args.questions, args.parser, args.answer_key)
    if args.task == "mme":
        return mme.read_results(path, args.answer_key)
    task, answers = answered.read_chair(path, args.questions, args.answer_key)
    task.score_against(args.annotations, args.objects, args.synonyms, args.lemmatizer)
    if args.per_caption:
        write_findings(task, answers, args)
    return task, answers


def main(argv: Sequence[str]) -> None:
    args = make_parser().parse_args(argv)

    from damro_jax.analysis.scoring import mark, plain_values, score, scores_table

    task, answers = read(args)
    marks = mark(task, answers)
    if not args.json:
        print(scores_table(score(task, {"": marks})[""], answers))
        return
    for caveat in task.caveats(answers):
        remark(caveat)
    values = plain_values(task, marks)
    by_task = {split: metrics["score"] for split, metrics in values.items()} if args.task == "mme" else None
    print(json.dumps(by_task or values[task.overall_name]))


if __name__ == "__main__":
    run(main)
