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

# The gaps that the first pass tries, at temperature 1. A nucleus seldom ends more than 16 below the top.
FIRST_CUTS = np.array([0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, np.inf], np.float32)
# Weighing the tokens against this many cuts should take a GPU about as long as reading them does.
CUTS = len(FIRST_CUTS)
# A longer sum rounds away the differences between nearly equal scores.
SUMMED_AT_ONCE = 128
# More than the relative error of a sum over the vocabulary.
SUM_ERROR = 1e-5

Weigh = Callable[[Array], Array]
"""From gaps to weights, which never rise with the gap."""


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


def _weights_within(cuts: Array, scores: Array, top: Array, weigh: Weigh) -> Float[Array, " CUTS"]:
    """One reduction with many results, which XLA keeps in one pass. It sums by groups, so that rounding stays small."""
    groups = jnp.pad(scores, (0, -len(scores) % SUMMED_AT_ONCE), constant_values=jnp.nan).reshape(-1, SUMMED_AT_ONCE)
    gaps = jnp.abs(top - groups)
    kept = tuple(jnp.where(_as_bits(gaps) <= cut, weigh(gaps), 0) for cut in cuts)
    by_group = jax.lax.reduce(kept, (np.float32(0),) * CUTS, partial(jax.tree.map, jnp.add), (1,))
    return jnp.stack(by_group).sum(axis=1)


def _widest_gap(
    scores: Array, top: Array, weigh: Weigh, goal_of: Callable[[Array], Array], first_cuts: Array, wanted: Array
) -> Array:
    """The cut that keeps the fewest best tokens whose weight reaches `goal_of(all within the last first cut)`."""

    def narrow(bracket: Bracket) -> Bracket:
        weights = _weights_within(bracket.cuts, scores, top, weigh)
        goal = jnp.where(bracket.goal < 0, goal_of(weights[-1]), bracket.goal)
        short = jnp.minimum((weights < goal).sum(), CUTS - 1)
        low, high = jax.lax.dynamic_slice_in_dim(jnp.append(bracket.low, bracket.cuts), short, 2)
        to_low, to_high = jax.lax.dynamic_slice_in_dim(jnp.append(bracket.weight_to_low, weights), short, 2)
        lightest = weigh(jax.lax.bitcast_convert_type(high, jnp.float32))
        one_token = to_high - to_low + SUM_ERROR * to_high < 2 * lightest
        step = (high - low + CUTS - 1) // CUTS
        cuts = low + jnp.minimum(step * np.arange(1, CUTS + 1, dtype=np.int32), high - low)
        return Bracket(low, cuts, to_low, goal, (high - low > 1) & ~one_token)

    start = Bracket(jnp.int32(-1), first_cuts, jnp.float32(0), jnp.float32(-1), wanted)
    return jax.lax.while_loop(lambda bracket: bracket.searching, narrow, start).cuts[-1]


def truncated(scores: Float[Array, " V"], temperature: Array, top_k: Array, top_p: Array) -> Float[Array, " V"]:
    """The scores less their top and over the temperature, after top-k and then top-p, as in transformers.

    Ties with the last token kept are kept too.
    """
    # Written out once, so that every pass reads one array and sees the very same numbers.
    scores, top = jax.lax.optimization_barrier((scores, scores.max()))
    cuts = _as_bits(temperature * FIRST_CUTS)

    def mass(gaps: Array) -> Array:
        return jnp.exp(-gaps / temperature)

    cut = _widest_gap(scores, top, jnp.ones_like, lambda _: top_k.astype(jnp.float32), cuts, top_k > 0)
    cut = _widest_gap(scores, top, mass, lambda total: top_p * total, jnp.minimum(cuts, cut), top_p < 1)
    gaps = jnp.abs(top - scores)
    return jnp.where(scores == top, 0, jnp.where(_as_bits(gaps) <= cut, -gaps / temperature, -jnp.inf))
