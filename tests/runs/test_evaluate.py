import html
import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

import damro_jax
from damro_jax import DamroError
from damro_jax.methods import Contrastive, Damro, NoImage
from damro_jax.tasks.chair import PROMPTS
from damro_jax.tasks.pope import SUFFIX
from tests.support import pope_rows, read_rows, results, write_rows


@pytest.fixture
def evaluate(tiny, pope, tmp_path):
    return lambda out="run", **options: tiny("llava").evaluate("pope", tmp_path / out, **pope | options)


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(
        "damro_jax.checkpoint.loaded.LoadedModel.from_tensors", lambda *_, **__: pytest.fail("the weights were loaded")
    )


def texts(evaluation, method):
    return {split: [answer.text for answer in answers] for split, answers in evaluation.answers[method].items()}


def test_the_files_of_a_run(finished, pope, tiny, photos, damro):
    rows = read_rows(finished.folder / "answers/damro/popular.jsonl")
    assert list(rows[0])[:5] == ["question_id", "prompt", "output", "model_id", "image"]
    assert [row["question_id"] for row in rows] == list(range(1, 25)) and len({row["output"] for row in rows}) > 12
    again = tiny("llava").generate(photos[1], "Is there a cat?" + SUFFIX, alpha=2, max_new_tokens=6)
    assert rows[5]["output"] == again.text

    scores = json.loads((finished.folder / "scores.json").read_text())
    assert scores == finished.scores and list(scores) == ["original", "damro"]
    assert list(scores["damro"]) == ["random", "popular", "mean"]
    files = ["--questions", pope["questions"][1], "--answers", finished.folder / "answers/damro/popular.jsonl"]
    assert damro("score", "pope", *files, "--json") == scores["damro"]["popular"]

    record = json.loads((finished.folder / "run.json").read_text())
    assert record["format"] == 1 and record["settings"]["methods"]["damro"]["alpha"] == 2
    assert list(record["data"]["files"]) == list(map(str, pope["questions"]))
    assert record["hardware"]["mesh"] == {"data": 1, "model": 1} and "jax" in record["versions"]


def test_the_command_equals_the_api_and_a_second_time_loads_nothing(damro, pope_argv, finished, tmp_path, request):
    printed = damro("evaluate", *pope_argv, "--out", tmp_path)
    assert results(tmp_path) == results(finished.folder) and printed == f"{finished}\n"
    assert "false positives" in printed and "answers/s" in damro.err and "/72" in damro.err
    request.getfixturevalue("no_loading")
    assert "pope parser" in damro("evaluate", *pope_argv, "--out", tmp_path, "--batch-size", 3, "--parser", "pope")


def test_a_notebook_shows_the_tables(finished):
    assert html.unescape(finished._repr_html_()) == f"<pre>{finished}</pre>"


def test_each_image_is_read_once(evaluate, tiny, photos):
    evaluate(method=["original", "damro", "m3id"])
    assert tiny("llava").last_run["images"] == len(photos)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_batch_size_changes_nothing(evaluate, finished, batch_size):
    assert results(evaluate(batch_size=batch_size).folder) == results(finished.folder)


def test_order_and_company_change_no_answer(evaluate, finished, pope, tmp_path):
    backwards = write_rows(tmp_path / "popular.jsonl", read_rows(pope["questions"][1])[::-1])
    found = evaluate(questions=backwards, method=["vcd", "damro", "m3id"])
    assert texts(found, "damro")["popular"][::-1] == texts(finished, "damro")["popular"]


def test_a_grid_equals_its_points_alone(evaluate, finished):
    grid = evaluate(alpha=np.array([0.5, 2]), seed=[42, 7])
    assert list(grid.scores)[:4] == [
        "original_seed=42",
        "original_seed=7",
        "damro_alpha=0.5_seed=42",
        "damro_alpha=0.5_seed=7",
    ]
    assert texts(grid, "damro_alpha=2_seed=42") == texts(finished, "damro") != texts(grid, "damro_alpha=2_seed=7")
    assert "damro_alpha=2_seed=7 - original_seed=7" in grid.statistics["scores_differences"]
    with Image.open(grid.folder / "sweep.png") as plot:
        assert len(plot.getcolors(1 << 16)) > 10


def test_controls_and_expected_scores(evaluate, finished):
    found = evaluate(controls=True, beta=0.0)
    assert list(found.scores) == ["original", "damro", "greedy", "cutoff-only", "random-tokens", "yes-bias-for-damro"]
    # With no cutoff, that control is plain sampling.
    assert texts(found, "cutoff-only") == texts(finished, "original") != texts(found, "greedy")
    assert texts(found, "random-tokens") != texts(found, "damro")
    expected = {name: scores.overall for name, scores in found.measured["expected"].items()}
    assert expected["yes-bias-for-damro"]["yes_ratio"].value == pytest.approx(expected["damro"]["yes_ratio"].value)
    answers = [answer for split in found.answers["damro"].values() for answer in split]
    chances = [answer.no if n % 2 else answer.yes for n, answer in enumerate(answers)]
    assert expected["damro"]["accuracy"].value == pytest.approx(100 * np.mean(chances)) != 0

    alone = evaluate("alone", controls=True, beta=0.0, expected_only=True)
    assert alone.expected["damro"] == found.expected["damro"] and not alone.scores
    assert sorted(results(alone.folder)) == ["expected.json", "images.json", "statistics.json"]


