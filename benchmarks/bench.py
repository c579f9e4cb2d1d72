"""One benchmark run: its options, its device, and sizes that suit that device."""

from argparse import Namespace
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.inputs import Job
from benchmarks.isolation import isolated
from benchmarks.report import Figure
from benchmarks.subjects import FULL_SIZE, SMOLVLM, VICUNA_7B, Subject, random_subject
from benchmarks.timing import Timing
from damro_jax.support.errors import DamroError


@dataclass(frozen=True)
class Targets:
    """The least speed-up over each baseline that has one."""

    cpu: dict[str, float] = field(default_factory=dict)
    gpu: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Bench:
    options: Namespace
    ceilings: dict[str, Any]
    scratch: Path
    workload: str
    python: str
    """The interpreter that runs damro-jax."""
    timed_baselines: dict[str, list[Timing]]
    """Those of this workload so far. They serve for every interpreter."""

    @property
    def repeats(self) -> int:
        return self.size("repeats", cpu=1, accelerator=3)

    @property
    def on_cpu(self) -> bool:
        return self.ceilings["platform"] == "cpu"

    @property
    def baseline_names(self) -> list[str]:
        """PyTorch cannot use a TPU, and its CPU would be no fair match for one."""
        default = ["released", "tuned", "cached"] if self.ceilings["platform"] == "gpu" else ["none"]
        return self.size("baselines", cpu=["released", "best"], accelerator=default)

    def size(self, option: str, *, cpu: Any, accelerator: Any) -> Any:
        """The option's value, or this workload's default for the device."""
        return getattr(self.options, option) or (cpu if self.on_cpu else accelerator)

    def on_h100(self, target: float | None) -> float | None:
        """Targets in seconds hold only for the full size on one H100."""
        resized = any(getattr(self.options, name) for name in ("layers", "images", "tokens", "dtype"))
        return target if "H100" in self.ceilings["device"] and self.ceilings["devices"] == 1 and not resized else None

    def subject(self, family: str) -> Subject:
        half = "float16" if self.ceilings["platform"] == "gpu" else "bfloat16"
        if family == "smolvlm":
            dtype = self.size("dtype", cpu="float32", accelerator="bfloat16")
            return Subject(family, SMOLVLM, FULL_SIZE[family], dtype, random=False)
        layers = self.size("layers", cpu=4, accelerator=VICUNA_7B.layers)
        return random_subject(family, layers, self.options.dtype or half, self.scratch / family)

    def call(self, function: str, *args: Any) -> Any:
        """A function of this package that times damro-jax."""
        return isolated(f"benchmarks.{function}", *args, python=self.python)

    def in_pytorch(self, function: str, *args: Any) -> list[Timing]:
        if self.baseline_names == ["none"]:
            return []
        if not (find_spec("torch") and find_spec("transformers")):
            raise DamroError('the baselines need PyTorch: pip install ".[torch]", or pass --baselines none')
        if function not in self.timed_baselines:
            device = "cuda" if self.ceilings["platform"] == "gpu" else "cpu"
            self.timed_baselines[function] = isolated(f"benchmarks.baselines:{function}", *args, self.repeats, device)
        return self.timed_baselines[function]

    def ours(self, subject: Subject, *jobs: Job) -> list[Timing]:
        trace = self.options.trace and self.options.trace / self.workload
        return self.call("ours:time_jobs", subject, list(jobs), self.repeats, trace)

    def baselines(self, subject: Subject, job: Job, samples: dict[str, int]) -> list[Timing]:
        best = "cached" if "cached" in samples else "tuned"
        names = [best if name == "best" else name for name in self.baseline_names]
        chosen = {name: self.options.sample or count for name, count in samples.items() if name in names}
        return self.in_pytorch("time_baselines", subject, job, chosen) if chosen else []

    def speedups(self, ours: Timing, baselines: list[Timing], targets: Targets) -> list[Figure]:
        """The best baseline comes first."""
        least = targets.cpu if self.on_cpu else targets.gpu
        return [
            Figure(f"against {each.name}", each.warm / ours.warm, "x", least.get(each.name))
            for each in sorted(baselines, key=lambda each: each.warm)
        ]

    def efficiency(self, subject: Subject, ours: Timing, padding: float | None = None) -> list[Figure]:
        count = ours.counters
        rate = subject.flops(count["pixels"], count["prefill_tokens"], count["decode_tokens"]) / ours.warm
        real, slots = (count[f"prefill_{kind}"] + count[f"decode_{kind}"] for kind in ("tokens", "slots"))
        return [
            Figure("useful arithmetic", rate / 1e12, "TFLOP/s"),
            Figure(
                "  of the ceiling", 100 * rate / self.ceilings["flops"][subject.dtype] / self.ceilings["devices"], "%"
            ),
            Figure("padding", 100 * (1 - real / slots), "% of tokens", at_most=padding),
            Figure("compiled when warm", count["warm_compiles"], "programs", at_most=0),
        ]
