"""All that a method is written with. The built-in ones use nothing else."""

from damro_jax.inputs.settings import require
from damro_jax.methods.api.contrast import Contrastive, contrast, cutoff
from damro_jax.methods.api.fields import static
from damro_jax.methods.api.method import Logits, Method, Setup, Tokens
from damro_jax.methods.api.views import EarlyLogits, Edited, Messages, NoImage, Outliers, Seen, Site, View, WholeImage
from damro_jax.support.errors import DamroError

__all__ = [
    "Contrastive",
    "DamroError",
    "EarlyLogits",
    "Edited",
    "Logits",
    "Messages",
    "Method",
    "NoImage",
    "Outliers",
    "Seen",
    "Setup",
    "Site",
    "Tokens",
    "View",
    "WholeImage",
    "contrast",
    "cutoff",
    "require",
    "static",
]
