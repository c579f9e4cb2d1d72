"""The one table from logical axes to mesh axes."""

from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

DATA, MODEL = "data", "model"
MESH_AXIS = {"images": DATA, "heads": MODEL, "mlp": MODEL, "vocabulary": MODEL}

Axes = tuple[str | None, ...]


def partition(axes: Axes, units: int = 1, sizes: Mapping[str, int] | None = None) -> PartitionSpec:
    """How to split an array whose model axis holds `units` indivisible pieces, such as heads.

    Pieces that do not divide evenly are replicated. `sizes` defaults to the mesh in force.
    """
    sizes = jax.sharding.get_abstract_mesh().shape if sizes is None else sizes
    usable = {name for name, size in sizes.items() if name == DATA or units % size == 0}
    mapped = (MESH_AXIS[axis] if axis else None for axis in axes)
    return PartitionSpec(*(name if name in usable else None for name in mapped))


def mesh_in_force() -> bool:
    return not jax.sharding.get_abstract_mesh().empty


def paced(array: jax.Array) -> jax.Array:
    """Between layers. A CPU's devices share threads, and a long queue of programs can leave none for a collective."""
    shares_threads = jax.default_backend() == "cpu" and jax.sharding.get_abstract_mesh().size > 1
    return jax.block_until_ready(array) if shares_threads else array


def constrain(array: jax.Array, *axes: str | None) -> jax.Array:
    if not mesh_in_force():
        return array
    units = array.shape[axes.index("heads")] if "heads" in axes else 1
    return jax.lax.with_sharding_constraint(array, partition(axes, units))


def constrain_images(tree: Any) -> Any:
    """For a tree of arrays whose first axis counts images."""
    return jax.tree.map(lambda array: constrain(array, "images"), tree)


def image_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, partition(("images",), sizes=mesh.shape))
