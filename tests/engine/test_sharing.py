"""Whatever the engine shares, batches, grows or moves, each request gets the answer that it would get alone."""

import logging
from contextlib import contextmanager

import jax
import numpy as np
import pytest
from PIL import Image

import damro_jax
from damro_jax.engine.host import jobs, lengths, plan
from damro_jax.engine.host.compiling import COMPILE_EVENT
from damro_jax.methods import make_decoding
from damro_jax.support.errors import DamroError
from tests.support import quick_on

PROMPTS = ["Is there a dog in the image?", "Is there a cat in the image?", "Describe this image in detail."]
DAMRO = make_decoding("damro", max_new_tokens=6)


def answers(model, requests, decodings=(DAMRO,), **options):
    found = list(model.run(requests, decodings, **options))
    by_pair = {(request, way): result for request, way, result in found}
    assert len(by_pair) == len(found)
    return by_pair


def assert_same(first, second):
    assert first.keys() == second.keys()
    for key, result in first.items():
        other = second[key]
        assert (result.token_ids, result.stop_reason) == (other.token_ids, other.stop_reason), key
        assert result.outlier_indices == other.outlier_indices
        np.testing.assert_allclose(result.logprobs, other.logprobs, atol=1e-3)
        np.testing.assert_allclose(result.yes_no, other.yes_no, atol=1e-4)


def alone(model, requests, decodings=(DAMRO,), lengths=None):
    return {
        (index, way): answers(model, [request], [decoding], lengths=lengths and [lengths[index]])[0, 0]
        for index, request in enumerate(requests)
        for way, decoding in enumerate(decodings)
    }


@contextmanager
def compiles(caplog):
    names = []
    caplog.clear()
    with caplog.at_level(logging.WARNING), jax.log_compiles():
        yield names
    names += [record.getMessage()[:60] for record in caplog.records if record.getMessage().startswith("Compiling")]


@quick_on("llava")
def test_the_same_alone_in_any_batch_and_on_a_mesh(family, tiny, folder, photos):
    model = tiny(family)
    requests = [(photo, prompt) for count, photo in enumerate(photos[:5]) for prompt in PROMPTS[: 2 + count % 2]]
    expected = alone(model, requests)
    assert len({tuple(result.token_ids) for result in expected.values()}) > len(requests) / 2
    assert_same(answers(model, requests, batch_size=2), expected)
    backwards = answers(damro_jax.load(folder(family), dtype="float32", mesh="2x4"), requests[::-1], short=True)
    assert_same({(len(requests) - 1 - index, 0): result for (index, _), result in backwards.items()}, expected)


def test_the_same_on_eight_data_shards_and_with_several_images_in_a_prefill(tiny, folder, photos, monkeypatch):
    requests = [(photo, prompt) for photo in photos[:5] for prompt in PROMPTS[:2]]
    expected = alone(tiny("llava"), requests)
    assert_same(answers(damro_jax.load(folder("llava"), dtype="float32", mesh="8x1"), requests), expected)
    monkeypatch.setitem(plan.PREFILL_TOKENS, "cpu", 400)
    assert_same(answers(damro_jax.load(folder("llava"), dtype="float32", mesh="2x1"), requests), expected)


@pytest.mark.slow
def test_a_method_answers_the_same_alone_and_in_a_joint_run(tiny, photos):
    model, requests = tiny("llava"), [(photos[0], prompt) for prompt in PROMPTS[:2]]
    decodings = [make_decoding(name, max_new_tokens=5) for name in ("original", "vcd", "m3id", "damro")]
    decodings += [make_decoding("damro", max_new_tokens=7, outliers=k, seed=seed) for k in (2, 30) for seed in (1, 2)]
    decodings += [make_decoding("vcd", max_new_tokens=3, seed=seed, beta=0) for seed in range(5)]
    decodings += [make_decoding("damro", max_new_tokens=6, seed=seed, beta=0) for seed in range(12)]
    expected = alone(model, requests, decodings)
    assert_same(answers(model, requests, decodings), expected)
    # There are more distinct branches than lanes here, so rows take turns.
    assert_same(answers(model, requests, decodings, short=True), expected)


