"""POPE's answers as other tools write them, through `score` and `compare`."""

import json
import random

import pytest

from damro_jax import DamroError
from tests.support import pope_rows, read_rows, write_rows

IMAGES = ["COCO_val2014_000000000001.jpg", "COCO_val2014_000000000002.jpg"]
SPLITS = {
    "adversarial": pope_rows(IMAGES, ("dog", "cat", "apple", "cup")),
    "popular": pope_rows(IMAGES, ("dog", "car", "apple", "bus")),
    "random": pope_rows(IMAGES, ("dog", "carrot", "apple", "ski")),
}
QUESTIONS = SPLITS["popular"]
WRONG = {"adversarial": 4, "popular": 2, "random": 1}
ACCURACY = {"adversarial": 50, "popular": 75, "random": 87.5}


def said(split):
    """Each question with its reply. The first few replies are wrong."""
    pairs = enumerate(SPLITS[split])
    return [(q, "Yes" if (q["label"] == "yes") != (n < WRONG[split]) else "No") for n, q in pairs]


def llava_rows():
    return [
        {"question_id": 10_000_000 * block + q["question_id"], "prompt": q["text"] + "\nAnswer with one word."}
        | {"text": text, "answer_id": f"Zx{block}{q['question_id']}", "model_id": "llava-v1.5-7b", "metadata": {}}
        for block, split in enumerate(SPLITS)
        for q, text in said(split)
    ]


def lmms_rows(with_doc=True):
    rows = []
    for split in SPLITS:
        for q, text in said(split):
            doc = {"id": str(len(rows)), "question_id": str(q["question_id"]), "question": q["text"]}
            doc |= {"answer": q["label"], "image_source": q["image"][:-4], "category": split}
            metric = {"question_id": doc["question_id"], "prediction": text.lower(), "ground_truth": q["label"]}
            row = {
                "doc_id": len(rows),
                "target": q["label"],
                "pope_accuracy": metric,
                "input": q["text"] + "\nBriefly.",
            }
            rows.append(row | ({"doc": doc, "filtered_resps": [text]} if with_doc else {"filtered_resps": text}))
    return rows[::2] + rows[1::2]


@pytest.fixture
def questions(tmp_path):
    """Their names give nothing away, and their order is not the answers'."""
    return {split: write_rows(tmp_path / f"{split[0]}.json", SPLITS[split]) for split in reversed(SPLITS)}


@pytest.fixture
def score(damro, questions, tmp_path):
    def run(rows, *options, asked=(questions["popular"],)):
        given = ["--questions", *asked] if asked else []
        return damro("score", "pope", "--answers", write_rows(tmp_path / "x.jsonl", rows), *given, "--json", *options)

    return run


def accuracies(found):
    return {split: metrics["accuracy"] for split, metrics in found.items()}


@pytest.mark.parametrize("key", ["prediction", "pred", "response", "model_answer", "pred_label", "llava_out", "vcd"])
def test_a_label_is_never_scored_as_the_reply(score, key):
    rows = [{"question_id": q["question_id"], "answer": q["label"], key: text} for q, text in said("popular")]
    with pytest.raises(DamroError, match=f"could be 'answer' or '{key}'; choose with --answer-key"):
        score(rows)
    assert score(rows, "--answer-key", key)["accuracy"] == 75


@pytest.mark.parametrize(
    "row",
    [
        {"answer": "yes", "prediction": None},
        {"answer": "yes", "prediction": 0},
        {"answer": "yes", "pred": ["No"]},
        {"answer": "yes", "text": "No"},
        {"answer": "yes", "Answer": "No"},
        {"output": "yes", "response": "No"},
        {"answer": "yes", "mine": "I see a dog."},
    ],
    ids=str,
)
def test_other_ambiguous_rows(score, row):
    with pytest.raises(DamroError, match="the answer could be"):
        score([{"question_id": 1} | row])


@pytest.mark.parametrize("key", ["response", "pred", "generated_text"])
def test_a_prompt_is_never_scored_as_the_reply(score, key):
    more = {"gt_answer": "yes", "output_tokens": 2, "method": "vcd with more noise", "finish_reason": "stop"}
    rows = [{"question_id": q["question_id"], "text": q["text"], key: [text]} | more for q, text in said("popular")]
    assert score(rows)["accuracy"] == 75


