"""A plan holds its jobs, and always leaves a way forward.

That its bytes are enough is for a compiler to say: tests/h100/test_programs.py and tests/test_full_size.py ask them.
"""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from damro_jax.engine.host.plan import Hardware, group_by_shape, make_plan
from damro_jax.nn.config import DecoderConfig, VisionConfig
from damro_jax.support.errors import DamroError

VICUNA_7B = DecoderConfig()
CLIP = VisionConfig(1024, 4096, 24, 16, 336, 14)


def job(tokens, questions, limit=1024):
    rows = [SimpleNamespace(limit=limit, tokens=[])] * questions
    branches = 2 * questions
    return SimpleNamespace(
        tree=SimpleNamespace(items=range(tokens)), rows=rows, leaves=range(branches), branch_count=branches
    )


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
            plan = make_plan(run, VICUNA_7B, CLIP, hardware, short=short, batch_size=batch_size)
        except DamroError:
            assert batch_size or hardware.free_bytes < 10 * 10**9
            continue
        assert 1 <= plan.batch <= plan.slots
        assert all(len(each.tree.items) <= plan.tokens and len(each.rows) <= plan.rows for each in run)
        assert bool(plan.cache_sizes) == any(each.rows[0].limit > 1 for each in run)
        token_bytes = 32 * 2 * 4096 * 2 // hardware.model_shards
        longest = plan.tokens + plan.lanes * max(plan.cache_sizes, default=0)
        caches = (plan.slots * longest * (1 + plan.wide_cache) + plan.batch * plan.tokens) * token_bytes
        assert max(caches, plan.device_bytes) <= hardware.free_bytes


def test_a_cpu_widens_its_cache_only_where_memory_allows():
    def plan(gigabytes):
        return make_plan(
            [job(3400, 10)] * 50,
            VICUNA_7B,
            CLIP,
            Hardware("cpu", 1, 1, gigabytes * 10**9, "bfloat16"),
            short=True,
            batch_size=None,
        )

    assert plan(30).wide_cache
    assert not plan(9).wide_cache
    with pytest.raises(DamroError, match="too little memory"):
        plan(3)
