"""From a method's scores to a token."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32

from damro_jax.methods.api import Logits, Tokens
from damro_jax.methods.api.method import count_tokens

# Tokens are drawn in two rounds, a group and then one of its members, which takes far fewer random numbers.
GROUP = 256


def as_key(data: UInt32[Array, "... 2"]) -> Array:
    """The generator is named, so that JAX's default cannot change a draw."""
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def penalize_repeats(scores: Logits, tokens: Tokens, penalty: Array) -> Logits:
    """As in transformers: a token of the prompt or the answer has a positive score divided, a negative multiplied."""
    seen = count_tokens(jnp.concatenate(tokens), len(scores)) > 0
    return jnp.where(seen, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)


def below_top(scores: Logits) -> Logits:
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
    return (group * GROUP + member).astype(jnp.int32), jnp.log(masses.sum())
