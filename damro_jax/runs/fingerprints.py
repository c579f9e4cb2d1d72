"""What decides a run's answers but is no setting: the weights' bytes, and the code of the user's own methods."""

from collections.abc import Iterator
from typing import Any

import jax

from damro_jax.engine.host.checks import tokens_shown, views_of
from damro_jax.methods import Decoding
from damro_jax.methods.identity import Shapes, is_built_in, rule_key, source_text, view_key
from damro_jax.support.files import digest

Fingerprints = dict[str, Any]
"""`weights`, unless they are not downloaded yet, and `methods` by name."""


def method_fingerprint(decoding: Decoding, shapes: Shapes) -> dict[str, Any]:
    method, views = decoding.method, views_of(decoding)
    if is_built_in(method):
        return {"traced": None}
    seen = [[view_key(view, shapes), tokens_shown(view), view.seeded] for view in views]
    sources = [source_text(each) for each in (method, *views)]
    return {
        "traced": digest([rule_key(method, shapes), seen]),
        "jax": jax.__version__,
        "source": None if None in sources else digest(sources),
    }


def _same_code(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Another JAX traces the same code to another program, so there the source text has to decide."""
    by_source = old.get("jax") != new.get("jax") and old.get("source") is not None
    return old["traced"] == new["traced"] or (by_source and old["source"] == new.get("source"))


def differences(old: Fingerprints, new: Fingerprints) -> Iterator[str]:
    """Of what both sides know."""
    if "weights" in old and "weights" in new and old["weights"] != new["weights"]:
        yield "the weights are not the same"
    for name, code in new.get("methods", {}).items():
        if name in old.get("methods", {}) and not _same_code(old["methods"][name], code):
            yield f"the code of method {name} is not the same"
