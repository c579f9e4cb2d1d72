"""The cost model, on programs whose cost can be worked out by hand."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.h100.hollow import Hollow
from benchmarks.h100.kernels import kernels_of
from benchmarks.h100.rehearsal import Rehearsal
from benchmarks.h100.report import by_stage
from benchmarks.h100.target import Target

SIDE = 8192
MATRIX_BYTES = 2 * SIDE**2
LAUNCH = 2e-6


def hollow(*shape, dtype="float16", devices=1, spec=()):
    mesh = Mesh(np.array(jax.devices("cpu")[:devices]), "device")
    return Hollow(shape, jnp.dtype(dtype), sharding=NamedSharding(mesh, PartitionSpec(*spec)))


def cost(function, *arguments, **options):
    rehearsal = Rehearsal(Target())
    with rehearsal.running():
        jax.jit(function, **options)(*map(rehearsal.memory.hold, arguments))
    return by_stage(rehearsal)[0]


@pytest.mark.parametrize(("dtype", "rate"), [("float16", 790e12), ("float32", 54e12)])
def test_a_large_product_is_bound_by_its_arithmetic(dtype, rate):
    matrices = hollow(SIDE, SIDE, dtype=dtype), hollow(SIDE, SIDE, dtype=dtype)
    found = cost(partial(jnp.dot, precision="highest" if dtype == "float32" else None), *matrices)
    assert (found.kernels, found.flops) == (1, 2 * SIDE**3)
    assert found.bytes == 3 * SIDE**2 * jnp.dtype(dtype).itemsize
    assert found.seconds == pytest.approx(2 * SIDE**3 / rate + LAUNCH)


@pytest.mark.parametrize(("dtype", "nbytes"), [("float16", MATRIX_BYTES), ("int8", MATRIX_BYTES / 2)])
def test_a_product_with_few_rows_is_bound_by_reading_the_weights(dtype, nbytes):
    found = cost(
        lambda rows, weight: rows @ weight.astype(rows.dtype).T, hollow(2, SIDE), hollow(SIDE, SIDE, dtype=dtype)
    )
    assert found.flops == 2 * 2 * SIDE**2
    assert found.bytes == pytest.approx(nbytes, rel=0.02)
    assert found.seconds == pytest.approx(nbytes / 3e12 + found.kernels * LAUNCH, rel=0.02)


def test_fused_operations_move_their_bytes_once():
    found = cost(lambda x, y: jnp.tanh(x) * y + x, hollow(SIDE, SIDE), hollow(SIDE, SIDE))
    assert (found.kernels, found.bytes, found.flops) == (1, 3 * MATRIX_BYTES, 0)
    assert found.peak_bytes == 3 * MATRIX_BYTES


@pytest.mark.parametrize(
    "pick", [lambda table, rows: table[rows], lambda table, rows: jax.lax.dynamic_slice_in_dim(table, rows[0], 64) * 2]
)
def test_a_gather_or_slice_reads_only_its_rows(pick):
    found = cost(pick, hollow(SIDE, SIDE), np.arange(64, dtype=np.int32))
    assert found.bytes == pytest.approx(2 * 64 * SIDE * 2, rel=0.01)


@pytest.mark.parametrize(
    "update",
    [
        lambda cache, new, rows: jax.lax.dynamic_update_slice_in_dim(cache, new * 2, rows[0], 0),
        lambda cache, new, rows: cache.at[rows].set(new, unique_indices=True),
    ],
)
def test_an_update_moves_only_its_slice_unless_the_array_must_be_kept(update):
    arguments = hollow(SIDE, SIDE), hollow(64, SIDE), np.arange(64, dtype=np.int32)
    in_place, copied = cost(update, *arguments, donate_argnums=0), cost(update, *arguments)
    assert in_place.bytes == pytest.approx(2 * 64 * SIDE * 2, rel=0.01)
    assert copied.bytes == pytest.approx(2 * MATRIX_BYTES, rel=0.02)
    assert copied.peak_bytes - in_place.peak_bytes == pytest.approx(MATRIX_BYTES, rel=0.01)


def test_loops_and_branches_cost_what_the_data_makes_them_run():
    @jax.jit
    def layer(x, weight, times):
        return jax.lax.fori_loop(0, times, lambda _, x: x @ weight, x)

    def program(x, weight, steps):
        def step(number, x):
            x = layer(layer(x, weight, number), weight, number * 0 + 1)
            x = jax.lax.cond(number % 3 == 0, lambda: x @ weight, lambda: x)
            return jax.lax.scan(lambda x, _: (x @ weight, None), x, length=5)[0]

        return jax.lax.fori_loop(0, steps, step, x)

    found = cost(program, hollow(512, 512), hollow(512, 512), np.array(7, np.int32))
    assert found.flops == (sum(range(7)) + 7 + len([0, 3, 6]) + 7 * 5) * 2 * 512**3


def test_a_loop_that_nothing_counts_is_refused():
    rehearsal = Rehearsal(Target())
    with rehearsal.running():
        jax.jit(lambda times: jax.lax.fori_loop(0, times, lambda _, x: x * x + 1, times))(np.int32(2))
    (program,) = rehearsal.programs
    with pytest.raises(NotImplementedError, match="nothing counts"):
        kernels_of(program.compiled.as_text().replace("site_", "other_"))


def test_cudnn_attention_costs_its_two_products():
    def attend(*arrays):
        return jax.nn.dot_product_attention(*arrays, implementation="cudnn")

    found = cost(attend, hollow(2, 1024, 8, 128), hollow(2, 4096, 8, 128), hollow(2, 4096, 8, 128))
    assert (found.kernels, found.flops) == (1, 2 * 2 * (2 * 8 * 1024 * 4096 * 128))
    assert found.bytes == 2 * (2 * 8 * 128) * (2 * 1024 + 2 * 4096)


def test_four_gpus_each_do_a_quarter_of_a_product_and_then_add_up():
    left, right = hollow(SIDE, SIDE, devices=4, spec=(None, "device")), hollow(SIDE, SIDE, devices=4, spec=("device",))
    with jax.set_mesh(left.sharding.mesh):
        found = cost(lambda left, right: jax.lax.with_sharding_constraint(left @ right, PartitionSpec()), left, right)
    assert found.flops == 2 * SIDE**3 / 4
    assert found.seconds == pytest.approx(found.flops / 790e12 + 2 * MATRIX_BYTES / 450e9, rel=0.01)


def test_calls_are_counted_by_stage_and_scope_and_freed_arrays_leave_the_peak():
    @jax.jit
    def program(x):
        with jax.named_scope("sample"):
            return jnp.tanh(x)

    rehearsal = Rehearsal(Target())
    with rehearsal.running():
        x = rehearsal.memory.hold(hollow(SIDE, SIDE))
        for stage in ("prefill", "decode", "decode", "decode"):
            with jax.profiler.TraceAnnotation(stage):
                x = program(x)
    whole, stages = by_stage(rehearsal)
    assert {name: stage.scopes["sample"].kernels for name, stage in stages.items()} == {"prefill": 1, "decode": 3}
    assert (whole.programs, whole.bytes, whole.peak_bytes) == (1, 4 * 2 * MATRIX_BYTES, 2 * MATRIX_BYTES)
    assert program(np.ones(1)) == pytest.approx(np.tanh(1))
