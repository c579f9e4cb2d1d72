"""`damro table`, on run folders whose answers are written here so that every cell is known."""

import csv
import io
import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

import damro_jax
from damro_jax import DamroError
from damro_jax.inputs.settings import Sampling
from damro_jax.support.files import write_file, write_json
from damro_jax.tasks.base import Answer, Question
from damro_jax.tasks.chair import Chair
from damro_jax.tasks.mentions import Lexicon
from damro_jax.tasks.pope import Pope

STORED = Path(__file__).parents[1] / "stored/run-1"
IMAGES = 40
AWKWARD = "=1+1 & 50% #_{}~^\\<b>|[x]--\u00e9\u732b"


def write_run(folder, task, answers, model, *, prompt="{question}", **settings):
    """`answers` are by method and seed."""
    methods = {}
    for (method, seed), texts in answers.items():
        methods[name := f"{method}_seed={seed}"] = {"method": method} | asdict(Sampling(seed=seed, **settings))
        for file, text in task.answer_files({"all": [Answer(each, "eos", 2) for each in texts]}, model).items():
            write_file(folder / "answers" / name / file, text)
    about = {"checkpoint": model, "dtype": "float32", "as_released": False}
    record = {"task": task.name, "prompt": prompt, "questions": prompt, "model": about, "methods": methods}
    data = {"data": {"questions": {"all": IMAGES}}, "scoring": task.scoring()}
    write_json(folder / "run.json", {"format": 1, "model": f"hub/{model}", "settings": record} | data)
    write_json(folder / "images.json", [])
    return folder


def pope_run(folder, right, model="small", **settings):
    """By method and seed, how many of the images are answered rightly."""
    task = Pope({"all": [Question("", n, f"{n}.jpg", "A dog?", "yes", {"label": "yes"}) for n in range(IMAGES)]})
    answers = {key: ["Yes"] * count + ["No"] * (IMAGES - count) for key, count in right.items()}
    return write_run(folder, task, answers, model, **settings)


@pytest.fixture
def chair_run(synonyms):
    def write(folder, flawed, model="small", prompt="Describe it."):
        questions = [Question("", n, f"{n}.jpg", "") for n in range(IMAGES)]
        task = Chair(
            {"all": questions}, lexicon=Lexicon(synonyms), truth=dict.fromkeys(range(IMAGES), frozenset(["dog"]))
        )
        answers = {(key, 1): ["A dog and a car."] * n + ["A dog."] * (IMAGES - n) for key, n in flawed.items()}
        return write_run(folder, task, answers, model, prompt=prompt)

    return write


@pytest.fixture
def runs(tmp_path, chair_run):
    chair_run(tmp_path / "a/chair", {"original": 20, "damro": 4})
    pope_run(
        tmp_path / "a/pope",
        {("damro", 1): 36, ("damro", 2): 38, ("original", 1): 20, ("original", 2): 22, ("vcd", 1): 22},
    )
    pope_run(tmp_path / "b/pope", {("original", 1): 30, ("damro", 1): 10}, AWKWARD)
    return tmp_path


def test_a_row_for_each_model_and_method(damro, runs):
    lines = damro("table", runs, "--format", "markdown").splitlines()
    assert lines[0] == "| model | method | POPE accuracy ↑ | POPE F1 ↑ | CHAIR_s ↓ | CHAIR_i ↓ | CHAIR recall ↑ |"
    assert lines[2:5] == [
        "| small | original | 52.50 ±3.54  | 68.82 ±3.04  | 50.0  | 33.3  | **100.0** |",
        r"| small | damro | **92.50 ±3.54\*** | **96.09 ±1.91\*** | **10.0\*** | **9.1\*** | **100.0** |",
        "| small | vcd | 55.00  | 70.97  | -  | -  | -  |",
    ]
    assert r"| original | **75.00** |" in lines[5] and r"| damro | 25.00\* |" in lines[6]
    assert "92.50 ±3.54*^" in damro("table", runs) and "\x1b" not in damro.out
    assert "75.00 [58." in damro("table", runs, "--intervals")


def test_a_terminal_gets_bold_and_its_own_width(runs, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "60")
    text = damro_jax.results_table(runs / "a").text()
    assert "\x1b[1m" in text and "^" not in text and text.count("vcd") == 2


def test_csv_keeps_text_as_text_and_equals_the_records(damro, runs):
    rows = list(csv.DictReader(io.StringIO(damro("table", runs, "--format", "csv"))))
    records = damro_jax.results_table(runs).records()
    assert [list(row) for row in rows] == [list(record) for record in records] and list(rows[0])[:2] == [
        "model",
        "method",
    ]
    assert (rows[3]["model"], records[3]["model"]) == ("'" + AWKWARD, AWKWARD)
    assert float(rows[4]["pope_accuracy_difference"]) == -50 and rows[4]["chair_s"] == ""
    found = {key.removeprefix("pope_accuracy"): value for key, value in records[1].items()}
    assert (found[""], found["_seeds"], found["_difference"], found["_real"], found["_best"]) == (
        92.5,
        2,
        40,
        True,
        True,
    )
    assert found["_low"] < 92.5 < found["_high"] and 0 < found["_difference_low"] < 40 < found["_difference_high"]
    json.dumps(records, allow_nan=False)


