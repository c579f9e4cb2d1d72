"""What is recorded. The weights and the picture are made from seeds, so only shapes and outputs are stored."""

from pathlib import Path

import numpy as np
from PIL import Image

HOME = Path(__file__).parent
PROMPTS = ("Is there a dog in the image?", "Is there a car in the image?")
TOKENS = 8
SETTINGS = {"alpha": 1.5, "beta": 0.02, "outliers": 5}
# Of the first token's logits, every this many are kept.
LOGIT_STRIDE = 16


def picture():
    """Never saved as a JPEG, whose decoders differ."""
    blotches = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.fromarray(blotches).resize((131, 75), Image.Resampling.BICUBIC)
