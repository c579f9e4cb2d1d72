"""What every benchmark provides: questions, prompts, answer files and metrics."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from damro_jax.inputs.messages import Conversation
from damro_jax.support.files import json_lines


class Chat(NamedTuple):
    """A question that is a whole conversation, with any number of pictures."""

    turns: Conversation
    images: tuple[str, ...]
    paths: tuple[str, ...] = ()


class Question(NamedTuple):
    where: str
    """The file and line, for messages."""
    id: Any
    image: str
    """As the file names it."""
    text: str
    label: str = ""
    extra: dict[str, Any] | None = None
    """Keys to hand on to the answer's row."""
    path: str = ""
    """Where the image was found."""
    chat: Chat | None = None
    """With one, `image` and `text` only describe the question: its pictures' names, and its last message."""

    @property
    def pictures(self) -> dict[str, str]:
        """Each picture's name, by its path."""
        return dict(zip(self.chat.paths, self.chat.images, strict=True)) if self.chat else {self.path: self.image}


class Answer(NamedTuple):
    text: str
    stop_reason: str | None = None
    """None where another tool's file does not say."""
    tokens: int | None = None
    yes: float = 0.0
    no: float = 0.0
    """The probability that the first token spells yes, and no."""


class Column(NamedTuple):
    metric: str
    heading: str
    decimals: int = 2
    better: int = 1
    """1 where higher is better, -1 where lower is, and 0 where neither is."""
    top: float | None = 100
    """The most that a split can score."""

    @property
    def arrow(self) -> str:
        return {1: " \u2191", -1: " \u2193", 0: ""}[self.better]


class Option(NamedTuple):
    """A keyword of a task's loader, and the command option of that name. Without a `metavar` it is a flag."""

    name: str
    metavar: str | None
    help: str
    many: bool = False
    scoring: bool = False
    """Whether it changes scores but no answer, so that `score` and `compare` take it too."""


IMAGES = Option("images", "DIR", "the pictures (default: beside the question file, or else fetched from COCO val2014)")


class Outcome(NamedTuple):
    right: bool | None
    """None where nothing says what is right."""
    gist: str
    """Two answers disagree where this differs."""


Splits = dict[str, list[Question]]
Answers = dict[str, list[Answer]]
"""By split, in the questions' order."""
Metrics = dict[str, np.ndarray]
Figures = dict[str, dict[str, float]]
"""By split, then metric."""


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """NaN where there is no whole, as for the precision of answers that are all no. Scores give that as 0."""
    return np.divide(part, whole, out=np.full_like(part, np.nan), where=whole > 0)


