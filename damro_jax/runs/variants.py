"""A run's variants as its run.json records them, and their rows: seeds are repeats of one row. This needs no JAX."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from damro_jax.inputs.settings import Sampling, names_of

BASELINE = "original"
GREEDY = "greedy"
CONTROLS = (GREEDY, "cutoff-only", "random-tokens")


class StoredVariant(NamedTuple):
    name: str
    method: str
    """Its method's name, or "greedy" for that control."""
    settings: dict[str, Any]

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def row(self) -> Hashable:
        """Equal for variants that differ in their seed at most."""
        given = {key: value for key, value in self.settings.items() if key != "seed" and value is not None}
        return self.method, frozenset((key, repr(x) if isinstance(x, list | dict) else x) for key, x in given.items())

    def other_sampling(self, other: "StoredVariant") -> list[str]:
        """The settings in which the two draw their tokens differently, so that they make no fair pair."""
        free = ("seed", "greedy") if GREEDY in (self.method, other.method) else ("seed",)
        return [
            key for key in names_of(Sampling) if key not in free and self.settings.get(key) != other.settings.get(key)
        ]


def stored_variants(methods: Mapping[str, dict[str, Any]]) -> list[StoredVariant]:
    """From `settings.methods` of a run.json."""
    return [
        StoredVariant(
            name, GREEDY if name.partition("_")[0] == GREEDY and own["method"] == BASELINE else own["method"], own
        )
        for name, own in methods.items()
    ]


def axes_of(variants: Iterable[StoredVariant]) -> dict[str, list[str]]:
    """For each method, the settings that take several values. The seed is not among them."""
    by_method = defaultdict(list)
    for variant in variants:
        by_method[variant.method].append(variant.settings)
    axes = {}
    for method, points in by_method.items():
        keys = dict.fromkeys(key for point in points for key in point if key != "seed")
        axes[method] = [key for key in keys if any(point.get(key) != points[0].get(key) for point in points)]
    return axes


def fold(variants: Sequence[StoredVariant]) -> dict[str, list[StoredVariant]]:
    """Each row's name, and a variant for each of its seeds. A name tells only what sets the row apart."""
    rows: dict[Hashable, dict[int, StoredVariant]] = defaultdict(dict)
    for variant in variants:
        rows[variant.row].setdefault(variant.seed, variant)
    axes, named = axes_of(variants), {}
    for seeds in rows.values():
        repeats = list(seeds.values())
        _, method, settings = repeats[0]
        named["_".join([method, *(f"{key}={shortest(settings.get(key))}" for key in axes[method])])] = repeats
    return named


def shortest(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")
