"""Timing the Python API's calls."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.inputs import Job
from benchmarks.ours import fresh_compiles, load
from benchmarks.subjects import Subject
from benchmarks.timing import Timing, median_seconds, seconds
from damro_jax.reports.results_table import results_table
from damro_jax.support.errors import DamroError

PROMPT = "Describe this image in detail."


def calls_on(model: Any, pictures: list[str], tokens: int) -> dict[str, Callable[[], Any]]:
    """On the same pictures and prompt, each with as many tokens as the others."""

    def generate(*request: Any, **settings: Any) -> Any:
        results = model.generate(*request, max_new_tokens=tokens, **settings)
        if any(len(result.token_ids) < tokens for result in results):
            raise DamroError(f"an answer ended before its {tokens} tokens, so the times would not compare")
        return results

    def stream(picture: str) -> list[Any]:
        return list(model.stream(picture, PROMPT, max_new_tokens=tokens))

    def with_two(first: str, second: str) -> list[dict[str, Any]]:
        shown = [{"type": "image", "image": picture} for picture in (first, second)]
        return [{"role": "user", "content": [*shown, {"type": "text", "text": PROMPT}]}]

    requests = [(picture, PROMPT) for picture in pictures]
    answers: list[Any] = []
    chats = list(map(with_two, pictures[::2], pictures[1::2]))

    def generate_and_keep() -> None:
        answers[:] = generate(requests)

    return {
        "generate": generate_and_keep,
        "with a stop text": lambda: generate(requests, stop=["never said"]),
        "with top-p": lambda: generate(requests, top_p=0.9),
        "with 3 beams": lambda: generate(requests, beams=3),
        "in conversations of two pictures": lambda: generate(messages=chats),
        "stream, one by one": lambda: list(map(stream, pictures)),
        "score": lambda: model.score(requests, answers),
        "logits": lambda: model.logits(requests, answers),
    }


def time_calls(subject: Subject, pictures: list[str], tokens: int, repeats: int) -> list[Timing]:
    timings = []
    with fresh_compiles():
        for name, call in calls_on(load(subject), pictures, tokens).items():
            cold = seconds(call)
            warm = median_seconds(repeats, call)
            timings.append(Timing(name, f"{len(pictures)} images, {tokens} tokens", warm, cold))
    return timings


def time_forward(subject: Subject, job: Job, repeats: int) -> Timing:
    with fresh_compiles():
        model = load(subject)

        def forward() -> None:
            for request in job.requests:
                model.network(**model.inputs(*request)).block_until_ready()

        cold = seconds(forward)
        return Timing("model.network", f"{len(job.requests)} images", median_seconds(repeats, forward), cold)


def time_table(run: Path, work: str, repeats: int) -> Timing:
    cold = seconds(results_table, [run])
    return Timing("results_table, in Python", work, median_seconds(repeats, results_table, [run]), cold)
