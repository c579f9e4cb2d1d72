"""One step of beam search, as transformers takes it with `early_stopping=False`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from damro_jax.engine.device.state import Draw, Progress, SearchStep, Status


def search(
    logprobs: Float[Array, "W V"],
    progress: Progress,
    length_penalty: Array,
    status_after: Callable[[Array, Array], Array],
    end_tokens: int,
) -> Draw:
    """`status_after(beams, tokens)` says whether each beam would go on with that token, or how it would end."""
    assert progress.totals is not None and progress.finished is not None
    width, vocabulary = logprobs.shape
    summed = jnp.where(progress.live[:, None], progress.totals[:, None] + logprobs, -jnp.inf)
    # Enough candidates that `width` go on even if every beam could end on every end token.
    totals, flat = jax.lax.top_k(summed.ravel(), max(2, 1 + end_tokens) * width)
    parents, tokens = jnp.divmod(flat, vocabulary)
    statuses, own_logprobs = status_after(parents, tokens), logprobs[parents, tokens]
    ends = statuses != Status.GOING

    # A candidate may end only if it is among the best `width`.
    divisor = (progress.length + 1.0) ** length_penalty
    ending = jnp.where(ends[:width], totals[:width] / divisor, -jnp.inf)
    best = ending.argmax()
    finished, _ = jax.lax.top_k(jnp.concatenate([progress.finished, ending]), width)

    running, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, totals), width)
    may_improve = running[0] / divisor > finished[-1]
    step = SearchStep(
        parents=parents[kept],
        tokens=tokens[kept],
        logprobs=own_logprobs[kept],
        totals=running,
        finished=finished,
        best_parent=jnp.where(ending[best] > progress.finished[0], parents[best], -1),
        best_status=statuses[best],
    )
    status = jnp.where(may_improve, Status.GOING, Status.ENDED).astype(jnp.int32)
    return Draw(tokens[best], own_logprobs[best], status, {}, step)
