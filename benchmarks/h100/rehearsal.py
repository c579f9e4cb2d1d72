"""Running the real engine with no weights and no accelerator, and catching each program that it calls.

This is the one file that reaches into JAX and into the engine. Of the engine it knows the names `free_bytes` and
`cudnn_is_usable`, wherever they live, and that the profiler's annotations mark the stages.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import replace
from io import StringIO
from typing import Any
from unittest.mock import patch

import jax
import numpy as np
from jax import device_put
from jax._src import pjit
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from benchmarks import ours
from benchmarks.h100.hollow import Hollow, Memory, is_bulky
from benchmarks.h100.program import Program, spec_of
from benchmarks.h100.target import Target, cudnn_stand_in
from benchmarks.inputs import Job
from benchmarks.subjects import Subject

OTHER = "other"


def _patch_everywhere(patches: ExitStack, name: str, value: Any) -> None:
    modules = [module for path, module in sys.modules.items() if path.startswith("damro_jax.") and name in vars(module)]
    assert modules, f"the engine no longer has {name}"
    for module in modules:
        patches.enter_context(patch.object(module, name, value))


@contextmanager
def _nothing_cached() -> Iterator[None]:
    """Traces for another platform must not meet those for this one, and compile times are of a cold start."""

    def start_afresh(enabled: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()
        jax.clear_caches()

    before = jax.config.values["jax_enable_compilation_cache"]
    start_afresh(False)
    try:
        yield
    finally:
        start_afresh(before)


class Rehearsal:
    """Within `running()`, a call of any jitted function is compiled for the target and counted, and not computed."""

    def __init__(self, target: Target, is_hollow: Callable[[Any], bool] = is_bulky) -> None:
        self.target, self._is_hollow, self.memory = target, is_hollow, Memory()
        self.peaks: dict[str, int] = defaultdict(int)
        """For each stage, the most bytes on one device: the arrays that are alive, and what the compiler adds."""
        self.weight_bytes = 0
        self.counters: dict[str, int] = {}
        """The engine's own."""
        self._programs: dict[Any, Program] = {}
        self._stages = [OTHER]

    @property
    def programs(self) -> list[Program]:
        return list(self._programs.values())

    def _call(self, *arguments: Any, jaxpr: Any, name: str, donated_invars: tuple[bool, ...], **_: Any) -> Any:
        key = jaxpr, tuple(map(spec_of, arguments)), tuple(isinstance(each, Hollow) for each in arguments)
        if key not in self._programs:
            meshes = (each.sharding.mesh for each in arguments if hasattr(getattr(each, "sharding", None), "mesh"))
            mesh = next(meshes, None) or jax.sharding.get_mesh()
            mesh = Mesh(np.array(jax.devices()[:1]), "device") if mesh.empty else mesh
            self._programs[key] = Program(name, jaxpr, arguments, donated_invars, mesh, self.target, self._is_hollow)
        program, stage = self._programs[key], self._stages[-1]
        self.peaks[stage] = max(self.peaks[stage], self.memory.in_use + program.added_bytes)
        results = program(stage, arguments)
        for index in program.donated:
            self.memory.release(arguments[index])
        # With no executable in the answer, JAX comes back here for the next call too.
        return list(map(self.memory.hold, results)), None, None, []

    def _put(self, tree: Any, placement: Any = None) -> Any:
        def put(array: Any, sharding: Any) -> Any:
            if hasattr(array, "dtype") and self._is_hollow(array):
                return self.memory.hold(Hollow(array.shape, array.dtype, sharding=sharding))
            return self.memory.hold(device_put(array, sharding))

        return jax.tree.map(put, tree, jax.tree.broadcast(placement, tree, is_leaf=lambda node: node is None))

    @contextmanager
    def _stage(self, name: str, **_: Any) -> Iterator[None]:
        self._stages.append(name)
        try:
            yield
        finally:
            self._stages.pop()

    @contextmanager
    def running(self) -> Iterator[None]:
        replaced: list[tuple[Any, str, Callable]] = [
            (pjit, "_pjit_call_impl_python", self._call),
            (jax, "device_put", self._put),
            (jax, "default_backend", lambda: self.target.platform),
            (jax.profiler, "TraceAnnotation", self._stage),
            (jax.nn, "dot_product_attention", cudnn_stand_in),
        ]
        # The engine would remark that it runs on the CPU.
        with _nothing_cached(), redirect_stderr(StringIO()), ExitStack() as patches:
            for owner, name, value in replaced:
                patches.enter_context(patch.object(owner, name, value))
            _patch_everywhere(patches, "free_bytes", lambda *_: self.target.memory - self.memory.in_use)
            _patch_everywhere(patches, "cudnn_is_usable", self.target.cudnn_is_usable)
            yield


def rehearse(subject: Subject, job: Job, target: Target | None = None) -> Rehearsal:
    """What the timed benchmark does with `job`. The subject names the family, type and mesh, and the job the method."""

    def zeros(name: str, shape: tuple[int, ...]) -> np.ndarray:
        return np.broadcast_to(np.zeros((), jax.numpy.dtype(subject.dtype)), shape)

    target = target or Target()
    # Loading is not modelled. It needs no values, and a compiler only to place its results: the CPU's is the quicker.
    loading, rehearsal = Rehearsal(replace(target, platform="tpu"), is_hollow=lambda _: True), Rehearsal(target)
    with loading.running():
        model = ours.load(replace(subject, mesh=subject.mesh or "1x1"), zeros)
    for weight in jax.tree.leaves(model.network):
        rehearsal.memory.hold(weight)
    rehearsal.weight_bytes = rehearsal.memory.in_use
    with rehearsal.running():
        ours.answer(model, job)
    rehearsal.counters = dict(model.last_run)
    return rehearsal
