"""A folder takes on further methods, seeds and grid points: only what is new is answered, and nothing is lost."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import damro_jax
from damro_jax import DamroError
from damro_jax.runs import folder as folders
from damro_jax.runs.journal import read_journal
from tests.runs.test_evaluate import texts
from tests.runs.test_stale import EDITS, STORED, STORED_RUNS, own_method
from tests.support import results

REQUESTS = 36
SWEEP = ["icd.placement=system", "icd.placement=question"]


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "run")


@pytest.fixture
def grow(tiny, pope, out):
    return lambda **options: tiny("llava").evaluate("pope", out, **pope | options)


def variants_answered(out):
    return len(read_journal(out / "journal.jsonl")) / REQUESTS


def test_another_method_joins_those_that_the_command_does_not_name(grow, out, finished, tiny, pope, tmp_path):
    grown = grow(method="m3id")
    assert variants_answered(out) == 3 and list(grown.scores) == ["original", "damro", "m3id"]
    at_once = tiny("llava").evaluate("pope", tmp_path / "whole", **pope, method=["original", "damro", "m3id"])
    assert results(out) == results(at_once.folder)
    assert results(grow().folder) == results(at_once.folder) and variants_answered(out) == 3


def test_further_seeds_and_points_take_over_the_answers_that_are_there(grow, out, finished, compare):
    grown = grow(seed=[42, 1])
    assert variants_answered(out) == 4 and texts(grown, "damro_seed=42") == texts(grown, "damro") == texts(
        finished, "damro"
    )
    assert grown.statistics["over_seeds"]["seeds"] == {"original": [42, 1], "damro": [42, 1]}
    assert [each["seeds"] for each in compare(out)] == [[2, 2]]
    grown = grow(method="damro", seed=[42, 1], alpha=[1, 2])
    assert variants_answered(out) == 6
    assert list(grown.statistics["over_seeds"]["seeds"]) == ["original", "damro_alpha=2", "damro_alpha=1"]


def test_a_name_keeps_its_settings(grow, out, finished):
    with pytest.raises(DamroError, match=r"methods\.damro\.alpha was 2.*, is 1.*as in --seed 42 1"):
        grow(method=["vcd", "damro"], alpha=1)
    assert (out / "run.json").read_text() == (finished.folder / "run.json").read_text()


def test_a_control_that_draws_nothing_is_answered_once_and_stays(grow, out):
    grow(controls=True)
    grown = grow(controls=True, seed=[1, 2])
    assert variants_answered(out) == 5 + 2 * 4 and [each.seed for each in grown.board.rows["greedy"]] == [42]
    assert "yes-bias-for-m3id" in grow(method="m3id").scores


def test_a_methods_code_binds_it_through_other_commands_and_seeds(grow, monkeypatch):
    kind = own_method()
    grow(method=kind())
    grow(method="m3id")
    EDITS["class variable"](kind, monkeypatch)
    for seed in (42, [1, 2]):
        with pytest.raises(DamroError, match="the code of method mine"):
            grow(method=kind(), seed=seed)


def test_an_interrupted_addition_spoils_nothing_and_resumes(grow, out, tiny, finished, compare, damro, monkeypatch):
    model, answer = tiny("llava"), tiny("llava").answer

    def interrupt(after, **options):
        def some(*args, **keywords):
            yield from list(answer(*args, **keywords))[:after]
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(model, "answer", some)
            grow(**options)

    # With no answer made, the name is not bound to these settings.
    interrupt(0, method="m3id", threshold=0.5)
    interrupt(10, method="m3id")
    assert len(compare(out)) == 1 and "m3id: unfinished" in damro.err
    assert list(grow(method="vcd").scores) == ["original", "damro", "vcd"] and len(compare(out)) == 2
    assert list(grow(method="m3id").scores) == ["original", "damro", "m3id", "vcd"] and len(compare(out)) == 3
    assert variants_answered(out) == 4


def test_a_kill_at_any_write_loses_nothing(tiny, pope, finished, compare, tmp_path, monkeypatch):
    """Files are replaced in one step, so a copy after each is every state that a kill can leave."""
    out, states, replace = shutil.copytree(finished.folder, tmp_path / "run"), [], Path.replace

    def replace_and_copy(draft, target):
        replace(draft, target)
        if target.is_relative_to(out) and (target.parent == out or target.name == "random.jsonl"):
            states.append(shutil.copytree(out, tmp_path / str(len(states))))

    options = pope | {"method": ["m3id", "damro"]}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_copy)
        tiny("llava").evaluate("pope", out, **options)
    assert len(states) > 6
    for state in states:
        assert compare(state)[0]["a"] == compare(finished.folder)[0]["a"]
        tiny("llava").evaluate("pope", state, **options)
        assert results(state) == results(out) and variants_answered(state) == 3


def test_a_released_folder_grows(tmp_path, monkeypatch, damro):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    before = read_journal(Path("pope/journal.jsonl"))
    options = {"dtype": "float32", "mesh": "1x1", "max_new_tokens": 4} | STORED_RUNS["pope"]
    grown = damro_jax.run_evaluation("model", "pope", "pope", **options | {"method": "damro", "seed": [42, 1]})
    after = read_journal(Path("pope/journal.jsonl"))
    assert after[: len(before)] == before and len(after) == len(before) * 5 / 4
    for stored in (STORED / "pope").glob("answers/*/*"):
        assert stored.relative_to(STORED).read_text() == stored.read_text()
    assert list(grown.board.rows) == ["original", "damro", "vcd", "m3id"]
    assert folders.read_run(Path("pope"))["format"] == 1


def test_seeds_fold_into_one_row_everywhere(tiny, pope, varied_verdicts, compare, tmp_path):
    found = tiny("llava").evaluate("pope", tmp_path, **pope, seed=[1, 2, 3], controls=True)
    assert [len(table.rows) for table in found.tables()] == [4, 6, 5, 1, 5]
    assert str(found).startswith("POPE accuracy (higher is better): damro ") and (tmp_path / "sweep.png").exists()
    over_seeds = json.loads((tmp_path / "statistics.json").read_text())["over_seeds"]
    values = [found.scores[f"damro_seed={seed}"]["mean"]["accuracy"] for seed in (1, 2, 3)]
    folded = over_seeds["scores"]["damro"]["mean"]["accuracy"]
    assert (folded["value"], folded["spread"]) == pytest.approx((np.mean(values), np.std(values, ddof=1)), abs=0.02)
    assert folded["spread"] > 0
    first, *others = compare(tmp_path)
    assert len(others) == 3 and first["seeds"] == [3, 3] and first["answers"] == 3 * 48
    assert (
        first["difference"]["mean"]["accuracy"]
        == over_seeds["scores_differences"]["damro - original"]["mean"]["accuracy"]
    )
    assert compare(tmp_path, "--method", "original", "damro_seed=2")[0]["seeds"] == [3, 1]


def test_a_grid_over_a_field_that_is_no_number(tiny, pope, tmp_path):
    found = tiny("llava").evaluate("pope", tmp_path, **pope, method=["original", "icd"], set=SWEEP, expected_only=True)
    assert len(found.board.rows) == 3 and "the best of 2 settings" in str(found) and (tmp_path / "sweep.png").exists()
