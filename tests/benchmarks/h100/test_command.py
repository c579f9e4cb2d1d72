"""`python -m benchmarks`, where some packages are not installed."""

import json
import os
import site
import subprocess
import venv
from pathlib import Path

import pytest


def benchmarks(tmp_path, without, *arguments):
    """Runs the command on links to every installed package but those whose names start as in `without`."""
    packages = tmp_path / "packages"
    packages.mkdir()
    installed = {path.name: path for folder in site.getsitepackages() for path in Path(folder).glob("*")}
    for name, path in installed.items():
        if not name.startswith(without):
            (packages / name).symlink_to(path)
    venv.create(tmp_path / "bare", symlinks=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    if "conversation" in arguments:
        environment["JAX_PLATFORMS"] = "cpu"
    return subprocess.run(
        [tmp_path / "bare/bin/python", "-m", "benchmarks", *map(str, arguments)],
        cwd=Path(__file__).parents[3],
        env=environment | {"PYTHONPATH": str(packages)},
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
def test_modelling_and_timing_need_no_pytorch(tmp_path):
    options = (
        "--baselines",
        "none",
        "--layers",
        1,
        "--tokens",
        3,
        "--dtype",
        "bfloat16",
        "--json",
        tmp_path / "out.json",
    )
    done = benchmarks(tmp_path, ("torch", "transformers"), "h100-conversation", "conversation", *options)
    assert done.returncode == 0, done.stderr
    assert "Modelled, not measured" in done.stdout
    record = json.loads((tmp_path / "out.json").read_text())
    assert "torch" not in record["versions"]
    assert record["workloads"]["conversation"]["timings"][0]["warm"] > 0
    modelled = record["h100"]["conversation"]
    assert modelled["counters"]["decode_steps"] == 2
    assert modelled["seconds"] == pytest.approx(sum(stage["seconds"] for stage in modelled["stages"].values()))
    assert modelled["ms_a_token"] == pytest.approx(1e3 * modelled["seconds"] / 3)
    assert 0 < modelled["stages"]["decode"]["scopes"]["sample"]["seconds"] < modelled["stages"]["decode"]["seconds"]


def test_without_the_gpu_compiler_one_line_says_what_to_install(tmp_path):
    done = benchmarks(tmp_path, ("jax_cuda", "jax_plugins"), "h100")
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "pip install" in line