def test_method_objects(evaluate):
    @dataclass(frozen=True)
    class Blind(Contrastive):
        name = "blind"

        def negative(self):
            return NoImage()

    found = evaluate(method=[Blind(), Damro(alpha=1, outliers=3)], controls=True, expected_only=True)
    settings = found.run.settings["methods"]
    assert settings["blind"]["alpha"] == 2 and (
        settings["random-tokens"]["alpha"],
        settings["random-tokens"]["outliers"],
    ) == (1, 3)


def test_fixed_lengths(evaluate):
    lengths = [1 + n % 3 for n in range(48)]
    found = evaluate(method="damro", lengths=lengths)
    assert [answer.tokens for split in found.answers["damro"].values() for answer in split] == lengths


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outliers": [2, 9999]}, "--outliers must be"),
        ({"method": "original", "alpha": [1, 2]}, "--alpha has several values, but changes nothing"),
        ({"alpha": range(40), "seed": range(40)}, "more than 512"),
        ({"alhpa": 1}, "unknown setting 'alhpa'"),
        ({"batch_size": 0}, "--batch-size must be"),
        ({"lengths": [2]}, "one for each of the 48"),
    ],
)
def test_bad_settings_come_before_the_weights(folder, pope, tmp_path, no_loading, options, message):
    with pytest.raises(DamroError, match=message):
        damro_jax.run_evaluation(folder("llava"), "pope", tmp_path / "run", **pope | options)
    assert not (tmp_path / "run").exists()


def test_broken_images_come_together_before_the_weights(folder, photos, tmp_path, no_loading):
    (tmp_path / "cut.jpg").write_bytes(photos[0].read_bytes()[:-300])
    (tmp_path / "text.jpg").write_text("not a picture")
    questions = write_rows(tmp_path / "q.jsonl", pope_rows(["cut.jpg", "text.jpg"]))
    with pytest.raises(DamroError, match=r"(?s)cut\.jpg.*text\.jpg"):
        damro_jax.run_evaluation(folder("llava"), "pope", tmp_path / "run", questions=questions)


def test_other_settings_or_data_are_refused(evaluate, finished, pope, photos, tmp_path):
    shutil.copytree(finished.folder, tmp_path / "run")
    images = shutil.copytree(pope["images"], tmp_path / "moved")
    evaluate(images=images)
    (images / photos[2].name).write_bytes(photos[0].read_bytes())
    refusals = {"seed was 42, is 1": {"seed": 1}, "questions was": {"questions": pope["questions"][0]}}
    refusals |= {"max_new_tokens was 6, is 5": {"method": "vcd", "max_new_tokens": 5}}
    refusals |= {r"other images \(\['2.jpg'\]\)": {"images": images}}
    for message, options in refusals.items():
        with pytest.raises(DamroError, match=message):
            evaluate(**options)
    evaluate(method=["damro", "original"])
    assert results(tmp_path / "run") == results(finished.folder)


def test_every_family(tiny, family, pope, photos, tmp_path):
    questions = write_rows(tmp_path / "q.jsonl", pope_rows([photos[0].name], ["dog"]))
    found = tiny(family).evaluate(
        "pope", tmp_path / "run", **pope | {"questions": questions}, method="damro", expected_only=True
    )
    settings = found.run.settings
    assert settings["methods"]["damro"]["alpha"] == (0.5 if family == "instructblip" else 2)
    assert settings["prompt"].endswith("yes or no." if family == "smolvlm" else "with one word.")
    assert found.expected["damro"]["mean"]["unparsed"] > 0


def test_chair(damro, tiny, photos, objects, synonyms, tmp_path):
    data = {"images": photos[0].parent, "objects": objects, "synonyms": synonyms}
    found = tiny("llava").evaluate("chair", tmp_path, **data, prompt="detailed", max_new_tokens=6)
    path = tmp_path / "answers/damro/captions.jsonl"
    rows = read_rows(path)
    assert [row["image_id"] for row in rows] == list(range(len(photos))) and "hallucinated" in rows[0]
    assert rows[3]["caption"] == tiny("llava").generate(photos[3], PROMPTS["detailed"], max_new_tokens=6).text
    scored = damro("score", "chair", "--answers", path, "--objects", objects, "--synonyms", synonyms, "--json")
    assert scored == found.scores["damro"]["mean"] and scored["cut_off"] > 0


def test_qa90_and_custom_prompts(tiny, photos, tmp_path):
    model, options = tiny("llava"), {"images": photos[0].parent, "method": "damro", "max_new_tokens": 6}
    asked = [
        {"id": "007", "image": "1.jpg", "instruction": text, "output": "reference", "type": "conv"} for text in "AB"
    ]
    model.evaluate("qa90", tmp_path / "qa90", questions=write_rows(tmp_path / "q.jsonl", asked), **options)
    rows = read_rows(tmp_path / "qa90/answers/damro/q.jsonl")
    assert [(row["id"], row["prompt"]) for row in rows] == [("007", "A"), ("007", "B")]
    assert rows[1]["output"] == model.generate(photos[1], "B", alpha=2, max_new_tokens=6).text

    asked = [{"image": "1.jpg", "Prompt": "{x} </s>", "Topic": [1]}]
    model.evaluate("custom", tmp_path / "custom", questions=write_rows(tmp_path / "q.jsonl", asked), **options)
    (row,) = read_rows(tmp_path / "custom/answers/damro/q.jsonl")
    assert (row["question_id"], row["Topic"]) == (1, [1]) and not (tmp_path / "custom/scores.json").exists()
    assert row["output"] == model.generate(photos[1], "{x} </s>", max_new_tokens=6).text
