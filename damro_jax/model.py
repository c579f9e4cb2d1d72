"""The Python API: `load` a model, then `generate`."""

import sys
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, overload

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

import damro_jax
from damro_jax import DEFAULT_MODEL
from damro_jax.checkpoint import Checkpoint, open_checkpoint, orbax_format
from damro_jax.checkpoint.digests import array_digest
from damro_jax.checkpoint.weights import Read, fill, unfused
from damro_jax.engine import Probe, devices
from damro_jax.engine.backend import start_backend
from damro_jax.engine.compiling import CompileNotices, cache_programs
from damro_jax.engine.jobs import JobMaker
from damro_jax.engine.scheduler import Answers, Scheduler
from damro_jax.errors import DamroError
from damro_jax.files import digest
from damro_jax.images import fix_frames
from damro_jax.methods import Decoding, Method, only_decoding
from damro_jax.methods.base import require
from damro_jax.models import Family
from damro_jax.models.sharding import MODEL, partition
from damro_jax.requests import Picture, Request, Result

if TYPE_CHECKING:
    from damro_jax.evaluation.results import Evaluation

DTYPES = ("float32", "bfloat16", "float16")
# Float32 is a CPU's default where its weights take no more of the memory than this.
EASY_FIT = 0.4


class Model:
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

    @overload
    def generate(self, image: Picture, prompt: str, *, method: str | Method = ..., **settings: Any) -> Result: ...
    @overload
    def generate(self, image: Request, *, method: str | Method = ..., **settings: Any) -> Result: ...
    @overload
    def generate(
        self, image: Iterable[Any], prompt: str | None = ..., *, method: str | Method = ..., **settings: Any
    ) -> list[Result]: ...

    def generate(self, image: Any, prompt: Any = None, *, method: str | Method = "damro", **settings: Any) -> Any:
        """Answer one image and prompt, a list of (image, prompt) pairs, or a list of images with one prompt.

        `settings` are the command's options: alpha, beta, outliers, greedy, temperature, top_k, top_p, seed,
        max_new_tokens, batch_size, and the other methods' own.
        """
        single = isinstance(image, str | Request) or not isinstance(image, Iterable)
        items = [image] if single else list(fix_frames(image))
        pairs = items if prompt is None else [(item, prompt) for item in items]
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise DamroError("generate takes an image and a prompt, or a list of (image, prompt) pairs")
        batch_size = settings.pop("batch_size", None)
        answers = self.run([Request(*pair) for pair in pairs], [only_decoding(method, settings)], batch_size=batch_size)
        results = [result for _, _, result in sorted(answers, key=lambda answer: answer[0])]
        return results[0] if single else results

    def stream(
        self, image: Picture, prompt: str, *, method: str | Method = "damro", **settings: Any
    ) -> Iterator[Result]:
        """The answer so far, again and again as it grows. The last has a `stop_reason`."""
        answers = self.run([Request(image, prompt)], [only_decoding(method, settings)], partial=True)
        return (result for _, _, result in answers)

    def run(
        self,
        requests: Sequence[Request],
        decodings: Sequence[Decoding],
        *,
        wanted: Collection[tuple[int, int]] | None = None,
        short: bool = False,
        batch_size: int | None = None,
        lengths: Sequence[int] | None = None,
        probe: Probe | None = None,
        partial: bool = False,
    ) -> Answers:
        """Answer every request under every decoding, sharing all that can be shared.

        Yields (request index, decoding index, result) as answers finish.

        Args:
            wanted: only these pairs of indices.
            short: answers are expected to be a few tokens. This changes speed, never results.
            batch_size: images in flight; by default as many as free memory holds.
            lengths: for each request, a fixed number of tokens, whatever they are.
            probe: records something at every token.
            partial: also yield answers that are still growing.
        """
        require("batch_size", batch_size, 1, whole=True)
        if probe:
            layers = self.network.decoder.config.num_hidden_layers
            require("layer", probe.layer, -layers, layers - 1, whole=True)
        decodings = [decoding.with_defaults(self.checkpoint.defaults("caption")) for decoding in decodings]
        maker = JobMaker(self.checkpoint.processor, self.network.reads_prompt, decodings)
        jobs = maker.jobs(requests, None if wanted is None else set(wanted), lengths, short)
        if not jobs:
            return iter(())
        scheduler = Scheduler(self.network, self.mesh, maker, probe, batch_size, partial)
        self.last_run = scheduler.counters
        return _within_memory(CompileNotices().during(scheduler.run(jobs, short)))

    def evaluate(self, task: str, out: str | PathLike[str], **options: Any) -> "Evaluation":
        """Do what `damro evaluate TASK --out OUT` does, with its options as keywords. See `run_evaluation`."""
        return damro_jax.run_evaluation(self, task, out, **options)

    def save(self, destination: str | PathLike[str]) -> None:
        """Write the weights as they are now, in the loaded type, to a new Orbax folder."""
        if self.quantize:
            raise DamroError("a quantized model is not saved; save the full one and quantize it when loading")
        nbytes = self.checkpoint.parameter_count * jnp.dtype(self.dtype).itemsize
        orbax_format.write(destination, self.checkpoint.files, unfused(self.network), nbytes)


def _within_memory(answers: Answers) -> Answers:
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


def from_tensors(
    checkpoint: Checkpoint,
    read: Read | None,
    *,
    dtype: Any = None,
    quantize: str | None = None,
    mesh: str | None = None,
) -> Model:
    """A model whose tensors come from `read(name, shape)`, in the hub's layout; None reads the checkpoint's own."""
    dtype = choose_dtype(checkpoint, dtype)
    cache_programs()
    placed = _place(checkpoint, dtype, quantize, mesh)
    weights = f", with the decoder's weights in {quantize}" if quantize else ""
    print(f"Running {checkpoint.name} on {devices.describe(placed)} in {dtype}{weights}", file=sys.stderr)
    stored = {} if read else checkpoint.tensors()
    network = checkpoint.abstract_network()
    fill(network, read or (lambda name, _: stored[name].read()), dtype, placed, quantize is not None)
    return Model(checkpoint, network, placed, dtype, quantize)


def load(
    name_or_path: str | PathLike[str] | Checkpoint = DEFAULT_MODEL,
    *,
    dtype: Any = None,
    quantize: str | None = None,
    mesh: str | None = None,
    **picture_options: bool,
) -> Model:
    """Load a hub id, a Hugging Face folder or an Orbax folder.

    Args:
        dtype: "float32", "bfloat16" or "float16". By default the checkpoint's 16-bit type on a GPU, bfloat16 on a
            TPU, and on a CPU float32 if that fits easily.
        quantize: "int8" holds the decoder's layers in 8 bits.
        mesh: "DATAxMODEL". By default all local devices, with the model split only as far as memory needs.
        picture_options: `tiles=False` (SmolVLM), `pad=True` (LLaVA-1.5), `released_indexing=True` (InstructBLIP),
            and `as_released=True` for the prompt ids, outliers and tiles of the DAMRO authors' scripts.
    """
    if not isinstance(name_or_path, Checkpoint):
        name_or_path = open_checkpoint(name_or_path, **picture_options, read_bin=None)
    elif any(getattr(name_or_path.options, name) != value for name, value in picture_options.items()):
        raise DamroError("an open checkpoint keeps its own picture options; give them to open_checkpoint")
    return from_tensors(name_or_path, None, dtype=dtype, quantize=quantize, mesh=mesh)
