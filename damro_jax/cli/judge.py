"""Have a hosted model rate two sets of answers for accuracy and detailedness. The key is read from OPENAI_API_KEY."""

import json
from collections.abc import Sequence

from damro_jax.cli import Parser
from damro_jax.cli.run_options import add_sides_options, add_task_options
from damro_jax.support.errors import DamroError
from damro_jax.support.files import as_path, json_lines, refuse_to_replace, write_file
from damro_jax.tasks.base import IMAGES

MAX_WORKERS = 64


def make_parser() -> Parser:
    parser = Parser(prog="damro judge", description=__doc__)
    add_sides_options(parser)
    add_task_options(parser, [IMAGES])
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="the judge, as the endpoint names it; it must read pictures")
    add("--base-url", metavar="URL", help="an OpenAI-compatible endpoint (default: OPENAI_BASE_URL, or OpenAI's)")
    add("--template", metavar="FILE", help="instructions with {first}, {second} and {question}, or {} twice")
    add("--temperature", type=float, metavar="T", help="the judge's temperature (default: the endpoint's)")
    add("--workers", type=int, default=4, metavar="N", help="requests at once (default: %(default)s)")
    add("--retries", type=int, default=6, metavar="N", help="after a rate limit or an error (default: %(default)s)")
    add("--replies", metavar="FILE", help="write every reply with its marks, as JSON lines")
    add("--json", action="store_true", help="print one object")
    return parser


def main(argv: Sequence[str]) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    if not 1 <= args.workers <= MAX_WORKERS or args.retries < 0:
        parser.error(f"--workers must be from 1 to {MAX_WORKERS}, and --retries at least 0")

    from damro_jax.reports.judging import Judgement, read_cases, request_ratings
    from damro_jax.reports.sides import pair_sides
    from damro_jax.scoring.judge_client import Endpoint
    from damro_jax.scoring.judge_instructions import DEFAULT_TEMPLATE, read_template

    ((first,), (second,)), *others = pair_sides(args.a, args.b, args.method, folded=False)
    sides = first, second
    if others:
        raise DamroError("there are several pairs of methods to judge; choose one with --method")
    template = read_template(as_path(args.template)) if args.template else DEFAULT_TEMPLATE
    cases, notes = read_cases(sides, args.images, args.answer_key)
    if args.replies:
        pictures = [case.question.path for case in cases]
        inputs = [*sides[0].inputs, *sides[1].inputs, args.template, args.images, *pictures]
        refuse_to_replace(as_path(args.replies), inputs)
    endpoint = Endpoint(args.model, args.base_url, args.temperature, args.retries)
    judgement = Judgement(cases, request_ratings(cases, template, endpoint, args.workers))
    if args.replies:
        write_file(as_path(args.replies), json_lines(judgement.rows()))
    print(json.dumps(judgement.as_json() | {"notes": notes}) if args.json else judgement.table(notes))
