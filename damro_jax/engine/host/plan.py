"""Shapes for a set of jobs. They come from short ladders, so that few programs are ever compiled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from damro_jax.engine.host.jobs import Job
from damro_jax.nn.attention import QUERY_BLOCK
from damro_jax.nn.config import DecoderConfig, VisionConfig
from damro_jax.support.errors import DamroError

# Steps that a cache has room for, in the order that it grows. Every rung is another compiled loop, and every unused
# step is read in vain: many images want close cache_sizes, and a conversation wants few.
SHORT_CACHE_SIZES = (8, 32)
LONG_CACHE_SIZES = (64, 128, 192, 256, 512, 1024, 2048, 4096, 8192)
FEW_LANES_CACHE_SIZES = (256, 1024, 2048, 4096, 8192)
FEW_LANES = 8
# So few jobs are worth no compile of their own, and take a coarse size.
FEW_JOBS = 4
COARSE_STEP = 128
# The batch is sized so that answers of this length fit; a longer one moves to a smaller batch if memory is short.
EXPECTED_STEPS = 256
# Past this many tokens a step, a device gains nothing from more.
MOST_LANES = {"cpu": 64, "gpu": 512, "tpu": 512}
PREFILL_TOKENS = {"cpu": 1, "gpu": 4500, "tpu": 2200}
MEMORY_SHARE = 0.85


def bucket(count: int) -> int:
    """Round up to 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if power > 2 and count <= power * 3 // 4 else power


def bucket_below(count: int) -> int:
    """Round down on the same ladder, and to a multiple of 8 from 32 on, where every image in flight counts."""
    if count >= 32:
        return count - count % 8
    power = 1 << count.bit_length() - 1
    return power * 3 // 2 if count >= power * 3 // 2 else power


