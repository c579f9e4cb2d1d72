"""Finished runs, scored again from their answers files. This needs neither the model, nor the data, nor JAX."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from damro_jax.reports.scoreboard import YES_BIAS, Scoreboard
from damro_jax.reports.sides import Side, answer_sets
from damro_jax.runs.variants import BASELINE, StoredVariant, stored_variants
from damro_jax.support.errors import DamroError
from damro_jax.support.files import json_lines, read_json, write_file
from damro_jax.tasks.answered import line_up
from damro_jax.tasks.base import Answers, Question, Task
from damro_jax.tasks.registry import reader_for

FIRST_TOKENS = "first_tokens.json"


def _key(question: Question) -> str:
    return f"{question.id} {question.text.strip()}"


def save_first_tokens(board: Scoreboard, folder: Path) -> None:
    """What the yes-bias control is computed from, and no answers file holds: `original`'s chances of yes and no."""
    if any(row.startswith(YES_BIAS) for row in board.rows):
        answers = board.answers[next(variant.name for variant in board.variants if variant.method == BASELINE)]
        chances = {
            split: {
                _key(question): [answer.yes, answer.no] for question, answer in zip(asked, answers[split], strict=True)
            }
            for split, asked in board.task.splits.items()
        }
        write_file(folder / FIRST_TOKENS, json_lines([chances]))


def _with_first_tokens(task: Task, answers: Answers, path: Path) -> Answers:
    chances, found = read_json(path), Answers()
    try:
        for split, asked in task.splits.items():
            pairs = zip(answers[split], (chances[split][_key(question)] for question in asked), strict=True)
            found[split] = [answer._replace(yes=yes, no=no) for answer, (yes, no) in pairs]
    except (KeyError, TypeError, ValueError):
        raise DamroError(f"{path}: does not go with the answers; run the run's command again to write it") from None
    return found


def read_board(sides: Sequence[Side], options: Mapping[str, Any]) -> tuple[Scoreboard, list[str]]:
    """From variants of one model on the same questions, in any number of folders. Also gives notes on the reading."""
    sets = answer_sets(sides, options.get("answer_key"))
    found = line_up(reader_for(sets, options, sets[0].run_task), sets)
    if not found.task.scored:
        raise DamroError(f"{sides[0].run_folder}: answers open questions, which have no score; see `damro judge`")
    variants: list[StoredVariant] = []
    answers, biased = {}, set()
    for side, given in zip(sides, found.answers, strict=True):
        (variant,) = stored_variants({side.method: side.decoding})
        # Two folders may hold the same name.
        variants.append(variant._replace(name=str(side.path)) if variant.name in answers else variant)
        first_tokens = side.run_folder / FIRST_TOKENS
        if (
            variant.method == BASELINE
            and first_tokens not in biased
            and first_tokens.is_file()
            and not options.get("questions")
        ):
            given = _with_first_tokens(found.task, given, first_tokens)
            biased.add(first_tokens)
        answers[variants[-1].name] = given
    controls = any(side.run and side.run.get("controls") for side in sides)
    return Scoreboard(found.task, variants, answers, controls=controls), [*found.gaps, *found.notes]
