"""A rule is a way to decode without its numbers. Rules shape the compiled programs; the numbers come in tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar, NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from damro_jax.engine.device.hooks import HookKind
from damro_jax.engine.device.skipping import map_rows
from damro_jax.engine.device.state import Answers
from damro_jax.methods.api import Logits, Method
from damro_jax.methods.branches import Readout
from damro_jax.methods.identity import Keyed
from damro_jax.nn.attention import take_tokens
from damro_jax.nn.decoder import Head


class Observation(NamedTuple):
    """What a probe is shown for each token."""

    attention: Float[Array, " image_tokens"] | None
    """The full branch's, on the whole-image tile, at the position that produced the token; mean over heads."""
    saliency: Float[Array, " patches"] | None
    full: Logits
    negative: Array
    """As `combine` gets it."""
    logprobs: Logits
    token: Int[Array, ""]


class Probe(Protocol):
    """Hashable; traced into the loop. What it returns for each token comes back in `Result.observed`."""

    @property
    def layer(self) -> int | None:
        """Whose attention it needs, counted from 0."""

    def __call__(self, observation: Observation) -> dict[str, Array]: ...


@dataclass(frozen=True)
class LogitsProbe:
    names: ClassVar = ("full", "negative", "logprobs")
    layer: None = None

    def __call__(self, observation: Observation) -> dict[str, Array]:
        return {name: getattr(observation, name) for name in self.names}


@dataclass(frozen=True)
class Rule:
    method: Keyed[Method]
    readouts: tuple[Readout, ...]
    stacked: bool
    beams: int
    truncates: bool
    """Whether top-k or top-p is on."""
    penalizes: bool
    """Whether the repetition penalty is on."""
    history: int
    """Room for an answer's tokens; 0 where nothing looks at them."""
    stop: tuple[str, ...]

    @property
    def branches(self) -> int:
        """For each beam."""
        return 1 + max(readout.branch for readout in self.readouts)


@dataclass(frozen=True)
class Sampler:
    """The static side of a run: a change to any of this compiles anew."""

    rules: tuple[Rule, ...]
    hooks: tuple[HookKind, ...]
    end_ids: tuple[int, ...]
    probe: Probe | None
    image_tokens: int

    @property
    def depths(self) -> set[int]:
        """The blocks whose inputs some rule reads."""
        return {depth for rule in self.rules for readout in rule.readouts for depth in readout.depths}

    @property
    def watched(self) -> tuple[int, ...]:
        return (self.probe.layer,) if self.probe and self.probe.layer is not None else ()


class Settings(NamedTuple):
    """A row for each decoding that follows one rule."""

    fields: list[Array]
    """The method's. An array that is the same in every row is kept once."""
    greedy: Bool[Array, " rows"]
    temperature: Float[Array, " rows"]
    top_k: Int[Array, " rows"]
    top_p: Float[Array, " rows"]
    repetition_penalty: Float[Array, " rows"]
    length_penalty: Float[Array, " rows"]


class Tables(NamedTuple):
    """The numbers that go with a sampler's rules, and with its kinds of hooks."""

    settings: tuple[Settings, ...]
    stops: tuple[Int[Array, "states V"] | None, ...]
    hook_fields: tuple[list[Array], ...]


def to_branches(rules: Sequence[Rule], values: Sequence[Array]) -> Array:
    """From each rule's [B, A, W] or [B, A, W, branches] to [B, M]."""
    spread = (
        jnp.broadcast_to(x.reshape(*x.shape[:3], -1), (*x.shape[:2], rule.beams, rule.branches))
        for rule, x in zip(rules, values, strict=True)
    )
    return jnp.concatenate([x.reshape(len(x), -1) for x in spread], axis=1)


def by_rule(rules: Sequence[Rule], answers: Sequence[Answers], values: Array) -> list[Array]:
    """From [B, M] to each rule's [B, A, W, branches]."""
    shapes = [(*each.progress.live.shape, rule.branches) for rule, each in zip(rules, answers, strict=True)]
    ends = list(accumulate(count * beams * branches for _, count, beams, branches in shapes))
    return [part.reshape(shape) for part, shape in zip(jnp.split(values, ends[:-1], axis=1), shapes, strict=True)]


def read_logits(
    head: Head,
    states: dict[int, Array],
    rules: Sequence[Rule],
    lanes: Sequence[Int[Array, "B A W branches"]],
    served: Sequence[Bool[Array, "B A"]],
) -> tuple[tuple[Float[Array, "B rows V"], Bool[Array, "B rows"]], list[Int[Array, "B A W readouts"]]]:
    """The logits that the served answers need and whether each row is finite, and the rows that each rule reads.

    `states` holds the lanes' inputs to some blocks, by the block's number, and lastly their outputs from the decoder.
    """
    inputs = [head.norm(states[max(states)])]
    wanted = [jnp.ones(inputs[0].shape[:2], bool)]
    indices = []
    for rule, own, moves in zip(rules, lanes, served, strict=True):
        columns = []
        for branch, depths, normed in rule.readouts:
            lane = own[..., branch]
            if depths:
                early = jnp.stack([take_tokens(states[n], lane.reshape(len(lane), -1)) for n in depths]).mean(axis=0)
                rows = sum(each.shape[1] for each in inputs) + jnp.arange(lane[0].size).reshape(lane.shape[1:])
                inputs.append(head.norm(early) if normed else early)
                wanted.append(jnp.repeat(moves, rule.beams, axis=1))
                lane = jnp.broadcast_to(rows, lane.shape)
            columns.append(lane)
        indices.append(jnp.stack(columns, axis=-1))

    def checked_logits(rows: Array) -> tuple[Array, Array]:
        logits = head.logits(rows)
        return logits, jnp.isfinite(logits.sum(axis=-1))

    if len(inputs) == 1:
        return checked_logits(inputs[0]), indices
    found, places = map_rows(checked_logits, jnp.concatenate(inputs, axis=1), jnp.concatenate(wanted, axis=1))
    return found, [take_tokens(places, each) for each in indices]