@pytest.mark.parametrize("mesh", ["1x1", "2x2"])
def test_slots_are_refilled_and_the_ring_grows_and_shrinks(mesh, tiny, folder, photos, monkeypatch):
    requests = [(damro_jax.inputs.pictures.read_image(photos[0]).rotate(10 * turn), PROMPTS[2]) for turn in range(14)]
    lengths, decodings = [3, 5, 4, 2, 6, 1, 7, 30, 5, 4, 12, 3, 9, 2], [make_decoding("damro")]
    expected = alone(tiny("llava"), requests, decodings, lengths)
    monkeypatch.setattr(plan, "LONG_CACHE_SIZES", (8, 32))
    model = damro_jax.load(folder("llava"), dtype="float32", mesh=mesh)
    assert_same(answers(model, requests, decodings, lengths=lengths, batch_size=4 * model.mesh.shape["data"]), expected)
    assert model.last_run["images"] == len(requests)
    assert model.last_run["decode_slots"] < 2.5 * model.last_run["decode_tokens"]


def test_long_answers_take_turns_on_a_ring_that_holds_only_the_longest(tiny, photos, monkeypatch):
    model, requests = tiny("llava"), [(photo, PROMPTS[2]) for photo in photos[:2]]
    limits = {"original": 9, "damro": 5, "dola": 7}
    decodings = [make_decoding(name, max_new_tokens=n, seed=seed) for name, n in limits.items() for seed in range(8)]
    expected = answers(model, requests, decodings)
    assert model.last_run["images"] > len(requests)
    monkeypatch.setitem(plan.MOST_LANES, "cpu", 16)
    monkeypatch.setattr(plan, "LAST_CACHE_SIZES", (8,))
    assert_same(answers(model, requests, decodings), expected)
    assert model.last_run["images"] == len(requests)
    assert model.last_run["decode_steps"] > 2 * 8


@pytest.mark.parametrize("name", ["llava", "qwen2.5-vl"])
def test_conversations_of_any_size_share_a_pool_and_a_length(name, tiny, photos, monkeypatch, caplog):
    large = Image.open(photos[0]).resize((400, 300))
    pictures = [(photos[0],), (photos[1], photos[2]), (large,), (photos[3],), (photos[4],), (photos[5],)]
    requests = [damro_jax.Request(own, PROMPTS[2] * (1 + 4 * number)) for number, own in enumerate(pictures)]
    model = tiny(name)
    expected = alone(model, requests)
    monkeypatch.setattr(lengths, "MOST_LENGTHS", 1)
    monkeypatch.setitem(plan.PREFILL_TOKENS, "cpu", 10**6)
    with compiles(caplog) as compiled:
        assert_same(answers(model, requests, batch_size=2), expected)
    assert sum("(prefill)" in each for each in compiled) == 1
    assert sum("advance" in each for each in compiled) == 1


def test_a_pool_takes_three_shapes_at_most(tiny, photos, monkeypatch, caplog):
    requests = [(damro_jax.inputs.pictures.read_image(photos[0]).rotate(10 * turn), PROMPTS[2]) for turn in range(16)]
    monkeypatch.setattr(plan, "LONG_CACHE_SIZES", (3, 7))
    with compiles(caplog) as compiled:
        found = answers(tiny("llava"), requests, [make_decoding("damro")], lengths=[40, *[12] * 15])
    assert len(found[0, 0].token_ids) == 40
    assert sum("advance" in name for name in compiled) == 3


