"""Each kind of call on a small input and on a larger one. The models are thin, so that all but arithmetic shows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax

from benchmarks import varied
from benchmarks.inputs import ONE_WORD, Job, conversation_job, pope_job, usual_photos
from benchmarks.ours import answer, fresh_compiles, load
from benchmarks.subjects import thin_subject
from benchmarks.timing import Timing, median_seconds, seconds
from damro_jax.cli.options import METHOD_NAMES
from damro_jax.methods import Contrastive, Edited

Call = Callable[[], Any]


@dataclass(frozen=True)
class Mirrored(Edited):
    def edit(self, pixels: jax.Array, key: jax.Array) -> jax.Array:
        return pixels[:, ::-1]


@dataclass(frozen=True)
class MirrorContrast(Contrastive):
    name = "mirror"

    def negative(self) -> Mirrored:
        return Mirrored()


def mme(model: Any, scratch: Path, count: int) -> Call:
    return partial(answer, model, varied.mme_job(scratch, count))


def custom(model: Any, scratch: Path, count: int, **settings: Any) -> Call:
    job = varied.custom_job(scratch, count)
    return partial(answer, model, replace(job, settings=job.settings | settings))


def chats(model: Any, scratch: Path, count: int) -> Call:
    return partial(answer, model, Job("damro", [], [16] * count, "custom", varied.chat_data(scratch, count)))


def every_method(model: Any, scratch: Path, count: int) -> Call:
    settings = {"method": list(METHOD_NAMES), "seed": [1, 2, 3]}
    return partial(answer, model, replace(pope_job(scratch, count, ONE_WORD), settings=settings))


def one_at_a_time(model: Any, scratch: Path, count: int) -> Call:
    requests = varied.custom_job(scratch, count).requests
    return lambda: [model.generate(*request, max_new_tokens=16) for request in requests]


def along(call: str, model: Any, scratch: Path, count: int) -> Call:
    """`score` or `logits`, of an answer of `count` tokens."""
    (photo,) = usual_photos(scratch, 1)
    return partial(getattr(model, call), photo, "Describe this image.", [100 + n % 800 for n in range(count)])


def stream(model: Any, scratch: Path, count: int) -> Call:
    job = replace(
        conversation_job(scratch, count), streamed=True, settings={"method": "damro", "max_new_tokens": count}
    )
    return partial(answer, model, job)


# The family, what makes the call, and what the small input has. The large one has ten times as much.
CASES: dict[str, tuple[str, Callable[[Any, Path, int], Call], int, str]] = {
    "mme": ("llava", mme, 16, "pictures"),
    "mme, LLaVA-NeXT": ("llava-next", mme, 8, "pictures"),
    "mme, Qwen": ("qwen2.5-vl", mme, 8, "pictures"),
    "custom": ("llava", custom, 16, "prompts"),
    "custom, 5 beams": ("llava", partial(custom, beams=5), 16, "prompts"),
    "custom, own method": ("llava", partial(custom, method=MirrorContrast()), 16, "prompts"),
    "custom, conversations": ("llava", chats, 12, "conversations"),
    "pope, every method and 3 seeds": ("llava", every_method, 2, "pictures"),
    "generate, one at a time": ("llava", one_at_a_time, 4, "calls"),
    "stream": ("llava", stream, 200, "tokens"),
    "score": ("llava", partial(along, "score"), 200, "tokens"),
    "logits": ("llava", partial(along, "logits"), 200, "tokens"),
}


def case_names() -> list[str]:
    return list(CASES)


def time_case(name: str, scratch: Path, repeats: int) -> list[Timing]:
    """The large input reuses what the small one compiled."""
    family, make_call, small, unit = CASES[name]
    timings = []
    with fresh_compiles() as compiles:
        model = load(thin_subject(family, 2, scratch / f"thin-{family}"))
        for count in (small, 10 * small):
            call = make_call(model, scratch, count)
            compiles.clear()
            cold, counters = seconds(call), {"programs": len(compiles)}
            timings.append(Timing(name, f"{count} {unit}", median_seconds(repeats, call), cold, counters=counters))
    return timings
