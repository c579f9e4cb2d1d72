"""Score an answers file from any tool. This never imports JAX."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from damro_jax.cli import Parser
from damro_jax.cli.data_options import add_answer_key_option, add_parser_option, add_truth_options
from damro_jax.support.files import as_path, json_lines, refuse_to_replace, write_file
from damro_jax.support.progress import remark

if TYPE_CHECKING:
    from damro_jax.tasks.answered import Answered


def make_parser() -> Parser:
    parser = Parser(prog="damro score", description="Score an answers file from any tool.")
    commands = parser.add_subparsers(dest="task", required=True, metavar="TASK")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "PATH"}
    pope = commands.add_parser("pope", help="accuracy, precision, recall and F1")
    pope.add_argument("--answers", required=True, metavar="PATH", help="a file of one or more splits, or a folder")
    pope.add_argument("--questions", **several, help="a file for each split; needed unless the rows carry labels")
    add_parser_option(pope)
    chair = commands.add_parser("chair", help="hallucinated objects in captions")
    chair.add_argument("--answers", required=True, metavar="FILE", help="rows of `image_id` and `caption`")
    chair.add_argument("--questions", **several, help="a list of the images to score; each must have one caption")
    chair.add_argument("--per-caption", metavar="FILE", help="write each caption's hallucinated words, as JSON lines")
    add_truth_options(chair)
    mme = commands.add_parser("mme", help="a score for each task, and their total")
    mme.add_argument("--answers", required=True, metavar="PATH", help="a file, or a folder of official result files")
    mme.add_argument("--questions", **several, help="the data set or its question files, for rows without labels")
    for command in (pope, chair, mme):
        add_answer_key_option(command)
        command.add_argument("--json", action="store_true", help="print one object of metrics")
    return parser


def write_findings(answered: "Answered", path: Path) -> None:
    task, (answers,) = answered.task, answered.answers
    pairs = [pair for split, asked in task.splits.items() for pair in zip(asked, answers[split], strict=True)]
    write_file(path, json_lines({"image_id": q.id, "caption": a.text} | task.findings(q, a) for q, a in pairs))


def main(argv: Sequence[str]) -> None:
    args = make_parser().parse_args(argv)

    from damro_jax.scoring.scores import mark, plain_values, score, scores_table, table_notes
    from damro_jax.tasks.answered import line_up
    from damro_jax.tasks.catalog import reader_named
    from damro_jax.tasks.replies import AnswerSet

    given = AnswerSet(as_path(args.answers), args.answer_key)
    findings = as_path(args.per_caption) if getattr(args, "per_caption", None) else None
    if findings:
        refuse_to_replace(
            findings, [*given.files, *(args.questions or ()), args.annotations, args.objects, args.synonyms]
        )
    answered = line_up(reader_named(args.task)(vars(args)), [given])
    if findings:
        write_findings(answered, findings)
    task, (answers,) = answered.task, answered.answers
    marks, notes = mark(task, answers), [*answered.gaps, *answered.notes, *task.warnings(answers)]
    if not args.json:
        print(scores_table(score(task, {"": marks})[""], table_notes(task, answers) + notes))
        return
    for note in task.caveats(answers) + notes:
        remark(note)
    print(json.dumps(task.summary(plain_values(task, marks), by_split=len(answered.asked) > 1)))
