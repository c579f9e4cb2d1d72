"""Time damro_jax through its public entry points."""

import os
import tempfile
from collections import Counter
from functools import partial
from math import prod
from pathlib import Path
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp

import damro_jax
from benchmarks.inputs import Job
from benchmarks.subjects import Subject
from benchmarks.timing import Timing, peak_host_bytes, seconds
from benchmarks.weights import odd_noise, recipe
from damro_jax.checkpoint import open_checkpoint
from damro_jax.images import read_image
from damro_jax.methods import make_decoding
from damro_jax.model import from_tensors

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


@partial(jax.jit, static_argnums=(0, 1))
def fill(shape: tuple[int, ...], dtype: str, seed: int, offset: float, step: float) -> jax.Array:
    noise = odd_noise(jnp.arange(prod(shape), dtype=jnp.int32), seed)
    return (noise.astype(jnp.float32) * step + offset).astype(dtype).reshape(shape)


def random_tensor(name: str, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return fill(tuple(shape), dtype, *recipe(name, shape))


def load(subject: Subject) -> Any:
    options: dict[str, Any] = {"dtype": subject.dtype, "quantize": subject.quantize}
    if not subject.random:
        return damro_jax.load(subject.source, tiles=subject.family != "smolvlm", **options)
    return from_tensors(open_checkpoint(subject.source), partial(random_tensor, dtype=subject.shape.dtype), **options)


def answer(model: Any, job: Job) -> list[Any]:
    """The results, by request and then by decoding."""
    defaults = model.checkpoint.defaults(job.task)
    decodings = [
        make_decoding(**each, max_new_tokens=max(job.lengths)).with_defaults(defaults) for each in job.decodings
    ]
    requests = [damro_jax.Request(*request) for request in job.requests]
    results = model.run(requests, decodings, short=job.task == "pope", lengths=job.lengths)
    return [result for *_, result in sorted(results, key=lambda found: found[:2])]


def peak_bytes() -> int:
    statistics = jax.local_devices()[0].memory_stats()
    return statistics["peak_bytes_in_use"] if statistics else peak_host_bytes()


def count_tiles(model: Any, job: Job) -> int:
    paths = {image for image, _ in job.requests}
    return sum(len(model.checkpoint.processor.tiles(read_image(path))) for path in paths)


def time_jobs(subject: Subject, jobs: list[Job], repeats: int, trace: Path | None) -> list[Timing]:
    """Each job once cold, then `repeats` times warm. A job may reuse what an earlier one compiled."""
    events: Counter[str] = Counter()
    jax.monitoring.register_event_duration_secs_listener(lambda event, duration_secs, **_: events.update([event]))
    timings = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DAMRO_CACHE"] = cache
        model = load(subject)
        for job in jobs:
            jax.block_until_ready(jax.live_arrays())
            cold = seconds(answer, model, job)
            events.clear()
            warm = median(seconds(answer, model, job) for _ in range(repeats))
            counters = model.last_run | {"warm_compiles": events[COMPILE_EVENT], "tiles": count_tiles(model, job)}
            timings.append(Timing(job.name, str(job), warm, cold, peak_bytes(), counters))
            if trace:
                with jax.profiler.trace(trace / job.name, create_perfetto_trace=True):
                    answer(model, job)
    return timings
