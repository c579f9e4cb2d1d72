"""Outputs recorded from the DAMRO authors' released code, and from trained SmolVLM under transformers."""

import json

import numpy as np
import pytest

import damro_jax
from damro_jax.checkpoint import open_checkpoint
from tests.support import slow

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def check_case(model, shared, case, method, key=None):
    expected = case[key or method]
    result = model.generate(
        shared / "coco/images" / case["image"],
        case["prompt"],
        method=method,
        greedy=True,
        max_new_tokens=len(expected["token_ids"]),
        **{name: case[name] for name in ("alpha", "beta", "outliers")},
    )
    assert result.token_ids == expected["token_ids"]
    np.testing.assert_allclose(result.logprobs, expected["logprobs"], atol=1e-3, rtol=0)
    assert result.outlier_indices == (case["outlier_indices"] if method == "damro" else [])
    assert result.text == expected.get("text", result.text)


def cases(shared, name):
    return json.loads((shared / f"reference/{name}.json").read_text())["cases"]


def in_form(source, form, tmp_path):
    if form == "orbax":
        open_checkpoint(source).convert(source := tmp_path / "orbax")
    return source


@pytest.mark.parametrize("name", ["llava", "llava-next", "instructblip"])
@pytest.mark.parametrize("form", ["hub", slow("orbax")])
def test_the_papers_models(shared, name, form, tmp_path):
    model = damro_jax.load(in_form(shared / "reference" / name, form, tmp_path), dtype="float32", mesh="1x1")
    for case in cases(shared, name):
        items = model.checkpoint.processor.items(case["prompt"], (), 1)
        text = [item for item in items if 0 <= item < 32000]
        assert text == [item for item in case["input_ids"] if item != 32000]
        check_case(model, shared, case, "original")
        check_case(model, shared, case, "damro")


def test_instructblip_with_the_released_indexing(shared):
    model = damro_jax.load(shared / "reference/instructblip", dtype="float32", mesh="1x1", released_indexing=True)
    for case in cases(shared, "instructblip"):
        check_case(model, shared, case, "damro", "damro_released")


@pytest.mark.parametrize("tiles", [False, slow(True)])
@pytest.mark.parametrize("form", ["hub", slow("orbax")])
def test_trained_smolvlm(shared, tiles, form, tmp_path):
    model = damro_jax.load(in_form(SMOLVLM, form, tmp_path), dtype="float32", mesh="1x1", tiles=tiles)
    for case in cases(shared, "smolvlm"):
        if case["tiles"] == tiles:
            check_case(model, shared, case, "original")
            check_case(model, shared, case, "damro")
