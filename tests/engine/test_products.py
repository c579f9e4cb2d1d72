"""Every processor's form of a product gives the same numbers, though a machine takes only its own."""

import jax.numpy as jnp
import numpy as np
import pytest

from damro_jax.nn import matmul


@pytest.mark.parametrize(("weights_right_rows", "least_rows"), [(0, 2), (8, 2), (0, 8), (0, 16)])
def test_few_bfloat16_rows(weights_right_rows, least_rows, monkeypatch):
    monkeypatch.setattr(matmul, "WEIGHTS_RIGHT_ROWS", weights_right_rows)
    monkeypatch.setattr(matmul, "LEAST_BFLOAT16_ROWS", least_rows)
    random = np.random.default_rng(0)
    weight = random.integers(-4, 5, (24, 32))
    for count in (1, 3, 17):
        rows = random.integers(-4, 5, (count, 32))
        found = matmul.project(jnp.asarray(rows, jnp.bfloat16), jnp.asarray(weight, jnp.bfloat16), rounded=False)
        np.testing.assert_array_equal(found, rows @ weight.T)
