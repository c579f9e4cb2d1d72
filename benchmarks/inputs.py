"""JPEG files and questions shaped like COCO's and POPE's."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.vocabulary import OBJECTS
from damro_jax.support.files import json_lines, write_file
from damro_jax.support.paths import EXAMPLE

SPLITS = ("random", "popular", "adversarial")
COCO_SIZES = ((640, 480), (640, 427), (480, 640), (640, 426), (500, 375), (427, 640), (640, 480), (612, 612))
# Distinct questions among an image's 18, in about POPE's proportions: the mean is 10.3.
DISTINCT = (10, 11, 10, 11, 9, 11, 10, 12, 10, 11, 8, 10, 11, 10, 10, 11, 10, 11, 9, 11)
ONE_WORD = " Please answer this question with one word."
CAPTION_PROMPT = "Generate a short caption of this image."
CAPTION_TOKENS = 120


@dataclass(frozen=True)
class Job:
    """What one timed call answers."""

    name: str
    requests: list[tuple[str, str]]
    """Image path and prompt."""
    lengths: list[int]
    """Random weights never stop, so each answer's length is fixed."""
    task: str | None = None
    """The evaluation that asks the same requests, if any."""
    data: dict[str, Any] = field(default_factory=dict)
    """That evaluation's data options."""
    settings: dict[str, Any] = field(default_factory=lambda: {"method": "damro"})
    streamed: bool = False

    def first(self, count: int) -> "Job":
        """A fair sample: lengths that vary come in pairs with the same mean, so a pair is not split."""
        count += count % 2 * (len(set(self.lengths)) > 1)
        return replace(self, requests=self.requests[:count], lengths=self.lengths[:count])

    def __str__(self) -> str:
        images, low, high = len({image for image, _ in self.requests}), min(self.lengths), max(self.lengths)
        tokens = str(low) if low == high else f"{low} to {high}"
        return f"{len(self.requests)} x {tokens} token{'s' * (high > 1)}, {images} image{'s' * (images > 1)}"


def image_name(index: int) -> str:
    return f"COCO_val2014_{index + 1:012d}.jpg"


def usual_photos(scratch: Path, count: int) -> list[str]:
    return write_photos(scratch / "images", [image_name(index) for index in range(count)])


def write_photos(folder: Path, names: list[str], sizes: Sequence[tuple[int, int]] = COCO_SIZES) -> list[str]:
    """A different crop of the bundled photograph for each name, with grain that brings the files to COCO's weight."""
    folder.mkdir(parents=True, exist_ok=True)
    photo = Image.open(str(EXAMPLE))
    for index, (name, size) in enumerate(zip(names, cycle(sizes))):
        if not (folder / name).exists():
            random = np.random.default_rng(index)
            left, top, right, bottom = random.uniform(0, 0.25, 4) * min(photo.size)
            crop = np.asarray(photo.resize(size, box=(left, top, photo.width - right, photo.height - bottom)))
            grainy = crop + random.integers(-10, 11, (*crop.shape[:2], 1), dtype=np.int16)
            Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(folder / name, quality=95)
    return [str(folder / name) for name in names]


def pope_like(images: int) -> dict[str, list[dict[str, Any]]]:
    """As in POPE, an image has the same three present objects in every split, and absent ones that partly repeat."""
    random = np.random.default_rng(0)
    popularity = 1 / np.arange(1, len(OBJECTS) + 1) ** 0.8
    splits: dict[str, list[dict[str, Any]]] = {split: [] for split in SPLITS}
    for index, distinct in zip(range(images), cycle(DISTINCT)):
        names = random.choice(OBJECTS, distinct, replace=False, p=popularity / popularity.sum())
        absent = cycle(names[3:])
        for rows in splits.values():
            for pair in zip(names[:3], islice(absent, 3), strict=True):
                for name, label in zip(pair, ("yes", "no"), strict=True):
                    text = f"Is there {'an' if name[0] in 'aeiou' else 'a'} {name} in the image?"
                    rows.append(
                        {"question_id": len(rows) + 1, "image": image_name(index), "text": text, "label": label}
                    )
    return splits


def real_pope(folder: Path, images: int) -> dict[str, list[dict[str, Any]]]:
    """The paper's questions on its first `images` images."""
    paths = {split: folder / f"coco_pope_{split}.jsonl" for split in SPLITS}
    splits = {split: list(map(json.loads, path.read_text().splitlines())) for split, path in paths.items()}
    kept = set(list(dict.fromkeys(row["image"] for row in splits["random"]))[:images])
    return {split: [row for row in rows if row["image"] in kept] for split, rows in splits.items()}


def pope_job(scratch: Path, images: int, suffix: str, real: Path | None = None) -> Job:
    splits = real_pope(real, images) if real else pope_like(images)
    folder = scratch / f"pope-{images}"
    for split, rows in splits.items():
        write_file(folder / f"{split}.jsonl", json_lines(rows))
    # By image, so that a sample from the start holds the same share of repeated questions as the whole.
    rows = sorted((row for rows in splits.values() for row in rows), key=lambda row: row["image"])
    write_photos(scratch / "images", list(dict.fromkeys(row["image"] for row in rows)))
    requests = [(str(scratch / "images" / row["image"]), row["text"] + suffix) for row in rows]
    data = {"questions": [folder / f"{split}.jsonl" for split in splits], "images": scratch / "images"}
    return Job("damro", requests, [2] * len(requests), "pope", data)


def chair_files(folder: Path, images: int) -> dict[str, Path]:
    """A list of images, their true objects and a synonym table, by the option that takes each."""
    random, ids = np.random.default_rng(0), range(1, images + 1)
    contents = {
        "questions": json_lines({"image_id": each, "image": image_name(each - 1)} for each in ids),
        "objects": json.dumps({each: random.choice(OBJECTS, 4, replace=False).tolist() for each in ids}),
        "synonyms": "".join(f"{name}, {name}like\n" for name in OBJECTS),
    }
    paths = {option: folder / f"chair-{images}" / f"{option}.txt" for option in contents}
    for option, content in contents.items():
        write_file(paths[option], content)
    return paths


def caption_job(scratch: Path, images: int, mean: int = CAPTION_TOKENS) -> Job:
    """Lengths within a half of the mean come in pairs that average it, so that a sample from the start is fair."""
    spreads = np.random.default_rng(0).permutation(np.linspace(mean // 2, 0, (images + 1) // 2).round().astype(int))
    lengths = [mean + sign * int(spread) for spread in spreads for sign in (-1, 1)][:images]
    photos = usual_photos(scratch, images)
    data = chair_files(scratch, images) | {"images": scratch / "images"}
    return Job("damro", [(photo, CAPTION_PROMPT) for photo in photos], lengths, "chair", data)


def strip_job(scratch: Path, tokens: int) -> Job:
    """A conversation about a picture so flat that it makes few tokens even when tiled, which is quick to compile."""
    Image.open(str(EXAMPLE)).resize((640, 16)).save(scratch / "strip.jpg")
    return Job("damro", [(str(scratch / "strip.jpg"), "Describe this image.")], [tokens])


def conversation_job(scratch: Path, tokens: int) -> Job:
    return Job("damro", [(usual_photos(scratch, 1)[0], "Describe this image.")], [tokens])
