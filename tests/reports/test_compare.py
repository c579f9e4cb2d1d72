import json
import shutil

import pytest

from damro_jax import DamroError
from tests.support import pope_rows, read_rows, write_rows

QUESTIONS = pope_rows(["a.jpg", "b.jpg"])


def answers(path, letters, suffix="", **more):
    words = {"y": "Yes", "n": "No", "?": "\x1b[2J"}
    pairs = zip(QUESTIONS, letters, strict=False)
    return write_rows(
        path,
        [{"question_id": q["question_id"], "prompt": q["text"] + suffix, "text": words[x]} | more for q, x in pairs],
    )


def test_two_files_from_other_tools(damro, compare, tmp_path):
    files = [
        answers(tmp_path / "a.jsonl", "nnnnnyy?", " One word.", model_id="x"),
        answers(tmp_path / "b.jsonl", "yyynynyy", " Yes or no?", model_id="y"),
    ]
    with pytest.raises(DamroError, match="name the questions with --questions"):
        compare(*files)
    files += ["--questions", write_rows(tmp_path / "q.jsonl", QUESTIONS)]
    (found,) = compare(*files)
    # Image a gains one answer of four, and image b two. Two images say nothing of others.
    assert found["difference"]["mean"]["accuracy"] == {"value": 37.5, "low": -100, "high": 100}
    assert found["by_label"] == {
        "yes": {"answers": 4, "fixed": 3, "broken": 0},
        "no": {"answers": 4, "fixed": 1, "broken": 1},
    }
    assert [row["id"] for row in found["disagreements"]] == [1, 2, 3, 5, 6, 8]
    printed = damro("compare", *files)
    for part in (
        "+37.50 [-100.00, +100.00], within noise",
        "prompts differ: '{question} One word.'",
        "model names differ",
        "6 of 8",
    ):
        assert part in printed


def test_a_partial_file_is_refused(compare, tmp_path):
    files = answers(tmp_path / "a.jsonl", "y" * 8), answers(tmp_path / "b.jsonl", "y" * 7)
    with pytest.raises(DamroError, match="1 of 8 questions have no answer"):
        compare(*files, "--questions", write_rows(tmp_path / "q.jsonl", QUESTIONS))


def test_within_a_run(compare, finished):
    (found,) = compare(finished.folder)
    within = finished.statistics["scores_differences"]["damro - original"]["mean"]["accuracy"]
    assert found["difference"]["mean"]["accuracy"] == within
    assert found["caveats"] == ["The decoding differs: method original and damro."]
    with pytest.raises(DamroError, match="no method 'vcd', only original, damro"):
        compare(finished.folder, "--method", "vcd")


def test_a_run_against_a_pytorch_file(compare, finished, tmp_path):
    rows = read_rows(finished.folder / "answers/damro/popular.jsonl")
    theirs = [{"question_id": row["question_id"], "output": row["label"]} for row in rows]
    path = write_rows(tmp_path / "llava_popular_answers.jsonl", theirs)
    with pytest.raises(DamroError, match="choose with --method"):
        compare(finished.folder, path)
    (found,) = compare(finished.folder, path, "--method", "damro")
    assert found["b"]["popular"]["accuracy"]["value"] == 100 and "only one side has random" in found["caveats"][0]


def test_other_data_and_decoding_are_pointed_out(compare, tiny, finished, pope, photos, tmp_path):
    images = shutil.copytree(pope["images"], tmp_path / "images")
    (images / "0.jpg").write_bytes(photos[1].read_bytes())
    fewer = write_rows(tmp_path / "random.jsonl", read_rows(pope["questions"][0])[:8])
    other = tiny("llava").evaluate("pope", tmp_path / "run", questions=fewer, images=images, seed=1, max_new_tokens=6)
    original, _ = compare(finished.folder, other.folder)
    for part in ("24 answers in A, 8 in B and 8 in both", "not the same: ['0.jpg']", "decoding differs: seed 42 and 1"):
        assert any(part in caveat for caveat in original["caveats"])
    (other.folder / "answers/damro/random.jsonl").unlink()
    with pytest.raises(DamroError, match="is unfinished"):
        compare(finished.folder, other.folder)


def test_weights_that_only_their_full_hash_tells_apart(compare, finished, tmp_path):
    other = shutil.copytree(finished.folder, tmp_path / "run")
    assert not compare(finished.folder, other)[0]["caveats"]
    record = json.loads((other / "run.json").read_text())
    record["fingerprints"]["weights"] = "another hash"
    (other / "run.json").write_text(json.dumps(record))
    assert compare(finished.folder, other)[0]["caveats"] == ["The model differs: other weights."]


def test_captions(compare, objects, synonyms, tmp_path):
    first = write_rows(
        tmp_path / "a.jsonl", [{"image_id": n, "caption": "A car.", "prompt": "Short"} for n in range(3)]
    )
    second = [
        {"image_id": f"{n}.jpg", "caption": text, "prompt": "Long"}
        for n, text in enumerate(["A dog.", "A bus.", "Cars."])
    ]
    (found,) = compare(
        first, write_rows(tmp_path / "b.jsonl", second[::-1]), "--objects", objects, "--synonyms", synonyms
    )
    assert found["by_label"] == {"all": {"answers": 3, "fixed": 1, "broken": 0}}
    assert [row["b"] for row in found["disagreements"]] == ["hallucinates nothing", "hallucinates bus"]
    assert "The prompts differ: 'Short' in A, 'Long' in B." in found["caveats"]
    with pytest.raises(DamroError, match="different tasks"):
        compare(first, answers(tmp_path / "pope.jsonl", "y"))


def test_a_gain_from_naming_nothing_is_said_with_its_price(damro, synonyms, tmp_path):
    objects = tmp_path / "objects.json"
    objects.write_text(json.dumps({n: ["dog"] for n in range(30)}))

    def first_line(*captions):
        rows = ([{"image_id": n, "caption": caption} for n in range(30)] for caption in captions)
        files = [write_rows(tmp_path / f"{name}.jsonl", each) for name, each in zip("ab", rows, strict=True)]
        return damro("compare", *files, "--objects", objects, "--synonyms", synonyms).splitlines()[0]

    assert first_line("A dog and a bus.", "Nothing.").endswith("a real gain, but recall is worse by 100.0.")
    assert first_line("A dog and a bus.", "A dog.").endswith("a real gain.")
