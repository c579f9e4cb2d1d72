"""Decoding methods: what the negative branch sees, and how the two branches' logits combine."""

from dataclasses import fields, replace
from typing import Any

from damro_jax.errors import DamroError
from damro_jax.methods.base import Decoding, Method
from damro_jax.methods.builtin import Contrastive, CutoffOnly, Damro, M3id, Original, OutliersOnly, RandomTokens, Vcd
from damro_jax.methods.views import Edited, NoImage, Noised, Outliers, RandomPick, View, WholeImage

__all__ = [
    "METHODS",
    "Contrastive",
    "CutoffOnly",
    "Damro",
    "Decoding",
    "Edited",
    "M3id",
    "Method",
    "NoImage",
    "Noised",
    "Original",
    "Outliers",
    "OutliersOnly",
    "RandomPick",
    "RandomTokens",
    "Vcd",
    "View",
    "WholeImage",
    "make_decoding",
    "settings_of",
]

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Damro, Original, Vcd, M3id, OutliersOnly, CutoffOnly, RandomTokens)
}


def settings_of(kind: Any) -> set[str]:
    return {field.name for field in fields(kind)}


def make_decoding(method: str | Method = "damro", **settings: Any) -> Decoding:
    """Split flat settings between a method and its sampling.

    Another method's settings are passed over, so that one set serves a comparison; unknown names are refused.
    """
    if isinstance(method, str):
        if method.lower() not in METHODS:
            raise DamroError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
        method = METHODS[method.lower()]()
    known = settings_of(Decoding).union(*map(settings_of, (method, *METHODS.values())))
    if unknown := sorted(set(settings) - known):
        raise DamroError(f"unknown setting {unknown[0]!r}; choose from {', '.join(sorted(known))}")

    def for_fields_of(kind: Any) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if name in settings_of(kind) and value is not None}

    return Decoding(replace(method, **for_fields_of(method)), **for_fields_of(Decoding))
