"""What a method or a view computes, as a key. Equal keys may share programs, work and stored answers.

A user's code is traced rather than read, so that class variables, globals and helper functions all count, and comments
do not.
"""

import hashlib
import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from damro_jax.methods.base import Method
from damro_jax.methods.views import Edited, Outliers, View
from damro_jax.support.errors import DamroError

T = TypeVar("T")
PACKAGE = "damro_jax."


@dataclass(frozen=True)
class Keyed(Generic[T]):
    """An object as a static argument of a compiled program: JAX goes by the key, never by the object's own `==`."""

    value: T = field(compare=False)
    key: Hashable


@dataclass(frozen=True)
class Shapes:
    """Of the arrays that a model hands to a method."""

    vocabulary: int
    tile_side: int
    ranked_tokens: int


def _functions(thing: object) -> list[Any]:
    classes = (kind for kind in type(thing).__mro__ if kind is not object)
    return [member for kind in classes for member in vars(kind).values() if inspect.isfunction(member)]


def is_built_in(thing: object) -> bool:
    """Whether its class is ours, and nobody has replaced one of its functions."""
    homes = [type(thing).__module__, *(each.__module__ for each in _functions(thing) if each.__name__[0] != "_")]
    return all(str(home).startswith(PACKAGE) for home in homes)


def source_text(thing: object) -> str | None:
    """Of the user's own functions on its class; None where Python has not kept it."""
    own = [each for each in _functions(thing) if each.__name__[0:2] != "__" and not each.__module__.startswith(PACKAGE)]
    try:
        return "".join(map(inspect.getsource, own))
    except OSError:
        return None


def traced_digest(label: str, function: Callable[..., Any], expected: tuple[int, ...], *arguments: Any) -> str:
    """Of the program that `function` traces to. It must return one array of the `expected` shape."""
    try:
        # A new lambda, or JAX would give back its trace of the function as it once was.
        traced = jax.jit(lambda *values: function(*values)).trace(*arguments)
        lowered = traced.lower(lowering_platforms=("cpu",))
    except Exception as error:
        reason = (str(error).strip() or "no message").splitlines()[0]
        raise DamroError(f"{label} failed as JAX traced it: {type(error).__name__}: {reason}") from error
    if (shape := getattr(lowered.out_info, "shape", None)) != expected:
        returned = type(lowered.out_info).__name__ if shape is None else f"shape {shape}"
        raise DamroError(f"{label} must return one array of shape {expected}, not {returned}")
    constants = (each for each in traced.jaxpr.consts if not jnp.issubdtype(each.dtype, jax.dtypes.prng_key))
    return hashlib.sha256(
        b"".join([lowered.as_text().encode(), *(np.asarray(x).tobytes() for x in constants)])
    ).hexdigest()


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def rule_key(method: Method, shapes: Shapes) -> Hashable:
    """Equal for methods whose `combine` differs in numeric fields at most."""
    numbers, structure = jax.tree.flatten(method)
    if is_built_in(method):
        return structure

    def combine(numbers: list[Any], *arguments: Any) -> Any:
        return jax.tree.unflatten(structure, numbers).combine(*arguments)

    logits = _floats(shapes.vocabulary)
    arguments = [_floats() for _ in numbers], logits, logits, _floats()
    return traced_digest(f"method {method.name}: combine", combine, logits.shape, *arguments)


def view_key(view: View, shapes: Shapes) -> Hashable:
    """Equal for views that draw on the same features. The best k tokens are drawn from one ranking for every k."""
    name, key = type(view).__name__, jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
    if isinstance(view, Outliers):
        scores = _floats(shapes.ranked_tokens)
        return name if is_built_in(view) else traced_digest(f"{name}.rank", view.rank, scores.shape, scores, key)
    if isinstance(view, Edited) and not is_built_in(view):
        pixels = _floats(shapes.tile_side, shapes.tile_side, 3)
        return traced_digest(f"{name}.edit", view.edit, pixels.shape, pixels, key)
    return repr(view)
