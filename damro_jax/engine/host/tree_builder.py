"""From branches to the tree that the decoder reads. Tokens merge only where every edit that reached them is equal."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from damro_jax.engine.device.vision import feature_block
from damro_jax.engine.host.checks import CheckedRequests
from damro_jax.engine.host.recipes import Branch
from damro_jax.engine.host.tree import Tree, merge
from damro_jax.families.processor import PICTURE_ROWS, Layout
from damro_jax.inputs.messages import Conversation


class PromptTree(NamedTuple):
    tree: Tree
    positions: np.ndarray
    """Each token's depth in the tree, or [tokens, axes] where the family gives it positions of its own."""
    edits: np.ndarray
    """[tokens, 2]: each token's edit and context."""
    leaves: np.ndarray
    """The distinct last tokens of the sequences."""
    leaf_of: np.ndarray
    """For each sequence, which of the leaves it ends at."""
    hooks: set[int]
    """The kinds of hooks that some token goes through."""

    @property
    def size(self) -> int:
        return len(self.tree.items)

    def image_tokens(self) -> np.ndarray:
        """Each token's row among its picture's features; -1 for text."""
        return np.where(self.tree.items < 0, (-1 - self.tree.items) % PICTURE_ROWS, -1)

    def image_span(self, leaf: int) -> tuple[int, int]:
        """Where a leaf's first whole-image tile starts, which has its features' first rows, and how many run on."""
        path = self.tree.path(self.leaves[leaf])
        rows = self.image_tokens()[path]
        first = int(np.where(rows < 0, PICTURE_ROWS, rows).argmin())
        return int(path[first]), int(np.cumprod(rows[first:] >= 0).sum())


class TreeBuilder:
    def __init__(self, checked: CheckedRequests, layouts: tuple[Layout, ...], questions: dict[str, int]) -> None:
        """`questions` gains each text that the connector must read, with its number."""
        self._checked, self._layouts, self._questions = checked, layouts, questions
        self._numbers: dict[tuple, int] = {}
        self._sequences: list[np.ndarray] = []
        self._positions: list[np.ndarray] = []
        self._tags = {(0, 0): 0}
        self.sources: set[int] = set()

    def add(self, prompt: Conversation, branch: Branch, tokens: Sequence[int] = (), context: int = 0) -> int:
        """The number of the sequence that the branch has read once the answer has these tokens."""
        if (key := (prompt, branch, tuple(tokens))) not in self._numbers:
            self._numbers[key] = len(self._sequences)
            self._sequences.append(self._sequence(prompt, branch, tokens, context))
        return self._numbers[key]

    def _sequence(self, prompt: Conversation, branch: Branch, tokens: Sequence[int], context: int) -> np.ndarray:
        """Each item in the low 32 bits, and in the high bits a tag for its edit."""
        checked, processor = self._checked, self._checked.processor
        items = checked.items(prompt, self._layouts, branch.wording, branch.shown)
        first_row = feature_block(branch.source or 0) * PICTURE_ROWS
        if processor.reads_prompt:
            question = self._questions.setdefault(checked.worded(prompt, branch.wording)[1], len(self._questions))
            first_row += question * processor.tokens_per_tile
        if branch.source is not None:
            self.sources.add(branch.source)
        sequence = np.concatenate([items, np.array(tokens, np.int32)], dtype=np.int32)
        if (positions := processor.positions(sequence, self._layouts, branch.shown)) is not None:
            self._positions.append(positions)
        sequence = (sequence - first_row * (sequence < 0)).astype(np.int32).view(np.uint32).astype(np.int64)
        if branch.edit:
            first = {"all": 0, "last": len(items) - 1, "new": len(items)}[checked.recipes.edits[branch.edit].tokens]
            sequence[first:] += self._tags.setdefault((branch.edit, context), len(self._tags)) << 32
        return sequence

    def build(self) -> PromptTree:
        merged = merge(self._sequences)
        edits = np.array(list(self._tags), np.int32)[merged.items >> 32]
        leaves, leaf_of = np.unique(merged.leaves, return_inverse=True)
        used = np.unique(edits[:, 0]).tolist() if len(self._tags) > 1 else []
        hooks = {self._checked.recipes.edits[edit].kind for edit in used if edit}
        tree = merged._replace(items=merged.items.astype(np.int32))
        return PromptTree(tree, self._merged_positions(tree), edits, leaves, leaf_of, hooks)

    def _merged_positions(self, tree: Tree) -> np.ndarray:
        """Sequences that share a token share all before it, and so agree on its position."""
        if not self._positions:
            return tree.positions
        merged = np.empty((len(tree.items), self._positions[0].shape[1]), np.int32)
        for leaf, own in zip(tree.leaves, self._positions, strict=True):
            merged[tree.path(leaf)] = own
        return merged
