import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

FAMILIES = ("llava", "llava-next", "instructblip", "smolvlm")
PHOTO_SIZES = ((96, 72), (60, 90), (64, 64), (131, 47), (80, 60), (45, 101))

# Before JAX starts, and inherited by the commands that tests run. It does not touch an accelerator.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")


def pytest_configure(config):
    """Only `pytest -m gpu` wants the accelerator, which parallel workers and their commands could not share."""
    if config.option.markexpr != "gpu":
        os.environ.setdefault("JAX_PLATFORMS", "cpu")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Shared by parallel workers, so that each program is compiled once."""
    base = tmp_path_factory.getbasetemp()
    os.environ["DAMRO_CACHE"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    @cache
    def built(name):
        from tests.checkpoints import build

        path = tmp_path_factory.mktemp(name)
        build(name, path)
        return path

    return built


@pytest.fixture(scope="session")
def tiny(folder):
    import damro_jax

    return cache(lambda name: damro_jax.load(folder(name), dtype="float32", mesh="1x1"))


@pytest.fixture(scope="session")
def reference(folder):
    from convert.reference import Reference

    return cache(lambda name: Reference(folder(name)))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    paths, random = [], np.random.default_rng(0)
    for number, size in enumerate(PHOTO_SIZES):
        paths.append(
            tmp_path_factory.mktemp("photos") / f"{number}.jpg" if not paths else paths[0].with_stem(str(number))
        )
        blotches = Image.fromarray(random.integers(0, 256, (9, 9, 3), np.uint8))
        blotches.resize(size, Image.Resampling.BICUBIC).save(paths[-1], quality=95)
    return paths


@pytest.fixture(scope="session")
def shared():
    path = os.environ.get("DAMRO_REFERENCE_DATA")
    if not path or not Path(path).is_dir():
        pytest.skip("DAMRO_REFERENCE_DATA is not set")
    return Path(path)
