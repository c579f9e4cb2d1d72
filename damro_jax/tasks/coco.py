"""What is truly in an image, from COCO's annotations or from a file of objects."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName, as_path, digest, json_lines, read_json, write_file
from damro_jax.support.paths import cache_dir
from damro_jax.tasks import downloads
from damro_jax.tasks.mentions import Lexicon
from damro_jax.tasks.records import Problems, quoted

CACHE_FORMAT = 1
COCO_NAME = re.compile(
    r"(?:.*[/\\])?(?:(?:coco_)?(?:train|val|test)[0-9]{4}_|(?=[0-9]{12}\b))([0-9]{1,18})(?:\.[a-z]+)?", re.IGNORECASE
)
# Cameras and other data sets pad their numbers or put a word before them, and mean other pictures.
PLAIN_NUMBER = re.compile(r"([0-9]{1,18})(?:\.0)?|(0|[1-9][0-9]{0,17})\.[A-Za-z]+")
USED_KEYS = ("images", "annotations", "categories", "id", "image_id", "category_id", "name", "caption")

ImageId = int | str


def coco_number(name: str) -> int | None:
    """139 for "000000000139.jpg" and "COCO_val2014_000000000139.jpg", in any folder."""
    found = COCO_NAME.fullmatch(name)
    return int(found[1]) if found else None


def image_id(value: Any) -> ImageId:
    """139 for 139, "139", "139.jpg" and COCO's names. Others, such as "IMG_0139.JPG", stand for themselves."""
    text = str(value).strip()
    if number := PLAIN_NUMBER.fullmatch(text):
        return int(number[1] or number[2])
    return text if (found := coco_number(text)) is None else found


def true_objects(
    images: Iterable[Any], lexicon: Lexicon, *, annotations: PathName | None = None, objects: PathName | None = None
) -> dict[ImageId, frozenset[str]]:
    """For each image, by `image_id`: its instance categories and the objects that its reference captions name.

    With neither `annotations` nor `objects`, COCO val2014's annotations are fetched.
    """
    if annotations and objects:
        raise DamroError("give --annotations or --objects, not both")
    wanted = dict.fromkeys(map(image_id, images))
    source = as_path(objects or annotations or downloads.fetch_annotations())
    known = _read_objects(source, wanted.keys()) if objects else _read_annotations(source, wanted.keys())
    problems = Problems()
    if unknown := [image for image in wanted if image not in known]:
        problems.add(f"{source}: has nothing on {len(unknown)} of {len(wanted)} images: ids {quoted(unknown, 120)}")
    names = {name for image in wanted if image in known for name in known[image][0]}
    if unnamed := sorted(names - lexicon.objects.keys()):
        problems.add(f"{source}: objects that the synonym table lacks: {quoted(unnamed, 120)}")
    problems.check()
    return {
        image: frozenset(
            [lexicon.objects[name] for name in known[image][0]]
            + [mention.object for caption in known[image][1] for mention in lexicon.mentions(caption)]
        )
        for image in wanted
    }


# An image's category names and reference captions.
Known = dict[ImageId, tuple[list[str], list[str]]]


def _read_objects(path: Path, wanted: Iterable[ImageId]) -> Known:
    listed = read_json(path)
    if not isinstance(listed, dict):
        raise DamroError(f'{path}: expected one JSON object, as in {{"139": ["chair", "tv"]}}')
    known: Known = {}
    for image, names in listed.items():
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise DamroError(f"{path}: image {quoted(image)} must have a list of object names, not {quoted(names)}")
        if image_id(image) in known:
            raise DamroError(f"{path}: image {quoted(image)} is listed twice")
        known[image_id(image)] = [" ".join(name.lower().split()) for name in names], []
    for name in wanted:
        # The file may leave out a picture's ending.
        if isinstance(name, str) and name not in known and (stem := name.rpartition(".")[0]) in listed:
            known[name] = known[image_id(stem)]
    return known


def _read_annotations(folder: Path, wanted: Iterable[ImageId]) -> Known:
    files = [*folder.glob("instances_*.json"), *folder.glob("annotations/instances_*.json")]
    if not files:
        raise DamroError(f"{folder}: not a folder with COCO's instances_*.json and captions_*.json")
    known: Known = {}
    # The training sets are large and seldom needed.
    for instances in sorted(files, key=lambda path: ("train" in path.name, path.name)):
        if any(image not in known for image in wanted):
            known = _parse_once(instances) | known
    return known


def _parse_once(instances: Path) -> Known:
    captions = instances.with_name(instances.name.replace("instances_", "captions_"))
    if not captions.is_file():
        raise DamroError(f"{captions}: missing; CHAIR needs the reference captions as well as the instances")
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in (instances, captions)]
    cached = cache_dir() / "annotations" / f"{digest([CACHE_FORMAT, stamps])}.json"
    try:
        rows = read_json(cached)
    except DamroError:
        rows = _parse(instances, captions)
        with contextlib.suppress(DamroError):  # Scoring goes on without a writable cache.
            write_file(cached, json_lines([rows]))
    return {image: (names, sentences) for image, names, sentences in rows}


def _parse(instances: Path, captions: Path) -> list[tuple[ImageId, list[str], list[str]]]:
    def slim(entry: dict[str, Any]) -> dict[str, Any]:
        """Drops the outlines, which would take gigabytes."""
        return {key: entry[key] for key in USED_KEYS if key in entry}

    try:
        boxes = read_json(instances, object_hook=slim)
        names = {category["id"]: category["name"].strip().lower() for category in boxes["categories"]}
        found: Known = {image_id(image["id"]): ([], []) for image in boxes["images"]}
        for box in boxes["annotations"]:
            found[image_id(box["image_id"])][0].append(names[box["category_id"]])
        for sentence in read_json(captions, object_hook=slim)["annotations"]:
            if entry := found.get(image_id(sentence["image_id"])):
                entry[1].append(sentence["caption"].strip())
    except (KeyError, TypeError, AttributeError) as error:
        raise DamroError(f"{instances}, {captions.name}: not in COCO's format ({quoted(error)})") from None
    return [(image, sorted(set(things)), sentences) for image, (things, sentences) in found.items()]
