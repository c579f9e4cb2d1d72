"""The PyTorch reference against transformers' own forward pass, and against the DAMRO authors' code."""

import json

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from convert.inputs import LLAVA_PROMPT
from convert.reference import Reference, contrast

PROMPT = "Is there a dog in the image?"


def test_the_whole_view_is_what_transformers_computes(family, folder, photos):
    reference = Reference(folder(family))
    try:
        processor = AutoProcessor.from_pretrained(folder(family), backend="pil")
    except (ImportError, ValueError):
        pytest.skip("this version of transformers loads the processor only with torchvision")
    text = {
        "instructblip": PROMPT,
        "smolvlm": f"<|im_start|>User:<image>{PROMPT}<end_of_utterance>\nAssistant:",
    }.get(family) or LLAVA_PROMPT.format(PROMPT)
    inputs = processor(images=Image.open(photos[0]), text=text, return_tensors="pt")
    ours = reference.logits(reference.whole(reference.encode(photos[0]), PROMPT))
    torch.testing.assert_close(ours[0], reference.model(**inputs).logits[0, -1], atol=1e-4, rtol=0)


def test_picture_and_outlier_order_move_the_tiny_models(family, folder, photos):
    reference = Reference(folder(family))
    first, second = map(reference.encode, photos[:2])
    pairs = [(reference.whole(first, PROMPT), reference.whole(second, PROMPT))]
    if family != "instructblip":  # Cross-attention has no order.
        pairs.append(tuple(reference.picked(first, PROMPT, order) for order in ([1, 20, 40], [40, 20, 1])))
    for one, other in pairs:
        assert (reference.logits(one) - reference.logits(other)).abs().max() > 0.01


@pytest.mark.parametrize(
    ("name", "key"),
    [("llava", "damro"), ("llava-next", "damro"), ("instructblip", "damro"), ("instructblip", "damro_released")],
)
def test_the_released_code_gives_the_same_tokens(shared, name, key):
    reference = Reference(shared / "reference" / name, released_indexing=key == "damro_released")
    for case in json.loads((shared / "reference" / f"{name}.json").read_text())["cases"]:
        seen = reference.encode(shared / "coco" / "images" / case["image"])
        assert seen.outliers(case["outliers"]) == case["outlier_indices"]
        tokens = case[key]["token_ids"]
        full = reference.logits(reference.whole(seen, case["prompt"]), tokens[:-1])
        negative = reference.logits(reference.picked(seen, case["prompt"], case["outlier_indices"]), tokens[:-1])
        best = contrast(case["alpha"], case["beta"])(full, negative, 1).log_softmax(-1).max(-1)
        assert best.indices.tolist() == tokens
        assert best.values.tolist() == pytest.approx(case[key]["logprobs"], abs=1e-4)
