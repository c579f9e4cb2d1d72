"""What a task knows about other people's answers files. `answered.line_up` is the one caller."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from damro_jax.support.errors import DamroError
from damro_jax.tasks.base import Option, Question, Splits, Task
from damro_jax.tasks.matching import Pairs, pair_by_content
from damro_jax.tasks.replies import AnswerSet, Reply


@dataclass(eq=False)
class Block:
    """The replies to one split."""

    name: str
    path: Path
    replies: list[Reply]


class Reader:
    """Made for one reading, from the command's options by name. This one reads rows that carry their questions."""

    answers_help = "a file of rows that carry their questions and labels, or a folder of such files"
    questions_help = "a file for each split; needed unless the rows carry labels"
    findings_option: ClassVar[Option | None] = None
    """The option of `damro score` that writes `Task.findings` to a file."""
    own_options: ClassVar[tuple[Option, ...]] = ()
    """Ways to score finished answers that `evaluate` does not offer."""
    implied_by: ClassVar[tuple[str, ...]] = ()
    """Options that point to this task when the files do not."""

    def __init__(self, kind: type[Task], options: Mapping[str, Any]) -> None:
        self.kind, self.options = kind, options
        self.notes: list[str] = []
        """What the user should know about how the files were read."""

    @classmethod
    def recognises(cls, answers: AnswerSet) -> bool:
        """Whether these are plainly answers to this task."""
        return False

    @classmethod
    def run_files(cls, splits: Sequence[str]) -> list[str]:
        """The answers files of one method in one of our runs."""
        return [f"{split}.jsonl" for split in splits]

    @cached_property
    def given(self) -> Splits:
        """What --questions names; empty without it."""
        return self.read_questions(self.options["questions"]) if self.options.get("questions") else {}

    def read_questions(self, names: Sequence[str]) -> Splits:
        raise DamroError(f"--questions does not go with answers to {self.kind.name}")

    def blocks(self, answers: AnswerSet, splits: Splits) -> list[Block]:
        """`splits` is empty where the questions are still to be taken from these rows."""
        return [Block(file.stem, file, answers.replies(file)) for file in answers.files]

    def carried(self, block: Block) -> list[Question] | None:
        """The question of each reply, if the rows say enough to be scored without --questions."""
        return [
            reply.question._replace(label=reply.record.optional_text("label"), extra=reply.record.original)
            for reply in block.replies
        ]

    def assign(self, splits: Splits, blocks: Sequence[Block]) -> dict[str, Block]:
        """The block that answers each split. Splits that none answers are left out."""
        if len(blocks) == 1 and (len(splits) == 1 or self.given):
            return dict.fromkeys(splits, blocks[0])
        if found := {block.name: block for block in blocks if block.name in splits}:
            return found
        raise cannot_assign(splits, blocks)

    def pair(self, questions: Sequence[Question], block: Block) -> Pairs:
        return pair_by_content(questions, block.replies)

    def scorable(self, questions: Sequence[Question], answered: list[int]) -> list[int]:
        """Of the places of the questions that have answers, those that can be scored without the others."""
        return answered

    def relabel(self, splits: Splits, kept: dict[str, list[int]]) -> tuple[Splits, dict[str, list[int]]]:
        """The questions under the labels to score by, and of the places in `kept`, those that still have one."""
        return splits, kept

    def task(self, splits: Splits, replies: Sequence[Mapping[str, list[Reply]]], sets: Sequence[AnswerSet]) -> Task:
        """`replies` has, for each set and split, one for each question."""
        return self.kind(splits)

    def setting(self, name: str, sets: Sequence[AnswerSet], default: str) -> str:
        """How to score: as the option says, or else as the first run was scored."""
        recorded = [answers.run_scoring[name] for answers in sets if name in answers.run_scoring]
        chosen = self.options.get(name) or next(iter(recorded), default)
        for other in sorted(set(recorded) - {chosen}):
            self.notes.append(f"A run was scored with --{name} {other}; here both sides are scored with {chosen}.")
        return chosen


def cannot_assign(splits: Splits, blocks: Sequence[Block]) -> DamroError:
    return DamroError(
        f"{blocks[0].path}: cannot tell which of {', '.join(block.name for block in blocks)} answers which of "
        f"{', '.join(splits)}; name one file of answers and one of questions, or give them the same stem"
    )
