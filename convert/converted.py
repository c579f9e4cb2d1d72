"""A converted checkpoint as a float32 damro_jax model that holds one decoder layer at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from damro_jax.checkpoint import Checkpoint
from damro_jax.checkpoint.weights import fill
from damro_jax.engine.host.devices import make_mesh
from damro_jax.model import Model
from damro_jax.nn.decoder import DecoderLayer


class LoneLayer(nnx.Module):
    """One decoder layer at its usual path, which is all that `fill` needs of a network."""

    def __init__(self, names: Any, index: int, layer: DecoderLayer) -> None:
        self.names = nnx.static(names)
        self.decoder = nnx.Dict(layers=nnx.Dict({str(index): layer}))


@dataclass(frozen=True)
class LayerOnDisk:
    """Stands in for a layer during prefill, which calls the layers one by one from Python."""

    load: Callable[[int], DecoderLayer]
    index: int

    def prefill(self, *args: Any) -> Any:
        return jax.block_until_ready(self.load(self.index).prefill(*args))

    def prefill_leaves(self, *args: Any) -> Any:
        return jax.block_until_ready(self.load(self.index).prefill_leaves(*args))


def streamed_model(checkpoint: Checkpoint) -> Model:
    """It can give the first token only: the decoding loop needs every layer at once."""
    stored, network, mesh = checkpoint.tensors(), checkpoint.abstract_network(), make_mesh("1x1", 0)
    config = network.decoder.config

    def fill_from_disk(part: Any) -> None:
        fill(part, lambda name, _: stored[name].read(), "float32", mesh, False)

    def load(index: int) -> DecoderLayer:
        layer = DecoderLayer(config)
        fill_from_disk(LoneLayer(network.names, index, layer))
        return layer

    network.decoder.layers = nnx.List([LayerOnDisk(load, index) for index in range(config.num_hidden_layers)])  # type: ignore[misc]
    fill_from_disk(network)
    return Model(checkpoint, network, mesh, "float32", None)
