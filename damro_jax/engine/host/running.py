"""The host's side of a job in flight: it takes the device's draws and makes results of them."""

from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np

from damro_jax.engine.device.sampling import Draw, Status
from damro_jax.engine.host.jobs import Job, JobMaker, Row
from damro_jax.inputs.pictures import picture_name
from damro_jax.inputs.requests import Result
from damro_jax.methods.identity import is_built_in
from damro_jax.support.errors import DamroError


@dataclass
class RunningJob:
    job: Job
    age: int = 0
    """Steps since it took its slot, each of which holds a place in the ring."""
    saliency: np.ndarray | None = None
    orders: dict[int, np.ndarray] | None = None

    @property
    def unfinished(self) -> list[Row]:
        return [row for row in self.job.rows if not row.stop_reason]

    def take(self, draws: Draw) -> list[Row]:
        """Append [steps, rows] draws, and return the rows that they touched."""
        steps, numbers = np.nonzero(draws.status)
        columns = (x[steps, numbers].tolist() for x in draws[:3])
        for step, number, token, logprob, status in zip(steps.tolist(), numbers.tolist(), *columns, strict=True):
            row = self.job.rows[number]
            if status in (Status.NOT_FINITE, Status.INVALID_SCORES):
                raise self._failure(row, status)
            row.tokens.append(token)
            row.logprobs.append(logprob)
            if draws.observed:
                row.observed.append({name: np.array(value[step, number]) for name, value in draws.observed.items()})
            if status != Status.GOING:
                row.stop_reason = "eos" if status == Status.ENDED else "context" if row.cut_by_context else "length"
        return [self.job.rows[number] for number in dict.fromkeys(numbers.tolist())]

    def _failure(self, row: Row, status: int) -> DamroError:
        where = f"for {picture_name(self.job.picture)} at token {len(row.tokens) + 1}"
        if status == Status.INVALID_SCORES:
            return DamroError(f"method {row.method.name}: combine gave NaN, or -inf for every token, {where}")
        views = (view for view in (row.method.full(), row.method.negative()) if view and not is_built_in(view))
        own = "".join(f"{type(view).__name__} of method {row.method.name} may give NaN; if not, " for view in views)
        return DamroError(
            f"non-finite logits {where}; {own}the weights are damaged or overflow their type: "
            "try --dtype bfloat16 or float32"
        )

    def results(self, row: Row, maker: JobMaker) -> Iterator[tuple[int, int, Result]]:
        assert self.orders is not None
        ranked = [self.orders[source][:shown] for source, shown in maker.views[row.decoding] if source in self.orders]
        text, outliers = maker.processor.tokenizer.decode(row.tokens).strip(), ranked[-1].tolist() if ranked else []
        observed = jax.tree.map(lambda *steps: np.stack(steps), *row.observed) if row.observed else {}
        for request in row.requests:
            lists = list(row.tokens), list(row.logprobs), list(outliers)
            yield request, row.decoding, Result(text, *lists, row.stop_reason, row.yes_no, self.saliency, observed)
