"""Running views' hooks inside the decoder, each on the tokens of its own branches alone."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from damro_jax.methods.api import Site, View
from damro_jax.methods.api.fields import with_leaves
from damro_jax.methods.api.views import hooks_of
from damro_jax.methods.identity import Keyed
from damro_jax.nn.attention import take_tokens

# An edit is named by one number: (1 + its kind) * EDIT_ROWS + its row in that kind's table. 0 is no edit.
EDIT_ROWS = 2**16


@dataclass(frozen=True)
class HookKind:
    """The views whose hooks are the same code, and differ in their numbers at most."""

    number: int
    view: Keyed[View]

    def instance(self, fields: list[Array], row: Array) -> Any:
        return with_leaves(self.view.value, table_row(fields, row))


def table_row(table: Any, row: Array) -> Any:
    """A column with one row serves for every row, and is not gathered again for each token."""
    return jax.tree.map(lambda column: column[0] if len(column) == 1 else jnp.take(column, row, 0, mode="clip"), table)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ViewHooks:
    """What the decoder's `Hooks` protocol asks for, over T tokens that attend to N keys."""

    kinds: tuple[HookKind, ...] = field(metadata={"static": True})
    fields: tuple[list[Array], ...]
    prepared: dict[int, Float[Array, "B contexts layers ..."]]
    """By the number of each kind that reads an earlier pass."""
    edit_of: Int[Array, "B T"]
    context: Int[Array, "B T"]
    position: Int[Array, "B T"]
    image_token: Int[Array, "B T"]
    image_keys: Int[Array, "B N"]
    layer: Any = 0

    def at_layer(self, layer: int) -> Self:
        return replace(self, layer=np.int32(layer))

    def restricted(self, queries: Int[Array, "B S"], keys: Int[Array, "B N"] | None = None) -> Self:
        names = ("edit_of", "context", "position", "image_token")
        tokens: dict[str, Any] = {name: take_tokens(getattr(self, name), queries) for name in names}
        return replace(
            self, **tokens, image_keys=self.image_keys if keys is None else take_tokens(self.image_keys, keys)
        )

    def has(self, hook: str) -> bool:
        return any(hook in hooks_of(kind.view.value) for kind in self.kinds)

    def edit(self, hook: str, values: Float[Array, "B T ..."], visible: Bool[Array, "B T N"] | None = None) -> Array:
        for kind, fields in zip(self.kinds, self.fields, strict=True):
            if hook in hooks_of(kind.view.value):
                values = self._edit(kind, fields, hook, values, visible)
        return values

    def _edit(self, kind: HookKind, fields: list[Array], hook: str, values: Array, visible: Array | None) -> Array:
        def one_token(value: Array, edit: Array, site: Site) -> Array:
            edited = getattr(kind.instance(fields, edit % EDIT_ROWS), hook)(value, site)
            return jnp.where(edit // EDIT_ROWS == 1 + kind.number, edited.astype(value.dtype), value)

        prepared = self.prepared.get(kind.number)
        sites = Site(
            layer=self.layer,
            position=self.position,
            image_token=self.image_token,
            prepared=None if prepared is None else take_tokens(prepared[:, :, self.layer], self.context),
            visible=visible,
            image_keys=None if visible is None else jnp.where(visible, self.image_keys[:, None], -1),
        )
        # The layer is left unmapped, so that a hook that indexes an array by it slices, and does not gather.
        axes: Any = Site(None, 0, 0, 0, 0, 0)  # type: ignore[arg-type]
        over_tokens = jax.vmap(one_token, in_axes=(0, 0, axes))
        return jax.vmap(over_tokens, in_axes=(0, 0, axes))(values, self.edit_of, sites)
