"""Kills, full disks, meshes and several hosts: each must end with the files of an uninterrupted run."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys

import jax
import pytest

from damro_jax import DamroError
from damro_jax.runs.hosts import join
from damro_jax.runs.journal import read_journal
from tests.support import results

# Dies, with no cleaning up, once some answers are on the disk and others are not.
KILLED = """
import os, signal, sys, time
from damro_jax.checkpoint import loaded
from damro_jax.cli import evaluate
from damro_jax.runs.journal import read_journal
from pathlib import Path

def run(self, *args, run=loaded.LoadedModel.answer, **options):
    for number, result in enumerate(run(self, *args, **options)):
        while number == 20 and len(read_journal(Path(sys.argv[-1], "journal.jsonl"))) < 20:
            time.sleep(0.02)
        if number == 25:
            os.kill(os.getpid(), signal.SIGKILL)
        yield result

loaded.LoadedModel.answer = run
evaluate.main(sys.argv[1:])
"""
# No file may grow, from the moment that the first answer is ready.
FULL_DISK = """
import resource
from damro_jax import cli
from damro_jax.checkpoint import loaded
from damro_jax.cli import evaluate

def run(self, *args, run=loaded.LoadedModel.answer, **options):
    answers = list(run(self, *args, **options))
    resource.setrlimit(resource.RLIMIT_FSIZE, (%d, resource.RLIM_INFINITY))
    return answers

loaded.LoadedModel.answer = run
cli.run(evaluate.main)
"""


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(*processes):
    try:
        return [(*process.communicate(timeout=240), process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def two_hosts(*argvs):
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = ["--distributed", "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--num-processes", 2]
    return finish(
        *(start("-m", "damro_jax.evaluate", *argv, *cluster, "--process-id", n) for n, argv in enumerate(argvs))
    )


@pytest.fixture(scope="module")
def killed(pope_argv, finished, tmp_path_factory):
    out = tmp_path_factory.mktemp("killed")
    ((printed, errors, code),) = finish(start("-c", KILLED, *pope_argv, "--out", out))
    assert code == -signal.SIGKILL, errors
    assert not printed and not (out / "scores.json").exists() and 20 <= len(read_journal(out / "journal.jsonl")) <= 25
    return out


def assert_whole(out, finished):
    assert results(out) == results(finished.folder)
    assert len(read_journal(out / "journal.jsonl")) == 72, "some answer was made twice"


def test_a_killed_run_resumes(damro, killed, pope_argv, finished, tmp_path):
    out = shutil.copytree(killed, tmp_path / "run")
    (out / ".0.damro-draft").write_text("left by a kill while writing")
    damro("evaluate", *pope_argv, "--out", out)
    assert_whole(out, finished)
    assert (out / "run.json").read_text() == (finished.folder / "run.json").read_text()


def test_a_full_disk_loses_nothing(damro, killed, pope_argv, finished, tmp_path):
    out = shutil.copytree(killed, tmp_path / "run")
    before, room = read_journal(out / "journal.jsonl"), (out / "journal.jsonl").stat().st_size + 30
    ((printed, errors, code),) = finish(start("-c", FULL_DISK % room, *pope_argv, "--out", out))
    assert (printed, code) == ("", 1) and "cannot write" in errors and "Traceback" not in errors
    assert read_journal(out / "journal.jsonl") == before
    damro("evaluate", *pope_argv, "--out", out)
    assert_whole(out, finished)


@pytest.mark.parametrize("mesh", ["8x1", "2x4"])
def test_a_mesh_resumes_what_one_device_began(damro, killed, pope_argv, finished, tmp_path, mesh):
    out = shutil.copytree(killed, tmp_path / "run")
    damro("evaluate", *pope_argv, "--out", out, "--mesh", mesh)
    ours, theirs = results(out), results(finished.folder)
    # A mesh sums in another order, so a probability can tip an interval's second decimal.
    figures = [jax.tree.leaves(json.loads(files.pop("statistics.json"))) for files in (ours, theirs)]
    assert figures[0] == pytest.approx(figures[1], abs=0.0101)
    assert ours == theirs
    assert len(read_journal(out / "journal.jsonl")) == 72, "some answer was made twice"


def test_two_hosts_make_one_set_of_results(killed, pope_argv, finished, tmp_path, monkeypatch):
    monkeypatch.setenv("DAMRO_CACHE", str(tmp_path / "cache"))
    out = shutil.copytree(killed, tmp_path / "run")
    first, second = two_hosts([*pope_argv, "--out", out], [*pope_argv, "--out", tmp_path / "unused"])
    assert (first[2], second[2]) == (0, 0), first[1] + second[1]
    assert str(finished) in first[0] and "accuracy" not in second[0] and not (tmp_path / "unused").exists()
    assert_whole(out, finished)
    assert '"hosts": 2' in (out / "run.json").read_text()
    # A program's key holds its devices, so each host has a loop of its own to keep.
    assert len(list(tmp_path.glob("cache/compiled/jit_advance-*-cache"))) == 2


def test_a_host_of_a_cluster_ends_on_sigterm():
    program = "import sys, time; from damro_jax.runs.hosts import join; join(True, sys.argv[1], 1, 0)"
    program += "; print(flush=True); time.sleep(60)"
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    process = start("-c", program, address)
    process.stdout.readline()
    process.terminate()
    assert finish(process)[0][2] == -signal.SIGTERM


@pytest.mark.parametrize(
    ("environment", "devices"),
    [
        ({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2"}, []),
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_NODES": "2"}, None),
        ({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2", "JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, []),
    ],
)
def test_one_task_a_host_keeps_all_its_gpus(environment, devices, monkeypatch):
    def initialize(*_, local_device_ids, **__):
        raise ValueError(f"devices {local_device_ids}")

    monkeypatch.setattr("os.environ", environment)
    monkeypatch.setattr("jax.distributed.initialize", initialize)
    with pytest.raises(DamroError, match=re.escape(f"devices {devices}")):
        join(True)


def test_a_host_with_other_settings_stops_both(pope_argv, finished, tmp_path):
    argv = [*pope_argv, "--out", tmp_path]
    for _, errors, code in two_hosts(argv, [*argv, "--seed", 1]):
        assert code == 1 and "seed was 42, is 1" in errors and "Traceback" not in errors
    assert not (tmp_path / "scores.json").exists()
