"""Qwen2.5-VL-7B and Qwen3-VL-8B at full size, with shapes in place of weights."""

from dataclasses import replace

import jax
import pytest

from benchmarks.h100.rehearsal import rehearse
from benchmarks.inputs import conversation_job
from benchmarks.subjects import random_subject
from tests.benchmarks.h100.test_programs import check
from tests.engine.test_full_size import TPU

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen3-vl"])
def test_they_compile_for_an_h100(family, tmp_path):
    job = replace(conversation_job(tmp_path, 3), settings={"method": "damro", "top_p": 0.9})
    check(rehearse(random_subject(family, 32, "bfloat16", tmp_path / "model"), job))


@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen3-vl"])
def test_they_lower_for_a_tpu_slice(family, tmp_path):
    subject = replace(random_subject(family, 32, "bfloat16", tmp_path / "model"), mesh="2x4")
    job = replace(conversation_job(tmp_path, 3), settings={"method": "damro", "top_p": 0.9})
    rehearsal = rehearse(subject, job, TPU)
    assert {"vision", "prefill", "insert", "decode"} <= set(rehearsal.peaks)
    for program in rehearsal.programs:
        with jax.set_mesh(program.mesh):
            exported = jax.export.export(program.jitted, platforms=["tpu"])(*program.arguments())
        assert (exported.platforms, exported.nr_devices) == (("tpu",), 8)
