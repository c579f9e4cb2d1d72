import shutil

import pytest

from damro_jax import DamroError
from damro_jax.tasks import downloads
from tests.support import read_rows, results, write_rows
from tests.tasks.test_downloads import mirror  # noqa: F401


def corrections(rows):
    """The first question's yes becomes a no, and the last four are dropped."""
    return [rows[0] | {"label": "no"}, *rows[1:-4]]


@pytest.fixture
def labels(pope, tmp_path):
    """In another order and under other names than the run's splits."""
    files = pope["questions"][::-1]
    return [write_rows(tmp_path / f"repope_{n}.json", corrections(read_rows(file))) for n, file in enumerate(files)]


def test_a_run_is_scored_again_and_stays_as_it_is(damro, compare, finished, labels, tmp_path):
    out = shutil.copytree(finished.folder, tmp_path / "run")
    for path in out.glob("answers/damro/*"):
        write_rows(path, [row | {"output": row["label"]} for row in read_rows(path)])
    before = results(out)
    found = damro("score", "pope", "--answers", out, "--labels", *labels, "--json")["damro"]
    assert [found[split]["accuracy"] for split in ("random", "popular", "mean")] == [95] * 3
    assert "random: --labels changes 1 labels and drops 4 questions." in damro.err
    assert compare(out, "--labels", *labels)[0]["b"]["mean"]["accuracy"]["value"] == 95
    assert "RePOPE accuracy" in damro("table", out, "--labels", *labels) and "95.00" in damro.out
    assert results(out) == before


def test_the_pinned_files_are_fetched(damro, finished, labels, mirror, monkeypatch):  # noqa: F811
    monkeypatch.setattr(downloads, "REPOPE_LABELS", [mirror.pin(path.name, path.read_bytes()) for path in labels])
    assert damro("score", "pope", "--answers", finished.folder, "--labels", "RePOPE").startswith("RePOPE accuracy")
    assert len(mirror.hits) == 2


@pytest.mark.parametrize("change", [{"image": "other.jpg"}, {"text": "Is there a yak?"}])
def test_another_copy_of_pope_is_not_joined_by_id_alone(damro, finished, labels, change):
    rows = read_rows(labels[0])
    write_rows(labels[0], [*rows[:-1], rows[-1] | change])
    with pytest.raises(DamroError, match=r"no file holds the questions of popular.*repope_0\.json:20"):
        damro("score", "pope", "--answers", finished.folder, "--labels", *labels)


def test_the_papers_adversarial_split_joins_despite_its_spelling(damro, shared, tmp_path):
    files = sorted((shared / "pope/questions").glob("coco_*"))
    rows = read_rows(files[0])
    assert sum("imange" in row["text"] for row in rows) == 57
    labels = [
        write_rows(
            tmp_path / f"{n}.json",
            [row | {"text": row["text"].replace("imange", "image")} for row in corrections(read_rows(file))],
        )
        for n, file in enumerate(files)
    ]
    answers = write_rows(
        tmp_path / "a.jsonl", [{"question_id": row["question_id"], "text": row["label"]} for row in rows]
    )
    found = damro("score", "pope", "--answers", answers, "--questions", files[0], "--labels", *labels, "--json")
    assert found["accuracy"] == pytest.approx(100 * 2995 / 2996)
