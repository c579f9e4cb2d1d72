"""What the decoding loop keeps of each token for `inspect` and `study`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from damro_jax.checkpoint import Checkpoint
from damro_jax.engine.device.rules import Observation
from damro_jax.inputs.settings import require
from damro_jax.methods import Decoding, WholeImage
from damro_jax.support.errors import DamroError

OVERLAP_SIZES = 10
"""H_1 to H_10."""
SHARE_TOKENS = 3
"""F counts the decoder's attention on the vision encoder's top three tokens."""
CANDIDATES = 6


def overlap_counts(saliency: Float[Array, " tokens"], attention: Float[Array, " tokens"]) -> Int[Array, " sizes"]:
    """For i from 1 to 10, how many tokens are among the top i of both maps. H_i is that over i (Equation 2)."""
    same = jax.lax.top_k(saliency, OVERLAP_SIZES)[1][:, None] == jax.lax.top_k(attention, OVERLAP_SIZES)[1]
    return same.cumsum(0).cumsum(1).diagonal()


def outlier_share(saliency: Float[Array, " tokens"], attention: Float[Array, " tokens"]) -> Float[Array, ""]:
    """F (Equation 3). It is 0 where the image gets no attention at all."""
    return jnp.nan_to_num(jnp.divide(attention[jax.lax.top_k(saliency, SHARE_TOKENS)[1]].sum(), attention.sum()))


@dataclass(frozen=True)
class ConsistencyProbe:
    """Eleven numbers a token, so no attention map leaves the device."""

    layer: int

    def __call__(self, observation: Observation) -> dict[str, Array]:
        assert observation.saliency is not None and observation.attention is not None
        return {
            "overlap": overlap_counts(observation.saliency, observation.attention),
            "share": outlier_share(observation.saliency, observation.attention),
        }


@dataclass(frozen=True)
class DetailProbe:
    """The attention map, and the candidates: the full branch's best first, then the final best, then the chosen.

    Several negative branches show as the mean of their probabilities.
    """

    layer: int

    def __call__(self, observation: Observation) -> dict[str, Array]:
        assert observation.attention is not None
        best = [jax.lax.top_k(scores, CANDIDATES)[1] for scores in (observation.full, observation.logprobs)]
        ids = jnp.concatenate([*best, observation.token[None]])
        return {
            "attention": observation.attention,
            "candidates": ids,
            "full": jax.nn.softmax(observation.full)[ids],
            "negative": jnp.atleast_2d(jax.nn.softmax(observation.negative))[:, ids].mean(axis=0),
            "final": jnp.exp(observation.logprobs[ids]),
        }


def watched_layer(checkpoint: Checkpoint, layer: int, decoding: Decoding) -> int:
    """`layer`, counted from 0. Refuses a layer or a method that has no attention map over the picture."""
    layers = checkpoint.processor.decoder.num_hidden_layers
    require("layer", layer, -layers, layers - 1, whole=True)
    if decoding.beams > 1:
        raise DamroError("--beams has no one pass to read the attention of; leave it out")
    if not isinstance(decoding.method.full(), WholeImage):
        raise DamroError(f"--method {decoding.method.name} does not show the decoder the whole picture; choose another")
    return int(layer) % layers
