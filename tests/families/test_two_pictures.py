"""Conversations with a system text, an earlier turn and two pictures, against transformers' own forward pass."""

import json
import shutil

import pytest
import torch
from PIL import Image

import damro_jax
from convert.inputs import IMAGE
from convert.reference import Branch
from convert.references import open_reference
from damro_jax.checkpoint import open_checkpoint
from damro_jax.inputs.messages import read_messages
from tests.families import test_parity
from tests.families.test_parity import close
from tests.families.test_reference_outputs import SMOLVLM


def conversation(first, second):
    def turn(role, *parts):
        content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
        return {"role": role, "content": content}

    return [
        turn("system", "Answer in one sentence."),
        turn("user", first, "What is this?"),
        turn("assistant", "A picture."),
        turn("user", "And this one: ", second, "How do they differ?"),
    ]


def whole_model_logits(oracle, messages, seen, pictures, tokens):
    """Row i is what token i follows from."""
    inputs = dict(oracle.inputs.image_processor(pictures, return_tensors="pt"))
    lengths = iter(len(oracle.whole(each, "").embeddings) - len(oracle.inputs.ids("")) + 1 for each in seen)
    image_id, ids = oracle.config.image_token_id, oracle.inputs.text_ids(oracle.inputs.chat_text(messages))
    ids = torch.tensor(
        [[each for id_ in ids for each in ([image_id] * next(lengths) if id_ == IMAGE else [id_])] + tokens]
    )
    if oracle.inputs.is_qwen:
        inputs["mm_token_type_ids"] = (ids == image_id).int()
    return oracle.model(input_ids=ids, **inputs).logits[0, -len(tokens) - 1 : -1]


def outliers_branch(oracle, messages, seen, count) -> Branch:
    ids, chosen = oracle.inputs.text_ids(oracle.inputs.chat_text(messages)), [each.outliers(count) for each in seen]
    if oracle.inputs.is_qwen:
        return oracle.showing(ids, seen, chosen)
    newline = oracle.model.model.image_newline[None]
    return oracle.splice(
        ids, [torch.cat([each.features[0, own], newline]) for each, own in zip(seen, chosen, strict=True)]
    )


@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen3-vl", "llava-next-mistral"])
def test_both_branches_tied_and_untied(family, tiny, reference, photos):
    """The outliers' branch needs positions of its own, and the second picture's start where the first one's end."""
    pictures = [Image.open(photos[0]), Image.open(photos[3])]
    messages = conversation(*pictures)
    for name in (family, f"{family}-tied"):
        oracle, seen = reference(name), list(map(reference(name).encode, pictures))
        assert (oracle.head.weight is oracle.decoder.embed_tokens.weight) == name.endswith("-tied")
        result = tiny(name).generate(messages=messages, alpha=1, beta=0, outliers=3, temperature=20, max_new_tokens=5)
        full = whole_model_logits(oracle, messages, seen, pictures, result.token_ids)
        negative = oracle.logits(outliers_branch(oracle, messages, seen, 3), result.token_ids[:-1])
        expected = ((2 * full - negative) / 20).log_softmax(-1)[range(len(full)), result.token_ids]
        close(result.logprobs, expected, atol=2e-5)
        assert result.outlier_indices == seen[0].outliers(3) + seen[1].outliers(3)


def test_mistral_block_by_block(tiny, reference):
    test_parity.test_each_vision_layer("llava-next-mistral", tiny, reference)
    test_parity.test_each_decoder_layer("llava-next-mistral", tiny, reference)


@pytest.mark.parametrize("spaced", ["each stretch", "the first"])
def test_mistrals_ids_under_the_hubs_template(spaced, shared, folder, photos, tmp_path):
    copy = shutil.copytree(folder("llava-next-mistral"), tmp_path / "model")
    shutil.copyfile(shared / "hub/llava-v1.6-mistral-7b-hf/chat_template.json", copy / "chat_template.json")
    if spaced == "the first":
        splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
        tokenizer = json.loads((copy / "tokenizer.json").read_text()) | {"normalizer": None, "pre_tokenizer": splitter}
        (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    processor, inputs, messages = (
        open_checkpoint(copy).processor,
        open_reference(copy).inputs,
        conversation(*photos[:2]),
    )
    assert "[INST] <image>\nWhat is this? [/INST] A picture.</s> [INST]" in inputs.chat_text(messages)
    ours = [max(item, IMAGE) for item in processor.template(read_messages(messages)[1])]
    assert ours == [IMAGE if id_ == 960 else id_ for id_ in inputs.tokenizer(inputs.chat_text(messages)).input_ids]


@pytest.mark.slow
@pytest.mark.parametrize("tiles", [False, True])
def test_trained_smolvlm(tiles, shared):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    pictures = [Image.open(path).convert("RGB") for path in sorted((shared / "coco/images").iterdir())[:2]]
    messages, processor = conversation(*pictures), AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    model = damro_jax.load(SMOLVLM, dtype="float32", mesh="1x1", tiles=tiles)
    result = model.generate(messages=messages, method="original", greedy=True, max_new_tokens=8)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=pictures, do_image_splitting=tiles, return_tensors="pt")
    ids = torch.cat([inputs.input_ids, torch.tensor([result.token_ids[:-1]])], dim=1)
    with torch.no_grad():
        theirs = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
        logits = theirs(input_ids=ids, pixel_values=inputs.pixel_values, logits_to_keep=len(result.token_ids)).logits
    best = logits[0].log_softmax(-1).max(-1)
    assert result.token_ids == best.indices.tolist()
    close(result.logprobs, best.values, atol=1e-3)
