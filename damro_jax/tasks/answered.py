"""The one way from answers files, ours or any tool's, to a task and an answer to each of its questions."""

from collections.abc import Sequence
from typing import NamedTuple

from damro_jax.support.errors import DamroError
from damro_jax.tasks.base import Answers, Question, Splits, Task
from damro_jax.tasks.reader import Block, Reader
from damro_jax.tasks.records import Problems, quoted
from damro_jax.tasks.replies import AnswerSet, Reply


class Answered(NamedTuple):
    task: Task
    """With the questions that every set answers."""
    answers: list[Answers]
    """For each set."""
    samples: list[Reply]
    """One row of each set, which tells of the prompt and the model."""
    asked: list[str]
    """Every split, whether or not it could be scored."""
    gaps: list[str]
    """Which questions and answers were left out."""
    notes: list[str]


class _Matched(NamedTuple):
    """One set of answers, laid against the questions."""

    answers: AnswerSet
    blocks: list[Block]
    assigned: dict[str, Block]
    replies: dict[str, Sequence[Reply | None]]


def line_up(reader: Reader, sets: Sequence[AnswerSet]) -> Answered:
    """Splits that --questions names are scored whole or not at all. Without it, what the sets share is scored."""
    splits, own = (reader.given, None) if reader.given else _carried_questions(reader, sets)
    matched = [own if own and own.answers is answers else _match(reader, splits, answers, own) for answers in sets]
    kept, gaps = _whole_splits(splits, matched) if reader.given else _shared_questions(reader, splits, matched)
    splits, kept = reader.relabel(splits, kept)
    questions = {split: [splits[split][place] for place in places] for split, places in kept.items()}
    replies = [
        {split: [reply for place in places if (reply := side.replies[split][place])] for split, places in kept.items()}
        for side in matched
    ]
    task = reader.task(questions, replies, sets)
    answers = [{split: [reply.answer for reply in rows] for split, rows in side.items()} for side in replies]
    samples = [next(iter(side.values()))[0] for side in replies]
    return Answered(task, answers, samples, list(splits), gaps, list(dict.fromkeys(reader.notes)))


def _carried_questions(reader: Reader, sets: Sequence[AnswerSet]) -> tuple[Splits, _Matched]:
    """From a run if there is one, or else from the first set whose rows hold their questions."""
    for answers in sorted(sets, key=lambda answers: not answers.run_task):
        blocks = reader.blocks(answers, {})
        if len({block.name for block in blocks}) < len(blocks):
            raise DamroError(f"{answers.path}: holds two sets of answers of the same name; name one file")
        splits = {block.name: questions for block in blocks if (questions := reader.carried(block))}
        if len(splits) == len(blocks):
            return splits, _in_place(answers, blocks)
    raise DamroError(f"{sets[0].path}: has no 'gt_answer' or 'label'; name the questions with --questions")


def _in_place(answers: AnswerSet, blocks: list[Block]) -> _Matched:
    """For rows that stand in the order of the questions."""
    return _Matched(answers, blocks, {each.name: each for each in blocks}, {each.name: each.replies for each in blocks})


def _asked(blocks: Sequence[Block]) -> list[tuple[str, list[Question]]]:
    return [(block.name, [reply.question for reply in block.replies]) for block in blocks]


def _match(reader: Reader, splits: Splits, answers: AnswerSet, own: _Matched | None) -> _Matched:
    blocks, problems = reader.blocks(answers, splits), Problems()
    if own and answers.run_task and _asked(blocks) == _asked(own.blocks):
        return _in_place(answers, blocks)
    assigned = reader.assign(splits, blocks)
    pairs = {split: reader.pair(splits[split], block) for split, block in assigned.items()}
    for found in pairs.values():
        problems.found += found.conflicts
    problems.check()
    return _Matched(answers, blocks, assigned, {split: found.replies for split, found in pairs.items()})


def _whole_splits(splits: Splits, matched: Sequence[_Matched]) -> tuple[dict[str, list[int]], list[str]]:
    """The places of the questions to score, by split, and what is left out."""
    problems, broken = Problems(), set()
    for side in matched:
        for split, replies in side.replies.items():
            if missing := [question for question, reply in zip(splits[split], replies, strict=True) if not reply]:
                broken.add(split)
                place = f"{side.assigned[split].path}{f', for {split}' if len(splits) > 1 else ''}"
                problems.add(f"{place}: {len(missing)} of {len(replies)} questions have no answer: {_named(missing)}")
        if unanswered := [split for split in splits if split not in side.replies]:
            broken.update(unanswered)
            problems.add(f"{side.answers.path}: has no answers to {', '.join(unanswered)}")
    kept = {split: list(range(len(asked))) for split, asked in splits.items() if split not in broken}
    if not kept:
        problems.check()
    gaps = [f"Not scored: {problem}." for problem in problems.found]
    if gaps:
        gaps.append(f"The scores cover only {', '.join(kept)}.")
    for side in matched:
        rows = sum(len(block.replies) for block in side.blocks)
        if left_out := rows - len({id(reply) for split in kept for reply in side.replies[split]}):
            gaps.append(f"{left_out} of the {rows} answers in {side.answers.path} are left out.")
    return kept, gaps


def _named(questions: Sequence[Question]) -> str:
    if questions[0].id is None:
        return f"the first is {questions[0].where}"
    return f"ids {quoted([question.id for question in questions])}"


def _shared_questions(
    reader: Reader, splits: Splits, matched: Sequence[_Matched]
) -> tuple[dict[str, list[int]], list[str]]:
    """The places of the questions to score, by split, and what is left out."""
    common = [split for split in splits if all(split in side.replies for side in matched)]
    apart = [split for split in splits if split not in common]
    apart += [block.name for side in matched for block in side.blocks if block not in side.assigned.values()]
    gaps = [f"The data differ: only one side has {', '.join(apart)}."] if apart else []
    if not common:
        raise DamroError(f"the data differ: only one side has {', '.join(apart)}")
    kept = {}
    for split in common:
        places = [n for n in range(len(splits[split])) if all(side.replies[split][n] for side in matched)]
        kept[split] = places = reader.scorable(splits[split], places)
        if not places:
            raise DamroError(f"the data differ: the two sides have no question of {split} in common")
        sizes = [len(side.assigned[split].replies) for side in matched]
        if len(places) < max(sizes):
            counts = f"{sizes[0]} answers in A, {sizes[-1]} in B and {len(places)} in both"
            gaps.append(f"The data differ: {split} has {counts}.")
    return kept, gaps
