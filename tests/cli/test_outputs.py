"""No output may replace an input."""

import pytest

from damro_jax import DamroError
from damro_jax.support.files import refuse_to_replace, write_file
from tests.support import SYNONYMS, write_rows

DATA = ["annotations/captions_val2014.json", "instances_val2017.json", "a/b/c/1.jpg", "count/1.txt", "config.json"]


@pytest.mark.parametrize("name", DATA)
def test_a_folder_stands_for_its_data(tmp_path, name):
    write_file(tmp_path / "data" / name, "data")
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "data" / name)
    (tmp_path / "alias").symlink_to(tmp_path / "data")
    for path in (f"data/{name}", f"alias/{name}", "link.jsonl"):
        with pytest.raises(DamroError, match="is an input"):
            refuse_to_replace(tmp_path / path, [None, tmp_path / "data"])


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_links_are_seen_through(tmp_path, link):
    write_file(tmp_path / "real.jsonl", "data")
    (tmp_path / "data/images").mkdir(parents=True)
    getattr(tmp_path / "data/images/1.jpg", link)(tmp_path / "real.jsonl")
    for source in ("data", "data/images/1.jpg"):
        with pytest.raises(DamroError, match="is an input"):
            refuse_to_replace(tmp_path / "real.jsonl", [tmp_path / source])


def test_per_caption(damro, tmp_path, monkeypatch):
    monkeypatch.setenv("DAMRO_CACHE", str(tmp_path / "cache"))
    inputs = {
        "instances_val2014.json": '{"images": [{"id": 1}], "annotations": [], "categories": []}',
        "captions_val2014.json": '{"annotations": []}',
        "synonyms.txt": SYNONYMS,
        "list.jsonl": '{"image_id": 1}',
        "cache/data/chair/captions.jsonl": "a download",
    }
    for name, text in inputs.items():
        write_file(tmp_path / name, text)
    answers = write_rows(tmp_path / "a.jsonl", [{"image_id": 1, "caption": "A dog."}])
    command = [
        "score",
        "chair",
        "--answers",
        answers,
        "--annotations",
        tmp_path,
        "--questions",
        tmp_path / "list.jsonl",
    ]
    command += ["--synonyms", tmp_path / "synonyms.txt", "--per-caption"]
    for name, text in inputs.items():
        with pytest.raises(DamroError, match="is an input"):
            damro(*command, tmp_path / name)
        assert (tmp_path / name).read_text() == text
    # An earlier result in the same folder is no input.
    for name in ("words.json", "words.jsonl") * 2:
        damro(*command, tmp_path / name)
        assert '"word": "dog"' in (tmp_path / name).read_text()