def test_latex_compiles(damro, runs, tmp_path):
    table = damro("table", runs, "--format", "latex", "--intervals")
    assert (
        r"\cmidrule(lr){3-4}\cmidrule(lr){5-7}" in table
        and r"\textbf{92.50}" in table
        and r"CHAIR\_s $\downarrow$" in table
    )
    if not shutil.which("pdflatex"):
        pytest.skip("no pdflatex on PATH")
    page = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{table}\end{{document}}"
    (tmp_path / "page.tex").write_text(page)
    done = subprocess.run(["pdflatex", "-halt-on-error", "page.tex"], cwd=tmp_path, capture_output=True, input=b"")
    assert done.returncode == 0, done.stdout.decode(errors="replace")[-800:]


def test_folders_of_one_model_are_pooled_and_paired_only_where_that_is_fair(damro, tmp_path):
    pope_run(tmp_path / "1", {("original", 1): 20})
    pope_run(tmp_path / "2", {("original", 1): 20, ("original", 2): 24, ("damro", 1): 38})
    pope_run(tmp_path / "3", {("vcd", 1): 38}, temperature=0.5)
    table = damro_jax.results_table([tmp_path / name for name in "1232"], metrics="accuracy")
    found = [[record[f"pope_accuracy{key}"] for key in ("", "_seeds", "_real")] for record in table.records()]
    assert (
        found == [[55, 2, None], [95, 1, True], [95, 1, None]]
        and "no original with the same decoding" in table.remarks[-1]
    )


def test_other_prompts_get_other_columns_and_other_weights_other_rows(chair_run, tmp_path):
    chair_run(tmp_path / "short", {"original": 4})
    chair_run(tmp_path / "verbose", {"original": 20}, prompt="Say more.")
    table = damro_jax.results_table(tmp_path, metrics=["CHAIR_s"])
    assert len(table.headings) == 2 and len(table.cells) == 1 and "its own columns" in table.remarks[0]
    for name in ("short", "verbose"):
        record = json.loads((tmp_path / name / "run.json").read_text())
        write_json(tmp_path / name / "run.json", record | {"fingerprints": {"weights": name}})
    assert len(damro_jax.results_table(tmp_path).cells) == 2


def test_two_methods_of_one_name_do_not_pass_for_seeds(tmp_path):
    for seed in (1, 2):
        record = json.loads((pope_run(tmp_path / str(seed), {("mine", seed): 20}) / "run.json").read_text())
        code = {"methods": {f"mine_seed={seed}": {"traced": str(seed)}}}
        write_json(tmp_path / str(seed) / "run.json", record | {"fingerprints": code})
    with pytest.raises(DamroError, match="not from the same code"):
        damro_jax.results_table(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a/pope/run.json"], "is not a folder"),
        (["a/pope/answers"], "is not a run's folder, and holds none"),
        (["a", "--metrics", "bleu"], "have no 'bleu', only accuracy"),
        (["a", "--method", "damro", "opera"], "have no 'opera'"),
    ],
)
def test_bad_input_is_named(damro, runs, arguments, message):
    with pytest.raises(DamroError, match=message):
        damro("table", runs / arguments[0], *arguments[1:])


def test_released_folders_make_a_table_without_their_open_questions(damro):
    lines = damro("table", STORED, "--synonyms", STORED / "data/synonyms.txt").splitlines()
    assert [line.split()[1] for line in lines[2:6]] == ["original", "damro", "vcd", "m3id"] and "CHAIR_s" in lines[0]
    assert "custom: has no answers with a score" in damro.err
    with pytest.raises(DamroError, match="has no answers with a score"):
        damro("table", STORED / "custom")


def test_an_edited_file_is_still_matched_by_its_questions(runs):
    path = runs / "a/pope/answers/vcd_seed=1/all.jsonl"
    before = damro_jax.results_table(runs).records()
    path.write_text("\r\n\r\n".join(path.read_text().splitlines()[::-1]))
    assert damro_jax.results_table(runs).records() == before


def test_a_real_runs_table_agrees_with_its_files_and_needs_no_jax(tiny, pope, varied_verdicts, damro, tmp_path):
    found = tiny("llava").evaluate("pope", tmp_path, **pope, seed=[1, 2], controls=True)
    records = damro_jax.results_table(tmp_path, splits=True).records()
    folded = found.statistics["over_seeds"]["scores"]
    assert [record["method"] for record in records] == list(folded) and "yes-bias-for-damro" in folded
    for record in records:
        expected = folded[record["method"]]["popular"]["f1"]
        ours = [record[f"pope_popular_f1{key}"] for key in ("", "_low", "_high")]
        assert ours == pytest.approx([expected[key] for key in ("value", "low", "high")], abs=0.006)
    assert damro("score", "pope", "--answers", tmp_path, "--json")["damro_seed=2"] == found.scores["damro_seed=2"]
    program = f"import sys, damro_jax; damro_jax.results_table({str(tmp_path)!r}); assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
