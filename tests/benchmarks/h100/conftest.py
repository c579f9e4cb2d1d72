import pytest

from benchmarks.h100.target import h100_devices
from damro_jax.support.errors import DamroError


@pytest.fixture(autouse=True)
def gpu_compiler():
    try:
        h100_devices(1)
    except DamroError as error:
        pytest.skip(str(error))
