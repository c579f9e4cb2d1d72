"""What a method is, and the settings of one way to decode."""

import copy
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any, ClassVar, Self

import jax
from jaxtyping import Array, Float

from damro_jax.inputs.settings import Sampling
from damro_jax.methods.views import View, WholeImage

Logits = Float[Array, " vocabulary"]


@dataclass(frozen=True)
class _Structure:
    """All of a method but its numeric fields."""

    numeric: tuple[str, ...]
    fixed: tuple[tuple[str, Any], ...]
    template: "Method" = field(compare=False)


def _comparable(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value


def _flatten(method: "Method") -> tuple[list[Any], _Structure]:
    values = {each.name: getattr(method, each.name) for each in fields(method)}
    numbers = {name: value for name, value in values.items() if isinstance(value, Real) and not isinstance(value, bool)}
    fixed = tuple((name, _comparable(value)) for name, value in (vars(method) | values).items() if name not in numbers)
    return list(numbers.values()), _Structure(tuple(numbers), fixed, method)


def _unflatten(structure: _Structure, numbers: Any) -> "Method":
    return _copy_with(structure.template, dict(zip(structure.numeric, numbers, strict=True)))


def _copy_with(method: Any, changes: dict[str, Any]) -> Any:
    """Not through `__init__`, which may take other arguments than the fields, and cannot check traced values."""
    changed = copy.copy(method)
    for name, value in changes.items():
        object.__setattr__(changed, name, value)
    return changed


@dataclass(frozen=True)
class Method:
    """Subclass as a frozen dataclass. Inside `combine`, numeric fields are arrays, so new values compile nothing."""

    name: ClassVar[str] = "custom"

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, _flatten, _unflatten)

    def __post_init__(self) -> None:
        """Check the fields."""

    def full(self) -> View:
        """What the full branch sees."""
        return WholeImage()

    def negative(self) -> View | None:
        """What the negative branch sees; None where there is none."""
        return None

    def combine(self, full: Logits, negative: Logits, step: Array) -> Logits:
        """The scores to sample from, in float32. `step` is 1 at the first new token."""
        return full

    def with_fields(self, **changes: Any) -> Self:
        if not changes:
            return self
        changed = _copy_with(self, changes)
        changed.__post_init__()
        return changed

    def with_defaults(self, defaults: dict[str, Any]) -> Self:
        """Fill the fields that are None."""
        unset = [each.name for each in fields(self) if getattr(self, each.name) is None]
        return self.with_fields(**{name: defaults[name] for name in unset if name in defaults})


jax.tree_util.register_pytree_node(Method, _flatten, _unflatten)


@dataclass(frozen=True)
class Decoding(Sampling):
    """A method, and how tokens are drawn from its scores."""

    method: Method

    def with_defaults(self, defaults: dict[str, Any]) -> Self:
        return replace(self, method=self.method.with_defaults(defaults))
