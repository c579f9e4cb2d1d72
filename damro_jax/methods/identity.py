"""What a method or a view computes, as a key. Equal keys may share programs, work and stored answers.

A user's code is traced rather than read, so that class variables, globals and helper functions all count, and comments
do not. Tracing it here also finds its mistakes before any weights are loaded.
"""

import hashlib
import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from damro_jax.methods.api import Edited, Method, Outliers, Seen, Site, Tokens, View
from damro_jax.methods.api.fields import Fields, leaf_arrays, with_leaves
from damro_jax.methods.api.views import hooks_of
from damro_jax.support.errors import DamroError

PACKAGE = "damro_jax."
# Stands for the lengths that vary from run to run. It is a prime that no model has as a width.
SOME_LENGTH = 1031


@dataclass(frozen=True)
class Keyed[T]:
    """An object as a static argument of a compiled program: JAX goes by the key, never by the object's own `==`."""

    value: T = field(compare=False)
    key: Hashable


@dataclass(frozen=True)
class Shapes:
    """Of the arrays that a model hands to a method."""

    vocabulary: int
    width: int
    layers: int
    heads: int
    tile_side: int
    ranked_tokens: int
    image_tokens: int


def _functions(thing: object) -> list[Any]:
    members = (member for kind in type(thing).__mro__ for name, member in vars(kind).items() if name[:2] != "__")
    return list(filter(inspect.isfunction, members))


def is_built_in(thing: object) -> bool:
    """Whether its class is ours, and nobody has replaced one of its functions."""
    homes = [type(thing).__module__, *(function.__module__ for function in _functions(thing))]
    return all(str(home).startswith(PACKAGE) for home in homes)


def source_text(thing: object) -> str | None:
    """Of the user's own functions on its class; None where Python has not kept it."""
    own = [function for function in _functions(thing) if not str(function.__module__).startswith(PACKAGE)]
    try:
        return "".join(map(inspect.getsource, own))
    except OSError:
        return None


def takes_tokens(method: Method) -> bool:
    return "tokens" in inspect.signature(method.combine).parameters


def leaves_digest(thing: Fields) -> str:
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaf_arrays(thing))).hexdigest()


def structure_key(thing: Fields) -> Hashable:
    """Equal for objects of one class that differ in the values of their numbers and arrays at most."""
    return jax.tree.structure(thing), tuple((leaf.shape, leaf.dtype) for leaf in leaf_arrays(thing))


def value_key(thing: Fields) -> Hashable:
    return structure_key(thing), leaves_digest(thing)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _trace(label: str, function: Callable[..., Any], *arguments: Any) -> tuple[str, jax.ShapeDtypeStruct]:
    """A digest of the program that `function` traces to, and the array that it returns."""
    try:
        # A new lambda, or JAX would give back its trace of the function as it once was.
        traced = jax.jit(lambda *values: function(*values)).trace(*arguments)
        lowered = traced.lower(lowering_platforms=("cpu",))
    except Exception as error:
        reason = (str(error).strip() or "no message").splitlines()[0]
        concrete = isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.TracerIntegerConversionError)
        advice = " Branch with jnp.where, and declare a size with static()." if concrete else ""
        raise DamroError(f"{label} failed as JAX traced it: {type(error).__name__}: {reason}{advice}") from error
    result = lowered.out_info
    if not hasattr(result, "shape"):
        raise DamroError(f"{label} must return one array, not {type(result).__name__}")
    constants = [
        np.asarray(x).tobytes() for x in traced.jaxpr.consts if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    ]
    digest = hashlib.sha256(b"".join([lowered.as_text().encode(), *constants])).hexdigest()
    return digest, jax.ShapeDtypeStruct(result.shape, result.dtype)


def _trace_to(shape: tuple[int, ...], label: str, function: Callable[..., Any], *arguments: Any) -> str:
    digest, result = _trace(label, function, *arguments)
    if result.shape != shape:
        raise DamroError(f"{label} must return one array of shape {shape}, not shape {result.shape}")
    return digest


def _call_with_leaves(thing: Fields, name: str, leaves: list[Any], *arguments: Any) -> Any:
    return getattr(with_leaves(thing, leaves), name)(*arguments)


def combine_key(method: Method, stacked_negatives: int | None, shapes: Shapes) -> Hashable:
    """Equal for methods whose `combine` differs in the values of its numbers and arrays at most."""
    if is_built_in(method):
        return structure_key(method)

    def combine(leaves: list[Any], full: Any, negative: Any, step: Any, tokens: Tokens) -> Any:
        return with_leaves(method, leaves).combine(
            full, negative, step, **{"tokens": tokens} if takes_tokens(method) else {}
        )

    full = _floats(shapes.vocabulary)
    negative = full if stacked_negatives is None else _floats(stacked_negatives, shapes.vocabulary)
    tokens: Any = Tokens(_ints(SOME_LENGTH), _ints(SOME_LENGTH))  # type: ignore[arg-type]
    digest = _trace_to(full.shape, "combine", combine, leaf_arrays(method), full, negative, _floats(), tokens)
    return digest, tuple((leaf.shape, leaf.dtype.name) for leaf in leaf_arrays(method))


def features_key(view: View, shapes: Shapes) -> Hashable:
    """Equal for views that draw on the same features. The best k tokens are drawn from one ranking for every k."""
    name, key = type(view).__name__, jax.ShapeDtypeStruct((2,), jnp.uint32)

    def with_key(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda values, data: function(values, jax.random.wrap_key_data(data, impl="threefry2x32"))

    if isinstance(view, Outliers):
        scores = _floats(shapes.ranked_tokens)
        if str(type(view).rank.__module__).startswith(PACKAGE):
            return type(view).rank.__qualname__
        return _trace_to(scores.shape, f"{name}.rank", with_key(view.rank), scores, key)
    if not isinstance(view, Edited):
        return "whole"
    pixels = _floats(shapes.tile_side, shapes.tile_side, 3)
    return (
        repr(view) if is_built_in(view) else _trace_to(pixels.shape, f"{name}.edit", with_key(view.edit), pixels, key)
    )


def hooks_key(view: View, shapes: Shapes) -> Hashable:
    """Equal for views whose edits inside the decoder differ in the values of their numbers and arrays at most."""
    if is_built_in(view):
        return structure_key(view)
    name, leaves, digests, prepared = type(view).__name__, leaf_arrays(view), [], None
    if reads := view.reads():
        attention = _floats(shapes.layers, shapes.image_tokens) if view.reads_attention else None
        seen = [Seen(_floats(shapes.layers + 1, shapes.width), attention)] * len(reads)  # type: ignore[arg-type]
        digest, rows = _trace(f"{name}.prepare", partial(_call_with_leaves, view, "prepare"), leaves, *seen)
        if rows.shape[:1] != (shapes.layers,):
            raise DamroError(f"{name}.prepare must return a row for each of {shapes.layers} layers, not {rows.shape}")
        digests, prepared = [digest], jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)
    for hook in hooks_of(view):
        site, values = [_ints(), _ints(), _ints(), prepared], _floats(shapes.width)
        if hook == "attention_scores":
            site += [jax.ShapeDtypeStruct((SOME_LENGTH,), bool), _ints(SOME_LENGTH)]
            values = _floats(shapes.heads, SOME_LENGTH)
        call = partial(_call_with_leaves, view, hook)
        digests += [hook, _trace_to(values.shape, f"{name}.{hook}", call, leaves, values, Site(*site))]  # type: ignore[arg-type]
    return tuple(digests), tuple((leaf.shape, leaf.dtype.name) for leaf in leaves)
