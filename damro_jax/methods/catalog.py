"""Finding a method by its name or its file, and giving it settings."""

import importlib
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from types import ModuleType
from typing import Any, Self

from damro_jax.inputs.settings import Sampling, option_name
from damro_jax.methods.api import Method, Setup
from damro_jax.methods.branches import blaming
from damro_jax.methods.damro import CutoffOnly, Damro, OutliersOnly, RandomTokens
from damro_jax.methods.deco import Deco
from damro_jax.methods.dola import Dola
from damro_jax.methods.icd import Icd
from damro_jax.methods.m3id import M3id
from damro_jax.methods.original import Original
from damro_jax.methods.pai import Pai
from damro_jax.methods.vcd import Vcd
from damro_jax.methods.vista import Vista
from damro_jax.support.errors import DamroError
from damro_jax.support.files import as_path, digest, read_text
from damro_jax.support.progress import remark

METHODS: dict[str, type[Method]] = {
    kind.name: kind
    for kind in (Damro, Original, Vcd, M3id, Pai, Vista, Dola, Deco, Icd, OutliersOnly, CutoffOnly, RandomTokens)
}


@dataclass(frozen=True)
class Decoding(Sampling):
    """A method, and how tokens are drawn from its scores."""

    method: Method

    def with_defaults(self, setup: Setup) -> Self:
        with blaming(self.method):
            return replace(self, method=self.method.with_defaults(setup))


def settings_of(kind: Any) -> set[str]:
    return {field.name for field in fields(kind)}


def _run_file(name: str) -> ModuleType:
    """From its text as it is now, since Python's own cache of a file can miss a quick edit."""
    path = as_path(name).resolve()
    source, module = read_text(path), ModuleType(f"damro_method_{digest(str(path))[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    # As when the file is run as a script, it can import its neighbours.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(compile(source, path, "exec"), vars(module))
    return module


def _load_method(spec: str) -> Method:
    """From "mine.py:MyMethod" or "package.module:MyMethod"."""
    home, _, class_name = spec.rpartition(":")
    try:
        if "" not in sys.path:
            sys.path.append("")  # The `damro` script leaves out the working folder, which `python -m` has.
        module = _run_file(home) if home.lower().endswith(".py") else importlib.import_module(home)
        found = getattr(module, class_name, None)
        kind = found if isinstance(found, type) else type(found)
        if not issubclass(kind, Method):
            own = (each for each in vars(module).values() if isinstance(each, type) and issubclass(each, Method))
            names = ", ".join(each.__name__ for each in own if each.__module__ == module.__name__) or "none"
            raise DamroError(f"{home} has no Method named {class_name!r}; it has {names}")
        method: Any = found() if isinstance(found, type) else found
    except DamroError as error:
        raise DamroError(f"--method {spec}: {error}") from None
    except Exception as error:
        raise DamroError(f"--method {spec}: {type(error).__name__}: {' '.join(str(error).split())}") from error
    # An inherited name would file its answers under another method's.
    return method if "name" in vars(kind) else method.with_fields(name=class_name)


def find_method(method: Any) -> Method:
    if isinstance(method, Method):
        return method
    if not isinstance(method, str):
        raise DamroError(f"a method must be a name or an instance of a Method subclass, not {method!r}")
    if ":" in method:
        return _load_method(method)
    if method.lower() not in METHODS:
        raise DamroError(f"unknown method {method!r}; choose from {', '.join(METHODS)}, or give FILE.py:CLASS")
    return METHODS[method.lower()]()


def _refuse_unknown(methods: Sequence[Method], names: Iterable[str]) -> None:
    known = set().union(*map(settings_of, (*methods, Sampling, *METHODS.values())))
    for name in names:
        if name not in known:
            raise DamroError(
                f"unknown setting {name!r}; choose from {', '.join(get_close_matches(name, known) or sorted(known))}"
            )


def make_decoding(method: str | Method = "damro", **settings: Any) -> Decoding:
    """Split flat settings between a method and its sampling. Other built-in methods' settings are passed over."""
    method = find_method(method)
    _refuse_unknown([method], [name for name, value in settings.items() if value is not None])

    def for_fields_of(kind: Any) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if name in settings_of(kind) and value is not None}

    own = for_fields_of(method)
    with blaming(method):
        for name, value in own.items():
            if isinstance(getattr(method, name), bool) and value not in (True, False):
                raise DamroError(f"{name} must be true or false, not {value!r}")
        method = method.with_fields(**own)
    return Decoding(method, **for_fields_of(Sampling))


def refuse_unused(methods: Sequence[Method], settings: dict[str, Any]) -> None:
    """A setting that none of the methods has would be dropped in silence."""
    offered = set().union(*map(settings_of, methods))
    unused = [
        name for name, value in settings.items() if value is not None and name not in offered | settings_of(Sampling)
    ]
    _refuse_unknown(methods, unused)
    if not unused:
        return
    names = " or ".join(dict.fromkeys(method.name for method in methods))
    message = f"{names} has no setting {', '.join(map(option_name, unused))}"
    # Scripts run the baseline with the command line of the method that they hold against it.
    if names != Original.name:
        raise DamroError(f"{message}; its settings are {', '.join(sorted(map(option_name, offered))) or 'none'}")
    remark(message)
