"""16-bit results against float32 PyTorch at 7B width: `pytest -m gpu`. With JAX_PLATFORMS=cpu it is a rehearsal.

The yardstick is PyTorch's own error in the same 16-bit type, so no tolerance is picked to fit.
"""

import os
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

from benchmarks import baselines, inputs, ours
from benchmarks.subjects import random_subject
from damro_jax import Request
from damro_jax.engine.device.rules import LogitsProbe
from damro_jax.methods import make_decoding

pytestmark = pytest.mark.gpu

LAYERS, TOKENS, OUTLIERS = 2, 8, 4
PROMPTS = ["Is there a dog in the image?", "Is there a dining table in the image?"]


def relative_error(found, exact):
    return np.linalg.norm(np.asarray(found) - np.asarray(exact)) / np.linalg.norm(exact)


def both_branches(reference, request, result):
    """[branch, token, vocabulary], along our tokens and with our outliers."""
    seen = reference.encode(request.image)
    views = reference.whole(seen, request.prompt), reference.picked(seen, request.prompt, result.outlier_indices)
    return seen.saliency.cpu().numpy(), torch.stack([reference.logits(v, result.token_ids[:-1]) for v in views]).cpu()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", ["llava", "llava-next", "instructblip"])
@torch.no_grad()
def test_results_are_as_close_to_float32_as_pytorchs(name, dtype, tmp_path, monkeypatch):
    if jax.default_backend() != "gpu" and os.environ.get("JAX_PLATFORMS") != "cpu":
        pytest.fail("JAX finds no GPU; set JAX_PLATFORMS=cpu to rehearse without one")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    subject = random_subject(name, LAYERS, dtype, tmp_path / "model")
    photos = inputs.write_photos(tmp_path, [inputs.image_name(index) for index in range(2)])
    requests = [Request(photos[0], PROMPTS[0]), Request(photos[0], PROMPTS[1]), Request(photos[1], PROMPTS[0])]
    decoding = make_decoding("damro", outliers=OUTLIERS, greedy=True)
    found = list(ours.load(subject).run(requests, [decoding], lengths=[TOKENS] * len(requests), probe=LogitsProbe()))

    def in_pytorch(dtype):
        reference = baselines.load(replace(subject, dtype=dtype), device)
        return [both_branches(reference, requests[index], result) for index, _, result in found]

    exact = in_pytorch("float32")
    # A CPU has no fast float16, so a rehearsal scales bfloat16's error by the three bits that float16 adds.
    stand_in = dtype == "float16" and device == "cpu"
    rounded = exact if dtype == "float32" else in_pytorch("bfloat16" if stand_in else dtype)
    for (_, _, result), (saliency, logits), (their_saliency, their_logits) in zip(found, exact, rounded, strict=True):
        pairs = [(result.saliency, saliency, their_saliency)]
        pairs += zip((result.observed["full"], result.observed["negative"]), logits, their_logits, strict=True)
        for mine, truth, theirs in pairs:
            allowed = 1e-4 if dtype == "float32" else 1.5 * relative_error(theirs, truth) / (8 if stand_in else 1)
            assert relative_error(mine, truth) <= allowed
        assert result.outlier_indices == np.argsort(-result.saliency, kind="stable")[:OUTLIERS].tolist()
