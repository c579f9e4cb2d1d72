"""Properties of the tree of prompts, the lanes and the ladders of shapes."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from damro_jax.engine.device.decode import assign_lanes
from damro_jax.engine.host.shapes import bucket, bucket_below, fine_bucket
from damro_jax.engine.host.tree import merge

seeded = settings(derandomize=True, deadline=None, database=None)
sequences = st.lists(st.lists(st.sampled_from([-300, -1, 0, 1, 256]), min_size=1, max_size=8), min_size=1, max_size=12)
assign = jax.jit(assign_lanes, static_argnums=2)


@seeded
@given(sequences)
def test_a_tree_holds_each_distinct_beginning_once_and_gives_back_every_sequence(given_sequences):
    tree = merge([np.array(sequence, np.int32) for sequence in given_sequences])
    beginnings = {tuple(sequence[: end + 1]) for sequence in given_sequences for end in range(len(sequence))}
    assert len(tree.items) == len(beginnings)
    for sequence, leaf in zip(given_sequences, tree.leaves, strict=True):
        assert tree.items[tree.path(leaf)].tolist() == sequence
        assert tree.positions[tree.path(leaf)].tolist() == list(range(len(sequence)))


@seeded
@given(st.lists(st.tuples(st.booleans(), *[st.integers(0, 2)] * 3), min_size=6, max_size=6))
def test_branches_share_a_lane_exactly_when_they_agree(rows):
    live, token, *last = map(np.array, zip(*rows, strict=True))
    last = np.stack(last, axis=1)
    of_branch, has_lane, leader, _ = map(np.asarray, assign(live.repeat(2), [last.ravel(), token.repeat(2)], 4))
    of_branch, served = of_branch.reshape(-1, 2), has_lane.reshape(-1, 2).all(axis=1)
    assert not (served & ~live).any()
    assert served[live.argmax()] == live.any()
    lane_of = {}
    for row in np.flatnonzero(served):
        for branch, lane in enumerate(of_branch[row]):
            assert lane_of.setdefault((last[row, branch], token[row]), lane) == lane
            assert (last.ravel()[leader[lane]], token[leader[lane] // 2]) == (last[row, branch], token[row])


@seeded
@given(st.integers(1, 20_000))
def test_buckets_hold_their_count_with_bounded_waste(count):
    assert count / 1.5 < bucket_below(count) <= count <= bucket(count) < 1.5 * count
    assert bucket_below(bucket_below(count)) == bucket_below(count)
    assert count <= fine_bucket(count) < count + max(32, count / 16)
