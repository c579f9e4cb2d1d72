"""Inputs that are not like COCO's: pictures of any size, prompts of any length, and conversations."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.inputs import Job, usual_photos, write_photos
from benchmarks.vocabulary import OBJECTS
from damro_jax.support.files import json_lines, write_file

# The geometric mean of a picture's sides lies between these.
SIDES = (200, 1600)
PROMPT_WORDS = (4, 200)
ONE_PNG_IN = 8


def spread(index: int, least: float, most: float, turn: float = 0.618) -> float:
    """On a log scale. Any run of indices covers the range about evenly, so a small job is a fair sample of a large."""
    return least * (most / least) ** ((0.5 + index * turn) % 1)


def odd_photos(folder: Path, count: int) -> list[str]:
    """Each of a size of its own."""
    names = [f"{index:05d}.{'jpg' if (index + 1) % ONE_PNG_IN else 'png'}" for index in range(count)]
    shapes = [(spread(index, *SIDES), spread(index, 0.7, 1.6, turn=0.414)) for index in range(count)]
    return write_photos(folder, names, [(round(side * wide), round(side / wide)) for side, wide in shapes])


def words(index: int, count: float) -> str:
    return " ".join(np.random.default_rng(index).choice(" ".join(OBJECTS).split(), round(count)))


def mme_job(scratch: Path, images: int) -> Job:
    """In the official layout, with two questions for each picture."""
    root, requests = scratch / f"mme-{images}", []
    for index, photo in enumerate(odd_photos(root / "existence", images)):
        names = np.random.default_rng(index).choice(OBJECTS, 2, replace=False)
        present, absent = (f"Is there a {name} in this image? Please answer yes or no." for name in names)
        write_file(Path(photo).with_suffix(".txt"), f"{present}\tYes\n{absent}\tNo\n")
        requests += [(photo, present), (photo, absent)]
    return Job("damro", requests, [2] * len(requests), "mme", {"data": root, "tasks": ["existence"]})


def custom_data(path: Path, rows: list[dict[str, Any]]) -> dict[str, Any]:
    write_file(path, json_lines(rows))
    return {"questions": [path]}


def custom_job(scratch: Path, images: int) -> Job:
    """One prompt for each picture, with an answer of 4 to 64 tokens."""
    photos = usual_photos(scratch, images)
    requests = [(photo, words(index, spread(index, *PROMPT_WORDS))) for index, photo in enumerate(photos)]
    data = custom_data(scratch / f"custom-{images}.jsonl", [{"image": each, "prompt": text} for each, text in requests])
    return Job("damro", requests, [round(spread(index, 4, 64, turn=0.414)) for index in range(images)], "custom", data)


def chat(index: int, photos: list[str], turns: int) -> list[dict[str, Any]]:
    """`turns` messages of the user's, of which the first ones each show a picture."""
    messages = []
    for turn in range(turns):
        shown = [{"type": "image", "image": photo} for photo in photos[turn : turn + 1]]
        asked, answered = (words(1000 * index + 2 * turn + side, spread(index + turn, 4, 40)) for side in (0, 1))
        messages.append({"role": "user", "content": [*shown, {"type": "text", "text": asked}]})
        messages.append({"role": "assistant", "content": answered})
    return messages[:-1]


def chat_data(scratch: Path, count: int) -> dict[str, Any]:
    """Conversations of one to four turns, with up to three pictures."""
    photos = usual_photos(scratch, count + 2)
    rows = [{"messages": chat(index, photos[index:][: 1 + index % 3], 1 + index % 4)} for index in range(count)]
    return custom_data(scratch / f"chats-{count}.jsonl", rows)
