"""An answers file from any tool, as a task and its answers."""

from pathlib import Path

from damro_jax.files import PathName
from damro_jax.tasks.base import Answers
from damro_jax.tasks.chair import Chair, by_image, read_captions, read_image_lists
from damro_jax.tasks.pope import Pope, load_pope
from damro_jax.tasks.replies import match, read_replies


def read_pope(path: Path, questions: PathName, parser: str, answer_key: str | None = None) -> tuple[Pope, Answers]:
    task = load_pope(questions, parser=parser, locate=False)
    return task, {split: match(asked, read_replies(path, answer_key), path) for split, asked in task.splits.items()}


def read_chair(path: Path, listed: PathName | None = None, answer_key: str | None = None) -> tuple[Chair, Answers]:
    """With a list of images, each must have exactly one caption."""
    replies = read_captions(path, answer_key)
    if not listed:
        return Chair({"captions": [r.question for r in replies]}), {"captions": [reply.answer for reply in replies]}
    task = read_image_lists(listed, locate=False)
    return task, {split: match(asked, replies, path, by_image) for split, asked in task.splits.items()}
