from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from damro_jax import DamroError
from damro_jax.tasks import downloads
from damro_jax.tasks.base import Answer
from damro_jax.tasks.mme import TASK_SIZES
from damro_jax.tasks.mme_data import load_mme, read_labels
from tests.support import read_rows, write_mme, write_rows

# Three of four right, and one of two images with both. "Nope" holds "no"; "It is yes" holds neither in time.
RESULTS = "1.jpg\tA?\tYes\tyes, it is\n2.jpg\tA?\tYes\tIt is yes\n1.jpg\tB?\tNo\tNope\n2.jpg\tB?\tNo\tNO\n"


def contents(task):
    return [(q.id, q.text, q.label, Path(q.path).read_bytes()) for q in task.questions]


def test_a_worked_case_scores_only_what_was_run(damro, tmp_path):
    (tmp_path / "Count.txt").write_bytes(RESULTS.replace("\n", "\r\n").encode("utf-8-sig"))
    assert damro("score", "mme", "--answers", tmp_path, "--json") == {"count": 125, "total": 125}
    assert "covers only count" in damro.err and "count has 2 of 30" in damro.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RESULTS.partition("\n")[2], "count/1.jpg has 1 questions, not 2"),
        (RESULTS.replace("B?\tNo", "A?\tYes"), "the same question twice"),
        (RESULTS.replace("\tNope", ""), "count.txt:3: expected image, question, label, answer"),
        ("", "holds no results"),
    ],
)
def test_bad_results_are_named(damro, tmp_path, text, message):
    (tmp_path / "count.txt").write_text(text)
    with pytest.raises(DamroError, match=message):
        damro("score", "mme", "--answers", tmp_path)


def test_a_reply_is_never_its_own_label(damro, tmp_path):
    rows = [{"question_id": "count/1.jpg", "category": "count", "question": text, "answer": "No"} for text in "AB"]
    with pytest.raises(DamroError, match="no 'gt_answer' or 'label'"):
        damro("score", "mme", "--answers", write_rows(tmp_path / "a.jsonl", rows))
    write_rows(tmp_path / "a.jsonl", [row | {"output": "Yes"} for row in rows])
    assert damro("score", "mme", "--answers", tmp_path / "a.jsonl", "--json")["count"] == 0


def test_folders_and_parquet_hold_the_same(tmp_path, photos, monkeypatch):
    folders = load_mme(write_mme(tmp_path / "unzipped/release", photos, TASK_SIZES).parent, "all")
    assert list(folders.splits) == list(TASK_SIZES)
    rows = [
        {"question_id": q.id, "image": {"bytes": Path(q.path).read_bytes(), "path": None}, "question": q.text}
        | {"answer": q.label.title(), "category": q.extra["category"]}
        for q in folders.questions
    ]
    (tmp_path / "hub/data").mkdir(parents=True)
    for number, part in enumerate((rows[:9], rows[9:])):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part), tmp_path / f"hub/data/test-{number}.parquet")
    assert contents(load_mme(tmp_path / "hub", ["all"])) == contents(folders)
    pinned = {(downloads.MME_DATASET, "d6c9023f017b564f7b3ccccf5348166bce8fdbcd"): tmp_path / "hub"}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, revision, **_: pinned[name, revision])
    assert [q.label for q in read_labels([downloads.MME_DATASET])["OCR"]] == ["yes", "no"] * 2
    assert contents(load_mme()) == contents(folders)[:16]
    assert list(load_mme(tasks=["ocr", "color"]).splits) == ["color", "OCR"]


def test_bad_data_is_named(tmp_path, photos):
    write_mme(tmp_path, photos)
    with pytest.raises(DamroError, match="no folder or parquet rows for MME's OCR"):
        load_mme(tmp_path, ["OCR"])
    with pytest.raises(DamroError, match="not a readable parquet file"):
        load_mme(photos[0])
    (tmp_path / "existence/0.jpg").unlink()
    (tmp_path / "position/1.txt").write_text("Is it?\tPerhaps\nIs it not?\tNo\n")
    with pytest.raises(DamroError, match=r"(?s)0\.txt: has no image.*1\.txt:1: 'label' must be yes or no"):
        load_mme(tmp_path)


def test_both_kinds_of_answer_file_read_back(damro, tmp_path, photos):
    task = load_mme(write_mme(tmp_path / "data", photos))
    answers = {split: [Answer(text) for text in ("Yes\tit\nis", "No", "", "no\u2028")] for split in task.splits}
    for name, text in task.answer_files(answers, "model").items():
        (tmp_path / name).write_text(text)
    expected = dict.fromkeys(task.splits, 125) | {"total": 500}
    for path in (tmp_path, tmp_path / "mme.jsonl"):
        assert damro("score", "mme", "--answers", path, "--json") == expected


def test_evaluate(damro, tiny, tmp_path, photos):
    found = tiny("llava").evaluate("mme", tmp_path / "run", data=write_mme(tmp_path / "data", photos), max_new_tokens=6)
    assert list(found.scores["damro"]) == ["existence", "count", "position", "color", "total"]
    rows = read_rows(tmp_path / "run/answers/damro/mme.jsonl")
    assert (rows[0]["question_id"], rows[0]["category"], rows[0]["gt_answer"]) == (
        "existence/0.jpg",
        "existence",
        "Yes",
    )
    # The same file name in another task is another picture.
    alone = tiny("llava").generate(photos[1], "Is it count?", alpha=2, max_new_tokens=6)
    assert rows[4]["output"] == alone.text
    compared = damro("compare", tmp_path / "run", "--json")["comparisons"][0]
    assert compared["b"]["total"]["score"]["value"] == found.scores["damro"]["total"]["score"]
    files = [tmp_path / f"run/answers/{method}/count.txt" for method in ("original", "damro")]
    assert damro("compare", *files, "--json")["comparisons"][0]["answers"] == 4


def test_real_results(damro, shared):
    found = damro("score", "mme", "--answers", shared / "mme/lavin", "--json")
    assert [round(value, 2) for value in found.values()] == [185, 88.33, 63.33, 75, 411.67]
