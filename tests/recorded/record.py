"""Record the PyTorch reference's outputs on tiny checkpoints: `python -m tests.recorded.record [FAMILY ...]`."""

import json
import sys
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers

from convert.reference import contrast
from convert.references import open_reference
from tests.checkpoints import SHAPES, build, tensor_shapes
from tests.recorded.cases import HOME, LOGIT_STRIDE, PROMPTS, SETTINGS, TOKENS, picture

# A closer race could go the other way with another machine's rounding.
LEAST_MARGIN = 1e-3


def rounded(values):
    return np.round(np.asarray(values, float), 5).tolist()


def answer(oracle, *passes):
    generation = oracle.generate(*passes, max_new_tokens=TOKENS)
    assert min(generation.margins) > LEAST_MARGIN, "a near tie; choose another prompt"
    return {"token_ids": generation.token_ids, "logprobs": rounded(generation.logprobs)}


def record(family, folder):
    oracle = open_reference(build(family, folder))
    seen = oracle.encode(picture())
    outliers = seen.outliers(SETTINGS["outliers"])
    recording = {
        "recorded_with": {"torch": torch.__version__, "transformers": transformers.__version__},
        "shapes": tensor_shapes(folder),
        "outliers": outliers,
    }
    for prompt in PROMPTS:
        full, negative = oracle.whole(seen, prompt), oracle.picked(seen, prompt, outliers)
        recording[prompt] = {
            "original": answer(oracle, full),
            "damro": answer(oracle, full, negative, contrast(SETTINGS["alpha"], SETTINGS["beta"])),
            "full": rounded(oracle.logits(full)[0, ::LOGIT_STRIDE]),
            "negative": rounded(oracle.logits(negative)[0, ::LOGIT_STRIDE]),
        }
    return recording


if __name__ == "__main__":
    for family in sys.argv[1:] or SHAPES:
        with TemporaryDirectory() as folder:
            lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record(family, folder).items())
        (HOME / f"{family}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