def test_one_key_serves_the_whole_file(score):
    rows = [{"question_id": q["question_id"], "answer": q["label"], "output": text} for q, text in said("popular")]
    del rows[3]["output"]
    with pytest.raises(DamroError, match=r"x\.jsonl:4: no 'output'"):
        score(rows)


@pytest.mark.parametrize("rows", [llava_rows(), lmms_rows(), lmms_rows(with_doc=False)], ids=["llava", "doc", "no doc"])
def test_three_splits_in_one_file(score, compare, damro, questions, rows, tmp_path):
    found = score(rows, asked=questions.values())
    assert accuracies(found) == {"r": 87.5, "p": 75, "a": 50, "mean": pytest.approx(212.5 / 3)}
    assert score(random.Random(0).sample(rows, len(rows))) == found["p"] and "16 of the 24 answers" in damro.err
    perfect = tmp_path / "perfect"
    for split, asked in SPLITS.items():
        write_rows(perfect / f"{split}.jsonl", [q | {"output": q["label"]} for q in asked])
    for given in ([], ["--questions", *questions.values()]):
        (compared,) = compare(perfect, tmp_path / "x.jsonl", *given)
        assert compared["labels_differ"] == 7 and compared["b"]["mean"]["accuracy"]["value"] == 70.83


def test_an_interrupted_file(score, damro, questions):
    assert accuracies(score(llava_rows()[:11], asked=questions.values())) == {"a": 50, "mean": 50}
    for part in ("for p: 5 of 8 questions have no answer", "no answers to r", "cover only a"):
        assert part in damro.err
    with pytest.raises(DamroError, match="3 of 8 questions have no answer"):
        score(llava_rows()[:5], asked=questions.values())


def test_blocks_that_could_be_any_split_are_refused(score, questions):
    rows = [{"question_id": row["question_id"], "text": row["text"]} for row in llava_rows()]
    for asked in (questions.values(), [questions["popular"]]):
        with pytest.raises(DamroError, match="cannot tell which of block 1, block 2, block 3"):
            score(rows, asked=asked)


def test_answers_to_another_split_are_refused(score, questions):
    with pytest.raises(DamroError, match=r"answers 'Is there a carrot.*asks 'Is there a car\?"):
        score(llava_rows()[16:])
    with pytest.raises(DamroError, match=r"but .* asks"):
        score(llava_rows()[:16], asked=[questions["random"]])


def test_questions_that_keep_llavas_ids(score, tmp_path):
    asked = [q for split in SPLITS.values() for q in split]
    joined = [q | {"question_id": row["question_id"]} for q, row in zip(asked, llava_rows(), strict=True)]
    assert score(llava_rows(), asked=[write_rows(tmp_path / "all.jsonl", joined)])["accuracy"] == pytest.approx(
        1700 / 24
    )


def test_lmms_evals_samples(score, damro, compare, tmp_path):
    assert accuracies(score(lmms_rows(), asked=None)) == ACCURACY | {"mean": pytest.approx(212.5 / 3)}
    assert "nothing shows whether rows are missing. There are 8 in adversarial" in damro.err
    assert accuracies(score([{"args": {}, "logs": lmms_rows()}], asked=None))["random"] == 87.5
    bare = [
        {"doc": {"question_id": str(q["question_id"])}, "target": q["label"], "filtered_resps": [text]}
        for q, text in said("popular")
    ]
    assert score(bare)["accuracy"] == score(bare, asked=None)["accuracy"] == 75 and "name no images" in damro.err
    other = write_rows(tmp_path / "other.jsonl", [row | {"filtered_resps": ["Yes"]} for row in bare[::-1]])
    (compared,) = compare(tmp_path / "x.jsonl", other)
    assert compared["difference"]["mean"]["accuracy"]["value"] == -25
    assert "B: Every answer is the same: 'yes'." in compared["caveats"]


