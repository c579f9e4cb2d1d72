from itertools import pairwise
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from damro_jax.engine.device.choosing import Computed, Sources, choose
from damro_jax.engine.device.rules import Sampler, Tables
from damro_jax.engine.device.state import Answers, Progress, SamplingParams, Status
from damro_jax.engine.host.recipes import Recipes
from damro_jax.methods import M3id, Noised, make_decoding
from damro_jax.nn.config import DecoderConfig
from damro_jax.support.errors import DamroError

VOCABULARY = 700
FULL, NEGATIVE = np.random.default_rng(0).normal(0, 1.5, (2, VOCABULARY)).astype(np.float32)


PROCESSOR = SimpleNamespace(
    decoder=DecoderConfig(VOCABULARY), side=0, ranked_tokens=64, tokens_per_tile=0, reads_prompt=False
)


def draw_many(decoding, rows, count=0, logits=(FULL, NEGATIVE)):
    recipes = Recipes(PROCESSOR, [decoding])
    (rule,), zeros = recipes.rules, np.zeros((1, rows), np.int32)
    sampler, tables = Sampler((rule,), (), (VOCABULARY,), None, 0), Tables((recipes.settings(0),), (None,), ())
    keys = np.random.default_rng(1).integers(0, 2**32, (1, rows, 2), np.uint32)
    params = SamplingParams(zeros, keys, zeros + 9999, zeros > 0, None, None)
    answers = Answers(params, Progress(zeros[..., None] == 0, zeros[..., None], zeros + count))
    read = np.broadcast_to(np.arange(rule.branches), (1, rows, 1, rule.branches))
    computed = Computed(np.array([logits]), np.isfinite([logits]).all(axis=-1), None, None)
    choice = jax.jit(choose, static_argnums=0)(
        sampler, tables, computed, [Sources(read, zeros)], [answers], [zeros == 0]
    )
    return jax.tree.map(lambda x: np.asarray(x[0]), choice.draws[0]), np.asarray(choice.logprobs[0][0, 0])


@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.1},
        {"beta": 0, "temperature": 3},
        {"beta": 0.02, "temperature": 2, "top_k": 40, "top_p": 0.8},
        {"beta": 0, "top_k": 10**6, "top_p": 0.9},
    ],
)
def test_samples_follow_the_stated_distribution(settings):
    decoding = make_decoding("damro", alpha=0.5, outliers=1, **settings)
    plausible = np.exp(FULL) >= settings["beta"] * np.exp(FULL).max()
    scores = torch.tensor(np.where(plausible, 1.5 * FULL - 0.5 * NEGATIVE, -np.inf))[None]
    scores = TemperatureLogitsWarper(float(decoding.temperature))(None, scores)
    scores = TopPLogitsWarper(decoding.top_p)(None, TopKLogitsWarper(decoding.top_k or VOCABULARY)(None, scores))
    expected = scores[0].double().softmax(-1).numpy()

    drawn, logprobs = draw_many(decoding, rows := 20_000)
    np.testing.assert_allclose(np.exp(logprobs), expected, atol=1e-6)
    np.testing.assert_allclose(drawn.logprob, np.log(expected[drawn.token]), atol=1e-4)
    counts, common = np.bincount(drawn.token, minlength=VOCABULARY), expected * rows >= 5
    observed, predicted = (np.append(x[common], x[~common].sum()) for x in (counts, expected * rows))
    assert chisquare(observed[predicted > 0], predicted[predicted > 0]).pvalue > 1e-3


def test_each_step_has_its_own_draws():
    tokens = [draw_many(make_decoding("original"), 200, count)[0].token for count in range(3)]
    assert all(np.mean(first == second) < 0.1 for first, second in pairwise(tokens))


def test_alpha_0_with_beta_0_is_original(tiny, photos):
    model = tiny("llava")
    plain = model.generate(photos[0], "Describe.", method="original", max_new_tokens=10)
    null = model.generate(photos[0], "Describe.", alpha=0, beta=0, max_new_tokens=10)
    assert null.token_ids == plain.token_ids
    np.testing.assert_allclose(null.logprobs, plain.logprobs, atol=1e-4)
    assert model.generate(photos[0], "Describe.", max_new_tokens=10).token_ids != plain.token_ids


@pytest.mark.parametrize("branch", [0, 1])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_logits_are_flagged(branch, value):
    logits = np.array([FULL, NEGATIVE])
    logits[branch, FULL.argmin()] = value
    assert draw_many(make_decoding("vcd"), 1, logits=logits)[0].status == Status.NOT_FINITE


def test_the_noise_schedule():
    assert Noised(999).signal_share ** 0.5 == pytest.approx(0.285042, abs=1e-6)
    assert Noised(500).signal_share ** 0.5 == pytest.approx(0.863017, abs=1e-6)


def test_m3id_contrasts_only_below_its_threshold():
    full, negative = np.log([0.6, 0.3, 0.1]), np.log([0.8, 0.1, 0.1])
    below, above = (
        M3id(0.2, threshold).combine(jnp.array(full), jnp.array(negative), 3.0) for threshold in (0.61, 0.59)
    )
    np.testing.assert_allclose(below, full + np.expm1(0.6) * (full - negative), atol=1e-5)
    np.testing.assert_allclose(above, full, atol=1e-5)


@pytest.mark.parametrize("temperature", [1e-6, 1, 1e6])
@pytest.mark.slow
def test_m3id_is_valid_at_step_1024(temperature):
    drawn, logprobs = draw_many(make_decoding("m3id", forgetting=0.2, temperature=temperature), 50, count=1023)
    assert (drawn.status == Status.GOING).all()
    assert (drawn.token == (FULL - NEGATIVE).argmax()).all()
    assert np.exp(logprobs).sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("alpha", -1),
        ("alpha", float("nan")),
        ("beta", 1.5),
        ("outliers", 0),
        ("outliers", 2.5),
        ("temperature", 0),
        ("top_p", 0),
        ("top_k", -1),
        ("seed", -1),
        ("max_new_tokens", 0),
    ],
)
def test_settings_out_of_range_are_refused_by_name(setting, value):
    with pytest.raises(DamroError, match=f"--{setting.replace('_', '-')} must"):
        make_decoding("damro", **{setting: value})
