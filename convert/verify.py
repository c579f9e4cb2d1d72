"""Compare a converted checkpoint with transformers on its source, stage by stage, in float32."""

import gc
from itertools import groupby
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from PIL.Image import Image

from convert import converted, source
from convert.inputs import IMAGE
from convert.references import open_reference
from damro_jax import Request
from damro_jax.checkpoint import Checkpoint
from damro_jax.engine.device.rules import LogitsProbe
from damro_jax.engine.device.vision import normalised
from damro_jax.methods import make_decoding
from damro_jax.nn.cells import Cells, join_cells

TOLERANCE = 1e-4
"""Of the difference's norm over the reference's norm."""


class Stage(NamedTuple):
    name: str
    agrees: bool
    detail: str


def close(name: str, ours: Any, theirs: Any) -> Stage:
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    if ours.shape != theirs.shape:
        return Stage(name, False, f"shape {ours.shape} against {theirs.shape}")
    relative = np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1)
    detail = f"relative error {relative:.1e}, largest difference {np.abs(ours - theirs).max():.1e}"
    return Stage(name, bool(relative <= TOLERANCE), detail)


def same_ids(items: list[int], theirs: list[int], vocabulary: int) -> Stage:
    """Our items outside the vocabulary stand for the image, and the reference marks each run of them once."""
    runs = groupby(items, lambda item: 0 <= item < vocabulary)
    ours = [each for is_text, run in runs for each in (run if is_text else [IMAGE])]
    return Stage("prompt", ours == theirs, f"{len(items)} tokens" if ours == theirs else f"{ours} against {theirs}")


def same_outliers(ours: list[int], theirs: list[int], saliency: np.ndarray) -> Stage:
    """Two tokens whose scores differ by rounding alone may come in either order."""
    if ours == theirs:
        return Stage("outlier choice", True, str(ours))
    tied = bool(np.abs(saliency[ours] - saliency[theirs]).max() <= TOLERANCE)
    return Stage("outlier choice", tied, f"{ours} against {theirs}{', a numerical tie' if tied else ''}")


def our_stages(checkpoint: Checkpoint, picture: Image, prompt: str) -> dict[str, Any]:
    model, processor = converted.streamed_model(checkpoint), checkpoint.processor
    decoding = make_decoding("damro", greedy=True, max_new_tokens=1)
    ((_, _, result),) = model.run([Request(picture, prompt)], [decoding], probe=LogitsProbe())
    network: Any = model.network
    with jax.set_mesh(model.mesh):
        pixels = normalised(processor.tiles(picture), processor.normalisation)
        read = np.array([[processor.connector_ids(prompt)]], np.int32)
        whole = jax.tree.map(lambda array: array[:1], pixels)
        states, features = network.vision(whole)[0][0], network.whole([network.encode(whole)[0]], read)[0]
    if isinstance(pixels, Cells):
        rows, columns = processor.layout(picture.size)
        places = pixels.arrangement.place[0]
        by_cell = np.asarray(states).reshape(len(places), -1, states.shape[-1])[places[: rows * columns]]
        pixels, states = join_cells(pixels.pixels[0], rows, columns)[None], np.concatenate(by_cell)
    arrays = {"pixels": pixels, "states": states, "features": features}
    return {"result": result, **{name: np.asarray(array) for name, array in arrays.items()}}


def compare(origin: Checkpoint, copy: Checkpoint, picture: Image, prompt: str) -> list[Stage]:
    """Of `origin`, only the places of its files are used."""
    origin.tensors()  # Downloads them if need be, and refuses a source with gaps.
    processor = copy.processor
    ours = our_stages(copy, picture, prompt)
    gc.collect()
    result, folder, tower = ours["result"], origin.location.folder, origin.tower.folder if origin.tower else None
    reference = open_reference(folder, model=source.streamed_model(folder, tower), tower=tower)
    seen = reference.encode(picture)
    features = reference.project(seen.states[:1], prompt)[0]
    if seen.deep is not None:
        features = torch.cat([features, *seen.deep], dim=1)
    outliers = seen.outliers(len(result.outlier_indices))
    negative = reference.picked(seen, prompt, result.outlier_indices)
    items = list(processor.items(prompt, processor.layout(picture.size), None))
    return [
        same_ids(items, reference.inputs.ids(prompt, seen.tiles.grid), processor.decoder.vocab_size),
        close("pixels", ours["pixels"], seen.tiles.pixels.permute(0, 2, 3, 1)),
        close("vision", ours["states"][-seen.states.shape[1] :], seen.states[0]),
        close("projector", ours["features"][: len(features)], features),
        close("saliency", result.saliency, seen.saliency),
        same_outliers(result.outlier_indices, outliers, seen.saliency.numpy()),
        close("full logits", result.observed["full"], reference.logits(reference.whole(seen, prompt))),
        close("negative logits", result.observed["negative"], reference.logits(negative)),
    ]
