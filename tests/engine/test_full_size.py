"""The programs that a 7B run calls, with shapes in place of weights: they lower for a TPU and for cuDNN, and fit.

Lowering proves that a program is well formed for a platform, not that it runs there. The memory here is by the CPU's
compiler; tests/h100 has the GPU's.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from benchmarks.h100.hollow import device_bytes
from benchmarks.h100.rehearsal import rehearse
from benchmarks.h100.target import Target
from benchmarks.inputs import ONE_WORD, conversation_job, pope_job, strip_job
from benchmarks.subjects import random_subject
from damro_jax.engine.host import devices
from damro_jax.nn import attention, matmul
from tests.support import quick_on

CHIP = 16 * 10**9
TPU = Target("tpu", CHIP)


def the_loop(rehearsal):
    (loop,) = (program for program in rehearsal.programs if "decode" in program.runs)
    return loop


@quick_on("llava")
def test_the_programs_lower_for_a_tpu_slice(family, tmp_path):
    subject = replace(random_subject(family, 2, "bfloat16", tmp_path / "model"), mesh="2x4")
    rehearsal = rehearse(subject, strip_job(tmp_path, 2), TPU)
    assert {"vision", "prefill", "insert", "decode"} <= set(rehearsal.peaks)
    for program in rehearsal.programs:
        with jax.set_mesh(program.mesh):
            exported = jax.export.export(program.jitted, platforms=["tpu"])(*program.arguments())
        assert (exported.platforms, exported.nr_devices) == (("tpu",), 8)
    loop = the_loop(rehearsal)
    with jax.set_mesh(loop.mesh):
        text = loop.jitted.trace(*loop.arguments()).lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.while" in text
    assert "stablehlo.scatter" not in text
    assert "callback" not in text


@pytest.mark.parametrize("mesh", ["1x1", "2x2"])
@pytest.mark.parametrize(("masked", "kernel"), [(False, "__cudnn$fmhaSoftmax"), (True, "__cudnn$fmhaScaleBiasSoftmax")])
def test_attention_lowers_to_cudnn(mesh, masked, kernel, monkeypatch):
    """The GPU's compiler sees a stand-in for this kernel, which does not compile without a driver."""
    monkeypatch.setattr(attention, "cudnn_is_usable", lambda *_: True)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    queries = jax.ShapeDtypeStruct((2, 256, 32, 1, 128), jnp.float32)
    keys = jax.ShapeDtypeStruct((2, 672, 32, 128), jnp.float16)
    visible = jax.ShapeDtypeStruct((2, 256, 672), bool) if masked else None
    with jax.set_mesh(devices.make_mesh(mesh, 0)):
        traced = jax.jit(lambda *arrays: attention.attend(*arrays)).trace(queries, keys, keys, visible)
        assert kernel in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
def test_the_default_plan_fits_16_gb_chips_and_holds_each_prefix_once(monkeypatch, tmp_path):
    # A TPU's plan, in the forms that suit the compiler at hand: it would widen the weights for a TPU's products.
    monkeypatch.setattr(matmul, "platform", lambda: "cpu")
    assert devices.model_shards(14_100_000_000, CHIP, 8) == 2
    assert devices.model_shards(14_100_000_000, 80 * 10**9, 8) == 1
    subject = replace(random_subject("llava", 32, "bfloat16", tmp_path / "model"), mesh="4x2")
    rehearsal = rehearse(subject, pope_job(tmp_path, 16, ONE_WORD), TPU)
    loop = the_loop(rehearsal)
    cache = [x for x in loop.arguments() if x.ndim == 4 and x.dtype == jnp.bfloat16]
    images, _, tokens, _ = cache[0].shape
    assert len(cache) == 2 * 32
    assert images >= 4 * 4
    # An image's 10 or so questions, with both their branches and their answers, take less than 3 prompts of 620.
    assert tokens < 3 * 620
    cache_bytes = sum(map(device_bytes, cache))
    assert loop.memory.alias_size_in_bytes >= cache_bytes
    assert loop.memory.temp_size_in_bytes < cache_bytes / 4
    assert max(rehearsal.peaks.values()) < rehearsal.weight_bytes + rehearsal.counters["planned_bytes"] < CHIP


@pytest.mark.parametrize(("dtype", "method"), [("bfloat16", "damro"), ("bfloat16", "original"), ("float16", "damro")])
def test_a_conversation_on_a_cpu_copies_no_weights(dtype, method, tmp_path):
    job = replace(conversation_job(tmp_path, 2), settings={"method": method})
    rehearsal = rehearse(random_subject("llava", 3, dtype, tmp_path / "model"), job, Target("cpu", CHIP))
    smallest_matrix = 4096 * 4096 * 2
    assert the_loop(rehearsal).memory.temp_size_in_bytes < smallest_matrix
