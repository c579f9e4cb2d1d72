"""Top-k and top-p without a sort keep the tokens that a sort keeps."""

import jax
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from damro_jax.engine.device.truncation import truncated

VOCABULARY = 3000
truncate = jax.jit(truncated)


def kept_by_sorting(scores, temperature, top_k, top_p):
    scores = (scores.astype(np.float64) - scores.max()) / temperature
    ranked = np.sort(scores)[::-1]
    ranked = ranked[ranked >= ranked[min(top_k or VOCABULARY, VOCABULARY) - 1]]
    before = (np.cumsum(np.exp(ranked)) - np.exp(ranked)) / np.exp(ranked).sum()
    return (scores >= ranked[(before < top_p) | (top_p >= 1)].min()) & (scores > -np.inf)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@example(seed=0, spread=1e-6, tied=False, plausible=VOCABULARY, temperature=1, top_k=0, top_p=0.31)
@given(
    seed=st.integers(0, 99),
    spread=st.sampled_from([1e-6, 0.1, 1, 4, 30, 1e6]),
    tied=st.booleans(),
    plausible=st.sampled_from([1, 7, VOCABULARY]),
    temperature=st.sampled_from([1e-6, 0.7, 1, 1e6]),
    top_k=st.sampled_from([0, 1, 2, 50, VOCABULARY - 1, 2**31 - 1]),
    top_p=st.sampled_from([1e-6, 0.31, 0.9, 0.999, 1.0]),
)
def test_the_tokens_kept_are_those_of_a_sort(seed, spread, tied, plausible, temperature, top_k, top_p):
    scores = np.random.default_rng(seed).normal(0, spread, VOCABULARY).astype(np.float32)
    scores = np.where(np.arange(VOCABULARY) < plausible, scores.round() if tied else scores, -np.inf)
    scores -= scores.max()
    found = np.asarray(truncate(scores, np.float32(temperature), np.int32(top_k), np.float32(top_p)))
    kept = found > -np.inf
    np.testing.assert_allclose(found[kept], scores[kept] / temperature, rtol=1e-6)
    # A float32 sum cannot tell on which side of p a token lies that is this near to it.
    fewest, most = (
        kept_by_sorting(scores, temperature, top_k, top_p * (1 + error * (top_p < 1))) for error in (-1e-6, 1e-6)
    )
    assert (fewest <= kept).all() and (kept <= most).all()


def test_the_search_ends_on_scores_that_are_not_numbers():
    settings = np.float32(1), np.int32(5), np.float32(0.9)
    assert not np.isfinite(truncate(np.full(VOCABULARY, np.nan, np.float32), *settings)).any()
