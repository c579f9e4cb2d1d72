"""MME's answers as other tools write them, through `score` and `compare`."""

import pytest

from damro_jax import DamroError
from tests.support import write_mme, write_rows

# One question of each pair lies inside the other, or differs from it by a sign.
ASKED = [
    ("1", "Two cats?", "Yes", "Yes"),
    ("1", "Twenty-two cats?", "No", "No"),
    ("2", "Is it -1?", "No", "Yes"),
    ("2", "Is it 1?", "Yes", "Yes"),
]
ROWS = [
    {"question_id": f"{task}/{stem}.png", "prompt": f"{text}\nAnswer with one word.", "text": reply}
    for task in ("count", "OCR")
    for stem, text, _, reply in ASKED[::-1]
]


@pytest.fixture
def official(tmp_path):
    (tmp_path / "questions").mkdir()
    lines = [f"{stem}.jpg\t{text}  Please answer yes or no.\t{label}\n" for stem, text, label, _ in ASKED]
    for task in ("count", "color"):
        (tmp_path / f"questions/{task}.txt").write_text("".join(lines))
    return tmp_path / "questions"


@pytest.fixture
def score(damro, official, tmp_path):
    def run(rows, asked=official):
        return damro(
            "score", "mme", "--answers", write_rows(tmp_path / "a.jsonl", rows), "--questions", asked, "--json"
        )

    return run


def test_llavas_answers(score, damro, compare, official, tmp_path):
    assert score(ROWS) == {"count": 125, "total": 125}
    assert "no answers to color" in damro.err and "4 of the 8 answers" in damro.err
    assert score(ROWS, official / "count.txt") == {"count": 125, "total": 125}
    other = write_rows(tmp_path / "b.jsonl", [row | {"text": "No"} for row in ROWS[::-1]])
    (found,) = compare(tmp_path / "a.jsonl", other, "--questions", official)
    assert found["difference"]["total"]["score"]["value"] == 50 - 125
    with pytest.raises(DamroError, match="name the questions with --questions"):
        compare(tmp_path / "a.jsonl", other)


def test_labels_from_the_data_set(score, photos, tmp_path):
    rows = [
        {"question_id": f"{task}/{stem}.jpg", "prompt": f"Is it {word}{task}?\nOne word.", "text": text}
        for task in ("existence", "count")
        for stem in range(2)
        for word, text in (("not ", "No"), ("", "Yes" if task == "count" else "No"))
    ]
    assert score(rows, write_mme(tmp_path / "data", photos)) == {"existence": 50, "count": 200, "total": 250}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS[1:], "1 of 4 questions have no answer"),
        ([ROWS[0], *ROWS], "answers a question about count/2.png again"),
        ([ROWS[0] | {"prompt": "Is it 7?"}, *ROWS[1:]], "answers 'Is it 7.', but the questions on count/2.png are"),
        (ROWS[4:], "no answers to count, color"),
    ],
)
def test_bad_answers_are_named(score, rows, message):
    with pytest.raises(DamroError, match=message):
        score(rows)


def test_lmms_evals_samples_and_half_a_pair(damro, compare, tmp_path):
    samples = [
        {"doc_id": n, "target": label, "filtered_resps": [reply], "input": f"{text}\nAnswer with one word."}
        | {"mme_perception_score": {"question_id": f"count/{stem}.png", "category": "count", "score": 1.0}}
        for n, (stem, text, label, reply) in enumerate(ASKED)
    ]
    path = write_rows(tmp_path / "samples.jsonl", samples)
    assert damro("score", "mme", "--answers", path, "--json") == {"count": 125, "total": 125}
    (found,) = compare(write_rows(tmp_path / "b.jsonl", ROWS[1:4]), path)
    assert (found["answers"], found["a"]["count"]["score"]["value"]) == (2, 200)


def test_real_results_as_llava_would_write_them(damro, shared, tmp_path):
    rows = [
        {"question_id": f"{file.stem}/{image[:-4]}.png", "text": answer}
        | {
            "prompt": text.replace("Please answer yes or no.", "").strip()
            + "\nAnswer the question using a single word."
        }
        for file in (shared / "mme/lavin").iterdir()
        for image, text, _, answer in (line.split("\t") for line in file.read_text().splitlines())
    ]
    answers = write_rows(tmp_path / "a.jsonl", rows[::-1])
    found = damro("score", "mme", "--answers", answers, "--questions", shared / "mme/questions", "--json")
    assert [round(value, 2) for value in found.values()] == [185, 88.33, 63.33, 75, 411.67]
