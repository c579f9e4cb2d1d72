"""Open questions with no score of their own: QA90 (Liu et al., 2023), for the judge, and a user's own prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName
from damro_jax.tasks import downloads
from damro_jax.tasks.base import Question, Splits, Task
from damro_jax.tasks.matching import Pairs, pair_by_content
from damro_jax.tasks.questions import Files, by_id, question_files, read_splits
from damro_jax.tasks.reader import Block, Reader
from damro_jax.tasks.records import Record
from damro_jax.tasks.replies import AnswerSet, Reply

PROMPT_KEYS = ("prompt", "text", "question", "instruction")


@dataclass
class Qa90(Task):
    name = "qa90"
    title = "QA90"
    id_key = "id"


@dataclass
class Custom(Task):
    name = "custom"
    title = "Prompts"
    # As in `generate`, so that both give the same answer.
    defaults_for = "caption"


class CustomReader(Reader):
    name = "custom"

    def carried(self, block: Block) -> list[Question]:
        return [reply.question._replace(label="") for reply in block.replies]

    def pair(self, questions: Sequence[Question], block: Block) -> Pairs:
        return pair_by_content(questions, block.replies)

    def task(self, splits: Splits, replies: Sequence[Mapping[str, list[Reply]]], sets: Sequence[AnswerSet]) -> Task:
        return Custom(splits)


class Qa90Reader(CustomReader):
    name = "qa90"


def load_qa90(questions: Files | None = None, images: PathName | None = None) -> Qa90:
    """An image's three questions share an id. A row's own `output` is a reference answer, and is left behind."""

    def convert(record: Record) -> Question:
        extra = {"type": record.fields["type"]} if record.key("type") else None
        return Question(record.where, record.id("id"), record.text("image"), record.text("instruction"), extra=extra)

    files = question_files(questions, downloads.QA90_QUESTIONS)
    return Qa90(*read_splits(files, convert, images, unique=lambda asked: (by_id(asked), asked.image, asked.text)))


def load_custom(questions: Files | None = None, images: PathName | None = None) -> Custom:
    """Rows of `image` and `prompt`, with an optional id. Other keys are handed on to the answers."""

    def convert(record: Record) -> Question:
        image, prompt = record.text("image"), record.text(*PROMPT_KEYS, strip=False)
        used = ("image", "question_id", record.key(*PROMPT_KEYS))
        extra = {key: value for key, value in record.original.items() if key.strip().lower() not in used}
        return Question(record.where, record.id("question_id", "id"), image, prompt, extra=extra)

    if not questions:
        raise DamroError("custom needs --questions FILE, with an `image` and a `prompt` on each line")
    return Custom(*read_splits(question_files(questions), convert, images))
