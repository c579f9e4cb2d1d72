"""Time the PyTorch baselines on the same weights and inputs as damro_jax."""

import gc
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from benchmarks.inputs import Job
from benchmarks.released import Released, Rule
from benchmarks.subjects import Subject
from benchmarks.timing import Timing, median_seconds, peak_host_bytes, seconds
from benchmarks.tuned import Tuned
from benchmarks.weights import odd_noise, recipe
from convert.layout import hub_name, skeleton
from convert.reference import Reference
from convert.references import open_reference
from damro_jax.support.errors import DamroError

# In the order in which they must run: the tuned ones change the model.
BASELINES: dict[str, Any] = {"released": Released, "tuned": Tuned, "cached": partial(Tuned, reuse=True)}


def random_tensor(name: str, shape: tuple[int, ...], dtype: Any, device: str) -> Any:
    seed, offset, step = recipe(name, shape)
    flat = torch.empty(prod(shape), dtype=dtype, device=device)
    # On a CPU, in pieces that stay in its cache.
    piece = 1 << (17 if device == "cpu" else 28)
    for start in range(0, len(flat), piece):
        index = torch.arange(start, min(start + piece, len(flat)), dtype=torch.int32, device=device)
        flat[start : start + piece] = odd_noise(index, seed).float() * step + offset
    return flat.reshape(shape)


def load(subject: Subject, device: str) -> Reference:
    """With transformers' default attention, which is SDPA wherever a module has it."""
    if device == "cuda" and not torch.cuda.is_available():
        raise DamroError("this PyTorch cannot use the GPU; install a CUDA build, or pass --baselines none")
    dtype = getattr(torch, subject.dtype)
    if subject.random:
        model = skeleton(AutoConfig.from_pretrained(subject.source))
        stored, kind = getattr(torch, subject.shape.dtype), model.config.model_type
        weights = {
            name: random_tensor(hub_name(name, kind), tuple(weight.shape), stored, device).to(dtype)
            for name, weight in model.named_parameters()
        }
        model.load_state_dict(weights, assign=True)
    else:
        model = AutoModelForImageTextToText.from_pretrained(subject.source, dtype=dtype)
    return open_reference(subject.source, tiles=subject.tiles, model=model.to(device))


@torch.no_grad()
def time_baselines(subject: Subject, job: Job, samples: dict[str, int], repeats: int, device: str) -> list[Timing]:
    """Each baseline on the job's first `samples[name]` requests, scaled up to all of them."""
    reference = load(subject, device)
    rule = Rule(outliers=4 if subject.family in ("instructblip", "smolvlm") else 10)
    timings = []
    for name in (name for name in BASELINES if name in samples):
        baseline, sample = BASELINES[name](reference, rule), job.first(samples[name])
        compiles = device == "cuda" and name != "released"
        first_run = seconds(
            baseline.answer, sample if compiles else replace(job, requests=job.requests[:1], lengths=[2])
        )
        timed = median_seconds(repeats, baseline.answer, sample)
        warm = timed * len(job.requests) / len(sample.requests)
        work = str(job) if sample == job else f"scaled from {sample}"
        peak = torch.cuda.max_memory_allocated() if device == "cuda" else peak_host_bytes()
        timings.append(Timing(name, work, warm, warm + first_run - timed if compiles else None, peak))
        del baseline
        if device == "cuda":
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    return timings


@torch.no_grad()
def time_forward(subject: Subject, job: Job, repeats: int, device: str) -> list[Timing]:
    """The logits at every position, from transformers' modules."""
    reference = load(subject, device)

    def forward() -> None:
        for image, prompt in job.requests:
            branch = reference.whole(reference.encode(image), prompt)
            reference.head(reference.forward(branch, ()).last_hidden_state)[0, -1, 0].item()

    forward()
    return [Timing("transformers", f"{len(job.requests)} images", median_seconds(repeats, forward))]
