import json

import pytest

import damro_jax
from damro_jax import DamroError
from damro_jax.tasks.chair import PROMPTS
from tests.support import read_rows, write_mme, write_rows


@pytest.fixture
def script(damro, folder, photos, tmp_path):
    """A released command line, with a limit that keeps random weights short."""

    def run(questions, *options, task=()):
        images = [] if questions.is_dir() else ["--image_folder", photos[0].parent]
        files = ["--question_file", questions, "--answers_file", tmp_path / "out/answers.jsonl", *images]
        damro("evaluate", *task, "--model_path", folder("llava"), *files, *options, "--mesh=1x1", "--max-new-tokens=6")
        return read_rows(tmp_path / "out/answers.jsonl")

    return run


def test_run_pope(script, pope, finished, tmp_path):
    options = ["--damro_alpha", 2, "--damro_topk", 10, "--damro_beta", 0.1, "--seed", 42, "--batch_size", 4]
    options += ["--temperature", 1.0, "--top_p", 1]
    as_released = script(pope["questions"][0], *options)
    (record,) = (tmp_path / "out").glob("*.runs/*/run.json")
    assert json.loads(record.read_text())["settings"]["model"]["as_released"]
    (tmp_path / "out/answers.jsonl").unlink()
    options.append("--no-as-released")
    plain = script(pope["questions"][0], *options)
    assert plain != as_released
    assert plain == read_rows(finished.folder / "answers/original/random.jsonl")
    contrasted = script(pope["questions"][0], *options, "--use_damro", task=["pope"])
    assert contrasted == read_rows(finished.folder / "answers/damro/random.jsonl")
    (replaced,) = (tmp_path / "out/answers.jsonl.runs").glob("replaced-*")
    assert read_rows(replaced) == plain


def test_run_chair_takes_the_scripts_alpha_and_needs_no_annotations(script, folder, photos, tmp_path):
    (row,) = script(write_rows(tmp_path / "list.jsonl", [{"image": "2.jpg", "image_id": 2}]), "--use_damro")
    assert list(row)[:4] == ["image_id", "caption", "model_id", "image"]
    model = damro_jax.load(folder("llava"), mesh="1x1", as_released=True)
    assert row["caption"] == model.generate(photos[2], PROMPTS["short"], alpha=2, max_new_tokens=6).text
    (record,) = (tmp_path / "out").glob("*.runs/*/run.json")
    assert json.loads(record.read_text())["settings"]["methods"]["damro"]["alpha"] == 2


def test_run_mme_answers_every_task(script, photos, tmp_path):
    rows = script(write_mme(tmp_path / "mme", photos, ("color", "OCR")))
    assert [row["category"] for row in rows] == ["color"] * 4 + ["OCR"] * 4


def test_run_gpt4v_aided(script, tmp_path):
    (row,) = script(write_rows(tmp_path / "q.jsonl", [{"id": "1", "image": "1.jpg", "instruction": "Why?"}]))
    assert list(row)[:5] == ["id", "prompt", "output", "model_id", "image"]


def test_the_questions_are_never_replaced(script, pope, tmp_path):
    with pytest.raises(DamroError, match="an input"):
        script(write_rows(tmp_path / "out/answers.jsonl", read_rows(pope["questions"][0])))


def test_no_other_input_is_replaced_either(script, objects, synonyms, tmp_path):
    listed = write_rows(tmp_path / "list.jsonl", [{"image": "2.jpg", "image_id": 2}])
    answers = write_rows(tmp_path / "out/answers.jsonl", [json.loads(objects.read_text())])
    with pytest.raises(DamroError, match="an input"):
        script(listed, "--objects", answers, "--synonyms", synonyms)
