"""What the engine calls at 7B width, through XLA's compiler for an H100: it compiles, wastes no pass, and fits."""

import shutil
from dataclasses import replace
from math import prod

import jax
import jax.numpy as jnp
import pytest

from benchmarks.h100.hollow import Hollow
from benchmarks.h100.rehearsal import Rehearsal, rehearse
from benchmarks.h100.report import by_stage
from benchmarks.h100.target import GPU_SHARE, Target
from benchmarks.inputs import ONE_WORD, Job, conversation_job, pope_job, strip_job
from benchmarks.subjects import random_subject
from damro_jax.checkpoint import open_checkpoint
from tests.support import slow


def rewritten(program):
    """The kernels that write as many elements as a weight matrix or a layer's cache has, in whatever type or order."""
    sizes = {prod(x.sharding.shard_shape(x.shape)) for x in program.arguments() if x.size >= 2**17 and x.dtype != bool}
    return [kernel.name for kernel in program.kernels if any(shape.size in sizes for shape in kernel.written)]


def check(rehearsal):
    loops = [program for program in rehearsal.programs if "decode" in program.runs]
    assert loops
    for program in loops:
        assert not rewritten(program)
    peak = by_stage(rehearsal)[0].peak_bytes
    assert rehearsal.weight_bytes < peak <= rehearsal.weight_bytes + rehearsal.counters["planned_bytes"]
    assert peak <= rehearsal.target.memory


def test_a_copied_cache_and_a_widened_weight_are_noticed():
    rehearsal, matrix = Rehearsal(Target()), Hollow((4096, 4096), jnp.float16)
    with rehearsal.running():
        jax.jit(lambda cache: cache.at[7].set(1), donate_argnums=0)(matrix)
        jax.jit(lambda cache: cache.at[7].set(1))(matrix)
        jax.jit(lambda weight: jax.lax.optimization_barrier(weight.astype(jnp.float32)).sum())(matrix)
    assert [bool(rewritten(program)) for program in rehearsal.programs] == [False, True, True]


# Compiling is slow, so each family runs twice over this file: in both types, and on both one GPU and four.
@pytest.mark.parametrize(
    ("family", "dtype", "mesh"),
    [
        slow("llava-next", "float16", "1x4"),
        ("instructblip", "float16", "2x2"),
        ("smolvlm", "bfloat16", "1x1"),
        slow("smolvlm", "float16", "4x1"),
    ],
)
def test_a_conversation_compiles(family, dtype, mesh, tmp_path):
    subject = replace(random_subject(family, 2, dtype, tmp_path / "model"), mesh=mesh)
    check(rehearse(subject, strip_job(tmp_path, 2)))


def test_a_step_reads_int8_weights_and_the_cache_once(tmp_path):
    subject = replace(random_subject("llava-next", 2, "bfloat16", tmp_path / "model"), quantize="int8")
    rehearsal = rehearse(subject, replace(strip_job(tmp_path, 41), settings={"method": "original"}))
    check(rehearsal)
    layers = by_stage(rehearsal)[1]["decode"].scopes["step_layer"]
    cache_bytes = (768 + 256) * 2 * 4096 * 2
    assert layers.bytes / (40 * 2) == pytest.approx(subject.layer_weights + cache_bytes, rel=0.02)


def on_a_card(gigabytes, family, dtype, mesh, job, folder, cudnn=False):
    """Returns the share of the free memory that the run takes.

    With an eighth of the layers and of the free memory, the caches press on it as they do at full depth. XLA's
    attention, which a GPU may have to fall back on, takes more memory than cuDNN's.
    """

    def weights(subject):
        return 2 * open_checkpoint(subject.source).parameter_count // int(mesh[-1])

    whole, cut = (replace(random_subject(family, n, dtype, folder / str(n)), mesh=mesh) for n in (32, 4))
    free = int(GPU_SHARE * gigabytes * 1e9 - weights(whole)) // 8
    rehearsal = rehearse(cut, job, Target(memory=weights(cut) + free, cudnn=cudnn))
    check(rehearsal)
    return (by_stage(rehearsal)[0].peak_bytes - rehearsal.weight_bytes) / free


def captions(folder, images, tokens):
    """Copies of one picture, which are quicker to make than different ones."""
    ((picture, prompt),) = conversation_job(folder, tokens).requests
    requests = [(shutil.copy(picture, folder / f"{number}.jpg"), prompt) for number in range(images)]
    return Job("damro", requests, [tokens] * images)


@pytest.mark.slow
def test_caches_that_grow_in_a_full_pool_fit_24_gb(tmp_path):
    assert on_a_card(24, "instructblip", "bfloat16", "1x1", captions(tmp_path, 24, 66), tmp_path) > 1 / 3


def test_pope_fits_40_gb(tmp_path):
    on_a_card(40, "llava", "bfloat16", "2x2", pope_job(tmp_path, 4, ONE_WORD), tmp_path, cudnn=True)


@pytest.mark.slow
def test_captions_fit_80_gb(tmp_path):
    assert on_a_card(80, "llava", "float16", "1x1", captions(tmp_path, 96, 2), tmp_path) > 1 / 3