def test_a_stream_compiles_no_loop_after_its_first_token(tiny, photos, monkeypatch):
    monkeypatch.setattr(plan, "COARSE_CACHE_SIZES", (5,))
    model, loops = tiny("llava"), []

    def note(event, duration, fun_name="", **_):
        loops.extend([fun_name] * (event == COMPILE_EVENT and "advance" in fun_name))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        stream = model.run([(photos[0], PROMPTS[2])], [make_decoding("damro")], lengths=[12], partial=True)
        next(stream)
        assert len(loops) == 2
        assert len(list(stream)[-1][2].token_ids) == 12
        assert len(loops) == 2
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def test_a_rare_long_caption_is_set_aside_and_common_ones_grow_the_ring(tiny, photos, monkeypatch):
    model, decodings = tiny("llava"), [make_decoding("damro")]
    requests = [(damro_jax.inputs.pictures.read_image(photos[0]).rotate(10 * turn), PROMPTS[2]) for turn in range(20)]
    lengths = [20, 3, 4, 5, 3, 4, 5, 20, 20, *[4] * 11]
    expected = alone(model, requests, decodings, lengths)
    monkeypatch.setattr(plan, "LONG_CACHE_SIZES", (8, 32))
    monkeypatch.setattr("damro_jax.engine.host.slots.EXPECTED_STEPS", 8)
    assert_same(answers(model, requests, decodings, lengths=lengths, batch_size=4), expected)
    assert model.last_run["images"] == len(requests) + 1


def test_one_long_answer_holds_up_no_short_ones(tiny, photos):
    model, requests = tiny("llava"), [(photo, prompt) for photo in photos for prompt in PROMPTS[:2]]
    lengths, decodings = [2] * len(requests), [make_decoding("damro")]
    lengths[0] = 50
    together = answers(model, requests, decodings, lengths=lengths, short=True, batch_size=2)
    assert list(together)[-1] == (0, 0)
    assert_same(together, alone(model, requests, decodings, lengths))


def test_work_is_done_once(tiny, photos):
    model = tiny("llava")
    once = answers(model, [(photos[0], PROMPTS[0])])
    work = dict(model.last_run)
    alias = photos[0].parent / ".." / photos[0].parent.name / photos[0].name
    thrice = answers(model, [(photos[0], PROMPTS[0]), (str(alias), PROMPTS[0]), (photos[0], "<image>\n" + PROMPTS[0])])
    assert model.last_run == work
    assert list(thrice.values()) == [once[0, 0]] * 3

    answers(
        model, [(photos[0], prompt) for prompt in PROMPTS[:2]], [DAMRO, make_decoding("original", max_new_tokens=6)]
    )
    assert model.last_run["images"] == 1
    processor = model.checkpoint.processor
    dog, cat = (processor.items(prompt, (), None) for prompt in PROMPTS[:2])
    differing = len(cat) - next(at for at, pair in enumerate(zip(dog, cat, strict=False)) if len(set(pair)) > 1)
    assert model.last_run["prefill_tokens"] == work["prefill_tokens"] + 2 * differing


def test_an_image_with_very_many_prompts_is_split_and_wide_trees_stay_exact(tiny, photos, monkeypatch):
    model, decodings = tiny("llava"), [make_decoding("damro", max_new_tokens=1)]
    requests = [(photos[0], f"{number} {PROMPTS[2]}") for number in range(40)]
    wide = answers(model, requests, decodings, short=True)
    assert model.last_run["images"] == 1
    assert model.last_run["prefill_tokens"] > 768
    assert not model.last_run["decode_steps"]
    monkeypatch.setattr(jobs, "MAX_PROMPT_TOKENS", 40)
    assert_same(answers(model, requests, decodings, short=True), wide)
    assert model.last_run["images"] > 5


def test_only_the_wanted_pairs_are_answered(tiny, photos):
    requests, decodings = [(photos[0], PROMPTS[0]), (photos[1], PROMPTS[0])], [DAMRO, make_decoding("damro", seed=1)]
    assert set(answers(tiny("llava"), requests, decodings, wanted=[(1, 0)])) == {(1, 0)}
    assert not answers(tiny("llava"), requests, decodings, wanted=[])


