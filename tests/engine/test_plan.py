"""A plan holds its jobs, and always leaves a way forward.

That its bytes are enough is for a compiler to say: tests/benchmarks/h100 and test_full_size.py ask them.
"""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from damro_jax.engine.device.rules import Rule
from damro_jax.engine.host.lengths import MOST_LENGTHS, kept_lengths, round_up
from damro_jax.engine.host.plan import Footprint, Hardware, make_plan
from damro_jax.engine.host.shapes import group_by_shape, shape_of
from damro_jax.methods.branches import Readout
from damro_jax.nn import matmul
from damro_jax.nn.config import DecoderConfig, VisionConfig
from damro_jax.support.errors import DamroError

VICUNA_7B = DecoderConfig()
CLIP = VisionConfig(1024, 4096, 24, 16, 336, 14)
TWO_BRANCHES = Rule(None, (Readout(0, (), True), Readout(1, (), True)), False, 1, False, False, 0, ())


def job(tokens, questions, limit=1024):
    generations = [SimpleNamespace(limit=limit, length=0)] * questions
    return SimpleNamespace(
        group=SimpleNamespace(pictures=[None]),
        readers={},
        tile_tokens=576,
        one_of_many=True,
        prompts=SimpleNamespace(size=tokens, leaves=range(2 * questions)),
        generations={0: generations},
        everyone=generations,
        branches={0: np.zeros((questions, 1, 2, 3))},
        branch_count=2 * questions,
    )


def plan_for(jobs, hardware, short, batch_size=None):
    footprint = Footprint(VICUNA_7B, CLIP, hardware, shape_of(jobs, [TWO_BRANCHES], short))
    return make_plan(jobs, footprint, short=short, batch_size=batch_size)


jobs = st.lists(
    st.builds(job, st.integers(40, 3500), st.integers(1, 16), st.sampled_from([1, 2, 100, 1024])),
    min_size=1,
    max_size=40,
)
hardware = st.builds(
    Hardware,
    st.sampled_from(["cpu", "gpu", "tpu"]),
    st.integers(1, 4),
    st.sampled_from([1, 2, 4]),
    st.integers(1, 120).map(lambda gb: gb * 10**9),
    st.sampled_from(["bfloat16", "float16"]),
)


@settings(derandomize=True, deadline=None, database=None)
@given(jobs, hardware, st.booleans(), st.none() | st.integers(1, 50))
def test_a_plan_holds_its_jobs_within_the_memory(jobs, hardware, short, batch_size):
    runs = list(group_by_shape(jobs))
    assert sorted(id(each) for run in runs for each in run) == sorted(map(id, jobs))
    for run in runs:
        try:
            plan = plan_for(run, hardware, short, batch_size)
        except DamroError:
            assert batch_size or hardware.free_bytes < 10 * 10**9
            continue
        shape = plan.shape
        assert 1 <= plan.batch <= plan.slots
        assert all(each.prompts.size <= shape.tokens and len(each.everyone) <= shape.answers[0] for each in run)
        assert bool(plan.cache_sizes) == any(each.everyone[0].limit > 1 for each in run)
        token_bytes = 32 * 2 * 4096 * 2 // hardware.model_shards
        longest = shape.tokens + shape.lanes * max(plan.cache_sizes, default=0)
        caches = (plan.slots * longest * (1 + plan.wide_cache) + plan.batch * shape.tokens) * token_bytes
        assert max(caches, plan.device_bytes) <= hardware.free_bytes


def test_a_cpu_widens_its_cache_only_where_that_is_faster_and_memory_allows(monkeypatch):
    def plan(gigabytes):
        return plan_for([job(3400, 10)] * 50, Hardware("cpu", 1, 1, gigabytes * 10**9, "bfloat16"), short=True)

    monkeypatch.setattr(matmul, "NEW_BFLOAT16_KERNELS", True)
    assert not plan(30).wide_cache
    monkeypatch.setattr(matmul, "NEW_BFLOAT16_KERNELS", False)
    assert plan(30).wide_cache
    assert not plan(9).wide_cache
    with pytest.raises(DamroError, match="too little memory"):
        plan(3)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 100).map(lambda steps: 32 * steps), min_size=1), st.sampled_from([0, 100, 10**4, 10**9]))
def test_a_length_is_given_up_only_where_its_padding_costs_less_than_a_compile(needed, compile_tokens):
    kept = kept_lengths(needed, compile_tokens)
    padding = [round_up(each, kept) - each for each in needed]
    assert set(kept) <= set(needed) and min(padding) >= 0
    assert sum(padding) <= compile_tokens * (len(set(needed)) - len(kept))
    if compile_tokens == 10**9:
        assert kept == [max(needed)]


def test_padding_is_cheap_on_a_gpu_and_dear_on_a_cpu():
    jobs = [job(tokens, 1) for tokens in range(640, 1280, 64)] * 50

    def lengths(platform):
        plan = plan_for(jobs, Hardware(platform, 1, 1, 60 * 10**9, "bfloat16"), short=False)
        return len(kept_lengths([each.prompts.size for each in jobs], plan.compile_tokens))

    assert (lengths("gpu"), lengths("cpu")) == (MOST_LENGTHS, 10)


def test_only_many_short_jobs_get_a_pool_of_their_own():
    def pools(long, short):
        return [len(group) for group in group_by_shape([job(3000, 1)] * long + [job(200, 1)] * short)]

    assert (pools(2, 3), pools(80, 20), pools(2, 50)) == ([5], [100], [2, 50])
