import json
from types import SimpleNamespace

import pytest

from damro_jax import DamroError
from damro_jax.judging.instructions import read_marks
from tests.evaluation.support import read_rows, serving, write_rows

KEY = "sk-secret-for-the-test"


def completion(content, **message):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": content, **message}}
    return 200, {"choices": [choice]}


def favour_the_first(prompt):
    """Marks B's answers 2 above A's, and whichever comes first 1 higher."""
    first, second = (7, 8) if prompt.index("plain") < prompt.index("better") else (9, 6)
    return completion(f"**Accuracy:** {first} {second}\nReason: 2 dogs, not 3.\n**Detailedness:** 5.5, 4.5\nReason: x")


@pytest.fixture
def judge(damro, monkeypatch, photos, tmp_path):
    state = SimpleNamespace(reply=favour_the_first, requests=[], files=[tmp_path / "a.jsonl", tmp_path / "b.jsonl"])

    def respond(path, headers, body):
        request = json.loads(body)
        state.requests.append(request | {"path": path, "key": headers["Authorization"]})
        status, reply = state.reply(request["messages"][0]["content"][0]["text"])
        return status, json.dumps(reply).encode(), {"Content-Type": "application/json", "Retry-After-Ms": 1}

    for path, text in zip(state.files, ("plain {second} {}", "better"), strict=True):
        rows = [{"id": n // 2, "image": f"{n // 2}.jpg", "prompt": f"Q{n}?", "output": text} for n in range(4)]
        write_rows(path, rows if text == "better" else rows[::-1])
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("DAMRO_CACHE", str(tmp_path / "cache"))
    with serving(respond) as url:
        options = ["--images", photos[0].parent, "--model", "seer", "--base-url", f"{url}/v1"]
        state.run = lambda *more: damro("judge", *state.files, *options, *more)
        yield state


@pytest.mark.parametrize(
    ("reply", "marks"),
    [
        ("Accuracy: 7 8\nReason: 1 2\nDetailedness: 6.5 10\nReason:", ((7, 8), (6.5, 10))),
        ("### **Accuracy**\n**7/10**, **8/10**.\n\n__Detailedness__: 6 out of 10 and 5 out of 10", ((7, 8), (6, 5))),
        (
            "1. Accuracy:\n- Assistant 1: 7\n- Assistant 2: 8\n2. Detailedness:\nScores of the two answers: 6 5",
            ((7, 8), (6, 5)),
        ),
        ("Accuracy: 7 8 Reason: its accuracy is 1 2. Detailedness: 6 5 Reason: fine", ((7, 8), (6, 5))),
        ("Accuracy: 10\nDetailedness: 6 5", None),
        ("Accuracy: 7.5\nDetailedness: 6 5", None),
        ("Accuracy: 7-8\nDetailedness: 6 5", None),
        ("Accuracy: 7,5 8\nDetailedness: 6 5", None),
        ("Accuracy: 70 80\nDetailedness: 6 5", None),
        ("Accuracy: it sees 2 or 3 dogs\nDetailedness: 6 5", None),
        ("Accuracy: 7 8\nAccuracy: 1 2\nDetailedness: 6 5", None),
        ("Accuracy: 7 8", None),
        ("Accuracy:" + " -" * 5000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_reading_a_reply(reply, marks):
    assert read_marks(reply) == marks


def test_both_orders_cancel_a_bias_and_nothing_is_paid_twice(judge, tmp_path):
    found = judge.run("--json", "--replies", tmp_path / "replies.jsonl")
    assert [found[side]["accuracy"]["value"] for side in ("a", "b", "difference")] == [6.5, 8.5, 2]
    assert (found["difference"]["detailedness"]["value"], found["scored"], found["reversals"]) == (0, 4, 4)
    request = judge.requests[0]
    assert (request["path"], request["key"], request["model"]) == ("/v1/chat/completions", f"Bearer {KEY}", "seer")
    text, image = request["messages"][0]["content"]
    assert "plain {second} {}" in text["text"] and image["image_url"]["url"].startswith("data:image/jpeg;base64,/9j/")
    assert [row["accuracy"] for row in read_rows(tmp_path / "replies.jsonl")[:2]] == [[7, 8], [9, 6]]
    judge.files.reverse()
    assert "-2.00 [-2.00, -2.00]" in judge.run() and len(judge.requests) == 8
    assert not any(KEY in path.read_text() for path in tmp_path.rglob("*.json*"))


def test_a_template_in_the_papers_form(judge, tmp_path):
    (tmp_path / "template").write_text('1: {} 2: {} as {"json": 1}')
    judge.run("--template", tmp_path / "template")
    assert {request["messages"][0]["content"][0]["text"] for request in judge.requests} == {
        '1: plain {second} {} 2: better as {"json": 1}',
        '1: better 2: plain {second} {} as {"json": 1}',
    }
    (tmp_path / "template").write_text("only {first}")
    with pytest.raises(DamroError, match="a template needs"):
        judge.run("--template", tmp_path / "template")


def test_rate_limits_and_errors_are_waited_out_and_an_outage_loses_nothing(judge):
    statuses = [429, 500, 200, 200, 200]
    failure = {"error": {"message": f"overloaded, {KEY}"}}
    judge.reply = lambda prompt: (
        favour_the_first(prompt) if (status := statuses.pop(0) if statuses else 503) == 200 else (status, failure)
    )
    with pytest.raises(DamroError, match=r"overloaded, \[key\].*cached"):
        judge.run("--workers", 1, "--retries", 2)
    judge.reply, judge.requests = favour_the_first, []
    assert judge.run("--json")["scored"] == 4 and len(judge.requests) == 5


def test_refusals_and_unreadable_replies_are_counted_not_scored(judge):
    odd = {
        "Q0": completion("I'm sorry, I can't help."),
        "Q1": completion(None, refusal="No."),
        "Q2": completion("Both fine"),
    }

    def reply(prompt):
        special = [found for question, found in odd.items() if question in prompt]
        return special[0] if special and prompt.index("plain") < prompt.index("better") else favour_the_first(prompt)

    judge.reply = reply
    found = judge.run("--json")
    assert [found[key] for key in ("questions", "scored", "refused", "unreadable")] == [4, 1, 2, 1]
    assert found["b"]["accuracy"]["value"] == 8.5


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((401, {"error": {"message": f"bad key {KEY[:9]}"}}), "did not accept OPENAI_API_KEY"),
        ((400, {"error": {"message": "reads no pictures"}}), "8 rejected.*reads no pictures"),
        ((200, {"hello": "world"}), "not a chat completion"),
    ],
)
def test_an_unusable_endpoint(judge, reply, message):
    judge.reply = lambda _: reply
    with pytest.raises(DamroError, match=message) as raised:
        judge.run()
    assert KEY[:9] not in str(raised.value)


def test_bad_input_is_caught_before_anything_is_sent(judge, monkeypatch, photos):
    monkeypatch.delenv("OPENAI_API_KEY")
    with pytest.raises(DamroError, match="set OPENAI_API_KEY"):
        judge.run()
    rows = read_rows(judge.files[1])
    write_rows(judge.files[0], rows[1:])
    with pytest.raises(DamroError, match="must answer the same questions"):
        judge.run()
    for path in judge.files:
        write_rows(path, [rows[0] | {"image": str(photos[0])}])
    with pytest.raises(DamroError, match="must name a file inside --images"):
        judge.run()
    assert not judge.requests
