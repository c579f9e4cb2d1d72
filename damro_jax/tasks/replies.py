"""Reading any tool's answers file, and matching it to questions."""

import re
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from damro_jax.errors import DamroError
from damro_jax.tasks.base import Answer, Question
from damro_jax.tasks.coco import image_id
from damro_jax.tasks.questions import by_id, report_repeats
from damro_jax.tasks.records import Problems, Record, quoted, read_records

# As DAMRO, VCD and LLaVA, POPE, and CHAIR write them.
ANSWER_KEYS = ("output", "text", "answer", "caption")
PROMPT_KEYS = ("prompt", "question", "instruction")


class Reply(NamedTuple):
    question: Question
    """As much of it as the row gives."""
    answer: Answer
    record: Record
    key: str
    """Which of the record's keys holds the answer."""


def read_replies(
    path: Path, answer_key: str | None = None, id_keys: Sequence[str] = ("question_id", "id")
) -> list[Reply]:
    def convert(record: Record) -> Reply:
        key = answer_key.lower() if answer_key else _answer_key(record)
        asked = record.key(*PROMPT_KEYS, *(["text"] if key != "text" else []))
        prompt, image = (str(record.fields.get(name or "", "")).strip() for name in (asked, "image"))
        stop_reason = record.fields.get("stop_reason")
        answer = Answer(record.text(key, empty=True), stop_reason if isinstance(stop_reason, str) else None)
        return Reply(Question(record.where, record.id(*id_keys), image, prompt), answer, record, key)

    problems = Problems()
    replies = problems.each(convert, read_records(path, problems))
    problems.check()
    return replies


def _answer_key(record: Record) -> str:
    record.value(*ANSWER_KEYS)
    keys = [key for key in ANSWER_KEYS if key in record.fields]
    if len(keys) > 1 and "text" in keys and not record.key(*PROMPT_KEYS):
        keys.remove("text")  # A question's row with the answer added.
    if len(keys) > 1 and keys[0] != "output":
        raise DamroError(
            f"{record.where}: the answer could be {' or '.join(map(repr, keys))}; choose with --answer-key"
        )
    return keys[0]


def wording(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.lower()))


def match(
    questions: Sequence[Question], replies: Sequence[Reply], path: Path, key: Callable[[Question], Hashable] = by_id
) -> list[Answer]:
    """One answer for each question: by id, or by position where one side has no ids and the counts agree."""
    problems = Problems()
    if all(reply.question.id is None for reply in replies) or all(question.id is None for question in questions):
        if len(replies) != len(questions):
            raise DamroError(
                f"{path}: {len(replies)} answers for {len(questions)} questions, and no ids to match them by"
            )
        pairs = list(zip(questions, replies, strict=True))
    else:
        report_repeats([reply.question for reply in replies], key, problems)
        answered, asked = {key(reply.question): reply for reply in replies}, set(map(key, questions))
        if missing := [question.id for question in questions if key(question) not in answered]:
            problems.add(f"{path}: {len(missing)} of {len(questions)} questions have no answer: ids {quoted(missing)}")
        for question, *_ in replies:
            if key(question) not in asked:
                problems.add(f"{question.where}: no question has id {quoted(question.id)}")
        pairs = [(question, answered[key(question)]) for question in questions if key(question) in answered]
    if pairs and all(reply.answer.text.strip() == question.text for question, reply in pairs):
        raise DamroError(f"{path}: holds the questions, not answers to them")
    problems.each(_check_same_question, pairs)
    problems.check()
    return [reply.answer for _, reply in pairs]


def _check_same_question(pair: tuple[Question, Reply]) -> None:
    asked, (answered, *_) = pair
    # A tool may record its whole prompt, with the question inside.
    if answered.text and asked.text != answered.text and wording(asked.text) not in wording(answered.text):
        raise DamroError(
            f"{answered.where}: answers {quoted(answered.text)}, but {asked.where} asks {quoted(asked.text)}"
        )
    if answered.image and asked.image != answered.image and image_name(asked.image) != image_name(answered.image):
        raise DamroError(
            f"{answered.where}: is about {quoted(answered.image)}, but {asked.where} about {quoted(asked.image)}"
        )


def image_name(image: str) -> str:
    """Equal for one image under any folder, and under COCO's 2014 or 2017 name."""
    name = re.split(r"[/\\]", image)[-1].lower()
    return str(image_id(name)) if name.startswith("coco_") or "_" not in name else name
