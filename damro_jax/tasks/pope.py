"""POPE: yes-or-no questions about objects (Li et al., 2023). Yes is the positive class."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName, digest
from damro_jax.tasks import downloads, published
from damro_jax.tasks.base import IMAGES, Column, Figures, Metrics, Option, Question, YesNoTask, percent
from damro_jax.tasks.questions import QuestionFiles, question_files, read_splits
from damro_jax.tasks.records import Record

SUFFIX = " Please answer this question with one word."
# Under the released wording, a fifth of SmolVLM's answers are neither yes nor no.
FAMILY_SUFFIXES = {"smolvlm": " Please answer yes or no."}

FIRST_SENTENCE = re.compile(r"[\W_]*([^.!?\n]*)")
WORD = re.compile(r"[^\W_]+(?:['-][^\W_]+)*")
NEGATION = re.compile(
    r" (?:no|nope|not|never|none|neither|nor|nobody|no-?one|nowhere|nothing(?! but )|absent|absence|cannot|\w+n't"
    r"|(?:is|are|was|were|do|does|did|ca)nt|there(?: is| are|'s) (?:zero|0|a lack)) "
)
# "There is" affirms nothing where a hedge follows.
AFFIRMATION = re.compile(
    r" (?:yes|yeah|yep|there(?: is| are|'s)(?! (?:nothing|hardly|barely|scarcely|insufficient|little) )) "
)


@lru_cache(maxsize=4096)
def parse_words(text: str, label: str) -> str:
    """A leading yes or no decides; else a negation or a plain affirmation in the first sentence."""
    words = WORD.findall(FIRST_SENTENCE.findall(text.lower().replace("\u2019", "'"))[0])
    if words[:1] in (["yes"], ["no"]):
        return words[0]
    sentence = f" {' '.join(words)} "
    return "no" if NEGATION.search(sentence) else "yes" if AFFIRMATION.search(sentence) else ""


def parse_as_pope(text: str, label: str) -> str:
    pieces = text.split(".")[0].replace(",", "").split(" ")
    return "yes" if {"No", "no", "not"}.isdisjoint(pieces) else "no"


def parse_as_damro(text: str, label: str) -> str:
    """Looks at the label: "snowboard" is a right answer to a question whose label is no."""
    return label if label in text.lower() else "no" if label == "yes" else "yes"


PARSERS: dict[str, Callable[[str, str], str]] = {"default": parse_words, "pope": parse_as_pope, "damro": parse_as_damro}


def check_parser(name: str) -> None:
    if name not in PARSERS:
        raise DamroError(f"unknown parser {name!r}; choose from {', '.join(PARSERS)}")


@dataclass
class Pope(YesNoTask):
    name = "pope"
    title = "POPE"
    about = "yes-or-no questions about objects"
    options = (
        Option("questions", "FILE", "a file for each split (default: fetch the paper's three)", many=True),
        IMAGES,
        Option("parser", "NAME", "how a POPE answer is read: default, pope, or the paper's damro", scoring=True),
    )
    paper_splits, paper_table = ("random", "popular", "adversarial"), 10
    defaults_for = "pope"
    columns = (
        Column("accuracy", "accuracy"),
        Column("precision", "precision"),
        Column("recall", "recall"),
        Column("f1", "F1"),
        Column("yes_ratio", "says yes", better=0),
        Column("unparsed", "unparsed", better=-1),
        Column("false_positives", "false positives", 0, better=-1),
        Column("misses", "misses", 0, better=-1),
    )
    headline = ("accuracy",)
    also_tabled = ("f1",)
    tallies = ("false_positives", "misses")

    parser: str = "default"

    def __post_init__(self) -> None:
        check_parser(self.parser)

    def image_key(self, split: str, question: Question) -> Hashable:
        return question.image or question.where

    def prompt(self, question: Question, family: str) -> str:
        return question.text + FAMILY_SUFFIXES.get(family, SUFFIX)

    def parse(self, text: str, label: str) -> str:
        return PARSERS[self.parser](text, label)

    def count_verdicts(self, split: str, verdicts: np.ndarray) -> np.ndarray:
        positive, (yes, no) = self.positives(split), verdicts.T
        return np.stack([np.ones_like(yes), positive, yes, no, yes * positive, no * ~positive], -1)

    def metrics(self, sums: np.ndarray) -> Metrics:
        questions, positives, yes, no, true_yes, true_no = np.moveaxis(sums, -1, 0)
        return {
            "accuracy": percent(true_yes + true_no, questions),
            "precision": percent(true_yes, yes),
            "recall": percent(true_yes, positives),
            "f1": percent(2 * true_yes, yes + positives),
            "yes_ratio": percent(yes, questions),
            "unparsed": percent(np.maximum(questions - yes - no, 0), questions),
            "false_positives": yes - true_yes,
            "misses": positives - true_yes,
        }

    def scoring(self) -> dict[str, Any]:
        return {"parser": self.parser}

    def legend(self) -> str:
        summed = " False positives and misses are totals over the splits." if len(self.splits) > 1 else ""
        return f"In percent, read by the {self.parser} parser; an unparsed answer is wrong.{summed}"

    def fingerprint(self, split: str) -> str:
        return digest(sorted((question.image, question.text, question.label) for question in self.splits[split]))

    def as_in_paper(self) -> Self:
        return replace(self, parser="damro")

    def published(self, family: str, method: str, top_tokens: int = 0) -> Figures:
        top = published.POPE_TOP.get(top_tokens)
        found = [top] if top else published.POPE[family].get(method, ())
        rows: dict[str, tuple[float, ...]] = dict(zip(self.paper_splits, found, strict=False))
        if len(rows) == len(self.paper_splits):
            rows["mean"] = tuple(np.mean(list(rows.values()), 0).tolist())
        metrics = ("precision", "recall", "f1", "accuracy")
        return {split: dict(zip(metrics, row, strict=True)) for split, row in rows.items()}

    def departures(self, family: str) -> list[str]:
        return ["The POPE prompt for this model asks for yes or no."] if family in FAMILY_SUFFIXES else []


def pope_question(record: Record) -> Question:
    label = record.label("label")
    identity, image, text = record.id("question_id", "id"), record.text("image"), record.text("text", "question")
    return Question(record.where, identity, image, text, label, {"label": label})


def _one_per_question(record: Record) -> list[Record]:
    """A row may list an image's questions under `text`, and their labels under `label`."""
    texts = record.fields.get(record.key("text", "question") or "")
    if not isinstance(texts, list):
        return [record]
    labels = record.value("label")
    if not texts or not isinstance(labels, list) or len(labels) != len(texts):
        raise DamroError(f"{record.where}: lists {len(texts)} questions, so 'label' must list as many labels")
    columns = {
        key: value for key, value in record.fields.items() if isinstance(value, list) and len(value) == len(texts)
    }
    # One id for the whole row is not its questions'.
    common = {key: value for key, value in record.fields.items() if key not in ("question_id", "id")}
    rows = [common | {key: column[place] for key, column in columns.items()} for place in range(len(texts))]
    return [Record(f"{record.where}, question {number}", row, row) for number, row in enumerate(rows, 1)]


def load_pope(
    questions: QuestionFiles | None = None,
    images: PathName | None = None,
    parser: str = "default",
    *,
    locate: bool = True,
) -> Pope:
    """With no files, the paper's three splits."""
    check_parser(parser)
    files = question_files(questions, *downloads.POPE_QUESTIONS)
    return Pope(*read_splits(files, pope_question, images, locate=locate, unpack=_one_per_question), parser)
