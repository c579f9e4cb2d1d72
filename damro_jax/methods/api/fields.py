"""Methods and views as pytrees. Their numbers and arrays are the leaves, so a new value compiles nothing."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, Self

import jax
import numpy as np


def static(default: Any) -> Any:
    """A field whose number stays a Python number while JAX traces, as a size must. A new value compiles again."""
    return field(default=default, metadata={"static": True})


@dataclass(frozen=True)
class Structure:
    """All of an object but its leaves."""

    leaf_names: tuple[str, ...]
    others: tuple[tuple[str, Any], ...]
    template: "Fields" = field(compare=False)


def _is_leaf(value: Any) -> bool:
    return isinstance(value, Real | np.ndarray | jax.Array) and not isinstance(value, bool)


def _comparable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value


@dataclass(frozen=True)
class Fields:
    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, Fields._flatten, Fields._unflatten)

    def __post_init__(self) -> None:
        """Check the fields."""

    def _flatten(self) -> tuple[list[Any], Structure]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        dynamic = (each.name for each in fields(self) if not each.metadata.get("static"))
        leaves = {name: values[name] for name in dynamic if _is_leaf(values[name])}
        others = ((name, _comparable(value)) for name, value in (vars(self) | values).items() if name not in leaves)
        return list(leaves.values()), Structure(tuple(leaves), tuple(others), self)

    @staticmethod
    def _unflatten(structure: Structure, leaves: Any) -> Any:
        return structure.template._copy_with(dict(zip(structure.leaf_names, leaves, strict=True)))

    def _copy_with(self, changes: dict[str, Any]) -> Self:
        """Not through `__init__`, which may take other arguments than the fields, and cannot check traced values."""
        changed = copy.copy(self)
        for name, value in changes.items():
            object.__setattr__(changed, name, value)
        return changed

    def with_fields(self, **changes: Any) -> Self:
        """A copy with some fields changed, and checked."""
        if not changes:
            return self
        changed = self._copy_with(changes)
        changed.__post_init__()
        return changed


def leaf_arrays(thing: Fields) -> list[np.ndarray]:
    """Its leaves as the device gets them: numbers as float32, and arrays in their own kind of type."""

    def as_array(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf, np.float32 if isinstance(leaf, Real) else None)
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

    return list(map(as_array, jax.tree.leaves(thing)))


def with_leaves(thing: Fields, leaves: Sequence[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(thing), leaves)
