"""The layers that every model shares. Activations are float32; only products run in the weights' type.

Axis letters, here and in every shape: B images, T and S query tokens, N key tokens, D model width, F output width,
H key/value heads, G query heads per key/value head, K head width, V vocabulary.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from damro_jax.nn import matmul
from damro_jax.nn.matmul import project
from damro_jax.nn.sharding import Axes

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def declare(*shape: int, axes: Axes = (), units: int = 1, parts: tuple[int, ...] = ()) -> nnx.Param:
    """A weight's shape and logical axes; loading supplies the value.

    `parts` are the row counts of tensors that are fused into this one. Each is cut into `units` pieces, and the
    pieces are interleaved, so that a device that holds some units has all the parts of each.
    """
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), axes=axes, units=units, parts=parts or shape[:1])


class Linear(nnx.Module):
    """Weights are [out, in], as on the hub. `outputs` may list the widths of several fused layers."""

    def __init__(
        self, inputs: int, *outputs: int, bias: bool = True, axes: Axes = (None, None), units: int = 1
    ) -> None:
        self.weight = declare(sum(outputs), inputs, axes=axes, units=units, parts=outputs)
        self.bias = declare(sum(outputs), axes=axes[:1], units=units, parts=outputs) if bias else None

    @property
    def dtype(self) -> jnp.dtype:
        return self.weight.get_value().dtype

    def __call__(self, x: Float[Array, "*rows D"], *, rounded: bool = True) -> Float[Array, "*rows F"]:
        y = project(x.astype(self.dtype), self.weight.get_value(), rounded=rounded)
        return y if self.bias is None else y + self.bias.get_value()


@jax.jit
def _to_int8(weight: Array) -> tuple[Array, Array]:
    weight = weight.astype(jnp.float32)
    scale = jnp.maximum(jnp.abs(weight).max(axis=1), 1e-30) / 127
    return jnp.round(weight / scale[:, None]).astype(jnp.int8), scale


class Int8Linear(nnx.Module):
    """A `Linear` with 8-bit weights and one scale per output. Activations keep their type."""

    def __init__(self, linear: Linear) -> None:
        weight, scale = _to_int8(linear.weight.get_value())
        self.weight, self.scale, self.bias = nnx.Param(weight), nnx.Param(scale), linear.bias
        self.dtype = linear.dtype

    def __call__(self, x: Float[Array, "*rows D"]) -> Float[Array, "*rows F"]:
        # Before scaling, the sums can pass float16's range.
        y = project(x.astype(self.dtype), self.weight.get_value(), rounded=False) * self.scale.get_value()
        return y if self.bias is None else y + self.bias.get_value()


class Embedding(nnx.Module):
    def __init__(self, count: int, width: int) -> None:
        self.weight = declare(count, width)

    def __call__(self, ids: Array) -> Array:
        table = self.weight.get_value()
        if matmul.platform() == "cpu":
            # Tied to the ids, so that XLA cannot widen the whole table ahead of a loop.
            table, ids = jax.lax.optimization_barrier((table, ids))
        return jnp.take(table, ids, axis=0, mode="clip").astype(jnp.float32)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = declare(width)
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Array:
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon) * self.weight.get_value()


class LayerNorm(RMSNorm):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__(width, epsilon)
        self.bias = declare(width)

    def __call__(self, x: Array) -> Array:
        return super().__call__(x - x.mean(-1, keepdims=True)) + self.bias.get_value()


class Mlp(nnx.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, activation: str, *, bias: bool = True) -> None:
        self.up = Linear(inputs, hidden, bias=bias, axes=("mlp", None), units=hidden)
        self.down = Linear(hidden, outputs, bias=bias, axes=(None, "mlp"), units=hidden)
        self.activation = activation

    def __call__(self, x: Array) -> Array:
        return self.down(ACTIVATIONS[self.activation](self.up(x)))
