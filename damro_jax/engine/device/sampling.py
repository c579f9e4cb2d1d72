"""From both branches' logits to a token. Everything that people sweep is an array here, never a static value."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from damro_jax.methods import Decoding, Method
from damro_jax.methods.base import Logits
from damro_jax.methods.identity import Keyed, Shapes, rule_key

# Tokens are drawn in two rounds, a group and then one of its members, which takes far fewer random numbers.
GROUP = 256


class Status(IntEnum):
    IDLE = 0
    """No token: the row is empty, finished or waiting for a lane."""
    GOING = 1
    ENDED = 2
    AT_LIMIT = 3
    NOT_FINITE = 4
    """The logits."""
    INVALID_SCORES = 5
    """The logits were finite, but the method made NaN of them, or ruled out every token."""


class Observation(NamedTuple):
    """What a probe is shown for each token."""

    attention: Float[Array, " image_tokens"]
    """The full branch's, on the whole-image tile, at the position that produced the token; mean over heads."""
    saliency: Float[Array, " patches"]
    full: Logits
    negative: Logits
    logprobs: Logits
    token: Int[Array, ""]


class Probe(Protocol):
    """Hashable; traced into the loop. What it returns for each token comes back in `Result.observed`."""

    @property
    def layer(self) -> int: ...

    def __call__(self, observation: Observation) -> dict[str, Array]: ...


Rule = Keyed[Method]
"""A method's `combine`, whatever its numeric fields hold."""


def _combine(rule: Rule, numbers: Array, full: Logits, negative: Logits, step: Array) -> Logits:
    own, structure = jax.tree.flatten(rule.value)
    method = jax.tree.unflatten(structure, list(numbers[: len(own)]))
    return method.combine(full, negative, step).astype(jnp.float32)


@dataclass(frozen=True)
class Sampler:
    """The static side of a run: a change to any of this compiles anew."""

    rules: tuple[Rule, ...]
    truncates: bool
    end_ids: tuple[int, ...]
    probe: Probe | None
    image_tokens: int


class Settings(NamedTuple):
    """One row's; stacked with leading axes."""

    rule: Int[Array, ""]
    numbers: Float[Array, " fields"]
    greedy: Bool[Array, ""]
    temperature: Float[Array, ""]
    top_k: Int[Array, ""]
    top_p: Float[Array, ""]


class SamplingParams(NamedTuple):
    """All that stays the same while one answer is drawn."""

    settings: Settings
    key: UInt32[Array, "2"]
    limit: Int[Array, ""]
    fixed_length: Bool[Array, ""]
    image_start: Int[Array, ""]
    """Where the whole-image tile lies in the cache, for a probe."""


class Draw(NamedTuple):
    token: Int[Array, ""]
    logprob: Float[Array, ""]
    status: Int[Array, ""]
    observed: dict[str, Array]


def settings_table(decodings: Sequence[Decoding], shapes: Shapes) -> tuple[tuple[Rule, ...], Settings]:
    """The distinct rules, and a row of settings for each decoding."""
    flattened = [jax.tree.flatten(decoding.method) for decoding in decodings]
    examples = {structure: decoding.method for (_, structure), decoding in zip(flattened, decodings, strict=True)}
    rule_of = {structure: Keyed(method, rule_key(method, shapes)) for structure, method in examples.items()}
    own = [rule_of[structure] for _, structure in flattened]
    rules = tuple(dict.fromkeys(own))
    numbers = np.zeros((len(decodings), max(1, *(len(values) for values, _ in flattened))), np.float32)
    for row, (values, _) in zip(numbers, flattened, strict=True):
        row[: len(values)] = values

    def column(name: str, dtype: type) -> Any:
        return np.array([getattr(decoding, name) for decoding in decodings], dtype)

    columns = (
        column("greedy", bool),
        column("temperature", np.float32),
        column("top_k", np.int32),
        column("top_p", np.float32),
    )
    table: Any = (np.array([rules.index(rule) for rule in own], np.int32), numbers, *columns)
    return rules, Settings(*table)


