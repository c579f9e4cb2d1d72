"""The DAMRO authors' procedure: one question at a time, and everything twice."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from benchmarks.inputs import Job
from convert.reference import Branch, Reference, contrast


@dataclass(frozen=True)
class Rule:
    outliers: int
    alpha: float = 0.5
    beta: float = 0.1
    greedy: bool = False

    def choose(self, full: Tensor, negative: Tensor) -> Tensor:
        """A token for each row of logits."""
        scores = contrast(self.alpha, self.beta)(full.float(), negative.float(), 1)
        return scores.argmax(-1) if self.greedy else torch.multinomial(scores.softmax(-1), 1)[:, 0]


def decode(
    reference: Reference, embeddings: Tensor, cache: Any, mask: Tensor | None = None, positions: Tensor | None = None
) -> Tensor:
    """The decoder's final states. By position, because transformers has renamed the cache's keyword."""
    return reference.decoder(None, mask, positions, cache, embeddings, use_cache=True).last_hidden_state


def positions_of(branches: Sequence[Branch], start: int = 0, end: int | None = None) -> Tensor | None:
    """[3, branches, positions], padded on the right; None where transformers can count them itself."""
    if branches[0].positions is None:
        return None
    return pad_sequence([branch.positions.T[start:end] for branch in branches]).permute(2, 1, 0)  # type: ignore[union-attr]


class Released:
    """In two ways kinder than the released code: 16-bit weights, and logits at the last position only."""

    def __init__(self, reference: Reference, rule: Rule) -> None:
        self.reference, self.rule = reference, rule

    def answer(self, job: Job) -> list[list[int]]:
        return [self.answer_one(*request, length) for request, length in zip(job.requests, job.lengths, strict=True)]

    def answer_one(self, image: str, prompt: str, length: int) -> list[int]:
        reference = self.reference
        seen = reference.encode(image)
        again = seen if reference.kind == "instructblip" else reference.encode_tiles([seen.tiles])[0]
        branches = reference.whole(seen, prompt), reference.picked(again, prompt, again.outliers(self.rule.outliers))
        inputs, caches = [branch.embeddings[None] for branch in branches], [DynamicCache(), DynamicCache()]
        positions = [positions_of([branch]) for branch in branches]
        tokens = []
        for _ in range(length):
            passes = zip(inputs, caches, positions, strict=True)
            states = [decode(reference, each, cache, None, where)[:, -1] for each, cache, where in passes]
            token = self.rule.choose(*map(reference.head, states))
            tokens.append(int(token))
            inputs = [reference.decoder.embed_tokens(token[None])] * 2
            positions = [None if where is None else where[..., -1:] + 1 for where in positions]
        return tokens
