import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from damro_jax import DamroError
from damro_jax.tasks import coco
from damro_jax.tasks.mentions import Lexicon
from tests.support import read_rows, write_rows

CAPTIONS = [
    {"image_id": 1, "caption": "A dog and two Puppies by a car.", "stop_reason": "eos"},
    {"image_id": "COCO_val2014_000000000002.jpg", "caption": "A seat", "stop_reason": "length"},
]


@pytest.fixture(scope="module")
def lexicon(synonyms):
    return Lexicon(synonyms)


@pytest.fixture
def annotations(tmp_path):
    images = [{"id": 1}, {"id": 2}]
    boxes = [{"image_id": 1, "category_id": 18, "segmentation": [[0, 1]]}]
    instances = {"images": images, "annotations": boxes, "categories": [{"id": 18, "name": "dog"}]}
    captions = {"images": images, "annotations": [{"image_id": 1, "caption": "Two men at a table"}]}
    (tmp_path / "instances_val2014.json").write_text(json.dumps(instances))
    (tmp_path / "captions_val2014.json").write_text(json.dumps(captions))
    return tmp_path


def wordnet(synonyms):
    try:
        return Lexicon(synonyms, "wordnet")
    except DamroError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("caption", "objects"),
    [
        ("Women, children, knives, buses and skis", ["person", "person", "knife", "bus", "skis"]),
        ("Hot dogs for a hot, dog", ["hot dog", "dog"]),
        ("A baby bird, an adult dog and a baby", ["bird", "dog", "person"]),
        ("A passenger train on train tracks", ["train"]),
        ("A bow tie and wine glasses", ["tie", "wine glass"]),
        ("A toilet seat, and another seat", ["toilet"]),
        ("The man's seat is a dog-like cheesecake", ["person", "chair", "cake"]),
        ("Seated on a carpet", []),
    ],
)
def test_rules(lexicon, caption, objects):
    assert [mention.object for mention in lexicon.mentions(caption)] == objects


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(st.sampled_from("\u0130\u00df\U0001f600xy .,\n'-"), max_size=30))
def test_spans_point_at_the_words(lexicon, noise):
    caption = f"{noise} Hot  Dogs {noise}. A MAN"
    found = [(caption[m.start : m.end], m.hallucinated) for m in lexicon.mentions(caption, {"person"})]
    assert found == [("Hot  Dogs", True), ("MAN", False)]


def test_wordnet_reads_as_the_paper_does(synonyms):
    caption = 'Two "men" are seated by a cheesecake and the knives.'
    assert [caption[m.start : m.end] for m in wordnet(synonyms).mentions(caption)][-2:] == ["seated", "knives"]


def test_a_worked_case(damro, tmp_path, synonyms, objects):
    files = ["--answers", write_rows(tmp_path / "a.jsonl", CAPTIONS), "--objects", objects, "--synonyms", synonyms]
    found = damro("score", "chair", *files, "--json", "--per-caption", tmp_path / "words.jsonl")
    assert found == {"chair_s": 50, "chair_i": 25, "recall": 50, "mean_length": 5, "cut_off": 50, "looping": 0}
    first, second = read_rows(tmp_path / "words.jsonl")
    assert first["hallucinated"] == [{"word": "car", "object": "car", "span": [27, 30]}] and not second["hallucinated"]
    with pytest.raises(DamroError, match="an input"):
        damro("score", "chair", *files, "--per-caption", tmp_path / "a.jsonl")
    listed = write_rows(tmp_path / "list.jsonl", [{"image": f"{n}.jpg"} for n in (1, 2, 3)])
    with pytest.raises(DamroError, match=r"have no answer: ids \[3\]"):
        damro("score", "chair", *files, "--questions", listed)


def test_true_objects_join_instances_and_captions(lexicon, annotations):
    found = coco.true_objects(["000000000001.jpg", "2"], lexicon, annotations=annotations)
    assert found == {1: {"dog", "person", "dining table"}, 2: set()}
    with pytest.raises(DamroError, match=r"nothing on 1 of 2 images: ids \[3\]"):
        coco.true_objects([1, 3], lexicon, annotations=annotations)
    (annotations / "captions_val2014.json").unlink()
    with pytest.raises(DamroError, match=r"captions_val2014\.json: missing"):
        coco.true_objects([1], lexicon, annotations=annotations)


def test_annotations_are_parsed_once_until_they_change(lexicon, annotations, monkeypatch):
    parsed, parse = [], coco._parse
    monkeypatch.setattr(coco, "_parse", lambda *paths: parsed.append(paths) or parse(*paths))
    for _ in range(2):
        coco.true_objects([1], lexicon, annotations=annotations)
    assert len(parsed) == 1
    (annotations / "captions_val2014.json").write_text('{"annotations": []}')
    assert coco.true_objects([1], lexicon, annotations=annotations) == {1: {"dog"}}


@pytest.mark.parametrize(
    ("name", "lemmatizer", "expected"),
    [
        ("opera", "plurals", [44.8, 12.7]),
        ("greedy", "plurals", [45.0, 12.6]),
        ("opera", "wordnet", [44.6, 12.8, 79.5]),
        ("greedy", "wordnet", [45.0, 12.7, 80.4]),
    ],
)
def test_real_captions(damro, shared, name, lemmatizer, expected):
    data = shared / "chair"
    if lemmatizer == "wordnet":
        wordnet(data / "synonyms.txt")
    truth = ["--objects", data / "objects.json", "--synonyms", data / "synonyms.txt", "--lemmatizer", lemmatizer]
    found = damro("score", "chair", "--answers", data / f"{name}_captions.jsonl", *truth, "--json")
    assert [round(value, 1) for value in found.values()][: len(expected)] == expected
