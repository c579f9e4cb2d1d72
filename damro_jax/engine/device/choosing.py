"""From the decoder's states to every answer's next token. Each rule runs on its own answers alone."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from damro_jax.engine.device import sampling
from damro_jax.engine.device.beams import search
from damro_jax.engine.device.hooks import table_row
from damro_jax.engine.device.rules import (
    Observation,
    Rule,
    Sampler,
    Settings,
    Tables,
    by_rule,
    read_logits,
    to_branches,
)
from damro_jax.engine.device.skipping import map_answers
from damro_jax.engine.device.state import Answers, Draw, Progress, SamplingParams, Status
from damro_jax.engine.device.truncation import truncated
from damro_jax.methods.api import Logits, Tokens
from damro_jax.methods.api.fields import with_leaves
from damro_jax.methods.identity import takes_tokens
from damro_jax.nn.decoder import Head

STOP_FOUND = -1
"""The state that a table of stop texts leads to once one of them is complete."""


class Computed(NamedTuple):
    """What all the answers draw on."""

    logits: Float[Array, "B rows V"]
    finite: Bool[Array, "B rows"]
    attention: Float[Array, "B S N"] | None
    saliency: Float[Array, "B patches"] | None


class Sources(NamedTuple):
    """Where in that one answer finds its own."""

    rows: Int[Array, "W readouts"]
    lane: Int[Array, ""]
    """Of its first beam's full branch."""


class Choice(NamedTuple):
    answers: tuple[Answers, ...]
    draws: tuple[Draw, ...]
    logprobs: tuple[Float[Array, "B A V"], ...]
    """Each answer's final distribution; in a search, its first beam's."""
    moved: Bool[Array, "B M"]
    """The branches whose answers took a step."""
    parents: Int[Array, "B M"] | None
    """In a search: the branch that each one now goes on from."""


def _status_after(
    sampler: Sampler, stops: Array | None, params: SamplingParams, progress: Progress, beams: Any, tokens: Array
) -> Array:
    outcomes = {Status.ENDED: (tokens[..., None] == np.array(sampler.end_ids)).any(axis=-1) & ~params.fixed_length}
    if stops is not None and progress.stop_state is not None:
        outcomes[Status.STOPPED] = (stops[progress.stop_state[beams], tokens] == STOP_FOUND) & ~params.fixed_length
    outcomes[Status.AT_LIMIT] = jnp.broadcast_to(progress.length + 1 >= params.limit, tokens.shape)
    return jnp.select(list(outcomes.values()), list(map(np.int32, outcomes)), np.int32(Status.GOING))


def _after(progress: Progress, draw: Draw, stops: Array | None) -> Progress:
    found = draw.search
    parents, tokens = (found.parents, found.tokens) if found else (np.zeros(1, np.int32), draw.token[None])
    live = (draw.status == Status.GOING) & (found.totals > -jnp.inf if found else progress.live)
    answer, stop_state = progress.answer, progress.stop_state
    if answer is not None:
        answer = jnp.where(jnp.arange(answer.shape[1]) == progress.length, tokens[:, None], answer[parents])
    if stops is not None and stop_state is not None:
        stop_state = jnp.maximum(stops[stop_state[parents], tokens], 0).astype(jnp.int32)
    return Progress(
        live, tokens, progress.length + 1, answer, stop_state, found and found.totals, found and found.finished
    )


