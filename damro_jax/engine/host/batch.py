"""The host's arrays for a batch of jobs. This runs in background threads while the device works."""

import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from damro_jax.engine.device.prefill import Batch
from damro_jax.engine.device.sampling import SamplingParams, Settings
from damro_jax.engine.host.jobs import SOURCE_ROWS, Job, JobMaker
from damro_jax.engine.host.plan import Plan, bucket, fine_bucket
from damro_jax.families.processor import Processor
from damro_jax.inputs.pictures import read_image
from damro_jax.inputs.requests import Picture

CONNECTOR_STEP = 8


def random_key(*content: object) -> np.ndarray:
    """Keys come from content, so that draws do not depend on batch, order, device count or a resume."""
    return np.frombuffer(hashlib.blake2b(ascii(content).encode(), digest_size=8).digest(), "<u4")


def load_tiles(processor: Processor, picture: Picture) -> tuple[np.ndarray, str]:
    """The picture's tiles, and a digest of its pixels."""
    image = read_image(picture)
    return processor.tiles(image), f"{image.size}{hashlib.sha256(image.tobytes()).hexdigest()}"


def _stack(arrays: Sequence[Any], shape: tuple[int, ...], dtype: Any, fill: int = 0) -> np.ndarray:
    """Pad each array up to `shape`, of which the first axis counts them."""
    stacked = np.full(shape, fill, dtype)
    for target, array in zip(stacked, map(np.asarray, arrays), strict=False):
        target[tuple(map(slice, array.shape))] = array
    return stacked


def _image_starts(maker: JobMaker, job: Job) -> list[int]:
    """The whole-image tile is a source's first rows, or each prompt's where features depend on it."""
    starts = []
    for leaf in job.leaves:
        path = job.tree.path(leaf)
        items = job.tree.items[path]
        starts.append(path[np.where(items < 0, (-1 - items) % SOURCE_ROWS, SOURCE_ROWS).argmin()])
    return [starts[full] for full, _ in job.branches]


def _connector_ids(maker: JobMaker, jobs: Sequence[Job], images: int) -> np.ndarray | None:
    if not maker.reads_prompt:
        return None
    ids = [[maker.processor.connector_ids(prompt) for prompt in job.prompts] for job in jobs]
    longest = max(len(prompt) for prompts in ids for prompt in prompts)
    shape = bucket(max(map(len, ids))), longest + -longest % CONNECTOR_STEP
    return _stack([_stack(prompts, shape, np.int32, -1) for prompts in ids], (images, *shape), np.int32, -1)


def make_batch(
    maker: JobMaker,
    settings: Settings,
    plan: Plan,
    jobs: Sequence[Job],
    seen: Sequence[tuple[np.ndarray, str]],
    probed: bool,
) -> Batch:
    """Job i goes to device i % shards, so that a batch that is not full spreads over all of them."""
    images, tokens = plan.batch * plan.shards, fine_bucket(max(len(job.tree.items) for job in jobs))
    tiles, digests = zip(*seen, strict=True)

    def by_row(value: Any, dtype: Any, *tail: int) -> np.ndarray:
        values = [[value(row, digest) for row in job.rows] for job, digest in zip(jobs, digests, strict=True)]
        return _stack(values, (images, plan.rows, *tail), dtype)

    def by_token(name: str) -> np.ndarray:
        return _stack([getattr(job.tree, name) for job in jobs], (images, tokens), np.int32)

    decodings = by_row(lambda row, _: row.decoding, np.int32)
    params: Any = (
        jax.tree.map(lambda column: column[decodings], settings),
        by_row(
            lambda row, digest: random_key(int(maker.decodings[row.decoding].seed), digest, row.prompt), np.uint32, 2
        ),
        by_row(lambda row, _: row.limit, np.int32),
        by_row(lambda row, _: row.fixed_length, bool),
        _stack([_image_starts(maker, job) for job in jobs] if probed else [], (images, plan.rows), np.int32),
    )
    source_keys = {
        number: _stack(
            [random_key(int(maker.sources[number].seed), digest) for digest in digests], (images, 2), np.uint32
        )
        for number in sorted(set().union(*(job.sources for job in jobs)))
    }
    pixels = _stack(tiles, (images, max(map(len, tiles)), *tiles[0].shape[1:]), np.uint8)
    arrays: Any = (
        list(pixels.swapaxes(0, 1)),
        source_keys,
        _connector_ids(maker, jobs, images),
        by_token("items"),
        by_token("positions"),
        by_token("ends"),
        _stack([job.leaves for job in jobs], (images, plan.leaves), np.int32),
        _stack([job.branches for job in jobs], (images, plan.rows, 2), np.int32),
        by_row(lambda row, _: len(row.tokens), np.int32),
        by_row(lambda *_: True, bool),
        SamplingParams(*params),
    )
    dealt = np.argsort(plan.places(images))
    return jax.tree.map(lambda array: array[dealt], Batch(*arrays))
