"""The engine against what the PyTorch reference once gave. This needs neither PyTorch nor any download."""

import json

import pytest

import damro_jax
from damro_jax.engine.device.rules import LogitsProbe
from damro_jax.methods import make_decoding
from tests.checkpoints import SHAPES, build
from tests.recorded.cases import HOME, LOGIT_STRIDE, PROMPTS, SETTINGS, TOKENS, picture

METHODS = ("original", "damro")


@pytest.mark.parametrize("family", SHAPES)
def test_outliers_logits_and_greedy_answers(family, tmp_path):
    recording, image = json.loads((HOME / f"{family}.json").read_text()), picture()
    model = damro_jax.load(build(family, tmp_path, recording["shapes"]), dtype="float32", mesh="1x1")
    decodings = [make_decoding(method, greedy=True, max_new_tokens=TOKENS, **SETTINGS) for method in METHODS]
    results = list(model.run([(image, prompt) for prompt in PROMPTS], decodings, probe=LogitsProbe()))

    assert len(results) == len(PROMPTS) * len(METHODS)
    for request, way, result in results:
        expected, method = recording[PROMPTS[request]], METHODS[way]
        assert result.token_ids == expected[method]["token_ids"]
        assert result.logprobs == pytest.approx(expected[method]["logprobs"], abs=1e-3)
        if method == "damro":
            assert result.outlier_indices == recording["outliers"]
            for branch in ("full", "negative"):
                assert result.observed[branch][0, ::LOGIT_STRIDE] == pytest.approx(expected[branch], abs=2e-4)
