"""The real 7B programs, with shapes in place of weights: they lower for TPU and CUDA, and their memory is as planned.

Lowering proves that a program is well formed for a platform, not that it runs there.
"""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import NamedSharding

from benchmarks.inputs import caption_job, pope_job
from benchmarks.subjects import random_subject
from damro_jax.checkpoint import open_checkpoint
from damro_jax.checkpoint.weights import weights_of
from damro_jax.engine import devices, pool
from damro_jax.engine.batch import look_at, make_batch
from damro_jax.engine.jobs import JobMaker
from damro_jax.engine.loop import Ring, advance
from damro_jax.engine.plan import Hardware, make_plan
from damro_jax.engine.prefill import prefill
from damro_jax.engine.sampling import Sampler, settings_table
from damro_jax.methods import make_decoding
from damro_jax.models import attention, matmul
from damro_jax.models.layers import Int8Linear
from damro_jax.models.sharding import partition

CHIP = 16 * 10**9
SCALAR = jax.ShapeDtypeStruct((), jnp.int32)


def device_bytes(tree):
    return sum(
        x.dtype.itemsize * jnp.prod(jnp.array(x.sharding.shard_shape(x.shape), float)) for x in jax.tree.leaves(tree)
    )


class Programs:
    """What a run on `platform` would call, for 16 POPE-like images with the plan for 512."""

    def __init__(self, family, scratch, platform, mesh, *, layers=32, dtype="bfloat16", method="damro", short=True):
        checkpoint = open_checkpoint(random_subject(family, layers, dtype, scratch / "model").source)
        self.mesh, self.network, processor = (
            devices.make_mesh(mesh, 0),
            checkpoint.abstract_network(),
            checkpoint.processor,
        )
        for _, param, _ in weights_of(self.network):
            sharding = NamedSharding(self.mesh, partition(param.axes, param.units, self.mesh.shape))
            param.set_value(jax.ShapeDtypeStruct(param.get_value().shape, dtype, sharding=sharding))
        decodings = [make_decoding(method).with_defaults(checkpoint.defaults("pope"))]
        maker = JobMaker(processor, self.network.reads_prompt, decodings)
        asked = (
            pope_job(scratch, 16, " Please answer this question with one word.") if short else caption_job(scratch, 1)
        )
        jobs = maker.jobs(asked.requests, None, None, short) * (32 if short else 1)
        self.weight_bytes = int(device_bytes(self.network))
        hardware = Hardware(platform, *self.mesh.shape.values(), CHIP - self.weight_bytes, dtype)
        self.plan = plan = make_plan(jobs, processor.decoder, hardware, short=short, batch_size=None)
        self.ring = Ring(plan.tokens, plan.lanes, plan.rungs[-1] if short else plan.rungs[0])
        rules, settings = settings_table(decodings, processor.shapes)
        self.sampler = Sampler(rules, False, tuple(processor.end_ids), None, 0)
        jobs = jobs[: plan.batch * plan.shards]
        self.batch = make_batch(maker, settings, plan, jobs, [look_at(processor, job.picture) for job in jobs], False)
        fixed = {"sources": maker.sources, "sampler": self.sampler, "normalisation": processor.normalisation}
        self.prefill = jax.jit(partial(prefill, **fixed, yes_no_ids=((1,), (2,)), depth=max(job.depth for job in jobs)))

    def pool(self):
        fresh, _ = self.prefill.eval_shape(self.network, self.batch)
        shapes = pool.empty_like.eval_shape(
            fresh, self.plan.slots * self.plan.shards, self.ring.end, self.plan.wide_cache
        )
        placed = partial(NamedSharding, self.mesh)
        return jax.tree.map(
            lambda x, spec: x.update(sharding=placed(spec)), shapes, jax.tree.broadcast(pool.specs(shapes), shapes)
        )

    def loop(self):
        looped = partial(advance, sampler=self.sampler, ring=self.ring, log_steps=32)
        return jax.jit(looped, donate_argnums=1), (self.network.decoder, self.pool(), SCALAR, SCALAR, SCALAR)

    def loop_memory(self):
        with jax.set_mesh(self.mesh):
            program, arguments = self.loop()
            return program.lower(*arguments).compile().memory_analysis(), int(device_bytes(arguments[1].cache))


@pytest.fixture
def pretend(monkeypatch):
    """Trace the forms of another platform. They must not outlive the test in JAX's caches."""

    def on(platform):
        monkeypatch.setattr(matmul, "platform", lambda: platform)
        jax.clear_caches()

    yield on
    jax.clear_caches()


def test_the_programs_lower_for_a_tpu_slice(family, pretend, tmp_path):
    pretend("tpu")
    programs = Programs(family, tmp_path, "tpu", "2x4")
    with jax.set_mesh(programs.mesh):
        for program, arguments in [(programs.prefill, (programs.network, programs.batch)), programs.loop()]:
            exported = jax.export.export(program, platforms=["tpu"])(*arguments)
            assert (exported.platforms, exported.nr_devices) == (("tpu",), 8)


@pytest.mark.parametrize(("mesh", "int8"), [("1x1", False), ("2x2", True)])
def test_the_programs_lower_for_cuda_with_fused_attention(mesh, int8, pretend, monkeypatch, tmp_path):
    pretend("gpu")
    monkeypatch.setattr(attention, "cudnn_is_usable", lambda *_: True)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    programs = Programs("llava", tmp_path, "gpu", mesh, layers=2, dtype="float16")
    for layer in programs.network.decoder.layers if int8 else ():
        layer.qkv = jax.eval_shape(Int8Linear, layer.qkv)
    with jax.set_mesh(programs.mesh):
        prefill_text, loop_text = (
            program.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
            for program, arguments in [(programs.prefill, (programs.network, programs.batch)), programs.loop()]
        )
    assert "__cudnn$fmhaSoftmax" in prefill_text
    assert "__cudnn$fmhaScaleBiasSoftmax" in prefill_text
    assert "stablehlo.while" in loop_text
    assert "stablehlo.scatter" not in loop_text
    assert "callback" not in loop_text


def test_the_default_plan_fits_16_gb_chips_and_holds_each_prefix_once(tmp_path):
    assert devices.model_shards(14_100_000_000, CHIP, 8) == 2
    assert devices.model_shards(14_100_000_000, 80 * 10**9, 8) == 1
    programs = Programs("llava", tmp_path, "tpu", "4x2")
    plan, (memory, cache_bytes) = programs.plan, programs.loop_memory()
    assert plan.slots >= 4
    assert plan.lanes >= 20
    token_bytes = 32 * 2 * 4096 * 2 // 2
    assert cache_bytes == plan.slots * (plan.tokens + plan.lanes * programs.ring.steps) * token_bytes
    assert plan.tokens < 2 * 620
    assert memory.alias_size_in_bytes >= cache_bytes
    assert memory.temp_size_in_bytes < cache_bytes / 4
    assert cache_bytes + memory.temp_size_in_bytes < plan.device_bytes < CHIP - programs.weight_bytes


@pytest.mark.parametrize(("dtype", "method"), [("bfloat16", "damro"), ("bfloat16", "original"), ("float16", "damro")])
def test_a_conversation_copies_no_weights(dtype, method, tmp_path):
    programs = Programs("llava", tmp_path, "cpu", "1x1", layers=3, dtype=dtype, method=method, short=False)
    smallest_matrix = 4096 * 4096 * 2
    assert programs.loop_memory()[0].temp_size_in_bytes < smallest_matrix
