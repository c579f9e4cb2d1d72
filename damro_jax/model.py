"""The Python API: `load` a model, then `generate`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, cycle, islice
from numbers import Integral
from os import PathLike
from typing import Any, overload

import jax
import numpy as np

from damro_jax import DEFAULT_MODEL
from damro_jax.checkpoint import Checkpoint, open_checkpoint
from damro_jax.checkpoint.loaded import LoadedModel
from damro_jax.engine.device.rules import LogitsProbe
from damro_jax.engine.host.running import Results
from damro_jax.inputs.messages import last_question, single_turn
from damro_jax.inputs.pictures import fix_frames, is_picture, read_image
from damro_jax.inputs.requests import BranchLogits, Picture, Request, Result, Score
from damro_jax.methods import Method, make_decoding
from damro_jax.methods.assignments import only_decoding
from damro_jax.methods.catalog import find_method
from damro_jax.nn.cells import map_pixels
from damro_jax.reports.results import Evaluation, run_evaluation
from damro_jax.support.errors import DamroError

NO_ANSWER: tuple[int, ...] = ()


def _is_requests(value: Any) -> bool:
    return isinstance(value, Request) or (isinstance(value, list) and all(isinstance(each, tuple) for each in value))


def _is_several_answers(value: Any) -> bool:
    """As against one answer, which may itself be a list of token ids."""
    if isinstance(value, np.ndarray):
        return value.ndim == 2
    return isinstance(value, list | tuple) and bool(value) and not isinstance(value[0], Integral)


def _requests(image: Any, prompt: Any, settings: dict[str, Any]) -> tuple[list[Request], bool]:
    """The requests that a call stands for, and whether it named just one. Takes their keywords out of `settings`."""
    messages, system = settings.pop("messages", None), settings.pop("system", None)
    if messages is not None:
        if image is not None or prompt is not None or system is not None:
            raise DamroError("messages takes the place of the picture, the prompt and system")
        several = isinstance(messages, list) and bool(messages) and all(isinstance(each, list) for each in messages)
        return list(map(Request.from_messages, messages if several else [messages])), not several
    single = is_picture(image) or isinstance(image, Request) or not isinstance(image, Iterable)
    items = [() if image is None else image] if single else list(fix_frames(image))
    pairs = items if prompt is None else [(item, prompt) for item in items]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise DamroError("give an image and a prompt, a list of (image, prompt) pairs, or messages")
    return [Request(*pair).with_system(system) for pair in pairs], single


def _in_order(results: Results) -> list[Result]:
    return [result for _, _, result in sorted(results, key=lambda found: found[0])]


class Model(LoadedModel):
    @overload
    def generate(self, image: Picture, prompt: str, **settings: Any) -> Result: ...
    @overload
    def generate(self, image: list[Any], prompt: str | None = ..., **settings: Any) -> list[Result]: ...
    @overload
    def generate(self, image: Any = ..., prompt: Any = ..., **settings: Any) -> Any: ...

    def generate(
        self, image: Any = None, prompt: Any = None, *, method: str | Method = "damro", **settings: Any
    ) -> Any:
        """Answer one picture and prompt, a list of (picture, prompt) pairs, or a list of pictures with one prompt.

        A list gives a list of results. `messages=` takes the place of both arguments, and holds one conversation or a
        list of them. `settings` are `system`, the command's options, `batch_size`, and the method's own fields.
        """
        requests, single = _requests(image, prompt, settings)
        batch_size = settings.pop("batch_size", None)
        results = _in_order(self.run(requests, [only_decoding(method, settings)], batch_size=batch_size))
        return results[0] if single else results

    def stream(
        self, image: Any = None, prompt: Any = None, *, method: str | Method = "damro", **settings: Any
    ) -> Iterator[Result]:
        """The answer so far, again and again as it grows. The last has a `stop_reason`."""
        requests, single = _requests(image, prompt, settings)
        if not single:
            raise DamroError("stream takes one picture and prompt, or one conversation")
        return (result for _, _, result in self.run(requests, [only_decoding(method, settings)], partial=True))

    def score(
        self,
        image: Any = None,
        prompt: Any = None,
        answer: Any = None,
        *,
        method: str | Method = "damro",
        **settings: Any,
    ) -> Any:
        """The `Score` of a given answer: text, token ids or a `Result`. It takes what `generate` takes.

        A list of requests takes a list of answers. So may one request, whose picture is then read once for them all.
        """
        along, single = self._along(image, prompt, answer, method, settings)
        scores = [
            Score(ids, [step.given_logprob for step in steps], [step.token_ids[-1] for step in steps] == ids)  # type: ignore[misc]
            for ids, steps in along
        ]
        return scores[0] if single else scores

    def logits(
        self,
        image: Any = None,
        prompt: Any = None,
        answer: Any = NO_ANSWER,
        *,
        method: str | Method = "damro",
        **settings: Any,
    ) -> Any:
        """Every branch's `BranchLogits` along a given answer, or with no answer at the first token. As for `score`."""
        method = find_method(method)
        along, single = self._along(image, prompt, answer, method, settings, LogitsProbe())
        contrasts = only_decoding(method, settings).with_defaults(self.checkpoint.defaults("caption")).method.negative()
        found = []
        for ids, steps in along:
            full, negative, final = (
                np.concatenate([step.observed[name] for step in steps]) for name in LogitsProbe.names
            )
            found.append(BranchLogits(ids, full, negative if contrasts else None, final))
        return found[0] if single else found

    def _along(
        self, image: Any, prompt: Any, answer: Any, method: str | Method, settings: dict[str, Any], probe: Any = None
    ) -> tuple[list[tuple[list[int], list[Result]]], bool]:
        """Each beginning of an answer is a leaf of its picture's tree, so one prefill scores all its tokens."""
        if prompt is not None and (answer is None or answer is NO_ANSWER) and _is_requests(image):
            prompt, answer = None, prompt
        requests, single = _requests(image, prompt, settings)
        listed = _is_several_answers(answer)
        answers, one_answer = answer if listed else [answer] * len(requests), single and not listed
        if not single and len(answers) != len(requests):
            raise DamroError(f"give an answer for each of the {len(requests)} requests")
        pairs = list(zip(cycle(requests), map(self._answer_ids, answers)))
        # With no answer, a probe still sees the first step. Its token is never looked at.
        beginnings = [[tuple(ids[: n + 1]) for n in range(len(ids))] or [(0,)] * bool(probe) for _, ids in pairs]
        asked = [request for (request, _), own in zip(pairs, beginnings, strict=True) for _ in own]
        batch_size = settings.pop("batch_size", None)
        decoding = replace(only_decoding(method, settings), greedy=True)
        steps = iter(
            _in_order(
                self.run(
                    asked, [decoding], given=list(chain(*beginnings)), short=True, batch_size=batch_size, probe=probe
                )
            )
        )
        return [
            (ids, list(islice(steps, len(own)))) for (_, ids), own in zip(pairs, beginnings, strict=True)
        ], one_answer

    def _answer_ids(self, answer: Any) -> list[int]:
        processor = self.checkpoint.processor
        if isinstance(answer, str):
            return processor.answer_ids(answer)
        ids, size = np.asarray(answer.token_ids if isinstance(answer, Result) else answer), processor.decoder.vocab_size
        if ids.ndim != 1 or (ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= size)):
            raise DamroError(f"an answer must be text, a Result, or a list of token ids below {size:,}")
        return ids.tolist()

    def inputs(self, image: Picture, prompt: str) -> dict[str, Any]:
        """The arrays for `model.network(**inputs)`, as a batch of one."""
        processor, picture = self.checkpoint.processor, read_image(image)
        self.checkpoint.check([Request(picture, prompt)], [make_decoding("original")])
        scale, mean, deviation = processor.normalisation
        layout = processor.layout(picture.size)
        arrays = {
            "pixels": map_pixels(lambda pixels: (pixels * scale - mean) / deviation, processor.tiles(picture)),
            "ids": np.array(processor.items(prompt, layout, None), np.int32),
        }
        if (positions := processor.positions(arrays["ids"], [layout], None)) is not None:
            arrays["positions"] = positions
        if processor.reads_prompt:
            arrays["connector_ids"] = np.array([processor.connector_ids(last_question(single_turn(prompt)))], np.int32)
        return jax.tree.map(lambda array: array[None], arrays)

    def evaluate(self, task: str, out: str | PathLike[str], **options: Any) -> Evaluation:
        """Do what `damro evaluate TASK --out OUT` does, with its options as keywords. See `run_evaluation`."""
        return run_evaluation(self, task, out, **options)


