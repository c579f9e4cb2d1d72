"""One program that the engine calls: compiled for the target, and run on the CPU with the network left out."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import device_put
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.h100.hollow import Hollow
from benchmarks.h100.jaxprs import steering, with_sites
from benchmarks.h100.kernels import CALL, Kernel, kernels_of
from benchmarks.h100.target import Target

# A steering program holds little more than a step's logits.
MOST_STEERING_BYTES = 4 * 10**9


def spec_of(array: Any) -> PartitionSpec:
    """Without trailing unsplit axes, so that equal placements compare equal."""
    axes = list(getattr(getattr(array, "sharding", None), "spec", ()))
    while axes and axes[-1] is None:
        axes.pop()
    return PartitionSpec(*axes)


class Program:
    def __init__(
        self,
        name: str,
        jaxpr: ClosedJaxpr,
        arguments: Sequence[Any],
        donated: Sequence[bool],
        mesh: Mesh,
        on: Target,
        is_hollow: Callable[[Any], bool],
    ) -> None:
        self._is_hollow = is_hollow
        self.name, self.mesh, self._specs = name, mesh, list(map(spec_of, arguments))
        self._jaxpr, self._sites = with_sites(jaxpr)
        self._given_hollow = [isinstance(argument, Hollow) for argument in arguments]
        self.donated = [index for index, given in enumerate(donated) if given]
        self.runs: dict[str, Counter[str]] = defaultdict(Counter)
        """For each stage that calls the program, how often each of its sites ran."""
        self._stage = ""

        start, compiling_mesh = time.perf_counter(), on.compiling_mesh(mesh)
        with jax.set_mesh(compiling_mesh):
            lowered = self.jitted.lower(*self.arguments(compiling_mesh))
            # The CPU's code is never run or timed.
            self.compiled = lowered.compile({} if on.platform == "gpu" else {"xla_backend_optimization_level": 0})
        self.compile_seconds = time.perf_counter() - start
        self.memory = self.compiled.memory_analysis()
        placements = (NamedSharding(mesh, sharding.spec) for sharding in self.compiled.output_shardings)
        self._results = list(zip(jaxpr.out_avals, placements, strict=True))

    @property
    def jitted(self) -> Any:
        """The program as a function of `arguments`."""
        function: Any = jaxpr_as_fun(self._jaxpr)
        return jax.jit(lambda *arguments: function(*arguments), donate_argnums=self.donated)

    def arguments(self, mesh: Mesh | None = None) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(
                aval.shape, aval.dtype, sharding=NamedSharding(mesh or self.mesh, spec), weak_type=aval.weak_type
            )
            for aval, spec in zip(self._jaxpr.in_avals, self._specs, strict=True)
        ]

    @property
    def added_bytes(self) -> int:
        """What a call takes on each device beyond its arguments, by the compiler's count."""
        memory = self.memory
        return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes

    @cached_property
    def kernels(self) -> list[Kernel]:
        return kernels_of(self.compiled.as_text())

    def _tally(self, site: str, runs: Any) -> None:
        self.runs[self._stage][site] += runs

    @cached_property
    def _steer(self) -> Callable[..., list[jax.Array]]:
        """From the arguments that have values to the results that have."""
        placements = [placement for aval, placement in self._results if not self._is_hollow(aval)]
        if not placements and not self._sites:
            return lambda *_: []
        program, shapes = jaxpr_as_fun(steering(self._jaxpr, self._tally)), self.arguments()

        def steer(*values: jax.Array) -> list[jax.Array]:
            given = iter(values)
            arguments = (
                jnp.zeros(shape.shape, shape.dtype) if hollow else next(given)
                for shape, hollow in zip(shapes, self._given_hollow, strict=True)
            )
            return [result for result in program(*arguments) if not self._is_hollow(result)]

        solid = [shape for shape, hollow in zip(shapes, self._given_hollow, strict=True) if not hollow]
        with jax.set_mesh(self.mesh):
            lowered = jax.jit(steer, out_shardings=placements).lower(*solid)
            # Folding would work through arrays of zeros one element at a time.
            options: Any = {"xla_disable_hlo_passes": "constant_folding", "xla_backend_optimization_level": 1}
            compiled: Any = lowered.compile(options)
        if compiled.memory_analysis().temp_size_in_bytes > MOST_STEERING_BYTES:
            raise NotImplementedError(f"{self.name} steers by its weights or caches, other than through products")
        return lambda *values: compiled(*device_put(values, tuple(shape.sharding for shape in solid)))

    def __call__(self, stage: str, arguments: Sequence[Any]) -> list[Any]:
        self._stage = stage
        self._tally(CALL, 1)
        values = iter(jax.block_until_ready(self._steer(*(each for each in arguments if not isinstance(each, Hollow)))))
        jax.effects_barrier()
        return [
            Hollow(aval.shape, aval.dtype, sharding=placement) if self._is_hollow(aval) else next(values)
            for aval, placement in self._results
        ]
