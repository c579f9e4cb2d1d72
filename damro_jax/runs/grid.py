"""The ways to decode that one run compares: each method at each point of the grid, and the controls."""

import math
import re
from collections.abc import Sequence
from dataclasses import fields
from itertools import product
from numbers import Real
from typing import Any, NamedTuple

import jax
import numpy as np

from damro_jax.checkpoint.digests import array_digest
from damro_jax.inputs.settings import MethodOptions, Sampling, names_of, option_name
from damro_jax.methods import Decoding, Method, Setup, View, make_decoding
from damro_jax.methods.assignments import assign
from damro_jax.methods.branches import blaming, views_in
from damro_jax.methods.catalog import find_method, refuse_unused, settings_of
from damro_jax.methods.identity import value_key
from damro_jax.runs.variants import BASELINE, CONTROLS, GREEDY
from damro_jax.support.errors import DamroError
from damro_jax.support.files import digest

SWEEPABLE = tuple(
    each.name for kind in (MethodOptions, Sampling) for each in fields(kind) if each.metadata.get("sweeps")
)
MAX_VARIANTS = 512

Methods = str | Method | Sequence[str | Method]
Axes = dict[str, list[Any]]
"""The values that each setting takes."""


class Variant(NamedTuple):
    method: str
    """Its method's name, or "greedy" for that control."""
    swept: dict[str, Any]
    """Its place in the grid: numbers, and short labels for values of other kinds."""
    decoding: Decoding

    @property
    def name(self) -> str:
        places = (f"{key}={str(value).removesuffix('.0')}" for key, value in self.swept.items())
        return "_".join([self.method, *places])

    def settings(self) -> dict[str, Any]:
        """As JSON values."""
        method = self.decoding.method
        own = {name: _plain(getattr(method, name)) for name in names_of(method)}
        sampling = {name: _plain(getattr(self.decoding, name)) for name in names_of(Sampling)}
        return {"method": method.name} | own | sampling | {"stop": list(self.decoding.stop)}


def make_variants(
    methods: Methods, settings: dict[str, Any], setup: Setup, *, controls: bool, expected_only: bool
) -> list[Variant]:
    """`settings` are those of `make_decoding`, where a list of numbers makes a grid, and `set`."""
    settings = {key: value for key, value in settings.items() if value is not None}
    named = _by_name(methods, controls, bool(settings.get("greedy")))
    assigned = assign(settings.pop("set", None), named)
    shared = {key: _axis(key, value, list(named.values())) for key, value in settings.items()}
    variants: list[Variant] = []
    for name, method in named.items():
        own = assigned[name]
        if controls and name in CONTROLS[1:]:
            own = {key: values for key, values in assigned.get("damro", {}).items() if key in settings_of(method)} | own
        axes = {
            key: values for key, values in (shared | own).items() if key in settings_of(method) | settings_of(Sampling)
        }
        axes |= {"greedy": [True]} if name == GREEDY else {}
        axes |= {"max_new_tokens": [1]} if expected_only else {}
        variants += _points(name, method, axes, setup, expected_only, MAX_VARIANTS - len(variants))
    for key in (key for key, values in shared.items() if len(values) > 1):
        if not any(key in variant.swept for variant in variants):
            raise DamroError(
                f"{option_name(key)} has several values, but changes nothing for these methods and settings"
            )
    refuse_unused(list(named.values()), settings)
    if expected_only and any(variant.decoding.beams > 1 for variant in variants):
        raise DamroError("--expected-only scores sampling, and so takes no --beams")
    return variants


def _points(name: str, method: Method, axes: Axes, setup: Setup, expected_only: bool, most: int) -> list[Variant]:
    labelled = {key: {_label(value): value for value in values} for key, values in axes.items()}
    fixed = {key: values[0] for key, values in axes.items()}
    # The options' own axes come first and the seed last, so that a point's name does not depend on how it was typed.
    order = [*(key for key in SWEEPABLE if key != "seed"), *sorted(axes.keys() - set(SWEEPABLE)), "seed"]
    swept = [key for key in order if len(labelled.get(key, ())) > 1]
    if math.prod(len(labelled[key]) for key in swept if key != "seed") > most:
        raise _too_many()
    variants: dict[str, Variant] = {}
    for labels in product(*(labelled[key] for key in swept)):
        place = dict(zip(swept, labels, strict=True))
        values = {key: labelled[key][label] for key, label in place.items()}
        decoding = make_decoding(method, **fixed | values).with_defaults(setup)
        if not seed_matters(decoding, expected_only):
            place.pop("seed", None)
        variant = Variant(name, place, decoding)
        variants.setdefault(variant.name, variant)
        if len(variants) > most:
            raise _too_many()
    return list(variants.values())


def _too_many() -> DamroError:
    return DamroError(f"the grid has more than {MAX_VARIANTS} points over all methods; split it into several runs")


def _by_name(methods: Methods, controls: bool, greedy: bool) -> dict[str, Method]:
    named: dict[str, Method] = {}
    for method in map(find_method, methods if isinstance(methods, list | tuple) else [methods]):
        if not re.fullmatch(r"[A-Za-z0-9][\w.+-]{0,63}", method.name) or method.name == GREEDY:
            raise DamroError(f"{method.name!r} cannot name a method's folder; use letters, digits and hyphens")
        if value_key(named.setdefault(method.name, method)) != value_key(method):
            raise DamroError(f"two methods are named {method.name!r}; sweep with --set, or give one another `name`")
    if not named:
        raise DamroError("give at least one method")
    if not controls:
        return named
    baseline = find_method(BASELINE)
    added = {} if greedy else {GREEDY: baseline}
    for control in map(find_method, CONTROLS[1:]):
        # A Damro object carries its own settings, which its controls must share.
        shared = {key: getattr(named["damro"], key) for key in settings_of(control)} if "damro" in named else {}
        added[control.name] = control.with_fields(**shared)
    return {BASELINE: baseline} | named | {name: method for name, method in added.items() if name not in named}


def seed_matters(decoding: Decoding, expected_only: bool) -> bool:
    with blaming(decoding.method):
        views: list[View] = list(views_in(decoding.method))
    return (decoding.draws and not expected_only) or any(view.seeded for view in views)


def _axis(key: str, given: Any, methods: list[Method]) -> list[Any]:
    """A list makes a grid where the setting is a number, and is one value elsewhere."""
    present = [getattr(each, key) for each in (*methods, Sampling()) if key in settings_of(each)]
    is_number = all(value is None or isinstance(value, Real) for value in present)
    if not (np.ndim(given) if key in SWEEPABLE else is_number and isinstance(given, list | range)):
        return [given]
    if not (values := list(map(_plain, given))):
        raise DamroError(f"{option_name(key)} needs at least one value")
    return values


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray | jax.Array):
        return f"{value.dtype}{list(value.shape)} {array_digest(value)}"
    return value if isinstance(value, str | int | float | None) else re.sub(r" at 0x\w+", "", repr(value))


def _label(value: Any) -> Any:
    """Fit for a folder's name."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return _plain(value)
    text = "+".join(map(str, value)) if isinstance(value, tuple) else str(_plain(value))
    text = text.lower() if isinstance(value, bool) else text
    return text if re.fullmatch(r"[A-Za-z0-9.+-]{1,40}", text) else digest(text)[:8]