def load(
    name_or_path: str | PathLike[str] | Checkpoint = DEFAULT_MODEL,
    *,
    dtype: Any = None,
    quantize: str | None = None,
    mesh: str | None = None,
    **picture_options: Any,
) -> Model:
    """Load a hub id, a Hugging Face folder or an Orbax folder.

    Args:
        dtype: "float32", "bfloat16" or "float16". By default the checkpoint's 16-bit type on a GPU, bfloat16 on a
            TPU, and on a CPU float32 if that fits easily.
        quantize: "int8" holds the decoder's layers in 8 bits.
        mesh: "DATAxMODEL". By default all local devices, with the model split only as far as memory needs.
        picture_options: `tiles=False` (SmolVLM), `pad=True` (LLaVA-1.5), `max_pixels` (Qwen),
            `released_indexing=True` (InstructBLIP), and `as_released=True` for the prompt ids, outliers and tiles of
            the DAMRO authors' scripts.
    """
    if not isinstance(name_or_path, Checkpoint):
        name_or_path = open_checkpoint(name_or_path, **picture_options, read_bin=None)
    elif any(getattr(name_or_path.options, name) != value for name, value in picture_options.items()):
        raise DamroError("an open checkpoint keeps its own picture options; give them to open_checkpoint")
    return Model.from_tensors(name_or_path, dtype=dtype, quantize=quantize, mesh=mesh)
