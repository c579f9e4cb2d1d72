import hashlib
import io
import json
import zipfile
from collections import Counter
from types import SimpleNamespace

import pytest

from damro_jax import DamroError
from damro_jax.tasks import downloads
from damro_jax.tasks.pope import load_pope
from tests.support import pope_rows, serving

NAMES = [f"COCO_val2014_{number:012}.jpg" for number in range(3)]


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    """Each path answers with its replies in turn, and then with the last one."""
    replies, hits = {}, Counter()

    def respond(path, *_):
        hits[path] += 1
        queue = replies.get(path, [404])
        reply = queue.pop(0) if len(queue) > 1 else queue[0]
        return (reply, b"", {}) if isinstance(reply, int) else (200, reply, {})

    def pin(name, content, *before):
        replies[f"/{name}"] = [*before, content]
        return downloads.Download(name, "", hashlib.sha256(content).hexdigest(), "--own")

    with serving(respond) as url:
        monkeypatch.setenv("DAMRO_MIRROR", url)
        monkeypatch.setenv("DAMRO_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(downloads, "RETRIES", 2)
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda _: None))
        yield SimpleNamespace(replies=replies, hits=hits, pin=pin)


def test_errors_and_damage_are_tried_again_and_the_file_is_kept(mirror):
    source = mirror.pin("a/b.txt", b"whole", 503, b"damaged")
    for _ in range(2):
        assert downloads.fetch(source).read_bytes() == b"whole"
    assert mirror.hits == {"/a/b.txt": 3}
    downloads.fetch(source).write_bytes(b"spoilt in the cache")
    assert downloads.fetch(source).read_bytes() == b"whole"


@pytest.mark.parametrize(
    ("reply", "message", "tries"), [(b"other", "damaged", 3), (500, "HTTP 500", 3), (404, "HTTP 404", 1)]
)
def test_a_failure_leaves_nothing_and_names_the_option(mirror, reply, message, tries):
    source = mirror.pin("b.txt", b"whole")
    mirror.replies["/b.txt"] = [reply]
    with pytest.raises(DamroError, match=f"{message}.*--own"):
        downloads.fetch(source)
    assert mirror.hits["/b.txt"] == tries and not list(downloads.data_dir().iterdir())


def test_pope_fetches_only_the_photographs_that_it_names(mirror, monkeypatch, photos):
    questions = "\n".join(map(json.dumps, pope_rows(NAMES[:2]))).encode()
    monkeypatch.setattr(downloads, "POPE_QUESTIONS", [mirror.pin(f"pope/{name}.jsonl", questions) for name in "ab"])
    whole = photos[0].read_bytes()
    mirror.replies |= {f"/coco/val2014/{name}": [b"<html>", whole[:-200], whole] for name in NAMES}
    for _ in range(2):
        task = load_pope()
    assert {path.name: path.read_bytes() for path in downloads.photographs_dir().iterdir()} == dict.fromkeys(
        NAMES[:2], whole
    )
    assert list(task.splits) == ["a", "b"] and task.questions[0].path == str(downloads.photographs_dir() / NAMES[0])
    assert mirror.hits.total() == 2 + 2 * 3


def test_only_the_validation_annotations_are_unpacked(mirror, monkeypatch):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name in ("instances_val2014", "captions_val2014", "instances_train2014"):
            archive.writestr(f"annotations/{name}.json", name)
    monkeypatch.setattr(downloads, "COCO_ANNOTATIONS", mirror.pin("coco/annotations.zip", packed.getvalue()))
    assert sorted(path.read_text() for path in downloads.fetch_annotations().iterdir()) == [
        "captions_val2014",
        "instances_val2014",
    ]


def test_the_pins_are_those_of_the_real_files(mirror, shared):
    files = {source: f"pope/questions/{source.name.partition('/')[2]}" for source in downloads.POPE_QUESTIONS}
    files[downloads.CHAIR_IMAGES] = "chair/paper_images.jsonl"
    files[downloads.CHAIR_SYNONYMS] = "chair/synonyms.txt"
    files[downloads.QA90_QUESTIONS] = "judge/qa90.jsonl"
    for source, name in files.items():
        mirror.replies[f"/{source.name}"] = [(shared / name).read_bytes()]
        assert downloads.fetch(source).is_file()