@pytest.mark.parametrize("with_ids", [True, False])
def test_a_relabelled_subset(score, damro, compare, tmp_path, with_ids):
    rows = [
        ({"question_id": q["question_id"]} if with_ids else {}) | {"question": q["text"], "answer": text}
        for q, text in said("popular")
    ]
    # Of the two wrong replies, one is dropped and one becomes right. Copies of POPE also differ in spelling.
    subset = [QUESTIONS[1] | {"label": "yes"}, QUESTIONS[2] | {"text": "Is there an apple?"}, *QUESTIONS[5:]]
    asked = write_rows(tmp_path / "repope.json", subset)
    assert score(rows, asked=[asked])["accuracy"] == 100 and "3 of the 8 answers" in damro.err
    (compared,) = compare(tmp_path / "x.jsonl", tmp_path / "x.jsonl", "--questions", asked)
    assert compared["answers"] == 5 and compared["b"]["repope"]["accuracy"]["value"] == 100


@pytest.mark.parametrize("name", ["theirs.jsonl", "popular.jsonl"])
def test_the_first_questions_of_a_run(compare, finished, tmp_path, name):
    rows = read_rows(finished.folder / "answers/damro/popular.jsonl")[:5]
    theirs = [{"question_id": row["question_id"], "prompt": row["prompt"], "pred": row["output"]} for row in rows]
    path = write_rows(tmp_path / name, theirs)
    for sides in ((finished.folder, path), (path, finished.folder, "--answer-key", "pred")):
        (found,) = compare(*sides, "--method", "damro")
        assert (found["answers"], found["texts_differ"], list(found["a"])) == (5, 0, ["popular", "mean"])


def test_rows_that_list_their_questions(score, tmp_path):
    listed = [
        {"id": n, "image": rows[0]["image"], "text": [q["text"] for q in rows], "label": [q["label"] for q in rows]}
        for n, rows in enumerate((QUESTIONS[:4], QUESTIONS[4:]))
    ]
    asked = [write_rows(tmp_path / "lists.json", listed)]
    rows = [{"question_id": q["question_id"], "text": text} for q, text in said("popular")]
    assert score(rows[::-1], asked=asked)["accuracy"] == score(llava_rows(), asked=asked)["accuracy"] == 75
    asked[0].write_text(json.dumps(listed[0], indent=2))
    assert score(rows[:4], asked=asked)["accuracy"] == 50
    write_rows(asked[0], [listed[0] | {"label": ["yes"]}])
    with pytest.raises(DamroError, match="must list as many labels"):
        score(rows, asked=asked)


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.csv", b'question_id,text\n1,"Yes, it is"\n2,No\n', "CSV"),
        ("a.json", b"question_id\ttext\n1\tYes\n", "CSV"),
        ("a.xlsx", b"PK\x03\x04\xff", "a spreadsheet"),
    ],
)
def test_a_table_gets_one_line(damro, questions, tmp_path, name, content, kind):
    (tmp_path / name).write_bytes(content)
    for command in (["score", "pope", "--answers"], ["compare", tmp_path / name]):
        with pytest.raises(DamroError, match=rf"\A[^\n]*{name}: is {kind}[^\n]*\Z"):
            damro(*command, tmp_path / name, "--questions", questions["popular"])


def test_suspicious_answers_are_pointed_out(score, damro):
    score([q | {"output": f"Yes, {q['question_id']}"} for q in QUESTIONS])
    assert "Every answer is the same: 'yes'" in damro.err
    score([q | {"output": q["label"]} for q in QUESTIONS])
    assert "Every answer is exactly its label" in damro.err
    score([q | {"output": text} for q, text in said("popular")])
    assert not damro.err


def test_llavas_file_on_the_real_questions(damro, shared, tmp_path):
    """Each block answers with its own split's labels, and spells "image" as other copies of POPE do."""
    files = sorted((shared / "pope/questions").glob("coco_*"))
    rows = [
        {"question_id": 10_000_000 * block + q["question_id"], "prompt": q["text"].replace("imange", "image")}
        | {"text": q["label"] if q["question_id"] > 300 * block else "Maybe"}
        for block, file in enumerate(files)
        for q in read_rows(file)
    ]
    answers = write_rows(tmp_path / "a.jsonl", rows)
    found = damro("score", "pope", "--answers", answers, "--questions", *files[::-1], "--json")
    assert list(accuracies(found).values()) == [80, 90, 100, 90]
