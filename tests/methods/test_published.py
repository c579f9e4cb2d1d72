"""PAI, VISTA, DoLa, DeCo and ICD against plain passes, and against what their official code gave."""

import json

import numpy as np
import pytest

import damro_jax
from convert import inputs
from damro_jax.methods import Setup, make_decoding
from damro_jax.methods.dola import candidate_layers
from tests.methods import plain
from tests.support import FAMILIES, quick_on

PROMPTS = ["Is there a dog in the image?", "Is there a cat?"]
SENTENCE = "You are a confused detector."
ATTENTION = {"alpha": 0.6, "gamma": 1.4, "beta": 0.05, "last_layer": 1}
CASES = [
    ("pai", {**ATTENTION, "first_layer": 0, "guidance": True}),
    ("pai", {**ATTENTION, "first_layer": 1, "guidance": False}),
    ("vista", {"strength": 0.3, "mix": 0.3, "first_layer": 0, "last_layer": 1}),
    ("dola", {"layers": (0, 1), "beta": 0.02}),
    ("deco", {"alpha": 2, "candidates": 9, "mass": 0.5, "first_layer": 0, "last_layer": 1}),
    ("icd", {"alpha": 1.5, "beta": 0.05, "sentence": SENTENCE}),
    ("icd", {"alpha": 1.5, "beta": 0.05, "sentence": SENTENCE, "placement": "question"}),
]


def disturbed(oracle, seen, prompt, placement, monkeypatch):
    if placement == "question":
        return oracle.whole(seen, f"{SENTENCE} {prompt}")
    if oracle.kind == "instructblip":
        features = oracle.project(seen.states, "you are a confused detector")
        return oracle.splice(oracle.inputs.ids(prompt), [features[0]])
    system, chat_text = {"role": "system", "content": [{"type": "text", "text": SENTENCE}]}, oracle.inputs.chat_text
    with monkeypatch.context() as patch:
        patch.setattr(inputs, "LLAVA_PROMPT", SENTENCE + " USER: <image>\n{} ASSISTANT:")
        patch.setattr(oracle.inputs, "chat_text", lambda turns: chat_text([system, *turns]))
        return oracle.whole(seen, prompt)


@quick_on("llava", among=[*FAMILIES, "llava-next-mistral", "qwen2.5-vl", "qwen3-vl"])
def test_each_equals_its_plain_passes(family, tiny, reference, photos, monkeypatch):
    oracle, requests = reference(family), [(photos[0], prompt) for prompt in PROMPTS]
    decodings = [make_decoding(name, max_new_tokens=4, **fields) for name, fields in CASES]
    seen, results = oracle.encode(photos[0]), list(tiny(family).run(requests, decodings))
    assert len(results) == len(PROMPTS) * len(CASES)
    for index, way, result in results:
        (name, fields), prompt, ids = CASES[way], PROMPTS[index], result.token_ids
        whole, second = oracle.whole(seen, prompt), oracle.blind(prompt)
        if name == "icd":
            second = disturbed(oracle, seen, prompt, fields.get("placement"), monkeypatch)
        scores = [getattr(plain, name)(oracle, whole, second, ids[:n], **fields) for n in range(len(ids))]
        expected = [row.log_softmax(-1)[token] for row, token in zip(scores, ids, strict=True)]
        np.testing.assert_allclose(result.logprobs, expected, atol=1e-3, err_msg=str(CASES[way]))
        assert min(result.logprobs) < -0.05, "a token that is certain shows nothing"


def test_the_official_codes_outputs(shared):
    model = damro_jax.load(shared / "reference/llava-deep", dtype="float32", mesh="1x1")
    cases = json.loads((shared / "reference/llava-deep.json").read_text())["cases"]
    requests = [(shared / "coco/images" / case["image"], case["prompt"]) for case in cases]
    decodings = [
        make_decoding(
            run["method"], greedy=True, max_new_tokens=len(run["token_ids"]), **run["fields"], **run["options"]
        )
        for run in cases[0]["runs"]
    ]
    results = list(model.run(requests, decodings))
    assert len(results) == sum(len(case["runs"]) for case in cases)
    for index, way, result in results:
        expected = cases[index]["runs"][way]
        assert result.token_ids == expected["token_ids"], expected["method"]
        if "logprobs" in expected:
            np.testing.assert_allclose(result.logprobs, expected["logprobs"], atol=1e-3, rtol=0)


def setup(layers=32, tied=False, task="caption"):
    return Setup("llava", layers, tied, False, task, 2, 10)


@pytest.mark.parametrize(
    ("layers", "model", "expected"),
    [
        ("low", setup(), range(0, 16, 2)),
        ("HIGH", setup(), range(16, 32, 2)),
        ("low", setup(30, tied=True), range(2, 15, 2)),
        ("low", setup(2, tied=True), [1]),
        ("high", setup(48), range(28, 48, 2)),
        ([3, 40], setup(), [3]),
    ],
)
def test_dolas_candidates(layers, model, expected):
    assert candidate_layers(layers, model) == tuple(expected)


@pytest.mark.parametrize(
    ("name", "model", "expected"),
    [
        ("pai", setup(), {"alpha": 0.2, "gamma": 1.1, "first_layer": 2, "last_layer": 31}),
        ("vista", setup(), {"strength": 0.17, "first_layer": 26, "last_layer": 31}),
        ("vista", setup(task="pope"), {"strength": 0.01}),
        ("deco", setup(), {"alpha": 0.6, "first_layer": 20, "last_layer": 28}),
        ("deco", setup(16), {"first_layer": 10, "last_layer": 14}),
        ("icd", setup(), {"alpha": 1, "placement": "system"}),
    ],
)
def test_defaults_follow_the_task_and_the_depth(name, model, expected):
    method = make_decoding(name).with_defaults(model).method
    assert {field: getattr(method, field) for field in expected} == expected