def fine_bucket(tokens: int) -> int:
    """Round up by 32 tokens, or a sixteenth, at most."""
    return tokens + -tokens % max(32, (1 << tokens.bit_length() - 1) // 16)


@dataclass(frozen=True)
class Hardware:
    platform: str
    shards: int
    """Devices along the data axis."""
    model_shards: int
    free_bytes: int
    """On each device."""
    dtype: str

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2


@dataclass(frozen=True)
class Plan:
    """Counts of images are for each device along the data axis."""

    shards: int
    batch: int
    """Images in a prefill."""
    slots: int
    tokens: int
    rows: int
    leaves: int
    lanes: int
    cache_sizes: tuple[int, ...]
    """An answer that outgrows the last goes on in a later, smaller batch. Empty if no answer passes one token."""
    wide_cache: bool
    device_bytes: int

    def places(self, count: int) -> np.ndarray:
        """Where in a batch each of its jobs lies."""
        return np.arange(count) % self.shards * self.batch + np.arange(count) // self.shards


def group_by_shape(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Runs of jobs, largest first, that can share a pool without much padding."""
    by_width: list[list[Job]] = []
    for job in sorted(jobs, key=lambda job: -job.branch_count):
        if not by_width or 3 * job.branch_count < by_width[-1][0].branch_count:
            by_width.append([])
        by_width[-1].append(job)
    for wide in by_width:
        run: list[Job] = []
        for job in sorted(wide, key=lambda job: -len(job.tree.items)):
            if run and 2 * len(job.tree.items) + 256 < len(run[0].tree.items):
                yield run
                run = []
            run.append(job)
        yield run


@dataclass(frozen=True)
class Footprint:
    """Bytes on one device, erring high."""

    config: DecoderConfig
    vision: VisionConfig
    hardware: Hardware
    tokens: int
    rows: int
    lanes: int

    @property
    def _head_shards(self) -> int:
        return self.hardware.model_shards if self.config.kv_heads % self.hardware.model_shards == 0 else 1

    def _cache(self, layers: int, itemsize: int) -> int:
        return layers * 2 * self.config.kv_heads * self.config.head_width * itemsize // self._head_shards

    def _scores(self, queries: int) -> int:
        return 8 * queries * self.config.num_attention_heads // self._head_shards

    @property
    def _sampling(self) -> int:
        return 4 * self.config.vocab_size * (self.lanes + 4 * self.rows)

    def slot(self, steps: int, wide: bool) -> int:
        # Two layers more, for the one that is being replaced while the ring grows.
        cache = self._cache(self.config.num_hidden_layers + 2, 4 if wide else self.hardware.itemsize)
        return (self.tokens + self.lanes * steps) * (cache + self._scores(self.lanes) + 8 * self.rows) + self._sampling

    @property
    def _encoding(self) -> int:
        """A tile in one layer of the vision tower."""
        vision, patches = self.vision, self.vision.grid**2 + 1
        return 8 * patches * (vision.hidden_size + vision.intermediate_size + vision.num_attention_heads * patches)

    @property
    def prefill(self) -> int:
        """For each image. One batch is being read while the one before it is written to its slots."""
        config = self.config
        activations = 16 * (config.hidden_size + config.intermediate_size // self.hardware.model_shards)
        cache = self._cache(2 * config.num_hidden_layers, self.hardware.itemsize)
        reading = self.tokens * (activations + self._scores(QUERY_BLOCK))
        return self.tokens * cache + max(self._encoding, reading) + self._sampling


def _ladder(jobs: Sequence[Job], lanes: int, short: bool) -> tuple[tuple[int, ...], int]:
    """The cache_sizes to grow along, and the one that the batch should be sized for."""
    ladder = (
        SHORT_CACHE_SIZES if short else FEW_LANES_CACHE_SIZES if len(jobs) * lanes <= FEW_LANES else LONG_CACHE_SIZES
    )
    rows = [row for job in jobs for row in job.rows]
    expected = max(min(row.limit - len(row.tokens) - 1, max(EXPECTED_STEPS, 2 * len(row.tokens))) for row in rows)
    return ladder, next((rung for rung in (0, *ladder) if rung >= expected), ladder[-1])


def make_plan(
    jobs: Sequence[Job],
    config: DecoderConfig,
    vision: VisionConfig,
    hardware: Hardware,
    *,
    short: bool,
    batch_size: int | None,
) -> Plan:
    few = len(jobs) <= FEW_JOBS
    tokens = fine_bucket(max(len(job.tree.items) for job in jobs))
    tokens = COARSE_STEP * bucket(-(-tokens // COARSE_STEP)) if few else tokens
    rows, leaves = bucket(max(len(job.rows) for job in jobs)), bucket(max(len(job.leaves) for job in jobs))
    # Short answers mostly agree, and so share lanes; long ones soon part.
    lanes = max(min(job.branch_count, 2 * len(job.leaves)) if short else job.branch_count for job in jobs)
    lanes = lanes + -lanes % 4 if lanes > 4 else lanes
    ladder, expected = _ladder(jobs, lanes, short)
    size, budget = Footprint(config, vision, hardware, tokens, rows, lanes), int(MEMORY_SHARE * hardware.free_bytes)

    share = -(-len(jobs) // hardware.shards)
    asked = min(-(-batch_size // hardware.shards), bucket(share)) if batch_size else None
    # A prefill may take a quarter of the memory.
    limits = PREFILL_TOKENS[hardware.platform] // tokens, share, asked or share, budget // 4 // size.prefill
    batch = bucket_below(max(1, min(limits)))
    room, fewest = budget - batch * size.prefill, asked or batch
    # JAX 0.10's CPU backend rewrites a 16-bit cache at every step. That is a small part of a conversation's step,
    # but most of a batch's, so a batch spends the memory on float32 if it can. Float16 would be widened anyway.
    worth_widening = hardware.platform == "cpu" and (not few or hardware.dtype == "float16")
    wide = worth_widening and fewest * size.slot(expected, True) <= room
    affordable = [rung for rung in ladder if fewest * size.slot(rung, wide) <= room]
    if not affordable:
        need = batch * size.prefill + fewest * size.slot(ladder[0], wide)
        advice = "lower --batch-size" if asked and asked > 1 else "try --quantize int8, or --mesh to split the model"
        raise DamroError(
            f"too little memory: a batch needs {need / 1e9:.1f} GB and {budget / 1e9:.1f} GB is free; {advice}"
        )
    slot = size.slot(min(expected, affordable[-1]), wide)
    most = min(room // slot, max(batch, MOST_LANES[hardware.platform] // lanes))
    slots = min(asked or bucket_below(most), bucket(share))
    cache_sizes = tuple(rung for rung in ladder if slots * size.slot(rung, wide) <= room) if expected else ()
    used = batch * size.prefill + slots * slot
    return Plan(hardware.shards, min(batch, slots), slots, tokens, rows, leaves, lanes, cache_sizes, wide, used)
