import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from damro_jax import DamroError
from damro_jax.tasks.pope import PARSERS, load_pope
from tests.support import pope_rows, write_rows

QUESTIONS = pope_rows(["a.jpg", "b.jpg"])
# Labels run yes, no, yes, no: 3 true and 1 false yes, 2 true no, and 2 unparsed, of which one is a miss.
TEXTS = ["Yes", "No.", "yes, there is", "Yes", "Maybe", "There is no car.", "YES", "Hm"]
SCORES = {"accuracy": 62.5, "precision": 75, "recall": 75, "f1": 75, "yes_ratio": 50, "unparsed": 25}
ANSWERS = [
    {"question_id": q["question_id"], "prompt": q["text"], "output": t} for q, t in zip(QUESTIONS, TEXTS, strict=True)
]


@pytest.fixture
def score(damro, tmp_path):
    def run(answers, *options, questions=QUESTIONS):
        paths = [tmp_path / "q.json", tmp_path / "a.json"]
        for path, content in zip(paths, (questions, answers), strict=True):
            path.write_bytes(content) if isinstance(content, bytes) else write_rows(path, content)
        return damro("score", "pope", "--questions", paths[0], "--answers", paths[1], "--json", *options)

    return run


@pytest.mark.parametrize(
    ("text", "default", "pope"),
    [
        ("Yes, but not a red one.", "yes", "no"),
        ("**No**", "no", "yes"),
        ('"Yes."', "yes", "yes"),
        ("NO", "no", "yes"),
        ("There isn\u2019t one.", "no", "yes"),
        ("There is a snowboard. It is not red.", "yes", "yes"),
        ("There is a no-parking sign.", "yes", "yes"),
        ("Nothing but eyes", "", "yes"),
        ("", "", "yes"),
        ("There is nobody in the image.", "no", "yes"),
        ("There's nothing like that.", "no", "yes"),
        ("There is no-one.", "no", "yes"),
        ("There are zero cats.", "no", "yes"),
        ("There is an absence of cats.", "no", "yes"),
        ("There isnt a cat.", "no", "yes"),
        ("There is a zero on the sign.", "yes", "yes"),
        ("There is nothing but a cat.", "", "yes"),
        ("There is insufficient light to tell.", "", "yes"),
    ],
)
def test_parsers(text, default, pope):
    assert (PARSERS["default"](text, "no"), PARSERS["pope"](text, "no")) == (default, pope)


def test_the_papers_parser_looks_for_the_label():
    assert [PARSERS["damro"]("Yes, a snowboard", label) for label in ("yes", "no")] == ["yes", "no"]
    assert [PARSERS["damro"]("Maybe", label) for label in ("yes", "no")] == ["no", "yes"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.text())
def test_a_leading_word_decides_whatever_follows(rest):
    assert PARSERS["default"](f"No, {rest}", "yes") == "no"
    assert PARSERS["default"](rest, "yes") == PARSERS["default"](rest, "no")


@pytest.mark.parametrize(
    "answers",
    [
        ANSWERS,
        ANSWERS[::-1],
        [
            {"question_id": str(a["question_id"]), "prompt": f"USER: {a['prompt']} One word.", "text": a["output"]}
            for a in ANSWERS
        ],
        [{"question": a["prompt"], "answer": a["output"]} for a in ANSWERS],
        [q | {"answer": text} for q, text in zip(QUESTIONS, TEXTS, strict=True)],
        [{"Question_ID": float(a["question_id"]), "Output": a["output"] + "\u2028"} for a in ANSWERS],
        json.dumps(ANSWERS, indent=2).encode(),
        "\r\n\r\n".join(map(json.dumps, ANSWERS)).encode("utf-8-sig"),
    ],
)
def test_every_format_scores_alike(score, answers):
    assert score(answers) == SCORES


@pytest.mark.parametrize(("word", "precision", "recall"), [("yes", 50, 100), ("no", 0, 0)])
def test_constant_answers(score, word, precision, recall):
    found = score([answer | {"output": word} for answer in ANSWERS])
    assert (found["accuracy"], found["precision"], found["recall"]) == (50, precision, recall)


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        (ANSWERS[:-1], r"1 of 8 questions have no answer: ids \[8\]"),
        ([*ANSWERS, ANSWERS[0]], r"a.json:9: repeats id 1 of .*a.json:1"),
        ([*ANSWERS, ANSWERS[0] | {"question_id": None}], "a.json:9: has no id"),
        ([ANSWERS[0] | {"prompt": "Is there a yak?"}, *ANSWERS[1:]], "a.json:1: answers 'Is there a yak"),
        ([ANSWERS[0] | {"image": "b.jpg"}, *ANSWERS[1:]], "a.json:1: is about 'b.jpg'"),
        ([{"answer": text} for text in TEXTS[1:]], "7 answers for 8 questions"),
        ([a | {"output": None, "text": "Yes", "answer": "no"} for a in ANSWERS], "choose with --answer-key"),
        ([ANSWERS[0] | {"output": 1}, *ANSWERS[1:]], "'output' must be text"),
        (QUESTIONS, "holds the questions"),
        (b"", "is empty"),
        (b"[ ]", "is empty"),
        (b"[" * 100_000, "nested too deeply"),
        (json.dumps(ANSWERS).encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_answers_are_named(score, answers, message):
    with pytest.raises(DamroError, match=message):
        score(answers)


def test_problems_are_reported_together(tmp_path):
    path = write_rows(tmp_path / "q.jsonl", [QUESTIONS[0], QUESTIONS[0], QUESTIONS[1] | {"label": "maybe"}, 7])
    path.write_text(path.read_text() + '{"question_id": 9, "ima')
    with pytest.raises(DamroError) as raised:
        load_pope(path, tmp_path)
    for part in (":1: no image 'a.jpg'", ":2: repeats id 1", ":3: 'label' must be", ":4: expected", ":5: not one JSON"):
        assert f"q.jsonl{part}" in str(raised.value)


@pytest.mark.parametrize("names", [["a/q.jsonl", "b/Q.json"], ["mean.jsonl"]])
def test_stems_must_differ(tmp_path, names):
    with pytest.raises(DamroError, match="is taken"):
        load_pope([write_rows(tmp_path / name, QUESTIONS) for name in names], locate=False)


def test_scoring_leaves_jax_alone(tmp_path):
    files = ["--questions", write_rows(tmp_path / "q", QUESTIONS), "--answers", write_rows(tmp_path / "a", ANSWERS)]
    command = [sys.executable, "-X", "importtime", "-m", "damro_jax", "score", "pope", *files]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "62.50" in done.stdout and "numpy" in imported and "jax" not in imported


def test_a_real_answers_file(damro, shared):
    files = [
        "--questions",
        shared / "pope/questions/coco_pope_popular.jsonl",
        "--answers",
        shared / "pope/answers/vcd_format_popular.jsonl",
    ]
    found = damro("score", "pope", *files, "--parser", "damro", "--json")
    assert [round(found[name], 2) for name in ("accuracy", "precision", "recall", "f1")] == [59.2, 55.49, 92.93, 69.49]
    assert round(damro("score", "pope", *files, "--parser", "pope", "--json")["accuracy"], 2) == 58.53
