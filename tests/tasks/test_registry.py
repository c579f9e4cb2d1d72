"""A new benchmark is what stands here above the tests, and one line in the registry."""

import re
import subprocess
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import damro_jax
from damro_jax.cli import COMMANDS, Parser
from damro_jax.tasks.base import IMAGES, Column, Option, Outcome, Question, Task, percent
from damro_jax.tasks.questions import question_files, read_splits
from damro_jax.tasks.registry import BENCHMARKS, Benchmark
from tests.support import read_rows, write_rows


@dataclass
class Spotting(Task):
    name = "spotting"
    title = "Spotting"
    about = "whether an answer holds its label"
    options = Option("questions", "FILE", "rows of `image`, `text` and `label`", many=True), IMAGES
    columns = (Column("found", "found"),)
    headline = ("found",)

    def outcome(self, question, answer):
        return Outcome(question.label in answer.text, str(question.label in answer.text))

    def counts(self, split, answers):
        return np.array([[1, q.label in a.text] for q, a in zip(self.splits[split], answers, strict=True)], float)

    def metrics(self, sums):
        return {"found": percent(sums[..., 1], sums[..., 0])}


def load_spotting(questions=None, images=None):
    def convert(row):
        label = row.text("label")
        return Question(row.where, None, row.text("image"), row.text("text"), label, {"label": label})

    return Spotting(*read_splits(question_files(questions), convert, images))


@pytest.fixture
def registered():
    BENCHMARKS.append(Benchmark(Spotting, load_spotting))
    yield
    BENCHMARKS.pop()


def test_a_new_benchmark_is_evaluated_scored_and_compared(registered, damro, compare, folder, photos, tmp_path):
    rows = [{"image": photo.name, "text": f"What is {n}?", "label": str(n)} for photo in photos for n in range(4)]
    data = ["--questions", write_rows(tmp_path / "q.jsonl", rows), "--images", photos[0].parent]
    model = ["--model", folder("llava"), "--mesh=1x1", "--max-new-tokens=6"]
    assert "Spotting" in damro("evaluate", "spotting", *model, *data, "--out", tmp_path / "run")
    answers = tmp_path / "run/answers/damro/q.jsonl"
    share = 100 * np.mean([row["label"] in row["output"] for row in read_rows(answers)])
    assert 0 < share < 100
    assert damro("score", "spotting", "--answers", answers, "--json") == {"found": pytest.approx(share)}
    (found,) = compare(tmp_path / "run")
    assert found["task"] == "spotting" and found["b"]["mean"]["found"]["value"] == round(share, 2)


@pytest.mark.parametrize("part", ["cli", "attention_maps", "reports", "runs", "scoring"])
def test_no_other_part_names_a_task(part):
    names = re.compile("|".join(rf"(?<![a-z]){each.task.name}(?![a-z])" for each in BENCHMARKS if each.task.columns))
    for path in (Path(damro_jax.__file__).parent / part).rglob("*.py"):
        assert not names.findall(path.read_text().lower()), path


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_has_help(command, monkeypatch):
    def check(parser, *_):
        for action in parser._actions:
            assert action.help, f"{parser.prog} {action.dest}"
            for inner in action.choices.values() if isinstance(action.choices, dict) else ():
                check(inner)
        return parser.format_help()

    monkeypatch.setattr(Parser, "parse_args", lambda parser, *_: sys.exit(check(parser)))
    with pytest.raises(SystemExit, match="usage"):
        import_module(f"damro_jax.cli.{command}").main([])


def test_no_commands_help_imports_jax():
    modules = ", ".join(f"damro_jax.cli.{command}" for command in COMMANDS)
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'jax' not in sys.modules"], check=True)