def _choose_one(
    sampler: Sampler,
    rule: Rule,
    table: Settings,
    stops: Array | None,
    computed: Computed,
    picture: tuple,
    own: tuple[Sources, Answers],
) -> tuple[Progress, Draw, Logits]:
    (rows, lane), (params, progress) = own
    settings: Settings = table_row(table, params.setting)
    method = with_leaves(rule.method.value, settings.fields)
    status_after = partial(_status_after, sampler, stops, params, progress)

    def scores_of(rows: Array, own_tokens: Any) -> tuple[Logits, Array, tuple[Logits, Array]]:
        """One beam's scores, whether they leave a token, and the logits that they came from."""
        full, negative = (computed.logits[*picture, at] for at in (rows[0], rows[1:] if rule.stacked else rows[-1]))
        tokens = Tokens(params.prompt, own_tokens)  # type: ignore[arg-type]
        extra = {"tokens": tokens} if takes_tokens(method) else {}
        scores = method.combine(full, negative, progress.length + 1.0, **extra).astype(jnp.float32)
        any_left = scores.max() > -jnp.inf
        if rule.beams > 1:
            scores = jax.nn.log_softmax(sampling.below_top(scores))
        if rule.penalizes:
            scores = sampling.penalize_repeats(scores, tokens, settings.repetition_penalty)
        return scores, any_left, (full, negative)

    if rule.beams > 1:
        scores, any_left, _ = jax.vmap(scores_of)(rows, progress.answer)
        draw = search(scores, progress, settings.length_penalty, status_after, len(sampler.end_ids))
        logprobs, valid = jax.nn.log_softmax(scores[0]), (any_left | ~progress.live).all()
    else:
        scores, any_left, logits = scores_of(rows[0], None if progress.answer is None else progress.answer[0])
        if rule.truncates:
            scores = truncated(scores, settings.temperature, settings.top_k, settings.top_p)
        else:
            scores = sampling.below_top(scores) / settings.temperature
        key = jax.random.fold_in(sampling.as_key(params.key), progress.length)
        token, log_total = sampling.pick(scores, key, settings.greedy)
        logprobs, observed = scores - log_total, {}
        if sampler.probe:
            attention = None if computed.attention is None else computed.attention[*picture, lane]
            saliency = None if computed.saliency is None else computed.saliency[picture]
            on_image = image_attention(attention, params.image_span, sampler.image_tokens)
            observed = sampler.probe(Observation(on_image, saliency, *logits, logprobs, token))
        draw = Draw(token, scores[token] - log_total, status_after(0, token), observed)
        valid = any_left & jnp.isfinite(draw.logprob)

    finite = (computed.finite[*picture, rows].all(axis=1) | ~progress.live).all()
    draw = draw._replace(
        status=jnp.where(finite, jnp.where(valid, draw.status, Status.INVALID_SCORES), Status.NOT_FINITE)
    )
    return _after(progress, draw, stops), draw, logprobs


def image_attention(weights: Float[Array, "... N"] | None, span: Any, tokens: int) -> Array | None:
    """On the whole-image tile. `span` holds where that starts and how many of its tokens the branch sees."""
    if weights is None:
        return None
    index = jnp.arange(tokens)
    return jnp.where(index < span[1], jnp.take(weights, span[0] + index, axis=-1, mode="clip"), 0)


def _where_answers(moved: Bool[Array, "B A"], new: Array, old: Array) -> Array:
    return jnp.where(moved.reshape(*moved.shape, *[1] * (new.ndim - 2)), new, old)


@jax.named_scope("sample")
def choose(
    sampler: Sampler,
    tables: Tables,
    computed: Computed,
    sources: Sequence[Sources],
    answers: Sequence[Answers],
    served: Sequence[Bool[Array, "B A"]],
) -> Choice:
    """The next token of each `served` answer."""
    after, draws, distributions, parents = [], [], [], []
    for number, rule in enumerate(sampler.rules):
        own, moved = answers[number], served[number]
        one = partial(_choose_one, sampler, rule, tables.settings[number], tables.stops[number])
        progress, draw, logprobs = map_answers(one, computed, (sources[number], own), moved)
        after.append(own._replace(progress=jax.tree.map(partial(_where_answers, moved), progress, own.progress)))
        draws.append(draw._replace(status=jnp.where(moved, draw.status, Status.IDLE)))
        distributions.append(logprobs)
        # How far from each beam's branches those of its parent lie.
        shift = (draw.search.parents - np.arange(rule.beams)) * rule.branches if draw.search else 0
        parents.append(jnp.where(moved[..., None], shift, 0))
    moved = to_branches(sampler.rules, [each[..., None] for each in served])
    searches = any(rule.beams > 1 for rule in sampler.rules)
    origins = jnp.arange(moved.shape[1]) + to_branches(sampler.rules, parents) if searches else None
    return Choice(tuple(after), tuple(draws), tuple(distributions), moved, origins)


def next_tokens(
    head: Head,
    sampler: Sampler,
    tables: Tables,
    states: dict[int, Array],
    lanes: Int[Array, "B M"],
    has_lane: Bool[Array, "B M"],
    answers: Sequence[Answers],
    attention: Array | None,
    saliency: Array | None,
) -> Choice:
    """An answer moves on if it is live, and every branch of every live beam of it has a lane."""
    served = [
        own.progress.live.any(axis=2) & (placed.all(axis=3) | ~own.progress.live).all(axis=2)
        for own, placed in zip(answers, by_rule(sampler.rules, answers, has_lane), strict=True)
    ]
    own_lanes = by_rule(sampler.rules, answers, lanes)
    (logits, finite), rows = read_logits(head, states, sampler.rules, own_lanes, served)
    sources = [Sources(each, lane[:, :, 0, 0]) for each, lane in zip(rows, own_lanes, strict=True)]
    return choose(sampler, tables, Computed(logits, finite, attention, saliency), sources, answers, served)
