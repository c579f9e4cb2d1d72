"""What a first run on an accelerator meets: a backend that cannot start, cuDNN, and a long compile."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from damro_jax.engine.host import compiling
from damro_jax.nn import attention


@pytest.fixture
def with_broken_cuda(tmp_path):
    """Runs a command where the `cuda` extra is installed, and its plugin fails as it does without a driver."""
    for name in ("jax_cuda13_plugin", "nvidia_cudnn_cu13"):
        (tmp_path / f"{name}-1.dist-info").mkdir()
        (tmp_path / f"{name}-1.dist-info/METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    (plugin := tmp_path / "jax_plugins/xla_cuda13").mkdir(parents=True)
    (plugin / "__init__.py").write_text("def initialize():\n    raise RuntimeError('the driver is too old')\n")

    def run(*argv, platforms=""):
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "JAX_PLATFORMS": platforms}
        command = [sys.executable, "-m", "damro_jax", *map(str, argv)]
        return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)

    return run


def test_a_broken_accelerator_build_stops_unless_the_cpu_is_asked_for(with_broken_cuda, folder):
    argv = ["generate", "--model", folder("llava"), "--example", "--prompt", "Hi", "--max-new-tokens", 1]
    stopped = with_broken_cuda(*argv)
    (line,) = stopped.stderr.splitlines()
    assert stopped.returncode == 1 and "the driver is too old" in line and "JAX_PLATFORMS=cpu" in line
    asked = with_broken_cuda(*argv, platforms="cpu")
    assert asked.returncode == 0 and "on the CPU in float32" in asked.stderr


def test_convert_starts_no_accelerator(with_broken_cuda, folder, tmp_path):
    assert with_broken_cuda("convert", folder("llava"), tmp_path / "copy", platforms="cuda").returncode == 0


def failing(*_):
    raise RuntimeError("no engine for this graph")


@pytest.mark.parametrize(
    ("kernel", "note"),
    [
        (attention._head_by_head, ""),
        (lambda queries, keys, values, visible: attention._all_heads(queries, keys, values, None), "differs from"),
        (lambda *arrays: attention._all_heads(*arrays).at[:, -1].set(jnp.nan), "differs from"),
        (failing, "fails (no engine for this graph)"),
    ],
)
def test_cudnn_is_used_only_once_it_agrees_with_xla(kernel, note, monkeypatch, capsys, request):
    calls = []
    monkeypatch.setattr(attention, "_has_cudnn", lambda: True)
    monkeypatch.setattr(attention, "_with_cudnn", lambda *arrays: calls.append(arrays[0].shape) or kernel(*arrays))
    attention.cudnn_is_usable.cache_clear()
    request.addfinalizer(attention.cudnn_is_usable.cache_clear)
    queries, keys = np.random.default_rng(0).normal(size=(2, 1, 8, 2, 16)).astype(jnp.bfloat16)
    arrays = queries[:, :, :, None], keys, keys, np.tri(8, dtype=bool)[None]
    for _ in range(2):
        found = jax.jit(lambda *arrays: attention.attend(*arrays))(*arrays)
        np.testing.assert_allclose(found, attention._all_heads(*arrays), atol=0.02)
    assert len(calls) == (1 if note else 3)
    printed = capsys.readouterr().err
    assert note in printed and printed.count("XLA's is used") == bool(note)


def test_compiling_is_shown_and_only_ours(monkeypatch, capsys):
    def compile_something():
        return jax.jit(lambda x: jnp.sort(x * np.random.default_rng().random()))(np.ones(9))

    monkeypatch.setattr(compiling, "FIRST_NOTICE_SECONDS", 0)
    for _ in compiling.CompileNotices().during(iter([1])):
        compile_something()
    assert not capsys.readouterr().err
    list(compiling.CompileNotices().during(compile_something() for _ in range(2)))
    assert capsys.readouterr().err.count("Compiling for this device") == 1