def test_new_prompts_and_settings_within_a_bucket_compile_nothing(folder, photos, caplog):
    model = damro_jax.load(folder("llava"), dtype="float32", mesh="1x1")
    with compiles(caplog) as first:
        model.generate(photos[0], PROMPTS[0], max_new_tokens=4, top_k=50)
    assert first
    with compiles(caplog) as second:
        changed = {"seed": 7, "alpha": 3, "beta": 0.3, "outliers": 9, "temperature": 0.5, "top_p": 0.9}
        model.generate(photos[1], PROMPTS[1], max_new_tokens=40, **changed)
        model.generate(photos[1], PROMPTS[1], greedy=True, max_new_tokens=3, top_k=5)
    assert not second


@pytest.mark.parametrize("short", [True, False])
def test_a_batch_with_other_pictures_prompts_and_numbers_compiles_nothing(short, tiny, photos, caplog):
    def batch(pictures, thing, **changed):
        requests = [(photo, f"Is there a {thing} in the {place}?") for photo in pictures for place in ("image", "car")]
        decodings = [make_decoding(name, max_new_tokens=5, **changed) for name in ("original", "damro", "pai")]
        with compiles(caplog) as compiled:
            answers(tiny("llava"), requests, decodings, short=short, batch_size=2)
        return compiled

    assert batch(photos[:5], "dog")
    assert not batch(photos[1:], "cat", seed=3, alpha=0.7, beta=0.2, outliers=9, gamma=1.5, temperature=2)


def test_a_stream_grows_into_the_answer(tiny, photos):
    model = tiny("llava")
    *growing, last = model.stream(photos[0], PROMPTS[2], max_new_tokens=9)
    assert last == model.generate(photos[0], PROMPTS[2], max_new_tokens=9)
    assert len(growing[0].token_ids) == 1
    for partial in growing:
        assert partial.stop_reason is None
        assert partial.token_ids == last.token_ids[: len(partial.token_ids)]


def test_an_answer_stops_at_the_end_token_the_limit_or_the_context(folder, photos, monkeypatch):
    model = damro_jax.load(folder("llava"), dtype="float32", mesh="1x1")
    processor = model.checkpoint.processor
    free = model.generate(photos[0], PROMPTS[2], max_new_tokens=8)
    assert (len(free.token_ids), free.stop_reason) == (8, "length")

    context = len(processor.items(PROMPTS[2], (), None)) + 5
    with monkeypatch.context() as patch:
        patch.setattr(processor, "decoder", type(processor.decoder)(max_position_embeddings=context))
        cut = model.generate(photos[0], PROMPTS[2], max_new_tokens=8)
    assert (cut.token_ids, cut.stop_reason) == (free.token_ids[:5], "context")

    processor.end_ids = [free.token_ids[3]]
    ended = model.generate(photos[0], PROMPTS[2], max_new_tokens=8)
    assert (ended.token_ids, ended.stop_reason) == (
        free.token_ids[: free.token_ids.index(free.token_ids[3]) + 1],
        "eos",
    )


def test_generate_takes_paths_images_and_lists(tiny, photos):
    model, settings = tiny("llava"), {"max_new_tokens": 4}
    one = model.generate(str(photos[0]), PROMPTS[0], **settings)
    assert model.generate(damro_jax.inputs.pictures.read_image(photos[0]), PROMPTS[0], **settings) == one
    assert model.generate(damro_jax.Request(photos[0], PROMPTS[0]), **settings) == one
    pairs = model.generate([(photos[1], PROMPTS[0]), (photos[0], PROMPTS[0])], **settings)
    assert pairs[1].token_ids == one.token_ids
    assert model.generate([photos[1], photos[0]], PROMPTS[0], **settings) == pairs
    assert model.generate([]) == []
    with pytest.raises(DamroError, match="an image and a prompt"):
        model.generate(photos[0])
    with pytest.raises(DamroError, match="unknown setting 'alfa'"):
        model.generate(photos[0], PROMPTS[0], alfa=1)
