"""Open questions with no score of their own: QA90 (Liu et al., 2023), for the judge, and a user's own prompts."""

from dataclasses import dataclass

from damro_jax.inputs.messages import last_question, read_messages
from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName
from damro_jax.support.progress import remark
from damro_jax.tasks import downloads
from damro_jax.tasks.base import IMAGES, Chat, Option, Question, Task
from damro_jax.tasks.questions import QuestionFiles, by_id, question_files, read_splits
from damro_jax.tasks.reader import Block, Reader
from damro_jax.tasks.records import Record

PROMPT_KEYS = ("prompt", "text", "question", "instruction")


@dataclass
class Qa90(Task):
    name = "qa90"
    title = "QA90"
    about = "the 90 open questions that `damro judge` rates"
    options = Option("questions", "FILE", "rows of `id`, `image` and `instruction` (default: fetch them)", True), IMAGES
    id_key = "id"


@dataclass
class Custom(Task):
    name = "custom"
    title = "Prompts"
    about = "your own images and prompts"
    options = Option("questions", "FILE", "JSON lines of `image` and `prompt`, or of `messages`", many=True), IMAGES
    # As in `generate`, so that both give the same answer.
    defaults_for = "caption"


class OpenReader(Reader):
    def carried(self, block: Block) -> list[Question]:
        return [reply.question._replace(label="") for reply in block.replies]


def references_note(row: Record) -> str:
    """What to add to the name of a file that begins with this row."""
    is_reference = row.key("instruction") and row.key("type") and not row.key("model_id", "prompt")
    return ", which looks like QA90's reference answers" if is_reference else ""


def load_qa90(questions: QuestionFiles | None = None, images: PathName | None = None) -> Qa90:
    """An image's three questions share an id. A row's own `output` is a reference answer, and is left behind."""

    def convert(record: Record) -> Question:
        extra = {"type": record.fields["type"]} if record.key("type") else None
        return Question(record.where, record.id("id"), record.text("image"), record.text("instruction"), extra=extra)

    files = question_files(questions, downloads.QA90_QUESTIONS)
    return Qa90(*read_splits(files, convert, images, unique=lambda asked: (by_id(asked), asked.image, asked.text)))


def read_chat(record: Record) -> Chat:
    try:
        if other := record.key("image", *PROMPT_KEYS):
            raise DamroError(f"'messages' holds the pictures and the prompt, so rename or remove {other!r}")
        images, turns = read_messages(record.value("messages"))
        if not all(isinstance(image, str) and image.strip() for image in images):
            raise DamroError("each picture in 'messages' must be the name of a file")
    except DamroError as error:
        raise DamroError(f"{record.where}: {error}") from None
    return Chat(turns, tuple(image.strip() for image in images))


def load_custom(
    questions: QuestionFiles | None = None, images: PathName | None = None, *, first_release: bool = False
) -> Custom:
    """Rows of `image` and `prompt`, or of `messages`, with an optional id. Other keys are handed on to the answers."""

    def convert(record: Record) -> Question:
        if chat := read_chat(record) if record.key("messages") and not first_release else None:
            image, prompt = ", ".join(chat.images), last_question(chat.turns)
        else:
            image, prompt = record.text("image"), record.text(*PROMPT_KEYS, strip=False)
        used = ("image", "question_id", record.key(*PROMPT_KEYS))
        extra = {key: value for key, value in record.original.items() if key.strip().lower() not in used}
        return Question(record.where, record.id("question_id", "id"), image, prompt, extra=extra, chat=chat)

    if not questions:
        raise DamroError("custom needs --questions FILE, with an `image` and a `prompt` on each line")
    splits, files = read_splits(question_files(questions), convert, images)
    if first_release and any(q.text != q.text.strip() for asked in splits.values() for q in asked):
        remark("version 0.1.0 began this run, and stripped the spaces around its prompts; so it goes on without them")
        splits = {split: [q._replace(text=q.text.strip()) for q in asked] for split, asked in splits.items()}
    return Custom(splits, files)
