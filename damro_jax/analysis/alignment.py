"""Two sets of answers, lined up question by question."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from damro_jax.analysis.sides import Side
from damro_jax.errors import DamroError
from damro_jax.tasks.base import Answer, Answers, Question, Splits, Task
from damro_jax.tasks.chair import Chair, by_image, read_captions
from damro_jax.tasks.mentions import Lexicon
from damro_jax.tasks.mme import Mme, read_results
from damro_jax.tasks.pope import Pope, load_pope
from damro_jax.tasks.prompts import Custom
from damro_jax.tasks.published import POPE_SPLITS
from damro_jax.tasks.questions import by_id, report_repeats
from damro_jax.tasks.records import Problems, read_records
from damro_jax.tasks.replies import Reply, image_name, match, read_replies, wording

Answered = Sequence[tuple[Question, Answer]]


def by_content(question: Question) -> Hashable:
    return image_name(question.image), wording(question.text), question.label


def task_of(side: Side) -> str:
    if side.run:
        return side.run["settings"]["task"]
    if any(file.suffix.lower() == ".txt" for file in side.files):
        return "mme"
    problems = Problems()
    records = read_records(side.files[0], problems)
    problems.check()
    first = records[0]
    if first.key("category") and first.key("gt_answer"):
        return "mme"
    if first.key("caption") or (first.key("image_id") and not first.key("question_id", "question")):
        return "chair"
    return "qa90" if first.key("id") and not first.key("question_id", "label") else "pope"


@dataclass
class Alignment:
    """The questions that both sides answer."""

    sides: tuple[Side, Side]
    answer_key: str | None = None
    splits: Splits = field(default_factory=dict)
    answers: tuple[Answers, Answers] = field(default_factory=lambda: ({}, {}))
    samples: tuple[list[Reply], list[Reply]] = field(default_factory=lambda: ([], []))
    """The first row of each file, which tells of the prompt and the model."""
    caveats: list[str] = field(default_factory=list)

    def as_pope(self, questions: Sequence[str] | None, parser: str) -> Task:
        given = load_pope(questions, parser=parser, locate=False).splits if questions else {}
        for split, files in self._paired_files().items():
            replies = self._read(files, read_replies)
            if given:
                asked = given[_counterpart(split, list(given), alone=len(given) == 1) or _no_questions(files[0])]
            else:
                labelled = [_labelled(rows) for rows in replies if _has_labels(rows)]
                if not labelled:
                    raise DamroError(f"{files[0]}: carries no labels; name the questions with --questions")
                if len(labelled) == 2 and {by_content(q) for q, _ in labelled[0]} & {
                    by_content(q) for q, _ in labelled[1]
                }:
                    self._add(split, labelled[0], labelled[1], by_content)
                    continue
                asked = [question for question, _ in labelled[0]]
            self.splits[split] = asked
            for answers, rows, file in zip(self.answers, replies, files, strict=True):
                answers[split] = match(asked, rows, file)
        return Pope(self.splits, parser=parser)

    def as_chair(self, **truth: Any) -> Task:
        """Our own rows carry their true objects, which serve where no annotations are named."""
        known: dict[Any, list[str]] = {}
        for split, files in self._paired_files().items():
            first, second = self._read(files, read_captions)
            self._add(split, [row[:2] for row in first], [row[:2] for row in second], by_image)
            known |= {
                row.question.id: row.record.fields["true_objects"]
                for row in first + second
                if row.record.key("true_objects")
            }
        task = Chair(self.splits)
        if truth.get("annotations") or truth.get("objects") or any(q.id not in known for q in task.questions):
            task.score_against(**truth)
        else:
            task.lexicon = Lexicon(truth.get("synonyms"), truth.get("lemmatizer", "plurals"))
            task.truth = {question.id: frozenset(known[question.id]) for question in task.questions}
        return task

    def as_mme(self) -> Task:
        def place(question: Question) -> Hashable:
            return PurePosixPath(question.image).stem, question.label

        (first, first_answers), (second, second_answers) = (read_results(s.path, self.answer_key) for s in self.sides)
        if apart := [task for task in first.splits | second.splits if task not in first.splits.keys() & second.splits]:
            self.caveats.append(f"The data differ: only one side has {', '.join(apart)}.")
        for task in filter(second.splits.__contains__, first.splits):
            left = list(zip(first.splits[task], first_answers[task], strict=True))
            right = list(zip(second.splits[task], second_answers[task], strict=True))
            self._add(task, left, right, place)
            if set(Counter(question.image for question in self.splits[task]).values()) != {2}:
                raise DamroError(f"the data differ: the two sides label some questions of {task} differently")
            if {wording(q.text) for q in self.splits[task]} - {wording(q.text) for q, _ in right}:
                self.caveats.append(f"The prompts differ: some questions of {task} are worded differently.")
        if not self.splits:
            raise DamroError("the data differ: the two sides have no MME task in common")
        return Mme(self.splits)

    def as_open_questions(self) -> Task:
        for split, files in self._paired_files().items():
            first, second = self._read(files, read_replies)
            self._add(split, [row[:2] for row in first], [row[:2] for row in second], by_content)
        return Custom(self.splits)

    def _read(self, files: tuple[Path, Path], read: Callable[..., list[Reply]]) -> list[list[Reply]]:
        replies = [read(file, self.answer_key) for file in files]
        for samples, rows in zip(self.samples, replies, strict=True):
            samples.append(rows[0])
        return replies

    def _paired_files(self) -> dict[str, tuple[Path, Path]]:
        first, second = ({file.stem: file for file in side.files} for side in self.sides)
        alone = len(first) == len(second) == 1
        stems = {stem: other for stem in first if (other := _counterpart(stem, list(second), alone=alone))}
        if not stems or len(set(stems.values())) < len(stems):
            raise DamroError(f"cannot tell which of {', '.join(first)} goes with {', '.join(second)}; name two files")
        if apart := [*(first.keys() - stems.keys()), *(second.keys() - set(stems.values()))]:
            self.caveats.append(f"The data differ: only one side has {', '.join(sorted(apart))}.")
        return {stem: (first[stem], second[other]) for stem, other in stems.items()}

    def _add(self, split: str, first: Answered, second: Answered, key: Callable[[Question], Hashable]) -> None:
        left, right = _numbered(first, key), _numbered(second, key)
        common = [identity for identity in left if identity in right]
        if not common:
            raise DamroError(f"the data differ: the two sides have no question of {split} in common")
        if len(common) < max(len(left), len(right)):
            self.caveats.append(
                f"The data differ: {split} has {len(left)} answers in A, {len(right)} in B and {len(common)} in both."
            )
        self.splits[split] = [left[identity][0] for identity in common]
        for answers, side in zip(self.answers, (left, right), strict=True):
            answers[split] = [side[identity][1] for identity in common]


def _numbered(answered: Answered, key: Callable[[Question], Hashable]) -> dict[Hashable, tuple[Question, Answer]]:
    """A question that is asked again pairs with the other side's repeat of it."""
    seen: Counter[Hashable] = Counter()
    numbered: dict[Hashable, tuple[Question, Answer]] = {}
    for pair in answered:
        identity = key(pair[0])
        seen[identity] += 1
        numbered[identity, seen[identity]] = pair
    return numbered


def _counterpart(stem: str, others: list[str], *, alone: bool) -> str | None:
    """The same stem, or the one that names the same POPE split."""
    if alone or stem in others:
        return others[0] if alone else stem
    found = [other for other in others if any(name in stem.lower() and name in other.lower() for name in POPE_SPLITS)]
    return found[0] if len(found) == 1 else None


def _no_questions(file: Path) -> str:
    raise DamroError(f"{file}: cannot tell which of --questions it answers; name one file")


def _has_labels(replies: Sequence[Reply]) -> bool:
    return all(reply.record.key("label") and reply.question.image for reply in replies)


def _labelled(replies: Sequence[Reply]) -> Answered:
    problems = Problems()
    answered = problems.each(lambda row: (row.question._replace(label=row.record.label("label")), row.answer), replies)
    report_repeats([question for question, _ in answered], by_id, problems)
    problems.check()
    return answered
