"""Two rewrites of a traced program: one names its loops, and one leaves only what steers it."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir

from benchmarks.h100.kernels import SITE

# The parameter that holds the bodies, for the operations whose runs only the data decides.
BODIES = {"while": "body_jaxpr", "cond": "branches"}
HEAVY = ("dot_general", "conv_general_dilated", "ffi_call")

_zeros = Primitive("zeros")
_zeros.def_abstract_eval(lambda *, aval: aval)
mlir.register_lowering(_zeros, mlir.lower_fun(lambda *, aval: jnp.zeros(aval.shape, aval.dtype), False))


def _is_closed(jaxpr: Any) -> bool:
    return isinstance(jaxpr, ClosedJaxpr) and jaxpr.jaxpr is not jaxpr


def _inner(equation: JaxprEqn) -> list[Any]:
    return [each for each in jax.tree.leaves(equation.params) if isinstance(each, Jaxpr | ClosedJaxpr)]


def _has_sites(jaxpr: Any) -> bool:
    return any(each.primitive.name in BODIES or any(map(_has_sites, _inner(each))) for each in jaxpr.eqns)


def _with_equations(jaxpr: Any, change: Callable[[list[JaxprEqn]], list[JaxprEqn]]) -> Any:
    if _is_closed(jaxpr):
        return jaxpr.replace(jaxpr=_with_equations(jaxpr.jaxpr, change))
    equations = change(jaxpr.eqns)
    return jaxpr.replace(eqns=equations, effects=set(jaxpr.effects).union(*(each.effects for each in equations)))


def _rewrite(program: ClosedJaxpr, change: Callable[[JaxprEqn, int], JaxprEqn]) -> ClosedJaxpr:
    """Apply `change(equation, devices that each run it)` at every depth.

    Code that is called from several places, such as a layer, stays shared unless it has a loop or branch to count.
    """
    done: dict[int, Any] = {}

    def visit(value: Any, devices: int) -> Any:
        if type(value) is tuple:
            return tuple(visit(each, devices) for each in value)
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        if id(value) not in done or _has_sites(value):
            done[id(value)] = _with_equations(value, lambda equations: [rewritten(each, devices) for each in equations])
        return done[id(value)]

    def rewritten(equation: JaxprEqn, devices: int) -> JaxprEqn:
        within = equation.params["mesh"].size if equation.primitive.name == "shard_map" else devices
        params = {name: visit(value, within) for name, value in equation.params.items()}
        equation = change(equation.replace(params=params), devices)
        return equation.replace(effects=set(equation.effects).union(*(each.effects for each in _inner(equation))))

    return visit(program, 1)


def with_sites(program: ClosedJaxpr) -> tuple[ClosedJaxpr, int]:
    """The same program, with a scope around each loop and branch that outlasts compiling; and how many there are."""
    numbers = count()

    def name(equation: JaxprEqn, _: int) -> JaxprEqn:
        if equation.primitive.name not in BODIES:
            return equation
        scopes = equation.source_info.name_stack.extend(f"{SITE}{next(numbers)}")
        return equation.replace(source_info=equation.source_info.replace(name_stack=scopes))

    return _rewrite(program, name), next(numbers)


def steering(program: ClosedJaxpr, tally: Callable[[str, float], None]) -> ClosedJaxpr:
    """A program from `with_sites` in which every product is zero, and each run of a site is reported to `tally`.

    The compiler then drops the network, and keeps the drawing of tokens, the counting and the loops.
    """

    def reporting(body: ClosedJaxpr, site: str, devices: int) -> ClosedJaxpr:
        report = jax.make_jaxpr(lambda: jax.debug.callback(partial(tally, site, 1 / devices)))().eqns
        return _with_equations(body, lambda equations: [*report, *equations])

    def change(equation: JaxprEqn, devices: int) -> JaxprEqn:
        if equation.primitive.name in HEAVY:
            (result,) = equation.outvars
            return equation.replace(primitive=_zeros, invars=[], params={"aval": result.aval})
        if parameter := BODIES.get(equation.primitive.name):
            site = str(equation.source_info.name_stack[-1:])
            bodies, structure = jax.tree.flatten(equation.params[parameter])
            bodies = [reporting(body, f"{site}.{number}", devices) for number, body in enumerate(bodies)]
            return equation.replace(params=equation.params | {parameter: jax.tree.unflatten(structure, bodies)})
        return equation

    return _rewrite(program, change)
