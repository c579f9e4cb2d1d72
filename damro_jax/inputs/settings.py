"""Every setting, declared once. The commands' options are made from these dataclasses, so nothing here imports JAX."""

import math
import re
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from damro_jax.support.errors import DamroError

DTYPES = ("float32", "bfloat16", "float16")
MAX_BEAMS = 32
MAX_STOP_BYTES = 512


def setting(default: Any, help: str, metavar: str | None = None, **more: Any) -> Any:
    """`more` may hold `choices`, and `sweeps=True` where several values make a grid."""
    return field(default=default, metadata={"help": help, "metavar": metavar, **more})


@dataclass(frozen=True)
class PictureOptions:
    """How a checkpoint's processor prepares its input."""

    tiles: bool = setting(True, "SmolVLM: show the whole picture only, without tiles")
    pad: bool = setting(False, "LLaVA-1.5: pad the picture to a square instead of cropping it")
    max_pixels: int | None = setting(
        None, "Qwen: scale larger pictures down to this area (default: the checkpoint's)", "N"
    )
    released_indexing: bool = setting(False, "InstructBLIP: take the state before each outlier")
    as_released: bool = setting(False, "the prompt ids, outliers and tiles of the DAMRO authors' scripts")


@dataclass(frozen=True)
class DeviceOptions:
    """How the weights are held."""

    dtype: str | None = setting(None, "the type of the weights (default: by device and memory)", choices=DTYPES)
    quantize: str | None = setting(None, "hold the decoder's weights in 8 bits; changes results", choices=("int8",))
    mesh: str | None = setting(None, "how to split the local devices, as in 2x4 (default: by memory)", "DATAxMODEL")


@dataclass(frozen=True)
class MethodOptions:
    """The methods' fields that have options of their own. Each sets that field in every method that has it."""

    alpha: float | None = setting(
        None, "strength of the contrast (default: by method, family and task)", "A", sweeps=True
    )
    beta: float | None = setting(None, "cutoff, as a share of the top probability (default: 0.1)", "B", sweeps=True)
    outliers: int | None = setting(None, "tokens that the negative branch sees (default: by family)", "K", sweeps=True)
    noise_step: int | None = setting(None, "VCD: diffusion step, 0 to 999 (default: 999)", "T")
    forgetting: float | None = setting(None, "M3ID: forgetting rate (default: 0.2 on POPE, else 0.01)", "L")
    threshold: float | None = setting(None, "M3ID: contrast below this top probability (default: 0.9)", "P")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are drawn from any method's scores."""

    greedy: bool = setting(False, "take the likeliest token instead of sampling")
    temperature: float = setting(1.0, "divide the scores by T before sampling", "T")
    top_k: int = setting(0, "sample among the N likeliest tokens; 0 keeps all", "N")
    top_p: float = setting(1.0, "sample among the likeliest tokens that hold P", "P")
    seed: int = setting(42, "of the random draws", "S", sweeps=True)
    max_new_tokens: int = setting(1024, "the most tokens in an answer", "N")
    repetition_penalty: float = setting(
        1.0, "weaken tokens that the prompt or the answer has already, as in transformers", "R"
    )
    beams: int = setting(1, "search with N beams instead of sampling", "N")
    length_penalty: float = setting(1.0, "with --beams: divide a beam's score by its length to this power", "L")
    stop: tuple[str, ...] = setting((), "end the answer before this text; may be given several times", "TEXT")

    def __post_init__(self) -> None:
        if self.greedy not in (True, False):
            raise DamroError(f"greedy must be true or false, not {self.greedy!r}")
        if self.temperature == 0:
            raise DamroError("--temperature must be above 0; use --greedy for the likeliest token")
        require("temperature", self.temperature, 1e-6, 1e6)
        require("top_k", self.top_k, 0, 2**31 - 1, whole=True)
        require("top_p", self.top_p, 1e-6, 1)
        require("seed", self.seed, 0, 2**63 - 1, whole=True)
        require("max_new_tokens", self.max_new_tokens, 1, whole=True)
        require("repetition_penalty", self.repetition_penalty, 1e-3, 1e3)
        require("beams", self.beams, 1, MAX_BEAMS, whole=True)
        require("length_penalty", self.length_penalty, -10, 10)
        if self.beams > 1 and (self.temperature, self.top_k, self.top_p) != (1, 0, 1):
            raise DamroError("--beams searches and draws nothing, so it takes no --temperature, --top-k or --top-p")
        stop = tuple(self.stop) if isinstance(self.stop, list | tuple) else (self.stop,)
        if not all(isinstance(text, str) and text and not re.search("[\ud800-\udfff]", text) for text in stop):
            raise DamroError(f"--stop must be text that is not empty, not {self.stop!r}")
        if len("".join(stop).encode()) > MAX_STOP_BYTES:
            raise DamroError(f"--stop: the texts together are past the limit of {MAX_STOP_BYTES} bytes")
        object.__setattr__(self, "stop", stop)

    @property
    def draws(self) -> bool:
        """Whether the seed decides a token."""
        return not self.greedy and self.beams == 1


def names_of(*kinds: Any) -> tuple[str, ...]:
    return tuple(each.name for kind in kinds for each in fields(kind))


def option_name(name: str) -> str:
    """As a user types it. A field that has no option of its own keeps its name."""
    has_option = name in (*names_of(PictureOptions, MethodOptions, Sampling), "batch_size", "layer")
    return f"--{'no-' * (name == 'tiles')}{name.replace('_', '-')}" if has_option else name


def require(name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    """Refuse a setting outside [low, high]. None passes: it stands for a default."""
    kind: Any = Integral if whole else Real
    if value is not None and not (isinstance(value, kind) and low <= value <= high and math.isfinite(value)):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise DamroError(f"{option_name(name)} must be a {'whole ' * whole}number {bounds}, not {value!r}")
