"""The Python API: `load` a model, then `generate`."""

from collections.abc import Iterable, Iterator
from os import PathLike
from typing import Any, overload

from damro_jax import DEFAULT_MODEL
from damro_jax.checkpoint import Checkpoint, open_checkpoint
from damro_jax.checkpoint.loaded import LoadedModel
from damro_jax.inputs.pictures import fix_frames
from damro_jax.inputs.requests import Picture, Request, Result
from damro_jax.methods import Method, only_decoding
from damro_jax.reports.results import Evaluation, run_evaluation
from damro_jax.support.errors import DamroError


class Model(LoadedModel):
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

    def evaluate(self, task: str, out: str | PathLike[str], **options: Any) -> Evaluation:
        """Do what `damro evaluate TASK --out OUT` does, with its options as keywords. See `run_evaluation`."""
        return run_evaluation(self, task, out, **options)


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
    return Model.from_tensors(name_or_path, dtype=dtype, quantize=quantize, mesh=mesh)
