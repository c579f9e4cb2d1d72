"""What a model attends to, and how contrast moves its choices, for one picture and prompt."""

import html
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from damro_jax.attention_maps.heatmaps import save_maps
from damro_jax.attention_maps.observations import InspectedAnswer, Observations
from damro_jax.attention_maps.page import render
from damro_jax.attention_maps.probes import DetailProbe, watched_layer
from damro_jax.attention_maps.spelling import Spelling
from damro_jax.checkpoint import Checkpoint
from damro_jax.checkpoint.loaded import LoadedModel
from damro_jax.engine.host.checks import CheckedRequests
from damro_jax.inputs.messages import last_question
from damro_jax.inputs.pictures import read_image
from damro_jax.inputs.requests import Picture, Request
from damro_jax.methods import Decoding, Method, Original
from damro_jax.methods.assignments import only_decoding
from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName, as_path, write_file


class Inspection(Observations):
    def __repr__(self) -> str:
        answers = ", ".join(f"{name}={answer.result.text!r}" for name, answer in self.answers.items())
        return f"Inspection({self.prompt!r}, {answers})"

    def _repr_html_(self) -> str:
        """For notebooks: the page in a frame, which keeps its script and styles apart from the notebook's."""
        frame = 'sandbox="allow-scripts allow-downloads" style="width: 100%; height: 900px; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(render(self))}"></iframe>'

    def save(self, path: PathName) -> None:
        """Write the self-contained page."""
        write_file(as_path(path), render(self))

    def save_maps(self, folder: PathName) -> None:
        """Write `vision.png` and, where decoder tokens are patches, `METHOD/TOKEN.png` for each token's position."""
        save_maps(self, as_path(folder))


class Plan(NamedTuple):
    request: Request
    checked: CheckedRequests
    layer: int


def plan(checkpoint: Checkpoint, request: Request, decoding: Decoding, layer: int) -> Plan:
    """Refuses bad input, and needs no weights."""
    plain = [] if decoding.method.name == Original.name else [replace(decoding, method=Original())]
    checked = checkpoint.check([request], [*plain, decoding])
    if len(checked.groups[0].pictures) != 1:
        raise DamroError(f"inspect shows one picture, and is given {len(checked.groups[0].pictures)}")
    return Plan(request, checked, watched_layer(checkpoint, layer, checked.decodings[-1]))


def inspect_attention(
    model: LoadedModel, image: Picture, prompt: str, method: str | Method = "damro", *, layer: int = -1, **settings: Any
) -> Inspection:
    """Answer plainly and with `method`, keeping the attention maps. `settings` are those of `Model.generate`."""
    request = Request(image, prompt).with_system(settings.pop("system", None))
    return observe(model, plan(model.checkpoint, request, only_decoding(method, settings), layer))


def observe(model: LoadedModel, planned: Plan) -> Inspection:
    checkpoint, (request, checked, layer) = model.checkpoint, planned
    results = {index: result for _, index, result in model.answer(checked, probe=DetailProbe(layer))}
    processor, group, answers = checkpoint.processor, checked.groups[0], {}
    rows, columns = processor.token_grid(group.layouts[0])
    for index, decoding in enumerate(checked.decodings):
        result = results[index]
        arrays = result.observed | ({"negative": None} if decoding.method.negative() is None else {})
        arrays["attention"] = result.observed["attention"][:, : rows * columns]  # Less any padding.
        tokens = Spelling(processor.tokenizer.decode, result.token_ids).pieces()
        answers[decoding.method.name] = InspectedAnswer(decoding, result, tokens, **arrays)  # type: ignore[arg-type]
    saliency = np.asarray(result.saliency, np.float64)
    weights = np.exp(saliency - saliency.max())
    top = np.argsort(-saliency, kind="stable")[: checkpoint.defaults("caption").outliers].tolist()
    return Inspection(
        checkpoint=checkpoint,
        prompt=request.prompt if isinstance(request.prompt, str) else last_question(request.prompt),
        picture=processor.whole_tile(read_image(group.pictures[0])),
        vision_attention=(weights / weights.sum()).reshape(rows, columns),
        outlier_indices=result.outlier_indices or top,
        layer=layer,
        answers=answers,
    )
