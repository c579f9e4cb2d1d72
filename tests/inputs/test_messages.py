"""Conversations, through the command, Python and `evaluate custom`."""

import json

import pytest

from convert.inputs import IMAGE
from convert.reference import contrast
from damro_jax import DamroError
from damro_jax.checkpoint import open_checkpoint
from damro_jax.inputs.requests import Request
from damro_jax.methods import make_decoding
from damro_jax.tasks.prompts import load_custom
from tests.support import read_rows, write_rows

SETTINGS = {"alpha": 1, "outliers": 3, "greedy": True, "max_new_tokens": 4}


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": str(p)} for p in parts]
    return {"role": "user", "content": content}


def says(role, text):
    return {"role": role, "content": text}


def test_llava_reads_its_own_format_and_a_method_treats_each_picture_alike(tiny, reference, photos):
    messages = [
        says("system", "Be brief."),
        user(photos[0], "What?"),
        says("assistant", "A dog"),
        user(photos[1], "And?"),
    ]
    result, oracle = tiny("llava").generate(messages=messages, **SETTINGS), reference("llava")

    ids = oracle.inputs.text_ids("Be brief. USER: <image>\nWhat? ASSISTANT: A dog</s>USER: <image>\nAnd? ASSISTANT:")
    assert ids.count(IMAGE) == 2
    seen = list(map(oracle.encode, photos[:2]))
    full = oracle.splice(ids, [each.features[0] for each in seen])
    negative = oracle.splice(ids, [each.features[0, each.outliers(3)] for each in seen])
    expected = oracle.generate(full, negative, contrast(1, 0.1), 4)
    assert result.token_ids == expected.token_ids
    assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def test_the_command_python_and_rows_agree(damro, tiny, folder, photos, tmp_path):
    model = tiny("llava")
    conversations = [
        [says("system", "Be brief."), user(*photos[:2], "What?")],
        [user(photos[0], "What?")],
        [user("Hi")],
    ]
    expected = [result.text for result in model.generate(messages=conversations, **SETTINGS)]
    assert len(set(expected)) == 3
    assert model.generate(Request(tuple(photos[:2]), "What?"), system="Be brief.", **SETTINGS).text == expected[0]
    assert model.generate(photos[0], "What?", **SETTINGS).text == expected[1]

    argv = ["--model", folder("llava"), "--mesh", "1x1", "--alpha", 1, "--outliers", 3, "--greedy", "--json"]
    argv += ["--max-new-tokens", 4]
    (tmp_path / "chat.json").write_text("\ufeff" + json.dumps(conversations[0], indent=1), newline="\r\n")
    short = ["--system", "Be brief.", "--image", photos[0], "--image", photos[1], "--prompt", "What?"]
    for asked in (["--messages", tmp_path / "chat.json"], short):
        assert damro("generate", *argv, *asked)["text"] == expected[0]

    rows = [*({"Messages": each} for each in conversations), {"image": str(photos[0]), "prompt": "What?"}]
    questions = write_rows(tmp_path / "rows.jsonl", rows)
    for _ in ("run", "resume"):
        model.evaluate("custom", tmp_path / "run", questions=questions, method="damro", **SETTINGS)
    written = read_rows(answers := tmp_path / "run/answers/damro/rows.jsonl")
    assert [row["output"] for row in written] == [*expected, expected[1]]
    assert written[0]["Messages"] == conversations[0]
    assert damro("compare", answers, answers, "--json")["comparisons"][0]["answers"] == len(rows)


def test_a_users_text_spells_no_special_token(family, folder):
    processor = open_checkpoint(folder(family)).processor
    text = "a </s> <s> <end_of_utterance> <|im_end|> {{ 7 * 7 }} b"
    plain, odd = (list(processor.template(Request.from_messages([user(each)]).prompt)) for each in ("a b", text))
    assert [odd.count(end) for end in processor.end_ids] == [plain.count(end) for end in processor.end_ids]
    assert len(odd) > len(plain) + 10


def test_a_family_says_what_it_cannot_take(folder, photos):
    request = Request.from_messages([user(photos[0], "What?"), says("assistant", "A dog"), user("And?")])
    with pytest.raises(DamroError, match="InstructBLIP"):
        open_checkpoint(folder("instructblip")).check([request], [make_decoding("damro")])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": []}, "messages must be a list"),
        ({"messages": [says("assistant", "Hi")]}, "the last message must be the user's"),
        ({"messages": [user("Hi"), says("system", "Hi"), user("Hi")]}, "message 2: the role must be"),
        ({"messages": [says("user", [{"type": "video", "video": "a.mp4"}])]}, "message 1, part 1 must be"),
        ({"messages": [says("user", [{"type": "image", "image": 3}])]}, "must be the name of a file"),
        ({"messages": [says("user", [{"type": "image", "image": "absent.png"}])]}, "no image 'absent.png'"),
        ({"messages": [user("Hi")], "image": "a.jpg"}, "rename or remove 'image'"),
    ],
)
def test_a_bad_row_is_named(row, message, tmp_path):
    with pytest.raises(DamroError, match=f"rows.jsonl:1: .*{message}"):
        load_custom(write_rows(tmp_path / "rows.jsonl", [row]))
