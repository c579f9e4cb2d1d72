import pytest

from damro_jax.support.errors import DamroError


@pytest.fixture(autouse=True)
def gpu_compiler():
    # Not at the top: this file may be read before the one that sets JAX's platform.
    from benchmarks.h100.target import h100_devices

    try:
        h100_devices(1)
    except DamroError as error:
        pytest.skip(str(error))
