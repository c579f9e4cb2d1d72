"""Reading an lmms-eval task: its prompts, its decoding settings, and which of our defaults suit it."""

import inspect
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from damro_jax.inputs.messages import IMAGE_MARKER
from damro_jax.inputs.requests import Request
from damro_jax.support.errors import DamroError
from damro_jax.support.progress import remark

TASK_KINDS = {
    "pope": r"pope($|_)",
    "yes-or-no": r"mme$",
    "caption": r"(coco\w*_cap|nocaps|textcaps|flickr30k)",
    "other": "",
}
"""The first pattern that matches the start of a task's name gives its kind."""
# lmms-eval makes this the stop text of every task that names none. It would cut reasoning at its first paragraph.
UNASKED_STOP = ["\n\n"]
MAX_NEW_TOKENS = 1024
_RENAMED = {"max_gen_toks": "max_new_tokens", "num_beams": "beams", "until": "stop"}
_FOR_DRAWS = ("temperature", "top_k", "top_p")
_ALWAYS = ("max_new_tokens", "beams", "stop", "repetition_penalty", "length_penalty")


def kind_of(task: str) -> str:
    return next(kind for kind, pattern in TASK_KINDS.items() if re.match(pattern, task))


@cache
def _pass_over(name: str) -> None:
    remark(f"the task's decoding setting {name} has no meaning here, and is not applied")


def sampling_of(generation_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Our settings. A task that says nothing of sampling gets it only if it gives a temperature."""
    asked = {_RENAMED.get(name, name): value for name, value in generation_kwargs.items() if value is not None}
    warm, do_sample = asked.get("temperature", 0) > 0, asked.pop("do_sample", None)
    draws = warm if do_sample is None else do_sample and (warm or "temperature" not in asked)
    if draws and asked.get("beams", 1) > 1:
        raise DamroError("the task asks for beams that sample, which ours cannot; set do_sample=false in --gen_kwargs")
    for name in asked.keys() - {*_FOR_DRAWS, *_ALWAYS}:
        _pass_over(name)
    settings = {name: asked[name] for name in (*_ALWAYS, *(_FOR_DRAWS if draws else ())) if name in asked}
    stop = settings.get("stop", [])
    stop = [stop] if isinstance(stop, str) else list(stop)
    settings["stop"] = () if stop == UNASKED_STOP else tuple(filter(None, stop))
    if settings.get("top_p") == 0:
        settings |= {"top_p": 1.0, "top_k": 1}
    return {"max_new_tokens": MAX_NEW_TOKENS, **settings, "greedy": not draws}


def _own_messages(doc_to_visual: Callable, doc: Any) -> Any:
    """The conversation that a task writes for chat models, if it does. Its requests carry its own bound method."""
    task = getattr(doc_to_visual, "__self__", None)
    write = getattr(getattr(task, "config", None), "doc_to_messages", None)
    if not callable(write):
        return write
    parameters, options = inspect.signature(write).parameters, getattr(task, "lmms_eval_specific_kwargs", None)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if options is not None and (takes_any or "lmms_eval_specific_kwargs" in parameters):
        return write(doc, lmms_eval_specific_kwargs=options)
    return write(doc, options) if options is not None and len(parameters) == 2 else write(doc)


def request_of(context: str, doc_to_visual: Callable, doc: Any, *, own_messages: bool) -> Request:
    """Pictures stand at the text's markers where it has one for each of several, and otherwise before it."""
    if own_messages and (messages := _own_messages(doc_to_visual, doc)):
        return Request.from_messages(messages)
    visuals = doc_to_visual(doc)
    pictures = tuple(visuals) if isinstance(visuals, list | tuple) else () if visuals is None else (visuals,)
    first, *texts = context.split(IMAGE_MARKER)
    if not len(texts) == len(pictures) > 1:
        return Request(pictures, context)
    parts: list[Any] = [first]
    for picture, text in zip(pictures, texts, strict=True):
        parts += [{"type": "image", "image": picture}, text]
    return Request.from_messages([{"role": "user", "content": [part for part in parts if part != ""]}])
