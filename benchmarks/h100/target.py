"""The device that is rehearsed for, and XLA's compiler for an H100, which needs no GPU."""

from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from damro_jax.support.errors import DamroError

H100_BYTES = 84_929_347_584
# The part of a GPU's memory that the commands let JAX take.
GPU_SHARE = 0.9

_H100 = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version {{ major: 13 }}
dnn_version_info {{ major: 9 minor: 19 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: {H100_BYTES}
  memory_bandwidth: 3352320000000
  l2_cache_size: {50 * 2**20}
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: {2**16}
  registers_per_core_limit: {2**16}
  shared_memory_per_block: {48 * 2**10}
  shared_memory_per_block_optin: {227 * 2**10}
  shared_memory_per_core: {228 * 2**10}
  block_dim_limit_x: {2**31 - 1}
  block_dim_limit_y: {2**16 - 1}
  block_dim_limit_z: {2**16 - 1}
}}
"""


@cache
def h100_devices(count: int) -> list[Any]:
    """They compile, and run nothing."""
    try:
        return topologies.get_topology_desc(platform="cuda", target_config=_H100, topology=f"1x1x{count}").devices
    except (RuntimeError, NotImplementedError):
        raise DamroError(
            'h100 needs XLA\'s GPU compiler, on Linux: pip install "jax[cuda13-local]" nvidia-cuda-nvcc'
        ) from None


@dataclass(frozen=True)
class Target:
    platform: str = "gpu"
    """The engine writes its programs for this. Only a GPU's get their own compiler; the others get the CPU's."""
    memory: int = int(GPU_SHARE * H100_BYTES)
    """What JAX may use of each device."""
    cudnn: bool = True
    """Whether a GPU has cuDNN's attention."""

    def cudnn_is_usable(self, dtype: Any, group: int, width: int, masked: bool) -> bool:
        """What the engine's trial on a working device would find."""
        return self.platform == "gpu" and self.cudnn and dtype != np.float32 and width % 8 == 0 and width <= 128

    def compiling_mesh(self, mesh: Mesh) -> Mesh:
        if self.platform != "gpu":
            return mesh
        devices = np.array(h100_devices(mesh.size)).reshape(mesh.devices.shape)
        return Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)


def cudnn_stand_in(
    query: jax.Array, key: jax.Array, value: jax.Array, *, mask: jax.Array | None = None, implementation: str
) -> jax.Array:
    """cuDNN does not compile without a driver. This is one opaque kernel with the same operands and arithmetic."""
    assert implementation == "cudnn"
    # cuDNN takes a mask as a bias in the queries' type, and skips nothing for it.
    bias = [] if mask is None else [mask.astype(query.dtype)]
    flops = 4 * prod(query.shape) * key.shape[1]
    # The compiler accepts only the names of kernels that it has. Which one is of no account, since nothing runs.
    call = jax.ffi.ffi_call("cu_lu_pivots_to_permutation", jax.ShapeDtypeStruct(query.shape, query.dtype))
    return call(query, key, value, *bias, stated_flops=flops)
