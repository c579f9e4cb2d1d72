"""Running other projects' benchmarks on our engine."""

from typing import Any


def lmms_eval_manifest() -> Any:
    """The `lmms_eval.models` entry point. lmms-eval calls it on every start, so it imports no JAX."""
    from lmms_eval.models.registry_v2 import ModelManifest

    # A "chat" model would be refused every log-likelihood task.
    return ModelManifest("damro", simple_class_path=f"{__name__}.lmms_model.DamroLmms")
