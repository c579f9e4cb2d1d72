"""Captions and open answers as other tools write them, and the pictures that they name."""

import json
import shutil

import pytest
from PIL import Image

from damro_jax import DamroError
from damro_jax.runs.work import Work
from damro_jax.tasks.base import Answer
from damro_jax.tasks.chair import load_chair, loops
from damro_jax.tasks.coco import image_id
from damro_jax.tasks.pictures import image_files
from damro_jax.tasks.prompts import load_custom
from tests.support import SYNONYMS, read_rows, write_rows

TEXTS = {1: "A dog on a chair.", 2: "A dog in a car."}
ROWS = [{"image_id": image, "caption": text} for image, text in TEXTS.items()]
NUMBERED = [
    {"question_id": 7 + n, "image": f"{image:012}.jpg", "prompt": "Describe it.", "text": text}
    for n, (image, text) in enumerate(TEXTS.items())
]


@pytest.fixture
def truth(objects, synonyms):
    return ["--objects", objects, "--synonyms", synonyms]


@pytest.fixture
def score(damro, truth, tmp_path):
    def run(rows, *options):
        return damro("score", "chair", "--answers", write_rows(tmp_path / "a.json", rows), *truth, "--json", *options)

    return run


@pytest.mark.parametrize(
    "content",
    [
        {"sentences": [row | {"words": ["a"], "metrics": {}} for row in ROWS], "overall_metrics": {"CHAIRs": 0}},
        {"overall": {}, "imgToEval": {str(row["image_id"]): row | {"CIDEr": 0.5} for row in ROWS}},
        {"imgToEval": {image: {"caption": text} for image, text in TEXTS.items()}},
        NUMBERED,
        [{"question_id": image, "text": text} for image, text in TEXTS.items()],
    ],
    ids=["sentences", "imgToEval", "ids as keys", "question_id", "question_id alone"],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_every_shape_scores_alike(damro, compare, truth, tmp_path, content, indent):
    path = tmp_path / "theirs.json"
    path.write_text(json.dumps(content, indent=indent))
    found = damro("score", "chair", "--answers", path, *truth, "--json")
    assert (found["chair_s"], found["chair_i"], found["recall"]) == (50, 25, 75)
    for other in (path, write_rows(tmp_path / "plain.jsonl", ROWS[::-1])):
        (compared,) = compare(path, other, *truth)
        assert (compared["task"], compared["b"]["mean"]["chair_i"]["value"], compared["texts_differ"]) == (
            "chair",
            25,
            0,
        )


@pytest.mark.parametrize(
    "texts", [["Describe it."], ["Please write a caption.", "What is the dog doing?"], ["Kurze Beschreibung:"] * 2]
)
def test_prompts_are_not_captions(score, texts):
    rows = [{"question_id": n, "image": f"{n:012}.jpg", "text": text} for n, text in enumerate(texts)]
    with pytest.raises(DamroError, match="holds the questions, not answers"):
        score(rows)
    assert score(rows, "--answer-key", "text")["chair_s"] == 0


def test_a_list_of_ids_alone(score, damro, photos, tmp_path):
    listed = write_rows(tmp_path / "list.jsonl", [{"image_id": 2}])
    assert score(ROWS, "--questions", listed)["chair_s"] == 100 and "1 of the 2 answers" in damro.err
    assert load_chair(listed, photos[0].parent, released_script=True).questions[0].path == str(photos[2])
    shutil.copy(photos[0], tmp_path / "COCO_val2014_000000000002.jpg")
    assert load_chair(listed, released_script=True).questions[0].image == "COCO_val2014_000000000002.jpg"
    shutil.copy(photos[0], tmp_path / "2.png")
    with pytest.raises(DamroError, match="image 2 could be any of"):
        load_chair(listed, released_script=True)


def test_only_cocos_names_are_cocos_images():
    for name in (139, "139", "0139", 139.0, "139.jpg", "000000000139.JPG", "a/COCO_val2014_000000000139.jpg"):
        assert image_id(name) == 139
    for name in ("IMG_0139.JPG", "photo_139.png", "000139.jpg", "cats/139.jpg", "frame_000000000139.jpg"):
        assert image_id(name) == name


def test_a_cameras_picture_has_its_own_objects(score, tmp_path):
    rows = [{"image": "IMG_0001.JPG", "caption": "A car."}]
    with pytest.raises(DamroError, match=r"nothing on 1 of 1 images: ids \['IMG_0001.JPG'\]"):
        score(rows)
    for key in ("IMG_0001.JPG", "IMG_0001"):
        (tmp_path / "own.json").write_text(json.dumps({"1": ["dog"], key: ["car"]}))
        assert score(rows, "--objects", tmp_path / "own.json")["recall"] == 100


def test_a_run_on_a_cameras_pictures_keeps_the_digest_of_format_1(photos, tmp_path):
    shutil.copy(photos[0], tmp_path / "IMG_0139.JPG")
    recorded = "22c7322c7f3c1b3f46faf4695dad3c7ba200c7608756c98b382798f5d6943c9d"
    assert Work(load_chair(images=tmp_path, released_script=True), "llava", 1).digest == recorded


def test_no_picture_is_passed_over_in_silence(tmp_path, capsys):
    pictures = {"a.jfif": "JPEG", "b.JPE": "JPEG", "c.ppm": "PPM", "d.tga": "TGA", "e": "PNG", "f.jpg_large": "JPEG"}
    for name, kind in pictures.items():
        Image.new("RGB", (4, 4)).save(tmp_path / name, kind)
    for name in ("g.avif", "h.heic", "notes.txt", "._a.jfif", "film.mp4"):
        (tmp_path / name).write_bytes(b"whatever")
    (tmp_path / "more").mkdir()
    assert [path.name for path in image_files(tmp_path)] == [*pictures, "g.avif", "h.heic"]
    assert "['film.mp4', 'more']" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("caption", "looping"),
    [
        ("A dog dog dog", True),
        ("A park. There is a dog. There is a dog. There is a dog. There is", True),
        (" ".join(f"There is a very large and very brown dog by the door, number {n}." for n in range(3)), True),
        ("A very, very big dog on the left side of the image, and a cat on the right side of the image.", False),
        ("A hotdog, dog, dog-like cat", False),
        ("", False),
    ],
)
def test_loops(caption, looping):
    assert loops(caption) == looping


