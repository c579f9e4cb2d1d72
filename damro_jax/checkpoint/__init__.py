"""Opening a checkpoint in any of its forms. Only the small files are read until the tensors are asked for."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from damro_jax.checkpoint import orbax_format, original
from damro_jax.checkpoint.digests import weights_file_digest
from damro_jax.checkpoint.hub import Location
from damro_jax.checkpoint.tensors import FileReader, Stored, folder_tensors, local_shards
from damro_jax.checkpoint.weights import Weight, hub_name, select, weights_of
from damro_jax.engine.host.checks import CheckedRequests
from damro_jax.families import Family, family_of
from damro_jax.inputs.requests import Request
from damro_jax.inputs.settings import PictureOptions, option_name
from damro_jax.inputs.small_files import SmallFiles
from damro_jax.methods import Decoding, Setup
from damro_jax.nn.config import supported
from damro_jax.support.errors import DamroError
from damro_jax.support.files import digest

_SAMPLES, _SAMPLE_BYTES = 256, 1024


class Checkpoint:
    def __init__(self, name: str, options: PictureOptions, read_bin: FileReader | None = None) -> None:
        self.name, self.options, self._read_bin = name, options, read_bin
        self.location = Location.find(name)
        if orbax_format.is_orbax(self.location.folder):
            orbax_format.read_manifest(self.location.folder)
        with self._named():
            self.files = SmallFiles.read(self.location.folder)
            if "config.json" not in self.files:
                raise DamroError("not a checkpoint: config.json is missing")
            is_original = original.is_original(self.files.json("config.json"))
            self.tower = original.adopt_tower(self.files, self.location) if is_original else None
            self.config = self.files.json("config.json")
            self.family = family_of(self.config)
            supported("quantization_config", self.config.get("quantization_config"), [None])
            self.weights: list[Weight] = weights_of(self.abstract_network())
            self.processor = self.family.processor(self.files, self.family.vision_config.read(self.config), options)
            self._check_options()

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except DamroError as error:
            raise DamroError(f"{self.name}: {error}") from None

    def _check_options(self) -> None:
        for option, value in asdict(self.options).items():
            # A family that never tiles already does what --no-tiles asks.
            moot = option == "as_released" or (option == "tiles" and "image_grid_pinpoints" not in self.config)
            if value != getattr(PictureOptions, option) and option not in self.processor.options_offered and not moot:
                raise DamroError(f"{option_name(option)} does not apply to the {self.family.name} family")

    def abstract_network(self) -> Family:
        """The modules, with shapes in place of values."""
        return self.family(self.config, self.options)

    @cached_property
    def parameter_count(self) -> int:
        return sum(weight.size for weight in self.weights)

    @property
    def half_type(self) -> str:
        """The 16-bit type that the weights were published in; bfloat16 where they were not."""
        sections = (self.config, self.config.get("text_config") or {})
        named = [section.get(key) for section in sections for key in ("dtype", "torch_dtype")]
        return next((name for name in named if name in ("float16", "bfloat16")), "bfloat16")

    def defaults(self, task: str) -> Setup:
        """What methods take their defaults from, on a task of this kind."""
        decoder = self.processor.decoder
        return Setup(
            family=self.family.name,
            layers=decoder.num_hidden_layers,
            tied_embeddings=self._is_tied,
            has_qformer=self.processor.reads_prompt,
            task=task,
            alpha=self.family.caption_alpha if task == "caption" else self.family.other_alpha,
            outliers=self.family.outliers,
        )

    @property
    def _is_tied(self) -> bool:
        return bool(self.config.get("tie_word_embeddings") or self.processor.decoder.tie_word_embeddings)

    def check(self, requests: Sequence[Request], decodings: Sequence[Decoding]) -> CheckedRequests:
        """Refuse bad images, prompts and settings, without loading the weights."""
        return CheckedRequests(
            self.processor, requests, [each.with_defaults(self.defaults("caption")) for each in decodings]
        )

    def identity(self) -> str:
        """Names the small files and the hub's commit, or samples of local weights. Needs no download."""
        sampled = hashlib.sha256(b"".join(self.files[name] for name in sorted(self.files)))
        for location in filter(None, (self.location, self.tower)):
            if location.repository:
                sampled.update(location.folder.name.encode())
                continue
            patterns = ("model*.safetensors", "pytorch_model*.bin", f"{orbax_format.WEIGHTS}/**/d/*")
            for path in sorted(path for pattern in patterns for path in location.folder.glob(pattern)):
                size = path.stat().st_size
                with path.open("rb") as file:
                    for sample in range(_SAMPLES):
                        file.seek(size * sample // _SAMPLES)
                        sampled.update(file.read(_SAMPLE_BYTES))
        return sampled.hexdigest()

    def weight_files(self) -> list[Path] | None:
        """None while some are still to be downloaded."""
        if orbax_format.is_orbax(folder := self.location.folder):
            names = orbax_format.read_manifest(folder)["files"]
            return [folder / orbax_format.MANIFEST, *(folder / name for name in names)]
        own = local_shards(folder)
        return own and [*own, *((self.tower and local_shards(self.tower.folder)) or ())]

    def weights_digest(self) -> str | None:
        """Of every byte of the weights. None while some are still to be downloaded."""
        files = self.weight_files()
        return digest([weights_file_digest(path) for path in files]) if files else None

    def tensors(self) -> dict[str, Stored]:
        """The tensors that the network needs, checked, under the hub's names. Downloads them if need be."""
        folder = self.location.folder
        found = (
            orbax_format.tensors(folder)
            if orbax_format.is_orbax(folder)
            else folder_tensors(self.location, self._read_bin)
        )
        stored = {hub_name(self.family, name): tensor for name, tensor in found.items()}
        # A fine-tune that trained its tower carries it along.
        if self.tower and not any(name.startswith("vision_tower.") for name in stored):
            tower = folder_tensors(self.tower, self._read_bin)
            vision = (name for name in tower if not name.startswith(("text_", "visual_projection", "logit_scale")))
            stored |= {hub_name(self.family, f"vision_tower.{name}"): tower[name] for name in vision}
        if self._is_tied:
            embedding, head = (
                f"{self.family.names[f'decoder.{part}']}.weight" for part in ("embedding", "head.unembedding")
            )
            if embedding in stored:
                stored.setdefault(head, stored[embedding])
        with self._named():
            return select(self.abstract_network(), stored)

    def convert(self, destination: str | PathLike[str]) -> None:
        """Write an Orbax folder, a few tensors at a time, in the source's types."""
        orbax_format.check_destination(destination)
        stored = self.tensors()
        tensors = ((name, tensor.read()) for name, tensor in stored.items())
        orbax_format.write(destination, self.files, tensors, sum(tensor.nbytes for tensor in stored.values()))


def open_checkpoint(name: str | PathLike[str], *, read_bin: FileReader | None = None, **options: Any) -> Checkpoint:
    """`name` is a hub id, a Hugging Face folder or an Orbax folder. `read_bin` lists the tensors of a .bin file."""
    return Checkpoint(str(name), PictureOptions(**options), read_bin)
