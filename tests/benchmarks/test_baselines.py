"""The baselines do the same work as damro_jax, on the same weights and on inputs shaped like the real ones."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from benchmarks import baselines, inputs, ours
from benchmarks.folders import write_folder
from benchmarks.released import Rule
from benchmarks.report import Figure
from benchmarks.subjects import LLAVA_7B, Subject
from benchmarks.tuned import Tuned
from benchmarks.vocabulary import OBJECTS, llama_tokenizer
from convert.inputs import LLAVA_PROMPT
from tests.checkpoints import SHAPES
from tests.support import quick_on

RULE = Rule(outliers=4, alpha=2.0, greedy=True)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Two images, with repeated questions and answers of unequal length."""
    whole = inputs.pope_job(tmp_path_factory.mktemp("inputs"), 2, " Please answer.")
    decoding = {"alpha": RULE.alpha, "outliers": RULE.outliers, "greedy": True}
    return replace(whole, requests=whole.requests[10:21], lengths=[3, 5] * 5 + [3], settings=decoding)


def tiny_subject(family, folder):
    return Subject(family, str(write_folder(family, SHAPES[family], folder)), SHAPES[family], "float32", mesh="1x1")


@quick_on("llava")
def test_every_baseline_gives_our_tokens(family, job, tmp_path, monkeypatch):
    # The same values, as a test below shows, without a compile for every shape.
    monkeypatch.setattr(
        ours, "random_tensor", lambda *args, dtype: baselines.random_tensor(*args, torch.half, "cpu").numpy()
    )
    subject = tiny_subject(family, tmp_path)
    expected = [result.token_ids for result in ours.generate(ours.load(subject), job)]
    assert [len(tokens) for tokens in expected] == job.lengths
    assert len(set(map(tuple, expected))) > 2
    reference = baselines.load(subject, "cpu")
    for name, baseline in baselines.BASELINES.items():
        assert baseline(reference, RULE).answer(job) == expected, name
    for reuse in (False, True):
        # Uneven batches, and a lane for each branch.
        tuned = Tuned(reference, RULE, reuse=reuse, batch_size=4)
        tuned.weight_bytes = -1
        assert tuned.answer(job) == expected
        assert len(tuned.lanes) == 2


@pytest.mark.slow
def test_every_baseline_gives_our_tokens_on_qwen(job, tmp_path, monkeypatch):
    test_every_baseline_gives_our_tokens("qwen2.5-vl", job, tmp_path, monkeypatch)


def test_the_tuned_step_compiles_to_one_graph(job, tmp_path):
    tuned = Tuned(baselines.load(tiny_subject("llava", tmp_path), "cpu"), RULE, batch_size=4)
    expected, graphs = tuned.answer(job), []
    tuned.step = torch.compile(
        tuned.step_lanes, fullgraph=True, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert tuned.answer(job) == expected
    assert len(graphs) == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("name", "shape"), [("up_proj.weight", (300, 1000)), ("norm.weight", (500,))])
def test_both_libraries_make_the_same_weights(name, shape, dtype):
    in_jax = np.asarray(ours.random_tensor(name, shape, dtype), np.float32)
    np.testing.assert_array_equal(in_jax, baselines.random_tensor(name, shape, getattr(torch, dtype), "cpu").float())
    assert in_jax.all()
    if len(shape) == 2:
        assert 0.7 < in_jax.std() * shape[1] ** 0.5 < 1.42
        assert np.linalg.matrix_rank(in_jax) == min(shape)


def test_the_questions_have_popes_shape():
    splits = inputs.pope_like(500)
    rows = [row for split in splits.values() for row in split]
    assert set(Counter(row["image"] for row in rows).values()) == {18}
    distinct = Counter(image for image, _ in {(row["image"], row["text"]) for row in rows})
    assert (len(distinct), min(distinct.values()), max(distinct.values())) == (500, 8, 12)
    assert distinct.total() == 5150


def test_prompts_are_as_long_as_with_vicunas_tokenizer(shared):
    def mean_length(tokenizer, splits):
        distinct = {(row["image"], row["text"]) for rows in splits.values() for row in rows}
        suffix = " Please answer this question with one word."
        return np.mean([len(tokenizer.encode(LLAVA_PROMPT.format(text + suffix))) for _, text in distinct])

    vicuna = Tokenizer.from_file(str(shared / "reference" / "llava" / "tokenizer.json"))
    real = mean_length(vicuna, inputs.real_pope(shared / "pope" / "questions", 500))
    assert mean_length(llama_tokenizer(32000), inputs.pope_like(500)) == pytest.approx(real, abs=0.2)
    categories = json.loads((shared / "coco" / "annotations" / "instances_val2017.json").read_text())["categories"]
    assert sorted(OBJECTS) == sorted(category["name"] for category in categories)


def test_any_sample_of_captions_has_the_mean_length(tmp_path):
    job = inputs.caption_job(tmp_path, 6)
    assert (min(job.lengths), max(job.lengths)) == (60, 180)
    assert [np.mean(job.first(count).lengths) for count in range(1, 7)] == [120] * 6


def test_a_decoding_step_reads_vicunas_weights():
    # Vicuna-7B has 6,738,415,616 parameters, of which a step skips the embedding table and 65 norms.
    subject = Subject("llava", "", replace(LLAVA_7B, words=32000 - 64), "float16")
    assert subject.step_weights == 6_738_415_616 - 32000 * 4096 - 65 * 4096


def test_a_missed_target_is_called_missed():
    assert Figure("", 11.9, "x", at_least=12).verdict == "at least 12: MISSED"
    assert Figure("", 1.2, "x", at_most=1.25).verdict == "at most 1.25: met"
    assert Figure("", 1, "programs", at_most=0).met is False
    assert Figure("", 1.2, "x").met is None
