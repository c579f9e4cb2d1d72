"""The model as a model: logits, scores, the forward pass, and what it takes and gives in a notebook."""

import io

import jax
import numpy as np
import pytest
import torch
from PIL import Image

from convert.reference import contrast
from damro_jax import DamroError, Result
from damro_jax.engine.host import jobs
from tests.families.test_parity import PROMPT, close

ANSWER = [400, 17, 400, 903, 55]


def test_logits_and_scores_along_a_given_answer(tiny, reference, photos):
    model, oracle, settings = tiny("llava"), reference("llava"), {"alpha": 1.5, "beta": 0, "outliers": 4}
    seen = oracle.encode(photos[0])
    branches = oracle.whole(seen, PROMPT), oracle.picked(seen, PROMPT, seen.outliers(4))
    full, negative = (oracle.logits(branch, ANSWER[:-1]) for branch in branches)
    final = contrast(1.5, 0)(full, negative, 0).log_softmax(-1)

    logits = model.logits(photos[0], PROMPT, ANSWER, **settings)
    close(logits.full, full)
    close(logits.negative, negative)
    close(logits.final, final, atol=1e-3)
    close(model.logits(photos[0], PROMPT, **settings).full, full[:1])

    given, shorter, empty = model.score(photos[0], PROMPT, [ANSWER, ANSWER[:2], ""], **settings)
    close(given.logprobs, final[range(len(ANSWER)), ANSWER], atol=1e-3)
    assert (shorter.logprob, empty.logprob) == pytest.approx((sum(given.logprobs[:2]), 0), abs=1e-4)
    assert not given.is_greedy
    assert model.score(photos[0], PROMPT, ANSWER, beta=0.9).logprob == -np.inf


@pytest.mark.parametrize("settings", [{"method": "pai", "repetition_penalty": 1.4}, {"method": "vista"}])
def test_an_answer_scores_what_it_was_generated_with(settings, tiny, photos):
    model, requests = tiny("llava"), [(photos[0], PROMPT), (photos[1], PROMPT)]
    results = model.generate(requests, greedy=True, max_new_tokens=5, **settings)
    for result, score in zip(results, model.score(requests, results, **settings), strict=True):
        assert score.is_greedy
        assert score.logprobs == pytest.approx(result.logprobs, abs=1e-3)


def test_a_long_answer_is_scored_in_parts_without_spelling_out_every_start(tiny, photos, monkeypatch):
    model, answer = tiny("llava"), ANSWER * 2
    whole = model.score(photos[0], PROMPT, answer, beta=0)
    spelt = []
    monkeypatch.setattr(jobs, "MAX_SHORT_ROWS", len(ANSWER))
    monkeypatch.setattr(type(model.checkpoint.processor.tokenizer), "decode", lambda _, ids: spelt.extend(ids) or "")
    assert model.score(photos[0], PROMPT, answer, beta=0).logprobs == pytest.approx(whole.logprobs, abs=1e-4)
    assert len(spelt) <= len(answer)


@pytest.mark.parametrize("answer", [[10**6], [1.5], None])
def test_a_bad_answer_is_refused(answer, tiny, photos):
    with pytest.raises(DamroError, match="answer"):
        tiny("llava").score(photos[0], PROMPT, answer)


def test_the_forward_pass(family, tiny, reference, photos):
    model, oracle = tiny(family), reference(family)
    logits = jax.jit(lambda network, inputs: network(**inputs))(model.network, model.inputs(photos[0], PROMPT))
    close(
        logits[0], oracle.head(oracle.forward(oracle.whole(oracle.encode(photos[0]), PROMPT), []).last_hidden_state[0])
    )


def test_the_gradient_for_each_picture_of_a_batch(tiny, reference, photos):
    model, oracle = tiny("llava"), reference("llava")
    inputs = [model.inputs(photo, PROMPT) for photo in photos[:2]]
    gradient = jax.grad(lambda pixels: model.network(pixels, inputs[0]["ids"])[0, -1, 7])
    ours = jax.jit(jax.vmap(gradient))(np.stack([each["pixels"] for each in inputs]))
    for photo, own in zip(photos, ours, strict=False):
        seen = oracle.encode(photo, torch.Tensor.requires_grad_)
        oracle.logits(oracle.whole(seen, PROMPT))[0, 7].backward()
        expected = seen.tiles.pixels.grad.permute(0, 2, 3, 1)
        close(own[0], expected, atol=1e-3 * float(expected.abs().max()))


def test_a_picture_may_be_an_array_bytes_or_a_file(tiny, photos):
    data, pixels = photos[0].read_bytes(), np.asarray(Image.open(photos[0]))
    pictures = [photos[0], data, io.BytesIO(data), pixels, jax.numpy.asarray(pixels), pixels / 255]
    first, *others = tiny("llava").generate(pictures, PROMPT, greedy=True, max_new_tokens=4)
    for other in others:
        assert other.token_ids == first.token_ids
        assert other.logprobs == pytest.approx(first.logprobs, abs=1e-4)


@pytest.mark.parametrize("picture", [b"not a picture", np.zeros(5), np.full((8, 8, 3), -2.0), io.StringIO("text")])
def test_what_is_no_picture_is_refused(picture, tiny):
    with pytest.raises(DamroError):
        tiny("llava").generate(picture, PROMPT)


def test_a_notebook_shows_an_answer_as_text():
    shown = Result("<b>a & b</b>", [1], [-0.5], [], "eos")._repr_html_()
    assert "&lt;b&gt;a &amp; b" in shown
    assert "<b>" not in shown
