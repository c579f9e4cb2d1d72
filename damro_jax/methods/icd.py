"""ICD (Wang et al., 2024): contrast against the same picture under a disturbing instruction."""

import re
from dataclasses import dataclass
from typing import Any, Self

from damro_jax.methods.api import Contrastive, DamroError, Messages, Setup, View, WholeImage, require, static

# The official code's five, letter for letter.
SENTENCES = (
    "You are an object detector to recognize every different objects.",
    "You are an object detector to recognize every different objects by focusing the shapes, colors and relationships "
    "of objects.",
    "I want you avoid any specific identification or categorization of the objects depicted.",
    "You are a confused objects detector to provide a fuzzy overview or impression of the image.",
    "You are an object detector to provide a general overview or impression of the image.",
)
QFORMER_WORDS = 50


@dataclass(frozen=True)
class Disturbed(WholeImage):
    sentence: str
    placement: str

    def rewrite(self, messages: Messages) -> Messages:
        if self.placement == "system":
            return [{"role": "system", "content": self.sentence}, *(m for m in messages if m["role"] != "system")]
        if self.placement == "question":
            parts = messages[-1]["content"]
            if question := next((part for part in parts if part["type"] == "text"), None):
                question["text"] = f"{self.sentence} {question['text']}"
            else:
                parts.append({"type": "text", "text": self.sentence})
        return messages

    def rewrite_query(self, question: str) -> str:
        """With the clean-up that LAVIS gives any text for evaluation."""
        if not self.placement.startswith("qformer"):
            return question
        text = self.sentence + (question if self.placement == "qformer-question" else "")
        return " ".join(re.sub(r'[.!"()*#:;~]', " ", text.lower()).split()[:QFORMER_WORDS])


@dataclass(frozen=True)
class Icd(Contrastive):
    name = "icd"
    alpha: float = 1.0
    sentence: Any = static(4)
    """One of the five by its number, or any text."""
    placement: Any = None

    def with_defaults(self, setup: Setup) -> Self:
        offered = ("qformer", "qformer-question", "question") if setup.has_qformer else ("system", "question")
        if self.placement not in (None, *offered):
            raise DamroError(f"placement must be one of {', '.join(offered)} here, not {self.placement!r}")
        if isinstance(self.sentence, str):
            return self.filled(placement=offered[0])
        require("sentence", self.sentence, 1, len(SENTENCES), whole=True)
        return self.with_fields(sentence=SENTENCES[self.sentence - 1]).filled(placement=offered[0])

    def negative(self) -> View:
        return Disturbed(self.sentence, self.placement)