def percent(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return ratio(100 * part, whole)


@dataclass
class Task:
    """Questions to answer. Every score is a function of counts summed over questions."""

    name: ClassVar[str]
    title: ClassVar[str]
    about: ClassVar[str]
    """A few words for --help."""
    options: ClassVar[tuple[Option, ...]]
    """The first one names the questions."""
    defaults_for: ClassVar[str] = "other"
    """Which of the model family's defaults apply."""
    id_key: ClassVar[str] = "question_id"
    columns: ClassVar[tuple[Column, ...]] = ()
    """What tables show."""
    headline: ClassVar[tuple[str, ...]] = ()
    """The metrics that tables show with intervals, and compare."""
    also_tabled: ClassVar[tuple[str, ...]] = ()
    """The other metrics that papers print, and `damro table` with them."""
    tallies: ClassVar[tuple[str, ...]] = ()
    """Metrics that count questions. They add up over splits, and stay out of scores.json."""
    overall_name: ClassVar[str] = "mean"
    gist_name: ClassVar[str] = "texts"
    """What `outcome` reads off the answers."""
    paper_splits: ClassVar[tuple[str, ...]] = ()
    """The splits that the DAMRO paper reports, in its table number `paper_table`."""
    paper_table: ClassVar[int]

    splits: Splits
    files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file that was read."""

    @property
    def questions(self) -> list[Question]:
        return [question for split in self.splits.values() for question in split]

    @property
    def pictures(self) -> dict[str, str]:
        """Each picture's name, by its path, in the order that the questions name them."""
        return {path: name for question in self.questions for path, name in question.pictures.items()}

    @property
    def scored(self) -> bool:
        return bool(self.columns)

    def pairs(self, answers: Answers) -> list[tuple[Question, Answer]]:
        return [pair for split, asked in self.splits.items() for pair in zip(asked, answers[split], strict=True)]

    def prompt(self, question: Question, family: str) -> str:
        return question.text

    def row(self, question: Question, answer: Answer, model_id: str) -> dict[str, Any]:
        """The released scripts' keys come first, so that their scorers read our files."""
        row = {
            self.id_key: question.id,
            "prompt": question.text,
            "output": answer.text,
            "model_id": model_id,
            "image": question.image,
            "stop_reason": answer.stop_reason,
            "tokens": answer.tokens,
        }
        extra = question.extra or {}
        ours, taken = set(row), {*row, *(key.strip().lower() for key in extra)}
        for key, value in extra.items():
            # Keys are read in any letter case, so `Output` would collide too.
            if key.strip().lower() in ours:
                while key.strip().lower() in taken:
                    key = f"question_{key}"
                taken.add(key.lower())
            row[key] = value
        return row

    def recorded_id(self, question: Question) -> Any:
        """What stands for the question's id in the digest that ties a run's folder to its questions."""
        return question.id

    def answer_files(self, answers: Answers, model_id: str) -> dict[str, str]:
        """The text of each answers file, by name."""
        return {
            f"{split}.jsonl": json_lines(self.row(*pair, model_id) for pair in zip(asked, answers[split], strict=True))
            for split, asked in self.splits.items()
        }

    def image_key(self, split: str, question: Question) -> Hashable:
        """Equal for the questions that rise and fall together, and so count as one in an interval."""
        return question.image

    def counts(self, split: str, answers: Sequence[Answer]) -> np.ndarray:
        """What each answer adds to the counts: [questions, counts]."""
        raise NotImplementedError

    def metrics(self, sums: np.ndarray) -> Metrics:
        """From counts summed over questions: [..., counts]."""
        raise NotImplementedError

    def overall(self, splits: Sequence[Metrics]) -> Metrics:
        """The plain mean over splits."""
        return {
            name: np.sum([metrics[name] for metrics in splits], 0) / (1 if name in self.tallies else len(splits))
            for name in splits[0]
        }

    def outcome(self, question: Question, answer: Answer) -> Outcome:
        return Outcome(None, answer.text.strip())

    def findings(self, question: Question, answer: Answer) -> dict[str, Any]:
        """What the scorer found in one answer."""
        return {}

    def summary(self, values: Figures, *, by_split: bool) -> dict[str, Any]:
        """What `damro score --json` prints, from the metrics of each split and of the whole."""
        return values if by_split else values[self.overall_name]

    def scoring(self) -> dict[str, Any]:
        """The settings that affect scores but not answers."""
        return {}

    def legend(self) -> str:
        """How to read a table of scores."""
        return ""

    def caveats(self, answers: Answers) -> list[str]:
        """What is unusual about these answers."""
        return []

    def warnings(self, answers: Answers) -> list[str]:
        """Signs that these answers tell nothing about the pictures."""
        splits_by_gist: dict[str, list[str]] = {}
        for split, given in answers.items():
            if len(given) > 1 and (gist := self._only_answer(split, given)) is not None:
                splits_by_gist.setdefault(gist, []).append(split)
        warnings = []
        for gist, splits in splits_by_gist.items():
            where = "" if len(splits) == len(answers) else f" in {', '.join(splits)}"
            warnings.append(f"Every answer{where} is the same: {gist[:60]!r}.")
        return warnings

    def _only_answer(self, split: str, answers: Sequence[Answer]) -> str | None:
        texts = {answer.text.strip() for answer in answers}
        return texts.pop() if len(texts) == 1 else None

    def fingerprint(self, split: str) -> str:
        """Equal for the same set of questions, however its file was saved or ordered."""
        return ""

    def as_in_paper(self) -> Self:
        """The same task, scored as the paper scores it where that needs nothing more."""
        return self

    def published(self, family: str, method: str, top_tokens: int = 0) -> Figures:
        """What the paper reports, if anything. `top_tokens` is for decoding from that many outliers alone."""
        return {}

    def departures(self, family: str) -> list[str]:
        """Where this task's prompt or scoring is not the paper's."""
        return []


@dataclass
class YesNoTask(Task):
    """A verdict is a probability of yes and of no, so that given and expected answers are scored by the same code."""

    gist_name = "labels"

    def outcome(self, question: Question, answer: Answer) -> Outcome:
        said = self.parse(answer.text, question.label)
        return Outcome(said == question.label, said or "unparsed")

    def warnings(self, answers: Answers) -> list[str]:
        pairs = self.pairs(answers)
        copied = len(pairs) > 1 and all(answer.text.strip().lower() == question.label for question, answer in pairs)
        suspicion = ["Every answer is exactly its label; check that these are the model's replies."] if copied else []
        return super().warnings(answers) + suspicion

    def _only_answer(self, split: str, answers: Sequence[Answer]) -> str | None:
        for word, said in zip(("yes", "no"), self.verdicts(split, answers).T, strict=True):
            if said.all():
                return word
        return super()._only_answer(split, answers)

    def verdicts(self, split: str, answers: Sequence[Answer]) -> np.ndarray:
        """[questions, 2]: whether each answer says yes, and no."""
        said = np.array([self.parse(a.text, q.label) for q, a in zip(self.splits[split], answers, strict=True)])
        return np.stack([said == "yes", said == "no"], -1).astype(float)

    def parse(self, text: str, label: str) -> str:
        """Whether the text says "yes" or "no"; "" where it says neither."""
        raise NotImplementedError

    def count_verdicts(self, split: str, verdicts: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def counts(self, split: str, answers: Sequence[Answer]) -> np.ndarray:
        return self.count_verdicts(split, self.verdicts(split, answers))

    def positives(self, split: str) -> np.ndarray:
        return np.array([question.label == "yes" for question in self.splits[split]])

    def right(self, split: str, verdicts: np.ndarray) -> np.ndarray:
        return np.where(self.positives(split), verdicts[:, 0], verdicts[:, 1])
