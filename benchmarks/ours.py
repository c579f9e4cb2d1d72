"""Time damro_jax through its public entry points."""

import os
import tempfile
import threading
import time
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
from benchmarks.timing import Timing, median_seconds, peak_host_bytes, seconds
from benchmarks.weights import odd_noise, recipe
from damro_jax.checkpoint import open_checkpoint
from damro_jax.engine.host.compiling import COMPILE_EVENT
from damro_jax.inputs.pictures import read_image
from damro_jax.methods import make_decoding
from damro_jax.model import Model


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
    results = model.run(requests, [make_decoding(**job.settings)], lengths=job.lengths, partial=job.streamed)
    return [result for *_, result in sorted(results, key=lambda found: found[0]) if result.stop_reason]


def answer(model: Any, job: Job) -> None:
    """An evaluation is timed whole: from reading its questions to writing its answers, scores and intervals."""
    if not job.task:
        generate(model, job)
        return
    with tempfile.TemporaryDirectory() as out, redirect_stderr(StringIO()):
        damro_jax.run_evaluation(model, job.task, out, lengths=job.lengths, **job.data, **job.settings)


def clock_the_engine(model: Any) -> list[tuple[float, float]]:
    """From now on, the list gains the seconds from each call of `model.answer` to its last result, and to its first."""
    spent, run = [], model.answer

    def clocked(*args: Any, **keywords: Any) -> Iterator[Any]:
        start, results = time.perf_counter(), run(*args, **keywords)
        first_result = next(results)
        first = time.perf_counter() - start
        yield first_result
        yield from results
        spent.append((time.perf_counter() - start, first))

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


@contextmanager
def fresh_compiles() -> Iterator[list[float]]:
    """Within this, the compile cache starts empty, and the list gains the seconds of each program that is compiled."""
    compiles = []

    def note(event: str, duration_secs: float, **_: Any) -> None:
        if event == COMPILE_EVENT:
            compiles.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(note)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DAMRO_CACHE"] = cache
        yield compiles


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
    timings = []
    with fresh_compiles() as compiles:
        model = load(subject)
        engine = clock_the_engine(model)
        for job in jobs:
            with watching_arrays() as held:
                cold = seconds(answer, model, job)
            compiles.clear()
            warm = median_seconds(repeats, answer, model, job)
            counters = {**model.last_run, "warm_compiles": len(compiles), "pixels": count_pixels(model, job)}
            counters["array_bytes"] = max(held)
            whole, first = map(median, zip(*engine[-repeats:], strict=True))
            timings.append(Timing(job.name, str(job), warm, cold, peak_bytes(), counters, whole, first))
            if trace:
                with jax.profiler.trace(trace / job.name, create_perfetto_trace=True):
                    answer(model, job)
    return timings
