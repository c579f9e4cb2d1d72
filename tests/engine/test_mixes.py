"""Whatever methods and settings run together, each gives the answers that it gives alone."""

import random

import pytest

import damro_jax
from damro_jax.engine.host import plan
from damro_jax.methods import METHODS, make_decoding
from tests.engine.test_sharing import PROMPTS, alone, answers, assert_same
from tests.support import results, slow

NUMBERS = {
    "alpha": (0.3, 1.5),
    "beta": (0, 0.05),
    "outliers": (2, 9),
    "gamma": (1.2, 2),
    "strength": (0.1, 0.4),
    "noise_step": (400, 900),
    "seed": (1, 2, 3),
    "max_new_tokens": (3, 7, 14),
}
SEARCHES = [{}, {"greedy": True}, {"beams": 2}, {"repetition_penalty": 1.6, "top_p": 0.9, "stop": "7 w"}]


def mix(seed):
    """A third of the methods, each twice with other numbers: equal tokens under unequal edits must not be shared."""
    draw = random.Random(seed)
    names = list(METHODS)
    random.Random(0).shuffle(names)
    return [
        make_decoding(name, **search, **{field: draw.choice(values) for field, values in NUMBERS.items()})
        for name, search in zip(names[seed % 3 :: 3], draw.sample(SEARCHES, len(SEARCHES)), strict=True)
        for _ in range(2)
    ]


@pytest.mark.parametrize(("seed", "mesh", "short"), [(0, "1x1", True), (1, "2x2", False), slow(2, "1x1", False)])
def test_any_mix(seed, mesh, short, tiny, folder, photos, monkeypatch):
    requests, decodings = [(photo, prompt) for photo in photos[:2] for prompt in PROMPTS[:2]], mix(seed)
    expected = alone(tiny("llava"), requests, decodings)
    assert len({tuple(result.token_ids) for result in expected.values()}) > len(expected) / 2
    # So small a cache that long answers are set aside, and taken up again from their tokens.
    monkeypatch.setattr(plan, "SHORT_CACHE_SIZES", (8,))
    model = damro_jax.load(folder("llava"), dtype="float32", mesh=mesh)
    assert_same(answers(model, requests, decodings, short=short), expected)


def test_a_mix_resumes_from_any_part_of_its_answers(tiny, pope, tmp_path):
    options = {"method": ["pai", "vista", "icd"], "set": {"vista.strength": [0.1, 0.4], "icd.beams": 2}, **pope}
    tiny("llava").evaluate("pope", tmp_path, **options)
    whole, journal = results(tmp_path), tmp_path / "journal.jsonl"
    entries = damro_jax.runs.journal.read_journal(journal)
    journal.unlink()
    kept = damro_jax.runs.journal.Journal(journal)
    for entry in random.Random(0).sample(entries, len(entries) // 2):
        kept.append(entry)
    kept.close()
    tiny("llava").evaluate("pope", tmp_path, **options)
    assert tiny("llava").last_run["images"]
    assert {name: data for name, data in results(tmp_path).items() if name.endswith(".jsonl")} == {
        name: data for name, data in whole.items() if name.endswith(".jsonl")
    }