def as_key(data: UInt32[Array, "... 2"]) -> Array:
    """The generator is named, so that JAX's default cannot change a draw."""
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def _truncate(scores: Logits, top_k: Array, top_p: Array) -> Logits:
    """Top-k, then top-p over what is left, as transformers does. Ties with the last token kept are kept too."""
    ranked = jnp.sort(scores, descending=True, stable=False)
    floor = jnp.where(top_k > 0, ranked[jnp.minimum(top_k, len(ranked)) - 1], -jnp.inf)
    shares = jax.nn.softmax(jnp.where(ranked >= floor, ranked, -jnp.inf))
    kept = (jnp.cumsum(shares) - shares < top_p) | (top_p >= 1)
    return jnp.where(scores >= jnp.maximum(floor, jnp.where(kept, ranked, jnp.inf).min()), scores, -jnp.inf)


def _below_top(scores: Logits) -> Logits:
    # A fused multiply-add can leave `top - top` far from zero when scores are huge, as M3ID's become.
    top = scores.max()
    return jnp.where(scores == top, 0, scores - top)


def pick(scores: Logits, key: Array, greedy: Array) -> tuple[Array, Array]:
    """A token, and the log of the softmax's sum, for scores whose top is zero.

    Gumbel noise, unlike a cumulative sum, moves a draw only at a near tie, so rounding almost never changes one.
    """
    groups = jnp.pad(scores, (0, -len(scores) % GROUP), constant_values=-jnp.inf).reshape(-1, GROUP)
    masses = jnp.exp(groups).sum(axis=1)
    noise = jax.random.gumbel(key, (len(groups) + GROUP,))
    group = jnp.argmax(jnp.where(greedy, groups.max(axis=1), jnp.log(masses) + noise[: len(groups)]))
    member = jnp.argmax(groups[group] + jnp.where(greedy, 0, noise[len(groups) :]))
    return group * GROUP + member, jnp.log(masses.sum())


def _draw_one(
    sampler: Sampler,
    logits: Array,
    attention: Array | None,
    saliency: Array,
    lanes: Array,
    params: SamplingParams,
    count: Array,
) -> tuple[Draw, Logits]:
    settings, full, negative = params.settings, logits[lanes[0]], logits[lanes[1]]
    rules = [partial(_combine, rule) for rule in sampler.rules]
    scores = jax.lax.switch(settings.rule, rules, settings.numbers, full, negative, count + 1.0)
    any_left = scores.max() > -jnp.inf
    scores = _below_top(scores) / settings.temperature
    if sampler.truncates:
        scores = _truncate(scores, settings.top_k, settings.top_p)
    key = jax.random.fold_in(as_key(params.key), count)
    token, log_total = pick(scores, key, settings.greedy)
    logprobs = scores - log_total
    logprob = scores[token] - log_total
    finite = jnp.isfinite(logits.sum(axis=1))[lanes].all()
    valid = any_left & jnp.isfinite(logprob)
    ended = (token == np.array(sampler.end_ids)).any() & ~params.fixed_length
    outcomes = [Status.NOT_FINITE, Status.INVALID_SCORES, Status.ENDED, Status.AT_LIMIT]
    status = jnp.select(
        [~finite, ~valid, ended, count + 1 >= params.limit], list(map(np.int32, outcomes)), np.int32(Status.GOING)
    )
    observed = {}
    if sampler.probe and attention is not None:
        on_image = jnp.take(attention[lanes[0]], params.image_start + jnp.arange(sampler.image_tokens), mode="clip")
        observed = sampler.probe(Observation(on_image, saliency, full, negative, logprobs, token))
    return Draw(token.astype(jnp.int32), logprob, status, observed), logprobs


@jax.named_scope("sample")
def draw(
    sampler: Sampler,
    logits: Float[Array, "B S V"],
    attention: Float[Array, "B S N"] | None,
    saliency: Float[Array, "B patches"],
    lanes: Int[Array, "B R 2"],
    params: SamplingParams,
    counts: Int[Array, "B R"],
) -> tuple[Draw, Float[Array, "B R V"]]:
    """A token for each of R rows an image, from the two `lanes` that hold its branches, and the final distribution."""
    over_rows = jax.vmap(partial(_draw_one, sampler), in_axes=(None, None, None, 0, 0, 0))
    return jax.vmap(over_rows)(logits, attention, saliency, lanes, params, counts)
