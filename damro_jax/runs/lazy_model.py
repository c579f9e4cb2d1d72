"""The model under test, whose weights are loaded only once there is work for them."""

import platform
from argparse import Namespace
from dataclasses import asdict
from functools import cached_property
from importlib.metadata import version
from typing import Any, Self

from damro_jax import __version__
from damro_jax.checkpoint import Checkpoint, open_checkpoint
from damro_jax.checkpoint.loaded import LoadedModel, choose_dtype
from damro_jax.inputs.settings import DeviceOptions, PictureOptions, names_of
from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName
from damro_jax.tasks import published

PICTURE_OPTIONS = names_of(PictureOptions)
MODEL_OPTIONS = names_of(DeviceOptions, PictureOptions)
LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "pillow", "tokenizers")


class LazyModel:
    """Takes a loaded Model, or a name and the options of `load`."""

    def __init__(self, model: LoadedModel | PathName, *, paper_model: bool = False, **options: Any) -> None:
        self._vouched_for = paper_model
        self._given: Any = model
        self._came_loaded = isinstance(model, LoadedModel)
        self._options = options
        if self._came_loaded and options:
            raise DamroError(f"{next(iter(options))} is an option of load(), and this model is loaded already")

    @classmethod
    def from_arguments(cls, args: Namespace) -> Self:
        given = {name: getattr(args, name, None) for name in (*MODEL_OPTIONS, "paper_model")}
        return cls(args.model, **{name: value for name, value in given.items() if value is not None})

    @cached_property
    def checkpoint(self) -> Checkpoint:
        if self._came_loaded:
            return self._given.checkpoint
        return open_checkpoint(self._given, **{k: v for k, v in self._options.items() if k in PICTURE_OPTIONS})

    @cached_property
    def loaded(self) -> LoadedModel:
        if self._came_loaded:
            return self._given
        return LoadedModel.from_tensors(self.checkpoint, **self._arithmetic, mesh=self._options.get("mesh"))

    @cached_property
    def _arithmetic(self) -> dict[str, Any]:
        if self._came_loaded:
            return {"dtype": self._given.dtype, "quantize": self._given.quantize}
        dtype = choose_dtype(self.checkpoint, self._options.get("dtype"))
        return {"dtype": dtype, "quantize": self._options.get("quantize")}

    @property
    def is_paper_model(self) -> bool:
        """Shapes cannot tell the paper's weights from a fine-tune's, so this goes by the name or the user's word."""
        family = self.checkpoint.family.name
        known_by_name = published.is_paper_model(self.checkpoint.name, family)
        return known_by_name or (self._vouched_for and family in published.MODELS)

    def settings(self) -> dict[str, Any]:
        """What decides its answers."""
        checkpoint = self.checkpoint
        pictures = asdict(checkpoint.options)
        return {"checkpoint": checkpoint.identity(), "family": checkpoint.family.name, **self._arithmetic, **pictures}

    def weights_digest(self) -> str | None:
        """None for a model on the hub that is not downloaded yet."""
        return (self._given if self._came_loaded else self.checkpoint).weights_digest()

    def environment(self, hosts: int = 1) -> dict[str, Any]:
        """What it runs on."""
        mesh = self.loaded.mesh
        device = mesh.devices.flat[0]
        return {
            "versions": {"damro-jax": __version__, "python": platform.python_version()}
            | {name: version(name) for name in LIBRARIES},
            "hardware": {
                "platform": device.platform,
                "device": device.device_kind,
                "machine": platform.machine(),
                "hosts": hosts,
                "mesh": dict(mesh.shape),
            },
        }
