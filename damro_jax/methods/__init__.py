"""Decoding methods. `api` holds what they are written with, and each built-in one has a file of its own."""

from damro_jax.methods import api
from damro_jax.methods.api import *  # noqa: F403
from damro_jax.methods.catalog import METHODS, Decoding, make_decoding
from damro_jax.methods.damro import CutoffOnly, Damro, OutliersOnly, RandomPick, RandomTokens
from damro_jax.methods.deco import Deco
from damro_jax.methods.dola import Dola
from damro_jax.methods.icd import Icd
from damro_jax.methods.m3id import M3id
from damro_jax.methods.original import Original
from damro_jax.methods.pai import Pai
from damro_jax.methods.vcd import Noised, Vcd
from damro_jax.methods.vista import Vista

__all__ = [
    "METHODS",
    "CutoffOnly",
    "Damro",
    "Deco",
    "Decoding",
    "Dola",
    "Icd",
    "M3id",
    "Noised",
    "Original",
    "OutliersOnly",
    "Pai",
    "RandomPick",
    "RandomTokens",
    "Vcd",
    "Vista",
    "make_decoding",
]
__all__ += api.__all__
