"""Decoding methods: what the negative branch sees, and how the two branches' logits combine."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from damro_jax.methods.base import Decoding, Method
from damro_jax.methods.builtin import Contrastive, CutoffOnly, Damro, M3id, Original, OutliersOnly, RandomTokens, Vcd
from damro_jax.methods.views import Edited, NoImage, Noised, Outliers, RandomPick, View, WholeImage
from damro_jax.support.errors import DamroError
from damro_jax.support.progress import remark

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
    "only_decoding",
    "refuse_unused",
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
    if not isinstance(method, Method):
        raise DamroError(f"a method must be a name or an instance of a Method subclass, not {method!r}")
    known = settings_of(Decoding).union(*map(settings_of, (method, *METHODS.values())))
    if unknown := sorted(set(settings) - known):
        raise DamroError(f"unknown setting {unknown[0]!r}; choose from {', '.join(sorted(known))}")

    def for_fields_of(kind: Any) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if name in settings_of(kind) and value is not None}

    return Decoding(method.with_fields(**for_fields_of(method)), **for_fields_of(Decoding))


def refuse_unused(methods: Sequence[Method], settings: dict[str, Any]) -> None:
    """A setting that none of the methods has would be dropped in silence."""
    used = settings_of(Decoding).union(*map(settings_of, methods))
    if unused := [
        f"--{name.replace('_', '-')}" for name, value in settings.items() if value is not None and name not in used
    ]:
        names = " or ".join(dict.fromkeys(method.name for method in methods))
        message = f"{names} has no setting {', '.join(unused)}"
        # Scripts run the baseline with the command line of the method that they hold against it.
        if names == Original.name:
            remark(message)
            return
        offered = sorted(f"--{name.replace('_', '-')}" for method in methods for name in settings_of(method))
        raise DamroError(f"{message}; its settings are {', '.join(dict.fromkeys(offered)) or 'none'}")


def only_decoding(method: str | Method, settings: dict[str, Any]) -> Decoding:
    """For a call with one method, which every setting must then apply to."""
    decoding = make_decoding(method, **settings)
    refuse_unused([decoding.method], settings)
    return decoding
