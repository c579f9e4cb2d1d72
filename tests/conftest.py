import json
import os
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from damro_jax.tasks.pope import PARSERS
from tests.support import FAMILIES, SYNONYMS, pope_rows, write_rows

PHOTO_SIZES = ((96, 72), (60, 90), (64, 64), (131, 47), (80, 60), (45, 101))

# Before JAX starts, and inherited by the commands that tests run. It does not touch an accelerator.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# The models are tiny, and PyTorch's threads only spin while other workers need the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure(config):
    """Only `pytest -m gpu` wants the accelerator, which parallel workers and their commands could not share."""
    if config.option.markexpr != "gpu":
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    if "not slow" in config.option.markexpr:
        # The quick tests spend their time compiling. With the slow ones, the machine code is what users get.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Shared by parallel workers, so that each program is compiled once."""
    base = tmp_path_factory.getbasetemp()
    os.environ["DAMRO_CACHE"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Each compiled kernel is mapped into memory apart, and XLA crashes at Linux's limit of 65,530 mappings."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        import jax

        jax.clear_caches()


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
    from convert.references import open_reference

    return cache(lambda name: open_reference(folder(name)))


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


@pytest.fixture(autouse=True)
def no_real_hosts(monkeypatch):
    """A download that a test did not set up fails at once, instead of leaving the machine."""
    monkeypatch.setenv("DAMRO_MIRROR", "none://unset")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("damro_jax.tasks.downloads.RETRIES", 0)


@pytest.fixture
def damro(capsys):
    """Runs a command in this process. Gives what it printed, parsed if it was asked for JSON."""

    def run(command, *arguments):
        capsys.readouterr()
        import_module(f"damro_jax.cli.{command}").main(list(map(str, arguments)))
        run.out, run.err = capsys.readouterr()
        return json.loads(run.out) if "--json" in arguments else run.out

    return run


@pytest.fixture
def varied_verdicts(monkeypatch):
    """A random model never says yes or no. Under this parser its answers count as a mix of the two."""
    monkeypatch.setitem(PARSERS, "default", lambda text, label: "yes" if len(text) % 2 else "no")


@pytest.fixture
def compare(damro):
    return lambda *arguments: damro("compare", *arguments, "--json")["comparisons"]


@pytest.fixture(scope="session")
def synonyms(tmp_path_factory):
    path = tmp_path_factory.mktemp("chair") / "synonyms.txt"
    path.write_text(SYNONYMS)
    return path


@pytest.fixture(scope="session")
def objects(synonyms, photos):
    path = synonyms.with_name("objects.json")
    path.write_text(json.dumps({photo.stem: ["dog", "chair"] for photo in photos}))
    return path


@pytest.fixture(scope="session")
def pope(tmp_path_factory, photos):
    """Options for two splits that share their images and half of their questions."""
    root, names = tmp_path_factory.mktemp("pope"), [photo.name for photo in photos]
    random = write_rows(root / "random.jsonl", pope_rows(names))
    popular = write_rows(root / "popular.jsonl", pope_rows(names, ("dog", "cat", "chair", "cup")))
    return {"questions": [random, popular], "images": photos[0].parent, "max_new_tokens": 6}


@pytest.fixture(scope="session")
def pope_argv(pope, folder):
    data = ["--questions", *pope["questions"], "--images", pope["images"], "--max-new-tokens", pope["max_new_tokens"]]
    return list(map(str, ["pope", "--model", folder("llava"), "--dtype", "float32", "--mesh", "1x1", *data]))


@pytest.fixture(scope="session")
def finished(tiny, pope, tmp_path_factory):
    """The uninterrupted run that others must equal."""
    return tiny("llava").evaluate("pope", tmp_path_factory.mktemp("finished"), **pope)
