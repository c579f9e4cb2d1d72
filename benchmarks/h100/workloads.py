"""The workloads that `python -m benchmarks h100` models, at the sizes that an H100 would be timed on."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from benchmarks.h100.rehearsal import rehearse
from benchmarks.h100.report import summary
from benchmarks.h100.target import h100_devices
from benchmarks.inputs import CAPTION_TOKENS, ONE_WORD, caption_job, conversation_job, pope_job
from benchmarks.subjects import VICUNA_7B, random_subject

QWEN = "qwen2.5-vl"


def model(name: str, options: Namespace, scratch: Path) -> dict[str, Any]:
    """For a process in which JAX has not started yet."""
    # Without this JAX would look for a GPU, and take one if there is one.
    jax.config.update("jax_platforms", "cpu")
    h100_devices(1)
    family, half = (QWEN, "bfloat16") if name.startswith(QWEN) else ("llava", "float16")
    name = name.removeprefix(f"{QWEN}-")
    subject = random_subject(family, options.layers or VICUNA_7B.layers, options.dtype or half, scratch / family)
    subject = replace(subject, quantize="int8" if name.endswith("-int8") else None)
    images, tokens = options.images or 500, options.tokens or 256
    if name == "pope":
        job = pope_job(scratch, images, ONE_WORD, options.pope)
    elif name == "captions":
        job = caption_job(scratch, images, options.tokens or CAPTION_TOKENS)
    else:
        job = conversation_job(scratch, tokens)
    if (family, name) == (QWEN, "captions"):
        job = replace(job, settings=job.settings | {"top_p": 0.9})
    modelled = summary(rehearse(subject, job))
    if name.startswith("conversation"):
        modelled["ms_a_token"] = 1e3 * modelled["seconds"] / tokens
    return {"setting": f"{job}; {subject}", **modelled}
