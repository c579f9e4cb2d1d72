"""A checkpoint whose weights are on the devices, ready to answer."""

import sys
import weakref
from collections.abc import Collection, Sequence
from os import PathLike
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from damro_jax.checkpoint import Checkpoint, orbax_format
from damro_jax.checkpoint.digests import array_digest
from damro_jax.checkpoint.weights import Read, fill, unfused
from damro_jax.engine.device.rules import Probe
from damro_jax.engine.host import devices
from damro_jax.engine.host.backend import start_backend
from damro_jax.engine.host.checks import CheckedRequests
from damro_jax.engine.host.compiling import CompileNotices, cache_programs
from damro_jax.engine.host.jobs import JobMaker
from damro_jax.engine.host.plan import many_pictures
from damro_jax.engine.host.running import Results
from damro_jax.engine.host.scheduler import Scheduler
from damro_jax.families import Family
from damro_jax.inputs.requests import Request
from damro_jax.inputs.settings import DTYPES, require
from damro_jax.methods import Decoding
from damro_jax.nn.sharding import DATA, MODEL, partition
from damro_jax.support.errors import DamroError
from damro_jax.support.files import digest

# Float32 is a CPU's default where its weights take no more of the memory than this.
EASY_FIT = 0.4


class LoadedModel:
    def __init__(self, checkpoint: Checkpoint, network: Family, mesh: Mesh, dtype: str, quantize: str | None) -> None:
        self.checkpoint, self.network, self.mesh, self.dtype, self.quantize = checkpoint, network, mesh, dtype, quantize
        self.last_run: dict[str, int] = {}
        """Counts of the latest run's work, with and without padding."""
        self._loaded = {id(leaf): weakref.ref(leaf) for leaf in jax.tree.leaves(network) if isinstance(leaf, jax.Array)}
        self._loaded_files = self._file_versions()

    def _file_versions(self) -> list[tuple[int, int]]:
        return [(path.stat().st_size, path.stat().st_mtime_ns) for path in self.checkpoint.weight_files() or ()]

    def weights_digest(self) -> str | None:
        """Of the weights as they are now: the checkpoint's, and any that were replaced since they were loaded."""
        if self._file_versions() != self._loaded_files:
            raise DamroError(f"{self.checkpoint.name}: its weights have changed since they were loaded; load it again")
        leaves = enumerate(jax.tree.leaves(self.network))
        replaced = [[n, array_digest(x)] for n, x in leaves if self._loaded.get(id(x), lambda: None)() is not x]
        stored = self.checkpoint.weights_digest()
        return digest([stored, replaced]) if replaced else stored

    def __repr__(self) -> str:
        return f"Model({self.checkpoint.name!r}, dtype={self.dtype!r}, on {devices.describe(self.mesh)})"

    @classmethod
    def from_tensors(
        cls,
        checkpoint: Checkpoint,
        read: Read | None = None,
        *,
        dtype: Any = None,
        quantize: str | None = None,
        mesh: str | None = None,
    ) -> Self:
        """A model whose tensors come from `read(name, shape)`, in the hub's layout; None reads the checkpoint's own."""
        dtype = choose_dtype(checkpoint, dtype)
        cache_programs()
        placed = _place(checkpoint, dtype, quantize, mesh)
        weights = f", with the decoder's weights in {quantize}" if quantize else ""
        print(f"Running {checkpoint.name} on {devices.describe(placed)} in {dtype}{weights}", file=sys.stderr)
        stored = {} if read else checkpoint.tensors()
        network = checkpoint.abstract_network()
        fill(network, read or (lambda name, _: stored[name].read()), dtype, placed, quantize is not None)
        return cls(checkpoint, network, placed, dtype, quantize)

    def run(self, requests: Sequence[Request], decodings: Sequence[Decoding], **options: Any) -> Results:
        """Answer every request under every decoding, sharing what can be. `options` are those of `answer`."""
        return self.answer(self.checkpoint.check(requests, decodings), **options)

    def answer(
        self,
        checked: CheckedRequests,
        *,
        wanted: Collection[tuple[int, int]] | None = None,
        short: bool = False,
        batch_size: int | None = None,
        lengths: Sequence[int] | None = None,
        given: Sequence[tuple[int, ...]] | None = None,
        probe: Probe | None = None,
        partial: bool = False,
    ) -> Results:
        """Yields (request index, decoding index, result) as answers finish.

        Args:
            wanted: only these pairs of indices.
            short: answers are expected to be a few tokens. This changes speed, never results.
            batch_size: images in flight; by default as many as free memory holds.
            lengths: for each request, a fixed number of tokens, whatever they are.
            given: for each request, the start of an answer. Its last token is scored, and the result holds only the
                token that is drawn in its place.
            probe: records something at every token.
            partial: also yield answers that are still growing.
        """
        require("batch_size", batch_size, 1, whole=True)
        if (probe or given) and any(decoding.beams > 1 for decoding in checked.decodings):
            raise DamroError("--beams cannot be watched or scored token by token; leave it out")
        maker = JobMaker(checked, many_pictures(jax.default_backend(), self.mesh.shape[DATA]))
        jobs = maker.jobs(None if wanted is None else set(wanted), lengths, given, short)
        if not jobs:
            return iter(())
        scheduler = Scheduler(self.network, self.mesh, checked, probe, batch_size, partial)
        self.last_run = scheduler.counters
        return _within_memory(CompileNotices().during(scheduler.run(maker, jobs, short)))

    def save(self, destination: str | PathLike[str]) -> None:
        """Write the weights as they are now, in the loaded type, to a new Orbax folder."""
        if self.quantize:
            raise DamroError("a quantized model is not saved; save the full one and quantize it when loading")
        nbytes = self.checkpoint.parameter_count * jnp.dtype(self.dtype).itemsize
        orbax_format.write(destination, self.checkpoint.files, unfused(self.network), nbytes)