def test_looping_stands_beside_chair(score, damro, truth, tmp_path):
    found = score([ROWS[0] | {"caption": "A dog. " * 18}, ROWS[1]])
    assert (found["chair_i"], found["looping"]) == (5, 50)
    assert "looping" in damro("score", "chair", "--answers", tmp_path / "a.json", *truth).splitlines()[1]
    score([row | {"caption": "A dog."} for row in ROWS])
    assert "Every answer is the same: 'A dog.'" in damro.err


def test_pictures_of_one_name_in_two_folders(compare, tmp_path):
    def answers(name, *images):
        rows = [{"image": image, "prompt": "What?", "output": image.replace("\\", "/")[-10:]} for image in images]
        return write_rows(tmp_path / name, rows)

    first = answers("a.jsonl", "cats/1.jpg", "dogs/1.jpg")
    for second in (["dogs/1.jpg", "cats/1.jpg"], ["C:\\data\\dogs\\1.jpg", "./cats/1.jpg"]):
        (found,) = compare(first, answers("b.jsonl", *second))
        assert (found["answers"], found["texts_differ"]) == (2, 0)
    with pytest.raises(DamroError, match=r"no question of a in common"):
        compare(first, answers("b.jsonl", "birds/1.jpg"))
    for sides in ((first, answers("b.jsonl", "1.jpg")), (tmp_path / "b.jsonl", first)):
        with pytest.raises(DamroError, match=r"'1\.jpg' could be any of"):
            compare(*sides)


