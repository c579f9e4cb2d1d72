"""Time damro_jax through its public entry points."""

import os
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from io import StringIO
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
from damro_jax.inputs.pictures import read_image
from damro_jax.methods import make_decoding
from damro_jax.model import Model

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


@partial(jax.jit, static_argnums=(0, 1))
def fill(shape: tuple[int, ...], dtype: str, seed: int, offset: float, step: float) -> jax.Array:
    noise = odd_noise(jnp.arange(prod(shape), dtype=jnp.int32), seed)
    return (noise.astype(jnp.float32) * step + offset).astype(dtype).reshape(shape)


def random_tensor(name: str, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return fill(tuple(shape), dtype, *recipe(name, shape))


def load(subject: Subject, read: Any = None) -> Any:
    """`read(name, shape)` gives the tensors, in place of the subject's own."""
    checkpoint = open_checkpoint(subject.source, tiles=subject.tiles)
    read = read or (partial(random_tensor, dtype=subject.shape.dtype) if subject.random else None)
    return Model.from_tensors(checkpoint, read, dtype=subject.dtype, quantize=subject.quantize, mesh=subject.mesh)


def generate(model: Any, job: Job) -> list[Any]:
    """The results, in the requests' order."""
    requests = [damro_jax.Request(*request) for request in job.requests]
    results = model.run(requests, [make_decoding(**job.settings)], lengths=job.lengths)
    return [result for *_, result in sorted(results, key=lambda found: found[0])]


def answer(model: Any, job: Job) -> None:
    """An evaluation is timed whole: from reading its questions to writing its answers, scores and intervals."""
    if not job.task:
        generate(model, job)
        return
    with tempfile.TemporaryDirectory() as out, redirect_stderr(StringIO()):
        damro_jax.run_evaluation(model, job.task, out, lengths=job.lengths, **job.data, **job.settings)


def clock_the_engine(model: Any) -> list[float]:
    """From now on, the list gains the seconds from each call of `model.answer` to its last answer."""
    spent, run = [], model.answer

    def clocked(*args: Any, **keywords: Any) -> Iterator[Any]:
        start = time.perf_counter()
        yield from run(*args, **keywords)
        spent.append(time.perf_counter() - start)

    model.answer = clocked
    return spent


@contextmanager
def watching_arrays() -> Iterator[list[int]]:
    """The list gains samples of the bytes in live device arrays, which a CPU's process memory does not tell apart."""
    samples, finished = [0], threading.Event()

    def watch() -> None:
        while not finished.wait(0.1):
            samples.append(sum(array.nbytes for array in jax.live_arrays()))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        finished.set()


def peak_bytes() -> int:
    statistics = jax.local_devices()[0].memory_stats()
    return statistics["peak_bytes_in_use"] if statistics else peak_host_bytes()


def count_pixels(model: Any, job: Job) -> int:
    """Those that the vision tower must read, without any padding."""
    processor, total = model.checkpoint.processor, 0
    for picture in map(read_image, {image for image, _ in job.requests}):
        total += len(jax.tree.leaves(processor.tiles(picture))[0]) * prod(processor.whole_tile(picture).size)
    return total


def time_jobs(subject: Subject, jobs: list[Job], repeats: int, trace: Path | None) -> list[Timing]:
    """Each job once cold, then `repeats` times warm. A job may reuse what an earlier one compiled."""
    events: Counter[str] = Counter()
    jax.monitoring.register_event_duration_secs_listener(lambda event, duration_secs, **_: events.update([event]))
    timings = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DAMRO_CACHE"] = cache
        model = load(subject)
        engine = clock_the_engine(model)
        for job in jobs:
            with watching_arrays() as held:
                cold = seconds(answer, model, job)
            events.clear()
            warm = median(seconds(answer, model, job) for _ in range(repeats))
            counters = {**model.last_run, "warm_compiles": events[COMPILE_EVENT], "pixels": count_pixels(model, job)}
            counters["array_bytes"] = max(held)
            timings.append(Timing(job.name, str(job), warm, cold, peak_bytes(), counters, median(engine[-repeats:])))
            if trace:
                with jax.profiler.trace(trace / job.name, create_perfetto_trace=True):
                    answer(model, job)
    return timings