def _within_memory(answers: Results) -> Results:
    try:
        yield from answers
    except (RuntimeError, ValueError) as error:  # Built-in names, which outlast JAX's when Python exits mid-stream.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise DamroError("too little memory on the device; lower --batch-size, or try --quantize int8") from None


def choose_dtype(checkpoint: Checkpoint, dtype: Any = None) -> str:
    platform = start_backend()
    if dtype is not None:
        name = dtype.lower() if isinstance(dtype, str) else jnp.dtype(dtype).name
        if name not in DTYPES:
            raise DamroError(f"--dtype must be one of {', '.join(DTYPES)}, not {name!r}")
        return name
    if platform == "gpu":
        return checkpoint.half_type
    # By total memory, not free, so that the same command makes the same choice.
    easy = platform == "cpu" and 4 * checkpoint.parameter_count <= EASY_FIT * devices.host_memory()[0]
    return "float32" if easy else "bfloat16"


def _place(checkpoint: Checkpoint, dtype: str, quantize: str | None, shape: str | None) -> Mesh:
    """A mesh that the weights fit on."""
    if quantize not in (None, "int8"):
        raise DamroError(f"--quantize must be int8, not {quantize!r}")
    itemsize = jnp.dtype(dtype).itemsize
    sizes = [(each, each.size * (1 if quantize and each.quantizable else itemsize)) for each in checkpoint.weights]
    mesh = devices.make_mesh(shape, sum(size for _, size in sizes))
    split = ((MODEL in partition(each.param.axes, each.param.units, mesh.shape), size) for each, size in sizes)
    needed, free = (
        sum(size // mesh.shape[MODEL] if shared else size for shared, size in split),
        devices.free_bytes(mesh),
    )
    if needed > free:
        smaller = "--dtype bfloat16" if dtype == "float32" else "--quantize int8" if not quantize else "more devices"
        raise DamroError(
            f"too little memory: {checkpoint.name} needs {needed / 1e9:.1f} GB on each device in {quantize or dtype}, "
            f"and {free / 1e9:.1f} GB is free; try {smaller}"
        )
    return mesh
