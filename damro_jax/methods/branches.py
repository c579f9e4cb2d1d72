"""A method taken apart: the branches that the decoder runs, and where each of `combine`'s logits is read."""

from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from damro_jax.inputs.settings import require
from damro_jax.methods.api import Contrastive, EarlyLogits, Edited, Method, NoImage, Outliers, View, WholeImage
from damro_jax.methods.api.views import HOOKS, hooks_of, overrides
from damro_jax.methods.identity import Shapes
from damro_jax.support.errors import DamroError

MAX_BRANCHES = 16
MAX_READOUTS = 128
EDITED_TOKENS = ("all", "last", "new")


class Readout(NamedTuple):
    branch: int
    depths: tuple[int, ...] = ()
    """The blocks whose inputs are averaged; empty for the ordinary logits."""
    normed: bool = True


class Branching(NamedTuple):
    views: list[View]
    """One for each pass through the decoder, the full branch first."""
    readouts: tuple[Readout, ...]
    """The full branch's logits, then each negative's."""
    stacked: bool
    """Whether the negatives come to `combine` along a leading axis."""


@contextmanager
def blaming(method: Method) -> Iterator[None]:
    """Whatever goes wrong in a method's own code becomes one line that names the method."""
    try:
        yield
    except DamroError as error:
        raise DamroError(f"method {method.name}: {error}") from error.__cause__
    except Exception as error:
        raise DamroError(f"method {method.name}: {type(error).__name__}: {' '.join(str(error).split())}") from error


def tokens_shown(view: View) -> int | None:
    """How many tokens stand in for the picture; None for all of them."""
    return view.count if isinstance(view, Outliers) else 0 if isinstance(view, NoImage) else None


def _defines(thing: object, name: str) -> bool:
    return callable(getattr(thing, name, None))


def _refuse_idle_view_code(view: View) -> None:
    """A function that the engine never calls would pass for a method that has no effect."""
    name = type(view).__name__
    if _defines(view, "edit") and (isinstance(view, Outliers) or not isinstance(view, Edited)):
        raise DamroError(f"{name}.edit would never run; it belongs in a view that subclasses Edited alone")
    if _defines(view, "rank") and not isinstance(view, Outliers):
        raise DamroError(f"{name}.rank would never run; it belongs in a view that subclasses Outliers")
    if hooks_of(view):
        return
    for function in sorted(set(dir(view)) - set(dir(View))):
        if (meant := get_close_matches(function, HOOKS, n=1, cutoff=0.8)) and _defines(view, function):
            raise DamroError(f"{name}.{function} would never run; the hook is named {meant[0]}")


def _refuse_idle_method_code(method: Method) -> None:
    if misplaced := [hook for hook in HOOKS if _defines(method, hook)]:
        raise DamroError(f"{misplaced[0]} would never run; it belongs in a view that full() or negative() returns")
    if type(method).combine is Contrastive.combine and type(method).negative is Method.negative:
        raise DamroError("a Contrastive method needs negative(), to return the view that it contrasts against")


def _check(view: View, shapes: Shapes) -> View:
    if not isinstance(view, WholeImage | NoImage | Outliers | Edited):
        raise DamroError(f"a branch must see an instance of WholeImage, NoImage, Outliers or Edited, not {view!r}")
    _refuse_idle_view_code(view)
    name = type(view).__name__
    if isinstance(view, Outliers):
        require("outliers", view.count or 0, 1, shapes.ranked_tokens, whole=True)
    if view.edits not in EDITED_TOKENS:
        raise DamroError(f"{name}.edits must be one of {', '.join(EDITED_TOKENS)}, not {view.edits!r}")
    if bool(view.reads()) != overrides(view, "prepare") or (view.reads() and not hooks_of(view)):
        raise DamroError(f"{name} needs `reads`, `prepare` and a hook together, to use an earlier pass")
    for earlier in view.reads():
        if _check(earlier, shapes).reads():
            raise DamroError(f"{name} reads {type(earlier).__name__}, which must not read another view in turn")
    return view


def branching(method: Method, shapes: Shapes) -> Branching:
    _refuse_idle_method_code(method)
    negative = method.negative()
    stacked = isinstance(negative, tuple | list)
    wanted: list = [method.full(), *(negative if stacked else [] if negative is None else [negative])]  # type: ignore[misc]
    if stacked and not negative:
        raise DamroError("negative() returned no views; return None where there is no negative branch")
    views: list[View] = []
    readouts = []
    for each in wanted:
        early = each if isinstance(each, EarlyLogits) else None
        if early is None or early.of is not None or not views:
            views.append(_check(each if early is None else early.of or WholeImage(), shapes))
            branch = len(views) - 1
        else:
            branch = 0
        depths = tuple(np.atleast_1d(early.layer).tolist()) if early else ()
        for depth in depths or [-1] * bool(early):
            require("the layer of EarlyLogits", depth, 0, shapes.layers, whole=True)
        readouts.append(Readout(branch, depths, early.norm if early else True))
    if len(views) > MAX_BRANCHES or len(readouts) > MAX_READOUTS:
        raise DamroError(f"past the limit of {MAX_BRANCHES} branches and {MAX_READOUTS} views in all")
    return Branching(views, tuple(readouts), stacked)


def views_in(method: Method) -> Iterator[View]:
    """Every view that the method names, at any remove."""
    negative = method.negative()
    pending: list = [method.full(), *(negative if isinstance(negative, tuple | list) else [negative])]
    for _ in range(MAX_READOUTS * MAX_BRANCHES):  # A view that reads itself is refused elsewhere.
        if pending and isinstance(view := pending.pop(), View):
            yield view
            pending += [view.of] if isinstance(view, EarlyLogits) else view.reads()
        if not pending:
            return
