"""Top-k and top-p without sorting the vocabulary: a few passes over the scores close in on the last token kept.

The search runs on each score's gap below the top, as the bits of a float32, which are in the order of its values.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

# A pass weighs the tokens against this many cuts, which takes a GPU about as long as reading them does.
CUTS = 16
# A nucleus seldom ends more than 15 below the top.
FIRST_CUTS = np.array([*range(1, CUTS), np.inf], np.float32).view(np.int32)
# More than the relative error of a sum over the vocabulary.
SUM_ERROR = 1e-5
SUMMED_AT_ONCE = 512


class Bracket(NamedTuple):
    """The last token kept has a gap above `low`, and of at most `cuts[-1]`."""

    low: Int[Array, ""]
    cuts: Int[Array, " CUTS"]
    weight_to_low: Float[Array, ""]
    goal: Float[Array, ""]
    """Negative until the first pass has found the total weight."""
    searching: Bool[Array, ""]


def _as_bits(gaps: Array) -> Array:
    return jax.lax.bitcast_convert_type(gaps, jnp.int32)


def _weights_within(cuts: Array, scores: Array, weigh: Callable[[Array], Array]) -> Float[Array, " CUTS"]:
    """One reduction with many results, which XLA keeps in one pass. It sums by groups, so that rounding stays small."""
    gaps = jnp.abs(jnp.pad(scores, (0, -len(scores) % SUMMED_AT_ONCE), constant_values=jnp.nan))
    gaps = gaps.reshape(-1, SUMMED_AT_ONCE)
    kept = tuple(jnp.where(_as_bits(gaps) <= cut, weigh(gaps), 0) for cut in cuts)
    by_group = jax.lax.reduce(kept, (np.float32(0),) * CUTS, partial(jax.tree.map, jnp.add), (1,))
    return jnp.stack(by_group).sum(axis=1)


def _widest_gap(
    scores: Array, weigh: Callable[[Array], Array], goal_of: Callable[[Array], Array], wanted: Array, limit: Array
) -> Array:
    """The cut that keeps the fewest best tokens whose weight reaches `goal_of(total)`, among those within `limit`."""

    def narrow(bracket: Bracket) -> Bracket:
        weights = _weights_within(bracket.cuts, scores, weigh)
        goal = jnp.where(bracket.goal < 0, goal_of(weights[-1]), bracket.goal)
        short = jnp.minimum((weights < goal).sum(), CUTS - 1)
        low, high = jax.lax.dynamic_slice_in_dim(jnp.append(bracket.low, bracket.cuts), short, 2)
        to_low, to_high = jax.lax.dynamic_slice_in_dim(jnp.append(bracket.weight_to_low, weights), short, 2)
        lightest = weigh(jax.lax.bitcast_convert_type(high, jnp.float32))
        one_token = to_high - to_low + SUM_ERROR * to_high < 2 * lightest
        step = (high - low + CUTS - 1) // CUTS
        cuts = low + jnp.minimum(step * np.arange(1, CUTS + 1, dtype=np.int32), high - low)
        return Bracket(low, cuts, to_low, goal, (high - low > 1) & ~one_token)

    start = Bracket(jnp.int32(-1), jnp.minimum(FIRST_CUTS, limit), jnp.float32(0), jnp.float32(-1), wanted)
    return jax.lax.while_loop(lambda bracket: bracket.searching, narrow, start).cuts[-1]


def truncate(scores: Float[Array, " V"], top_k: Array, top_p: Array) -> Float[Array, " V"]:
    """Top-k, then top-p over what is left, as transformers does, for scores whose top is zero.

    Ties with the last token kept are kept too.
    """
    cut = _widest_gap(scores, jnp.ones_like, lambda _: top_k.astype(jnp.float32), top_k > 0, FIRST_CUTS[-1])
    cut = _widest_gap(scores, lambda gaps: jnp.exp(-gaps), lambda total: top_p * total, top_p < 1, cut)
    return jnp.where(_as_bits(jnp.abs(scores)) <= cut, scores, -jnp.inf)
