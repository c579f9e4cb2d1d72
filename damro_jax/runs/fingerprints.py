"""What decides a run's answers but is no setting: the weights' bytes, and the code of the user's own methods."""

from collections.abc import Iterator
from typing import Any

import jax

from damro_jax.engine.host.checks import CheckedRequests
from damro_jax.methods import View
from damro_jax.methods.api.views import hooks_of
from damro_jax.methods.branches import tokens_shown, views_in
from damro_jax.methods.identity import Shapes, features_key, hooks_key, is_built_in, leaves_digest, source_text
from damro_jax.runs.folder import same_code
from damro_jax.support.files import digest

Fingerprints = dict[str, Any]
"""`weights`, unless they are not downloaded yet, and `methods` by name."""


def method_fingerprint(checked: CheckedRequests, number: int) -> dict[str, Any]:
    """Of the method in the decoding of that number."""
    recipes, method = checked.recipes, checked.decodings[number].method
    if is_built_in(method):
        return {"traced": None}
    recipe, views = recipes[number], list(views_in(method))
    rule = recipes.rules[recipe.rule]
    programs = [_traced(method, rule.method.key), *(_view_digest(view, recipes.shapes) for view in views)]
    wordings = [branch.wording for branch in recipes.passes(recipe) if branch.wording]
    prompts = sorted(
        {repr(checked.worded(p, each)) for each in wordings for group in checked.groups for p in group.prompts}
    )
    # What can be told without JAX counts under every version of it.
    facts = [
        rule.readouts,
        prompts,
        [[tokens_shown(each), each.seeded, each.edits, leaves_digest(each)] for each in views],
    ]
    sources = [source_text(each) for each in (method, *views)]
    return {
        "traced": digest([programs, facts]),
        "jax": jax.__version__,
        "source": None if None in sources else digest([sources, facts]),
    }


def _traced(thing: Any, key: Any) -> Any:
    """Our own code goes by its name, which stays the same from one release to the next."""
    return repr(thing) if is_built_in(thing) else key


def _view_digest(view: View, shapes: Shapes) -> list[Any]:
    return [features_key(view, shapes), _traced(view, hooks_key(view, shapes)) if hooks_of(view) else None]


def differences(old: Fingerprints, new: Fingerprints) -> Iterator[str]:
    """Of what both sides know."""
    if "weights" in old and "weights" in new and old["weights"] != new["weights"]:
        yield "the weights are not the same"
    for name, code in new.get("methods", {}).items():
        if name in old.get("methods", {}) and not same_code(old["methods"][name], code):
            yield f"the code of method {name} is not the same"
