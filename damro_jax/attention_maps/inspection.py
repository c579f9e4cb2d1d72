"""What a model attends to, and how contrast moves its choices, for one picture and prompt."""

from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from damro_jax.attention_maps.heatmaps import save_maps
from damro_jax.attention_maps.observations import InspectedAnswer, Observations
from damro_jax.attention_maps.page import render
from damro_jax.attention_maps.probes import DetailProbe, watched_layer
from damro_jax.attention_maps.spelling import Spelling
from damro_jax.checkpoint import Checkpoint
from damro_jax.checkpoint.loaded import LoadedModel
from damro_jax.inputs.pictures import read_image
from damro_jax.inputs.requests import Picture, Request
from damro_jax.methods import Decoding, Method, Original, only_decoding
from damro_jax.support.files import PathName, as_path, write_file


class Inspection(Observations):
    def save(self, path: PathName) -> None:
        """Write the self-contained page."""
        write_file(as_path(path), render(self))

    def save_maps(self, folder: PathName) -> None:
        """Write `vision.png` and, where decoder tokens are patches, `METHOD/TOKEN.png` for each token's position."""
        save_maps(self, as_path(folder))


def plan(checkpoint: Checkpoint, request: Request, decoding: Decoding, layer: int) -> tuple[list[Decoding], int]:
    """The decodings to compare and the layer to read. Refuses bad input, and needs no weights."""
    chosen = decoding.with_defaults(checkpoint.defaults("caption"))
    decodings = list(dict.fromkeys([replace(chosen, method=Original()), chosen]))
    checkpoint.check([request], decodings)
    return decodings, watched_layer(checkpoint, layer, chosen)


def inspect_attention(
    model: LoadedModel, image: Picture, prompt: str, method: str | Method = "damro", *, layer: int = -1, **settings: Any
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
        answers[decoding.method.name] = InspectedAnswer(decoding, result, tokens, **arrays)  # type: ignore[arg-type]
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
