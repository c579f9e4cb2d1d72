"""DAMRO: contrastive decoding against object hallucination in vision-language models."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"
DEFAULT_MODEL = "llava-hf/llava-1.5-7b-hf"

# Resolved on first use, so that `--help` and scoring start without JAX.
_HOMES = {
    "BranchLogits": "inputs.requests",
    "DamroError": "support.errors",
    "Decoding": "methods",
    "Evaluation": "reports.results",
    "Method": "methods",
    "Model": "model",
    "Request": "inputs.requests",
    "Result": "inputs.requests",
    "Score": "inputs.requests",
    "inspect_attention": "attention_maps.inspection",
    "load": "model",
    "results_table": "reports.results_table",
    "run_evaluation": "reports.results",
    "study_attention": "attention_maps.study",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
