"""What a model attends to, and how contrast moves its choices, for one picture and prompt."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from damro_jax.attention_maps.probes import DetailProbe, watched_layer
from damro_jax.attention_maps.spelling import Spelling
from damro_jax.inputs.pictures import read_image
from damro_jax.inputs.requests import Picture, Request, Result
from damro_jax.methods import Decoding, Method, Original, only_decoding
from damro_jax.support.files import PathName, as_path, write_file

if TYPE_CHECKING:
    from damro_jax.checkpoint import Checkpoint
    from damro_jax.model import Model


@dataclass(frozen=True)
class Answer:
    """Every array has a row for each token of `result`."""

    decoding: Decoding
    result: Result
    tokens: list[str]
    """Each token's part of the text."""
    attention: np.ndarray
    """[tokens, image tokens]: the full branch's attention, as a share of all that it attends to, text included."""
    candidates: np.ndarray
    """[tokens, candidates]: token ids, with repeats. The full branch's favourite is first, and the chosen one last."""
    full: np.ndarray
    """The candidates' probabilities in the full branch."""
    negative: np.ndarray | None
    """And in the negative branch, where the method has one."""
    final: np.ndarray
    """And in the distribution that the token was drawn from."""

    @cached_property
    def changed(self) -> np.ndarray:
        """Whether the method put the chosen token ahead of the full branch's favourite."""
        return (self.final[:, -1] > self.final[:, 0]) & (self.candidates[:, -1] != self.candidates[:, 0])

    @cached_property
    def cutoff(self) -> np.ndarray:
        """The full-branch probability below which a candidate is dropped."""
        return getattr(self.decoding.method, "beta", 0.0) * self.full[:, 0]


@dataclass(frozen=True)
class Inspection:
    checkpoint: "Checkpoint"
    prompt: str
    picture: Image.Image
    """As the vision encoder saw it: the whole-image tile."""
    vision_attention: np.ndarray
    """[grid, grid], summing to 1."""
    outlier_indices: list[int]
    """The tokens that the negative branch sees, or the top ones where the method picks none."""
    layer: int
    """The decoder layer that was read, counted from 0."""
    answers: dict[str, Answer]
    """By method, `original` first."""

    def save(self, path: PathName) -> None:
        """Write the self-contained page."""
        from damro_jax.attention_maps.page import render

        write_file(as_path(path), render(self))

    def save_maps(self, folder: PathName) -> None:
        """Write `vision.png` and, where decoder tokens are patches, `METHOD/TOKEN.png` for each token's position."""
        from damro_jax.attention_maps.heatmaps import save_maps

        save_maps(self, as_path(folder))


def plan(checkpoint: "Checkpoint", request: Request, decoding: Decoding, layer: int) -> tuple[list[Decoding], int]:
    """The decodings to compare and the layer to read. Refuses bad input, and needs no weights."""
    chosen = decoding.with_defaults(checkpoint.defaults("caption"))
    decodings = list(dict.fromkeys([replace(chosen, method=Original()), chosen]))
    checkpoint.check([request], decodings)
    return decodings, watched_layer(checkpoint, layer, chosen)


def inspect_attention(
    model: "Model", image: Picture, prompt: str, method: str | Method = "damro", *, layer: int = -1, **settings: Any
) -> Inspection:
    """Answer plainly and with `method`, keeping the attention maps. `settings` are those of `Model.generate`."""
    checkpoint, request = model.checkpoint, Request(image, prompt)
    decodings, layer = plan(checkpoint, request, only_decoding(method, settings), layer)
    results = {index: result for _, index, result in model.run([request], decodings, probe=DetailProbe(layer))}
    processor, answers = checkpoint.processor, {}
    for index, decoding in enumerate(decodings):
        result = results[index]
        arrays = result.observed | ({"negative": None} if decoding.method.negative() is None else {})
        tokens = Spelling(processor.tokenizer.decode, result.token_ids).pieces()
        answers[decoding.method.name] = Answer(decoding, result, tokens, **arrays)  # type: ignore[arg-type]
    saliency = np.asarray(result.saliency, np.float64)
    weights = np.exp(saliency - saliency.max())
    top = np.argsort(-saliency, kind="stable")[: checkpoint.defaults("caption")["outliers"]].tolist()
    return Inspection(
        checkpoint=checkpoint,
        prompt=prompt,
        picture=Image.fromarray(processor.tiles(read_image(image))[0]),
        vision_attention=(weights / weights.sum()).reshape(processor.grid, processor.grid),
        outlier_indices=result.outlier_indices or top,
        layer=layer,
        answers=answers,
    )
