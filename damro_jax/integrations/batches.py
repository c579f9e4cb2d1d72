"""Requests whose pictures are decoded anew for each, regrouped so that the engine reads each picture once."""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from damro_jax.checkpoint.digests import array_digest
from damro_jax.inputs.pictures import read_image
from damro_jax.inputs.requests import Request
from damro_jax.support.prefetch import prefetched

# The decoded pictures that one call of the engine holds: about 800 of COCO's.
BATCH_BYTES = 2**30
THREADS = min(os.cpu_count() or 1, 16)

Fetch = Callable[[], Request]
"""Makes a request afresh, with its pictures in a tuple."""


class Sighting(NamedTuple):
    """What is kept of a request while its pictures are not."""

    prompt: Any
    pictures: tuple[Hashable, ...]
    nbytes: int


def _sight(fetch: Fetch) -> Sighting:
    request: Any = fetch()
    keys: list[Hashable] = []
    nbytes = 0
    for picture in request.image:
        if isinstance(picture, str | os.PathLike):
            keys.append(os.fspath(picture))
            continue
        image = read_image(picture)
        keys.append((image.size, array_digest(np.asarray(image))))
        nbytes += 4 * image.width * image.height
    return Sighting(request.prompt, tuple(keys), nbytes)


def _in_threads(function: Callable[[Any], Any], values: Sequence[Any]) -> Iterator[Any]:
    with ThreadPoolExecutor(THREADS) as pool:
        yield from prefetched((pool.submit(function, value) for value in values), 2 * THREADS)


def batches(fetches: Sequence[Fetch]) -> Iterator[tuple[list[int], list[Request]]]:
    """Each batch, with its requests' places in `fetches`. Equal pictures share a batch, however far apart they are.

    A first pass keeps only digests, and each distinct picture is fetched once more when its batch comes.
    """
    sightings: list[Sighting] = list(_in_threads(_sight, fetches))
    groups: dict[Hashable, list[int]] = {}
    for place, sighting in enumerate(sightings):
        groups.setdefault(sighting.pictures, []).append(place)
    parts: list[list[list[int]]] = []
    held = 0
    for places in groups.values():
        nbytes = sightings[places[0]].nbytes
        if not parts or held + nbytes > BATCH_BYTES:
            parts.append([])
            held = 0
        parts[-1].append(places)
        held += nbytes
    for part in parts:
        fetched = _in_threads(lambda places: fetches[places[0]]().image, part)
        shared = zip(part, fetched, strict=True)
        requests = [Request(pictures, sightings[place].prompt) for places, pictures in shared for place in places]
        yield [place for places in part for place in places], requests
        requests.clear()  # Or the caller's name for it would keep these pictures while the next are fetched.