@pytest.mark.parametrize(
    "rows",
    [
        [{"image": "a.jpg", "prompt": "2+2?", "output": "4"}, {"image": "a.jpg", "prompt": "2-2?", "output": "0"}],
        [{"question_id": n, "prompt": "Describe it.", "text": f"It is number {n}."} for n in range(2)],
        [{"question_id": n, "image": "a.jpg", "text": f"It is number {n}."} for n in range(2)],
        NUMBERED,
    ],
)
def test_open_answers_pair_in_any_order(compare, tmp_path, rows):
    (found,) = compare(write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.jsonl", rows[::-1]))
    assert (found["task"], found["answers"], found["texts_differ"]) == ("custom", 2, 0)


def test_custom_keeps_its_prompts_and_keys(compare, photos, tmp_path):
    own = {"output": "A", "Tokens": 3, "question_output": "B", "response": "Yes", "answer": "no"}
    task = load_custom(write_rows(tmp_path / "q.jsonl", [{"image": str(photos[0]), "prompt": " Say:\n"} | own]))
    assert Work(task, "llava", 1).requests[0].prompt == " Say:\n"
    path = tmp_path / "copied.jsonl"
    path.write_text(task.answer_files({"q": [Answer("Yes", "eos", 1)]}, "model")["q.jsonl"])
    (row,) = read_rows(path)
    assert (row["prompt"], row["output"], row["tokens"], row["question_Tokens"]) == (" Say:\n", "Yes", 1, 3)
    assert (row["question_output"], row["question_question_output"]) == ("B", "A")
    assert compare(path, path)[0]["task"] == "custom"


def test_compare_scores_a_run_with_its_own_parser(damro, compare, finished, tiny, pope, tmp_path):
    out = shutil.copytree(finished.folder, tmp_path / "run")
    scores = tiny("llava").evaluate("pope", out, **pope, parser="pope").scores["damro"]["mean"]
    (found,) = compare(out)
    assert found["b"]["mean"]["accuracy"]["value"] == scores["accuracy"] != finished.scores["damro"]["mean"]["accuracy"]
    (found,) = compare(out, "--parser", "default")
    assert found["b"]["mean"]["unparsed"]["value"] > 0 and "scored with --parser pope" in found["caveats"][0]
    texts = [[a.text for split in side.values() for a in split] for side in finished.answers.values()]
    differing = sum(a != b for a, b in zip(*texts, strict=True))
    assert found["texts_differ"] == differing > found["labels_differ"]
    assert f"of 48 labels, and {differing} of 48 texts differ" in damro("compare", out)


def test_compare_scores_a_run_with_its_own_synonyms(compare, tiny, photos, objects, synonyms, tmp_path, monkeypatch):
    options = {"images": photos[0].parent, "objects": objects, "max_new_tokens": 6}
    plain = tiny("llava").evaluate("chair", tmp_path / "run", synonyms=synonyms, **options)
    words = [word.lower() for answer in plain.answers["damro"]["captions"] for word in answer.text.split()]
    own = tmp_path / "own.txt"
    own.write_text(f"{SYNONYMS}zebra, {', '.join(filter(str.isalpha, words))}\n")
    expected = tiny("llava").evaluate("chair", tmp_path / "run", synonyms=own, **options).scores["damro"]["mean"]
    assert compare(tmp_path / "run")[0]["b"]["mean"]["chair_i"]["value"] == expected["chair_i"] == 100
    (found,) = compare(tmp_path / "run", "--synonyms", synonyms)
    assert found["b"]["mean"]["chair_i"]["value"] == 0 and "another synonym table" in found["caveats"][0]

    # Some runs record only the table's digest.
    record = json.loads((tmp_path / "run/run.json").read_text())
    del record["scoring"]["synonym_table"]
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    monkeypatch.setattr("damro_jax.tasks.downloads.fetch", lambda _: synonyms)
    with pytest.raises(DamroError, match="its own synonym table; name it with --synonyms"):
        compare(tmp_path / "run")
    assert compare(tmp_path / "run", "--synonyms", own)[0]["b"]["mean"]["chair_i"]["value"] == 100
