"""The host's side of a job in flight: it takes the device's draws and makes results of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from damro_jax.engine.device.state import Draw, SearchStep, Status
from damro_jax.engine.host.checks import CheckedRequests
from damro_jax.engine.host.jobs import Beam, Generation, Job
from damro_jax.engine.host.stops import before_stop
from damro_jax.inputs.pictures import picture_name
from damro_jax.inputs.requests import Result, StopReason
from damro_jax.methods.branches import branching
from damro_jax.methods.identity import is_built_in
from damro_jax.support.errors import DamroError

Results = Iterator[tuple[int, int, Result]]
"""The request's index, the decoding's, and the result."""


def _stop_reason(generation: Generation, status: int) -> StopReason:
    if status == Status.AT_LIMIT:
        return "context" if generation.cut_by_context else "length"
    return "eos" if status == Status.ENDED else "stop"


def _follow_search(generation: Generation, step: SearchStep, token: int, logprob: float, status: int) -> None:
    def extended(parent: Any, token: Any, logprob: Any, total: Any = 0.0) -> Beam:
        tokens, logprobs, _ = generation.beams[parent]
        return Beam([*tokens, token], [*logprobs, logprob], total)

    if step.best_parent >= 0:
        generation.best = extended(step.best_parent, token, logprob), _stop_reason(generation, int(step.best_status))
    generation.beams = list(map(extended, step.parents, step.tokens, step.logprobs, step.totals))
    generation.finished = list(map(float, step.finished))
    if status != Status.GOING:
        assert generation.best
        best, generation.stop_reason = generation.best
        generation.beams = [best]


@dataclass
class RunningJob:
    job: Job
    checked: CheckedRequests
    steps: int = 0
    """Since it took its slot."""
    started: dict[tuple[int, int], int] = field(default_factory=dict)
    """By rule and number: the step at which each running answer first wrote to the ring."""
    saliency: np.ndarray | None = None
    orders: dict[int, list[np.ndarray]] = field(default_factory=dict)

    @property
    def unfinished(self) -> list[Generation]:
        return [each for each in self.job.everyone if not each.stop_reason]

    @property
    def age(self) -> int:
        """How many of the ring's latest steps its answers still read."""
        return self.steps - min(self.started.values(), default=self.steps)

    def note_starts(self, rule: int, status: np.ndarray) -> None:
        """From one rule's [steps, answers] in the loop, once they have been taken."""
        moved = status != Status.IDLE
        for number in np.flatnonzero(moved.any(axis=0)).tolist():
            self.started.setdefault((rule, number), self.steps + int(moved[:, number].argmax()))
            if self.job.generations[rule][number].stop_reason:
                del self.started[rule, number]

    def take(self, rule: int, draws: Draw) -> list[Generation]:
        """Append one rule's [steps, answers] draws, and return the generations that they touched."""
        steps, numbers = np.nonzero(draws.status)
        columns = (x[steps, numbers].tolist() for x in (draws.token, draws.logprob, draws.status))
        for step, number, token, logprob, status in zip(steps.tolist(), numbers.tolist(), *columns, strict=True):
            generation = self.job.generations[rule][number]
            if status in (Status.NOT_FINITE, Status.INVALID_SCORES):
                raise self._failure(generation, status)
            if draws.search:
                found = jax.tree.map(lambda x, at=(step, number): x[at].tolist(), draws.search)
                _follow_search(generation, found, token, logprob, status)
                continue
            generation.beams[0].tokens.append(token)
            generation.beams[0].logprobs.append(logprob)
            if draws.observed:
                generation.observed.append({name: np.array(x[step, number]) for name, x in draws.observed.items()})
            if status != Status.GOING:
                generation.stop_reason = _stop_reason(generation, status)
        return [self.job.generations[rule][number] for number in dict.fromkeys(numbers.tolist())]

    def _failure(self, generation: Generation, status: int) -> DamroError:
        method, pictures = self.checked.decodings[generation.decoding].method, self.job.group.pictures
        where = f"for {picture_name(pictures[0]) if pictures else 'a prompt'} at token {generation.length + 1}"
        if status == Status.INVALID_SCORES:
            return DamroError(f"method {method.name}: combine gave NaN, or -inf for every token, {where}")
        views = branching(method, self.checked.recipes.shapes).views
        own = " or ".join(dict.fromkeys(type(view).__name__ for view in views if not is_built_in(view)))
        suspect = f"{own} of method {method.name} may give NaN; if not, " if own else ""
        return DamroError(
            f"non-finite logits {where}; {suspect}the weights are damaged or overflow their type: "
            "try --dtype bfloat16 or float32"
        )

    def _outliers(self, generation: Generation) -> list[int]:
        """Those of the last branch that picks tokens, picture after picture."""
        for branch in reversed(self.checked.recipes[generation.decoding].branches):
            if branch.source in self.orders:
                return [index for order in self.orders[branch.source] for index in order[: branch.shown].tolist()]
        return []

    def results(self, generation: Generation) -> Results:
        tokens, logprobs, _ = generation.beams[0]
        if generation.given is not None:
            # Every start of a scored answer is a request, so spelling each out would take quadratic time.
            tokens = tokens[-1:]
        text = self.checked.processor.tokenizer.decode(tokens)
        text = before_stop(text, self.checked.decodings[generation.decoding].stop, growing=not generation.stop_reason)
        observed = jax.tree.map(lambda *steps: np.stack(steps), *generation.observed) if generation.observed else {}
        for request in generation.requests:
            result = Result(
                text=text,
                token_ids=list(tokens),
                logprobs=list(logprobs),
                outlier_indices=self._outliers(generation),
                stop_reason=generation.stop_reason,
                yes_no=generation.yes_no,
                saliency=self.saliency,
                observed=observed,
                given_logprob=generation.given_logprob,
            )
            yield request, generation.decoding, result
