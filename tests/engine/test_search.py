"""Beams, the repetition penalty and stop texts."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import RepetitionPenaltyLogitsProcessor

import damro_jax
from convert.inputs import IMAGE
from convert.reference import contrast
from damro_jax.engine.device.choosing import STOP_FOUND
from damro_jax.engine.host.stops import stop_table
from damro_jax.methods import make_decoding
from damro_jax.support.errors import DamroError

PROMPTS = ["Describe this image.", "What is there?"]
TOKENS = 10
# So many end tokens that most answers end by themselves, at different lengths.
END_IDS = list(range(2, 960, 9))


def generated(oracle, photo, prompt, method, beams, repetition_penalty, length_penalty=1):
    seen = oracle.encode(photo)
    features = [oracle.config.image_token_id] * seen.features.shape[1]
    ids = torch.tensor([[n for item in oracle.inputs.ids(prompt) for n in (features if item == IMAGE else [item])]])
    negative = oracle.picked(seen, prompt, seen.outliers(3))

    def contrasted(texts, scores):
        logits = torch.stack([oracle.logits(negative, text[ids.shape[1] :].tolist())[-1] for text in texts])
        combined = contrast(1, 0.01)(scores, logits, 0)
        return combined.log_softmax(-1)

    output = oracle.model.generate(
        input_ids=ids,
        pixel_values=seen.tiles.pixels,
        logits_processor=[contrasted] * (method == "damro") + [RepetitionPenaltyLogitsProcessor(repetition_penalty)],
        do_sample=False,
        max_new_tokens=TOKENS,
        eos_token_id=END_IDS,
        pad_token_id=0,
        **({"num_beams": beams, "length_penalty": length_penalty} if beams > 1 else {}),
    )
    return output[0, ids.shape[1] :].tolist()


def test_beams_and_penalties_follow_transformers(folder, reference, photos):
    model = damro_jax.load(folder("llava"), dtype="float32", mesh="1x1")
    model.checkpoint.processor.end_ids = END_IDS
    searches = [
        {"method": method, "beams": 3, "length_penalty": length, "repetition_penalty": repetition}
        for method in ("original", "damro")
        for length, repetition in ((1.0, 1.0), (0.0, 1.0), (2.0, 1.5), (-0.5, 0.6))
    ]
    searches += [{"method": "original", "beams": 1, "repetition_penalty": penalty} for penalty in (0.5, 3.0)]
    fixed = {"greedy": True, "max_new_tokens": TOKENS, "alpha": 1, "beta": 0.01, "outliers": 3}
    requests = [(photo, prompt) for photo in photos[:2] for prompt in PROMPTS]
    results = list(model.run(requests, [make_decoding(**search, **fixed) for search in searches]))
    for index, way, result in results:
        assert result.token_ids == generated(reference("llava"), *requests[index], **searches[way]), searches[way]
        assert (result.stop_reason == "eos") == (result.token_ids[-1] in END_IDS)
    assert {result.stop_reason for _, _, result in results} == {"eos", "length"}
    assert len({len(result.token_ids) for _, _, result in results}) > 4


class Spelled:
    """A tokenizer of which only the tokens' bytes matter."""

    def __init__(self, pieces):
        self.spellings = lambda size: [piece.encode() for piece in pieces]


texts = st.text("ab é", max_size=4)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(texts, min_size=1, max_size=8), st.lists(texts.filter(bool), min_size=1, max_size=3))
def test_the_table_stops_at_the_token_that_completes_a_stop_text(pieces, stops):
    table, state, text = stop_table(Spelled(pieces), tuple(stops), len(pieces)), 0, ""
    for token, piece in enumerate(pieces):
        state, text = table[state, token], text + piece
        assert (state == STOP_FOUND) == any(stop in text.lstrip() for stop in stops)
        if state == STOP_FOUND:
            break


def test_an_answer_ends_before_its_stop_text(tiny, photos):
    model, request = tiny("llava"), (photos[0], PROMPTS[0])
    free = model.generate(*request, max_new_tokens=12)
    stop = re.findall(r"[a-z] w\d", free.text)[0]
    *growing, last = model.stream(*request, max_new_tokens=12, stop=["never said", stop])
    assert (last.text, last.stop_reason) == (free.text[: free.text.index(stop)].rstrip(), "stop")
    assert 1 < len(last.token_ids) < 12
    assert last.token_ids == free.token_ids[: len(last.token_ids)]
    np.testing.assert_allclose(last.logprobs, free.logprobs[: len(last.token_ids)], atol=1e-4)
    assert all(last.text.startswith(partial.text) for partial in growing)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"beams": 0}, "--beams must be a whole number from 1 to 32"),
        ({"beams": 2, "top_p": 0.9}, "takes no --temperature, --top-k or --top-p"),
        ({"repetition_penalty": 0}, "--repetition-penalty must be"),
        ({"stop": ""}, "--stop must be text that is not empty"),
        ({"stop": ["a" * 300, "b" * 300]}, "past the limit of 512 bytes"),
    ],
)
def test_bad_settings_are_named(given, message):
    with pytest.raises(DamroError, match=message):
        make_decoding("damro", **given)
