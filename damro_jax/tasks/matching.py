"""Finding the reply to each question: by id, by position, or by what is asked about which picture."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from pathlib import PurePosixPath
from typing import NamedTuple

from damro_jax.support.errors import DamroError
from damro_jax.tasks.base import Question
from damro_jax.tasks.coco import coco_number, image_id
from damro_jax.tasks.questions import by_id, report_missing_ids, report_repeats
from damro_jax.tasks.records import Problems, quoted
from damro_jax.tasks.replies import Reply

# Copies of POPE differ in these.
RESPELLINGS = {"imange": "image", "an": "a", "\uff1f": "?"}


class Pairs(NamedTuple):
    replies: list[Reply | None]
    """For each question."""
    conflicts: Sequence[str] = ()
    """What shows that these are not the answers to these questions."""

    @property
    def answered(self) -> int:
        return sum(reply is not None for reply in self.replies)


@lru_cache(maxsize=4096)
def wording(text: str) -> str:
    """Words and question marks, each between spaces, so that `in` finds only whole words."""
    words = re.findall(r"\w+|[?\uff1f]", text.lower())
    return f" {' '.join(RESPELLINGS.get(word, word) for word in words)} "


def same_question(asked: str, answered: str) -> bool:
    """Either may be a whole prompt, with the question inside."""
    first, second = wording(asked), wording(answered)
    return first in second or ("?" in second and second in first) or first.rstrip("? ") == second.rstrip("? ")


def _picture_path(image: str) -> PurePosixPath:
    return PurePosixPath(image.replace("\\", "/"))


def same_image(first: str, second: str) -> bool:
    """One name may leave out the other's leading folders or its ending. A COCO photograph goes by its number."""
    if first == second:
        return True
    one, other = (_picture_path(name.lower()) for name in (first, second))
    if coco_number(first) is not None or coco_number(second) is not None:
        return image_id(one.name) == image_id(other.name)
    same_name = one.name == other.name or one.stem == other.name or one.name == other.stem
    folders = zip(reversed(one.parent.parts), reversed(other.parent.parts), strict=False)
    return same_name and all(mine == theirs for mine, theirs in folders)


def pair_by_id(questions: Sequence[Question], replies: Sequence[Reply]) -> Pairs:
    """Or by position, where one side has no ids. Any text and image that a reply names must be its question's."""
    problems = Problems()
    asked, answered = _ids(questions, replies)
    if not asked:
        file = replies[0].question.where.rpartition(":")[0]
        problems.add(f"{file}: {len(replies)} answers for {len(questions)} questions, and no ids to match them by")
        return Pairs([None] * len(questions), problems.found)
    paired: list[Reply | None] = list(replies)
    if asked != answered:
        check_ids([reply.question for reply in replies], problems)
        paired = list(map(dict(zip(answered, replies, strict=True)).get, asked))
    for question, reply in zip(questions, paired, strict=True):
        if reply and (found := conflict(question, reply.question)):
            problems.add(found)
    return Pairs(paired, problems.found)


def check_ids(questions: Sequence[Question], problems: Problems) -> None:
    report_repeats(questions, by_id, problems)
    report_missing_ids(questions, problems)


def _ids(questions: Sequence[Question], replies: Sequence[Reply]) -> tuple[list[Hashable], list[Hashable]]:
    """A side that has none is numbered from 1, as POPE is. Both are empty where nothing could confirm that."""
    asked, answered = [by_id(question) for question in questions], [by_id(reply.question) for reply in replies]
    if any(asked) and any(answered):
        return asked, answered
    numbers: list[Hashable] = [str(number) for number in range(1, 1 + max(len(asked), len(answered)))]
    if len(asked) == len(answered):
        return numbers, answered if set(answered) == set(numbers) else numbers
    if all(reply.question.text for reply in replies):
        return asked if any(asked) else numbers[: len(asked)], answered if any(answered) else numbers[: len(answered)]
    return [], []


def conflict(asked: Question, answered: Question) -> str | None:
    if asked.text and answered.text and not same_question(asked.text, answered.text):
        return f"{answered.where}: answers {quoted(answered.text)}, but {asked.where} asks {quoted(asked.text)}"
    if asked.image and answered.image and not same_image(asked.image, answered.image):
        return f"{answered.where}: is about {quoted(answered.image)}, but {asked.where} about {quoted(asked.image)}"
    return None


def pair_by_keys(
    questions: Sequence[Question], replies: Sequence[Reply], *keys: Callable[[Question], Hashable]
) -> Pairs:
    """Each key in turn pairs what is still left. A question that is asked again takes the next reply to it."""
    paired: list[Reply | None] = [None] * len(questions)
    unused = list(replies)
    for key in keys:
        waiting: dict[Hashable, deque[Reply]] = defaultdict(deque)
        for reply in unused:
            waiting[key(reply.question)].append(reply)
        for place, question in enumerate(questions):
            if paired[place] is None and (queue := waiting.get(key(question))):
                paired[place] = queue.popleft()
        unused = [reply for queue in waiting.values() for reply in queue]
    return Pairs(paired)


def pair_by_content(questions: Sequence[Question], replies: Sequence[Reply]) -> Pairs:
    """By picture and prompt, however the rows are numbered. Rows that give too little of those go by id."""
    sides = questions, [reply.question for reply in replies]
    rows = [row for side in sides for row in side]
    with_texts = all(row.text for row in rows)
    one_per_image = all(len({row.image for row in side}) == len(side) for side in sides)
    if not (all(row.image for row in rows) and (with_texts or one_per_image)):
        return pair_by_id(questions, replies)
    aliases = _image_aliases(*sides)

    def exactly(row: Question) -> Hashable:
        return aliases.get(row.image, row.image), row.text if with_texts else ""

    def loosely(row: Question) -> Hashable:
        return aliases.get(row.image, row.image), wording(row.text).rstrip("? ") if with_texts else ""

    return pair_by_keys(questions, replies, lambda row: (exactly(row), by_id(row)), exactly, loosely)


def _image_aliases(asked: Sequence[Question], answered: Sequence[Question]) -> dict[str, str]:
    """The questions' name for each picture that the replies name in another way."""

    def bare_name(image: str) -> Hashable:
        return image_id(_picture_path(image.lower()).stem)

    ours, theirs = {row.image for row in asked}, {row.image: row.where for row in answered}
    unmatched = defaultdict(list)
    for image in sorted(ours - theirs.keys()):
        unmatched[bare_name(image)].append(image)
    aliases: dict[str, str] = {}
    claimed: dict[str, str] = {}
    for image in sorted(theirs.keys() - ours):
        fitting = [other for other in unmatched[bare_name(image)] if same_image(image, other)]
        if len(fitting) > 1:
            raise DamroError(f"{theirs[image]}: {quoted(image)} could be any of {quoted(fitting)}; name its folder")
        for other in fitting:
            if claimed.setdefault(other, image) != image:
                both = quoted([claimed[other], image])
                raise DamroError(f"{theirs[image]}: the other side's {quoted(other)} could be any of {both}")
            aliases[image] = other
    return aliases
