import json
from types import SimpleNamespace

import pytest

from damro_jax import DamroError
from damro_jax.scoring.judge_instructions import read_marks
from damro_jax.support.files import write_file
from tests.support import read_rows, serving, write_rows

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
        ("Accuracy:\n1. 8\n2. 6\nDetailedness:\n2) 4\n1) 5", ((8, 6), (5, 4))),
        ("Accuracy: Assistant 2: 9, Assistant 1: 3\nDetailedness: 1: 7, 2: 2", ((3, 9), (7, 2))),
        ("Accuracy: 9 for Assistant 2 and 3 for Assistant 1\nDetailedness: second 6, first 5", ((3, 9), (5, 6))),
        ("Accuracy:\n1. Assistant 2: 8\n2. Assistant 1: 6\nDetailedness: 1 2\nAssistant 2 says more", ((6, 8), (1, 2))),
        ("Accuracy: 1, 2.\nDetailedness: 2 1 Assistant 1 says more", ((1, 2), (2, 1))),
        ("1. Accuracy: 7\n2. Detailedness: 6 5", None),
        ("Accuracy: Assistant 1: 7, Assistant 1: 8\nDetailedness: 6 5", None),
        ("Accuracy:\n1 - 8\n2 - 6\nDetailedness: 6 5", None),
        ("| | Assistant 2 | Assistant 1 |\n| Accuracy | 9 | 3 |\n| Detailedness | 6 | 5 |", None),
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
    assert "-2.00 [-" in judge.run() and len(judge.requests) == 8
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


@pytest.mark.parametrize("content", [None, "", " \n"])
def test_an_empty_reply_is_asked_for_again(judge, content):
    judge.reply = lambda prompt: completion(content) if "Q0" in prompt else favour_the_first(prompt)
    assert judge.run("--json")["scored"] == 3
    judge.reply, judge.requests = favour_the_first, []
    assert judge.run("--json")["scored"] == 4 and len(judge.requests) == 2


def test_an_empty_reply_in_the_cache_is_passed_over(judge, tmp_path):
    judge.run()
    next((tmp_path / "cache/judge").glob("?" * 64 + ".json")).write_text('{"text": "", "refused": false}')
    assert judge.run("--json")["scored"] == 4 and len(judge.requests) == 9


def test_pictures_of_one_name_in_two_folders_stay_apart(judge, photos, tmp_path):
    names = ["cats/1.jpg", "dogs/1.jpg"]
    for name, photo in zip(names, photos, strict=False):
        write_file(tmp_path / name, photo.read_bytes())
    for path, text, order in zip(judge.files, ("plain", "better"), (1, -1), strict=True):
        write_rows(path, [{"image": name, "prompt": "Q?", "output": f"{text} {name}"} for name in names[::order]])
    judge.run("--images", tmp_path)
    prompts = [request["messages"][0]["content"][0]["text"] for request in judge.requests]
    assert sorted(prompt.count("cats/") for prompt in prompts) == [0, 0, 2, 2]


def test_a_conversation_is_refused_since_the_judge_would_see_only_its_end(judge):
    asked = {"role": "user", "content": [{"type": "image", "image": "0.jpg"}, {"type": "text", "text": "Q?"}]}
    row = {"image": "0.jpg", "prompt": "Q?", "output": "A", "stop_reason": "eos"}
    longer = {"messages": [{"role": "system", "content": "Answer in French."}, asked]}
    for sides in ((longer, longer), (longer, {}), ({}, longer)):
        for path, more in zip(judge.files, sides, strict=True):
            write_rows(path, [row | more])
        with pytest.raises(DamroError, match="is a conversation"):
            judge.run()
    assert not judge.requests
    for path, text in zip(judge.files, ("plain", "better"), strict=True):
        write_rows(path, [row | {"messages": [asked], "output": text}])
    judge.run()
    assert len(judge.requests) == 2


def test_the_replies_replace_no_input(judge, photos):
    for path in (*judge.files, photos[0], photos[-1]):
        with pytest.raises(DamroError, match="is an input"):
            judge.run("--replies", path)
    assert not judge.requests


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
