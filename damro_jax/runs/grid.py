"""The ways to decode that one run compares: each method at each point of the grid, and the controls."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np

from damro_jax.methods import Decoding, Method, make_decoding, refuse_unused, settings_of
from damro_jax.support.errors import DamroError

SWEEPABLE = ("alpha", "beta", "outliers", "seed")
BASELINE = "original"
GREEDY = "greedy"
CONTROLS = (GREEDY, "cutoff-only", "random-tokens")
MAX_VARIANTS = 512

Methods = str | Method | Sequence[str | Method]


class Variant(NamedTuple):
    method: str
    """Its method's name, or "greedy" for that control."""
    swept: dict[str, Any]
    """Its place in the grid."""
    decoding: Decoding

    @property
    def name(self) -> str:
        return "_".join([self.method, *(f"{key}={_shortest(value)}" for key, value in self.swept.items())])

    def settings(self) -> dict[str, Any]:
        """As JSON values."""
        sampling = asdict(self.decoding)
        flat = {"method": self.decoding.method.name} | sampling.pop("method") | sampling
        return {key: _plain(value) for key, value in flat.items()}

    def goes_with(self, other: "Variant") -> bool:
        """Whether both stand at the same point of the grid, as far as they share its axes."""
        return all(other.swept.get(key, value) == value for key, value in self.swept.items())


def make_variants(
    methods: Methods, settings: dict[str, Any], defaults: dict[str, Any], *, controls: bool, expected_only: bool
) -> list[Variant]:
    """`settings` are those of `make_decoding`; the sweepable ones may be lists."""
    axes = {key: _values(key, settings[key]) for key in SWEEPABLE if settings.get(key) is not None}
    fixed = (
        settings | {key: values[0] for key, values in axes.items()} | ({"max_new_tokens": 1} if expected_only else {})
    )
    grid = {key: values for key, values in axes.items() if len(values) > 1}
    variants: list[Variant] = []
    for name, method in _by_name(methods, controls, bool(settings.get("greedy"))).items():
        own = fixed | ({"greedy": True} if name == GREEDY else {})
        first = make_decoding(method, **own).with_defaults(defaults)
        keys = [
            key for key in grid if key in settings_of(first.method) or (key == "seed" and _draws(first, expected_only))
        ]
        if len(variants) + math.prod(len(grid[key]) for key in keys) > MAX_VARIANTS:
            raise DamroError(
                f"the grid has more than {MAX_VARIANTS} points over all methods; split it into several runs"
            )
        for point in product(*(grid[key] for key in keys)):
            swept = dict(zip(keys, point, strict=True))
            variants.append(Variant(name, swept, make_decoding(method, **own | swept).with_defaults(defaults)))
    for key in grid:
        if not any(key in variant.swept for variant in variants):
            raise DamroError(f"--{key} has several values, but changes nothing for these methods and settings")
    refuse_unused([variant.decoding.method for variant in variants], settings)
    return variants


def _by_name(methods: Methods, controls: bool, greedy: bool) -> dict[str, str | Method]:
    named: dict[str, str | Method] = {}
    for given in [methods] if isinstance(methods, str | Method) else methods:
        method = make_decoding(given).method
        if not re.fullmatch(r"[A-Za-z0-9][\w.+-]{0,63}", method.name) or method.name == GREEDY:
            raise DamroError(f"{method.name!r} cannot name a method's folder; use letters, digits and hyphens")
        if jax.tree.flatten(named.setdefault(method.name, method)) != jax.tree.flatten(method):
            raise DamroError(f"two methods are named {method.name!r}; sweep the setting, or give one another `name`")
    if not named:
        raise DamroError("give at least one method")
    if not controls:
        return named
    added: dict[str, str | Method] = {} if greedy else {GREEDY: BASELINE}
    added |= {name: name for name in CONTROLS[1:]}
    if damro := named.get("damro"):
        # A Damro object carries its own settings, which its controls must share.
        for name in CONTROLS[1:]:
            control = make_decoding(name).method
            added[name] = control.with_fields(**{key: getattr(damro, key) for key in settings_of(control)})
    return {BASELINE: BASELINE} | named | {name: method for name, method in added.items() if name not in named}


def _draws(decoding: Decoding, expected_only: bool) -> bool:
    """Whether the seed matters."""
    views = decoding.method.full(), decoding.method.negative()
    return not (decoding.greedy or expected_only) or any(view and view.seeded for view in views)


def _values(key: str, given: Any) -> list[Any]:
    values = list(dict.fromkeys(map(_plain, given if np.ndim(given) else [given])))
    if not values:
        raise DamroError(f"--{key} needs at least one value")
    return values


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return value if isinstance(value, str | int | float | None) else re.sub(r" at 0x\w+", "", repr(value))


def _shortest(number: float) -> str:
    return repr(number).removesuffix(".0")
