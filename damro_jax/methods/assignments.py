"""`--set METHOD.FIELD=VALUE`: settings for one method alone. Several values for a field make a grid."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from damro_jax.inputs.settings import Sampling
from damro_jax.methods.api import Method
from damro_jax.methods.catalog import Decoding, find_method, make_decoding, refuse_unused, settings_of
from damro_jax.support.errors import DamroError
from damro_jax.support.files import as_path

Assignments = str | Sequence[str] | Mapping[str, Any] | None
"""As on the command line, or by "METHOD.FIELD", where a list holds a grid's values and anything else is one value."""
WORDS = {"true": True, "false": False}


def read_value(text: str) -> Any:
    """A number, true or false, numbers between commas, the array in a .npy file, or else the text itself."""
    if text.lower().endswith(".npy"):
        try:
            array = np.load(as_path(text), allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise DamroError(
                f"--set: {text}: {getattr(error, 'strerror', None) or 'not an array of numbers'}"
            ) from None
        if not (isinstance(array, np.ndarray) and array.dtype.kind in "buif"):
            raise DamroError(f"--set: {text}: not an array of numbers")
        return array
    try:
        value = ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return WORDS.get(text.strip().lower(), text)
    return tuple(value) if isinstance(value, list) else value


def _pairs(assignments: Assignments) -> list[tuple[str, Any]]:
    if isinstance(assignments, Mapping):
        listed = {target: each if isinstance(each, list | range) else [each] for target, each in assignments.items()}
        if empty := [target for target, values in listed.items() if not values]:
            raise DamroError(f"--set {empty[0]} needs at least one value")
        return [(target, value) for target, values in listed.items() for value in values]
    pairs = []
    for text in [assignments] if isinstance(assignments, str) else assignments or ():
        target, equals, value = text.partition("=")
        if not equals or not value:
            raise DamroError(f"--set takes METHOD.FIELD=VALUE, not {text!r}")
        pairs.append((target.strip(), read_value(value)))
    return pairs


def assign(assignments: Assignments, methods: Mapping[str, Method]) -> dict[str, dict[str, list[Any]]]:
    """For each of the methods, by its name: the values that were given for each field."""
    found: dict[str, dict[str, list[Any]]] = {name: {} for name in methods}
    by_class = {type(method).__name__.lower(): name for name, method in reversed(list(methods.items()))}
    spellings = by_class | {name.lower(): name for name in methods}
    for target, value in _pairs(assignments):
        owner, _, field = target.rpartition(".")
        name, field = spellings.get(owner.rpartition(":")[2].lower()), field.replace("-", "_")
        if name is None:
            raise DamroError(f"--set {target}: write METHOD.FIELD, where METHOD is one of {', '.join(methods)}")
        own = settings_of(methods[name])
        field = field if field in own else field.lower()
        if field not in own | settings_of(Sampling):
            offered = ", ".join([*sorted(own), *sorted(settings_of(Sampling))])
            raise DamroError(f"--set {target}: {name} has no field {field!r}; choose from {offered}")
        found[name].setdefault(field, []).append(value)
    return found


def only_decoding(method: str | Method, settings: dict[str, Any]) -> Decoding:
    """For a call with one method, which every setting must then apply to. `set` may be among the settings."""
    method, settings = find_method(method), dict(settings)
    for field, values in assign(settings.pop("set", None), {method.name: method})[method.name].items():
        if len(values) > 1:
            raise DamroError(f"--set {method.name}.{field} has several values; `damro evaluate` runs a grid")
        settings[field] = values[0]
    refuse_unused([method], settings)
    return make_decoding(method, **settings)
