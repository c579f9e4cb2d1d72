"""An inspection as one HTML file that needs nothing else."""

from base64 import b64encode
from functools import cache
from typing import Any

import jinja2
import numpy as np

from damro_jax.attention_maps.heatmaps import BAR, LEAST_WIDTH, OUTLIER_COLOUR, encoded, map_size, palette
from damro_jax.attention_maps.observations import InspectedAnswer, Observations
from damro_jax.attention_maps.probes import CANDIDATES
from damro_jax.attention_maps.spelling import common_length
from damro_jax.inputs.settings import Sampling, names_of
from damro_jax.methods.api.views import hooks_of

TITLES = {
    "damro": "DAMRO",
    "vcd": "VCD",
    "m3id": "M3ID",
    "pai": "PAI",
    "vista": "VISTA",
    "dola": "DoLa",
    "deco": "DeCo",
    "icd": "ICD",
}
VISION_RULES = {
    "instructblip": "The class token's attention in the second-last layer, averaged over heads.",
    "smolvlm": "Attention received in the last layer, averaged over heads and queries.",
    "qwen2.5-vl": "Attention received in the last full-attention block, averaged over heads and queries.",
    "qwen3-vl": "Attention received in the last block, averaged over heads and queries.",
}
CLIP_RULE = "The class token's attention in the layer that yields the features, with no split into heads."


def packed(maps: np.ndarray) -> dict[str, Any]:
    """Rows as 16-bit fractions of their peaks: a fifth of the size of JSON numbers."""
    peaks = maps.max(1)
    levels = (maps / np.where(peaks > 0, peaks, 1)[:, None] * 0xFFFF).round().astype("<u2")
    return {"peaks": peaks.tolist(), "levels": b64encode(levels.tobytes()).decode()}


def candidate_rows(answer: InspectedAnswer, step: int, label: Any) -> list[dict[str, Any]]:
    """Each candidate once, the full branch's favourite first."""
    places = {int(token): place for place, token in enumerate(answer.candidates[step])}
    columns = {"full": answer.full, "negative": answer.negative, "final": answer.final}
    return [
        {
            "text": label(token),
            "chosen": token == answer.result.token_ids[step],
            "cut": bool(answer.full[step, place] < answer.cutoff[step]),
            **{name: float(f"{each[step, place]:.4g}") for name, each in columns.items() if each is not None},
        }
        for token, place in sorted(places.items(), key=lambda item: -answer.full[step, item[1]])
        # Where the cutoff leaves few tokens, the final distribution's "best" include arbitrary ones of probability 0.
        if answer.final[step, place] > 0 or answer.full[step, place] >= answer.full[step, CANDIDATES - 1]
    ]


def describe(answer: InspectedAnswer) -> str:
    def spelled(name: str, value: Any) -> str:
        shown = f"(an array of shape {value.shape})" if getattr(value, "ndim", 0) else value
        return f"{name.replace('_', ' ')} {shown}"

    decoding, usual = answer.decoding, Sampling()
    ignored = ("greedy", "seed", "max_new_tokens", *(("temperature", "top_k", "top_p") if decoding.greedy else ()))
    changed = [
        name for name in names_of(usual) if name not in ignored and getattr(decoding, name) != getattr(usual, name)
    ]
    parts = [spelled(name, getattr(decoding.method, name)) for name in names_of(decoding.method)]
    parts += [spelled(name, getattr(decoding, name)) for name in changed]
    return ", ".join([*parts, "greedy" if decoding.greedy else f"sampled, seed {decoding.seed}"])


def render(inspection: Observations) -> str:
    checkpoint = inspection.checkpoint
    processor, tokenizer = checkpoint.processor, checkpoint.processor.tokenizer
    # A tokenizer drops the space that starts a text, so a token is spelled after another.
    anchor = tokenizer.encode("a")

    @cache
    def label(token: int) -> str:
        spelled = tokenizer.decode([*anchor, token]).removeprefix("a")
        return "[end]" if token in processor.end_ids else spelled or f"[token {token}]"

    answers = [
        {
            "name": name,
            "title": TITLES.get(name, name),
            "settings": describe(answer),
            "edited": bool(hooks_of(answer.decoding.method.full())),
            "stop": answer.result.stop_reason,
            "tokens": answer.tokens,
            "changed": answer.changed.tolist(),
            "cutoff": answer.cutoff.tolist(),
            "attention": packed(answer.attention),
            "candidates": [candidate_rows(answer, step, label) for step in range(len(answer.tokens))],
        }
        for name, answer in inspection.answers.items()
    ]
    token_ids = [answer.result.token_ids for answer in inspection.answers.values()]
    data = {
        "answers": answers,
        "agreed": common_length(token_ids[0], token_ids[-1]),
        "columns": inspection.vision_attention.shape[1],
        "patches": processor.tokens_are_patches,
        "vision": inspection.vision_attention.ravel().tolist(),
        "outliers": inspection.outlier_indices,
        "outlierColour": OUTLIER_COLOUR,
        "bar": {"height": BAR, "width": LEAST_WIDTH},
        "palette": palette().tolist(),
    }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("damro_jax.attention_maps"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return templates.get_template("inspect.html").render(
        data=data,
        model=checkpoint.name,
        prompt=inspection.prompt,
        picture=b64encode(encoded(inspection.picture, "JPEG", quality=92)).decode(),
        size=map_size(inspection.vision_attention.shape),
        vision_rule=VISION_RULES.get(checkpoint.family.name, CLIP_RULE),
        picks_at_random="random-tokens" in inspection.answers,
        layer=inspection.layer,
        last_layer=processor.decoder.num_hidden_layers - 1,
        queries=processor.tokens_per_tile,
    )
