"""The padded sizes of a set of jobs. They come from short ladders, so that few programs are ever compiled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from damro_jax.engine.device.rules import Rule
from damro_jax.engine.host.jobs import Job

# So few jobs are worth no compile of their own, and take a coarse size.
FEW_JOBS = 4
COARSE_STEP = 128
# Nor are short jobs that would add only this share to a group of longer ones.
SMALL_SHARE = 0.25
# Answers that want twice this many lanes take turns. Otherwise the few that run on would pay for all of them.
SHORT_LANES = 32
LONG_LANES = 8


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


def fine_bucket(tokens: int, step: int = 32) -> int:
    """Round up by `step` tokens, or a sixteenth, at most."""
    return tokens + -tokens % max(step, (1 << tokens.bit_length() - 1) // 16)


def coarse_bucket(tokens: int) -> int:
    return COARSE_STEP * bucket(-(-tokens // COARSE_STEP))


def group_by_shape(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Groups of jobs, largest first, that can share a pool without much padding."""

    def structure(job: Job) -> tuple[bool, list[int], int]:
        # A view that reads an earlier pass is shown the picture's padding, which must not depend on other jobs.
        return bool(job.group.pictures), sorted(job.readers), job.tile_tokens if job.readers else 0

    by_width: list[list[Job]] = []
    for _, alike in groupby(sorted(jobs, key=structure), structure):
        widest = None
        for job in sorted(alike, key=lambda job: -job.branch_count):
            if widest is None or 3 * job.branch_count < widest:
                widest = job.branch_count
                by_width.append([])
            by_width[-1].append(job)
    for wide in by_width:
        yield from _by_length(wide)


def _by_length(jobs: Sequence[Job]) -> list[list[Job]]:
    """A few short jobs gain more from sharing the steps of longer ones than they lose by the longer slots."""
    alike: list[list[Job]] = []
    for job in sorted(jobs, key=lambda job: -job.prompts.size):
        if not alike or 2 * job.prompts.size + 256 < alike[-1][0].prompts.size:
            alike.append([])
        alike[-1].append(job)
    groups = alike[:1]
    for group in alike[1:]:
        if len(group) <= max(FEW_JOBS, SMALL_SHARE * len(groups[-1])):
            groups[-1] += group
        else:
            groups.append(group)
    return groups


def in_batches(jobs: Sequence[Job], size: int) -> list[list[Job]]:
    """A batch's jobs have equally many pictures."""

    def pictures(job: Job) -> int:
        return len(job.group.pictures)

    runs = (list(run) for _, run in groupby(sorted(jobs, key=pictures, reverse=True), pictures))
    return [run[start : start + size] for run in runs for start in range(0, len(run), size)]


@dataclass(frozen=True)
class JobShape:
    """Sizes that hold any one of the jobs."""

    tokens: int
    tile_tokens: int
    leaves: int
    lanes: int
    """Tokens that a slot reads at each step."""
    turns: int
    """How many times over the answers could fill those lanes."""
    answers: dict[int, int]
    """By rule."""
    contexts: dict[int, int]
    """By kind of hook."""
    branches: int
    logit_rows: int
    """Arrays as long as the vocabulary that choosing the tokens holds at once."""


def _lanes_and_turns(jobs: Sequence[Job], short: bool) -> tuple[int, int]:
    """Short answers mostly agree, and so share lanes; long ones soon part. The widest answer must always fit."""
    shapes = {table.shape[1:3] for job in jobs for table in job.branches.values()}
    if short:
        most_beams = max(beams for beams, _ in shapes)
        wanted = max(min(job.branch_count, 2 * len(job.prompts.leaves) * most_beams) for job in jobs)
        turns = max(1, wanted // SHORT_LANES)
    else:
        wanted = max(job.branch_count for job in jobs)
        turns = max(1, wanted // LONG_LANES) if jobs[0].one_of_many else 1
    return max(-(-wanted // turns), *(beams * branches for beams, branches in shapes)), turns


def shape_of(jobs: Sequence[Job], rules: Sequence[Rule], short: bool, token_step: int = 32) -> JobShape:
    tokens = fine_bucket(max(job.prompts.size for job in jobs), token_step)
    if len(jobs) <= FEW_JOBS:
        tokens = coarse_bucket(tokens)
    lanes, turns = _lanes_and_turns(jobs, short)
    used = sorted({rule for job in jobs for rule in job.generations})
    answers = {rule: bucket(max(len(job.generations.get(rule, ())) for job in jobs)) for rule in used}
    beams = {rules[rule]: count * rules[rule].beams for rule, count in answers.items()}
    early = {rule: sum(bool(readout.depths) for readout in rule.readouts) for rule in beams}
    return JobShape(
        tokens=tokens,
        tile_tokens=max(job.tile_tokens for job in jobs),
        leaves=bucket(max(len(job.prompts.leaves) for job in jobs)),
        lanes=lanes + -lanes % 4 if lanes > 4 else lanes,
        turns=turns,
        answers=answers,
        contexts={kind: bucket(max(len(job.readers[kind]) for job in jobs)) for kind in jobs[0].readers},
        branches=sum(count * rule.branches for rule, count in beams.items()),
        logit_rows=sum(count * (2 + len(rule.readouts) + 2 * early[rule]) for rule, count in beams.items()),
    )
