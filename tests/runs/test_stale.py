"""A folder's answers, and a compiled program, serve again only for the weights and the code that made them."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import damro_jax
from damro_jax import DamroError
from damro_jax.methods import Damro, Edited, Method, NoImage, Outliers
from damro_jax.runs.journal import read_journal
from tests.support import read_rows, write_rows

STORED = Path(__file__).parents[1] / "stored/run-1"
ATTENTION = "language_model.model.layers.0.self_attn.o_proj.weight"
GAIN = 1.0


def change_one_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors[ATTENTION][3, 5] += 1
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def test_edited_weights_are_refused(folder, finished, pope, tmp_path):
    model, out = (
        shutil.copytree(folder("llava"), tmp_path / "model"),
        shutil.copytree(finished.folder, tmp_path / "run"),
    )
    loaded = damro_jax.load(model, dtype="float32", mesh="1x1")
    assert loaded.evaluate("pope", out, **pope).scores == finished.scores
    change_one_weight(model)
    with pytest.raises(DamroError, match=r"the weights are not the same|model\.checkpoint was"):
        damro_jax.run_evaluation(model, "pope", out, **pope)
    with pytest.raises(DamroError, match="have changed since they were loaded"):
        loaded.evaluate("pope", tmp_path / "new", **pope)


def test_weights_edited_in_memory_are_refused(folder, finished, pope, tmp_path):
    model = damro_jax.load(folder("llava"), dtype="float32", mesh="1x1")
    weight = model.network.decoder.layers[0].out.weight
    weight.set_value(0 * weight.get_value())
    with pytest.raises(DamroError, match="the weights are not the same"):
        model.evaluate("pope", shutil.copytree(finished.folder, tmp_path / "run"), **pope)


def own_method():
    """Made anew each time, as by running a notebook's cell again."""

    @dataclass(frozen=True)
    class Dimmed(Edited):
        share = 0.5

        def edit(self, pixels, key):
            return self.share * pixels

    @dataclass(frozen=True)
    class Mine(Method):
        name = "mine"
        view, strength, bias = Dimmed, 1.0, np.zeros(1024, np.float32)

        def negative(self):
            return self.view()

        def combine(self, full, negative, step):
            return full + GAIN * self.strength * (full - negative) + self.bias

    return Mine


EDITS = {
    "combine": lambda kind, patch: patch.setattr(kind, "combine", lambda self, full, negative, step: negative),
    "negative": lambda kind, patch: patch.setattr(kind, "negative", lambda self: NoImage()),
    "class variable": lambda kind, patch: patch.setattr(kind, "strength", 3.0),
    "array": lambda kind, patch: patch.setattr(kind, "bias", np.where(np.arange(1024) == 500, 9, kind.bias)),
    "global": lambda kind, patch: patch.setitem(globals(), "GAIN", 3.0),
    "view": lambda kind, patch: patch.setattr(kind.view, "share", -1.0),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_method_neither_resumes_nor_runs_the_old_program(edit, tiny, pope, tmp_path, monkeypatch):
    def chances(kind, out):
        found = tiny("llava").evaluate("pope", tmp_path / out, **pope, method=kind(), expected_only=True)
        return [answer.yes for answer in found.answers["mine"]["random"]]

    kind = own_method()
    before = chances(kind, "run")
    assert chances(own_method(), "run") == before
    EDITS[edit](kind, monkeypatch)
    with pytest.raises(DamroError, match="the code of method mine is not the same"):
        chances(kind, "run")
    assert chances(kind, "new") != pytest.approx(before, rel=1e-3)


def test_under_another_jax_the_source_decides(tiny, pope, tmp_path, monkeypatch):
    def evaluate(kind):
        tiny("llava").evaluate("pope", tmp_path, **pope, method=kind(), expected_only=True)
        record = json.loads((tmp_path / "run.json").read_text())
        record["fingerprints"]["methods"]["mine"] |= {"jax": "0.1", "traced": "another program"}
        (tmp_path / "run.json").write_text(json.dumps(record))

    evaluate(kind := own_method())
    evaluate(kind)
    EDITS["negative"](kind, monkeypatch)
    with pytest.raises(DamroError, match="the code of method mine"):
        evaluate(kind)


def test_a_subclass_does_not_pass_for_the_method_that_it_is_named_after(tiny, finished, pope, tmp_path):
    class Fewer(Damro):
        def negative(self):
            return Outliers(1)

    out = shutil.copytree(finished.folder, tmp_path / "run")
    with pytest.raises(DamroError, match="the code of method damro"):
        tiny("llava").evaluate("pope", out, **pope, method=["original", Fewer()])


def test_a_method_need_not_be_a_dataclass(tiny, photos):
    class Favour(Method):
        def __init__(self, token):
            self.token = token

        def combine(self, full, negative, step):
            return full.at[self.token].add(100)

    for token in (400, 500):
        assert tiny("llava").generate(photos[0], "Hi", method=Favour(token), max_new_tokens=1).token_ids == [token]


@pytest.mark.parametrize(
    ("combine", "message"),
    [
        (lambda full: jnp.log(full), r"method broken: combine gave NaN.*0\.jpg at token 1"),
        (lambda full: full - jnp.inf, "-inf for every token"),
        (lambda full: full[:5], r"method broken: combine must return one array of shape \(1024,\), not shape \(5,\)"),
        (lambda full: full if full.max() > 0 else -full, "method broken: combine failed as JAX traced it"),
    ],
)
def test_a_mistake_in_combine_is_not_blamed_on_the_weights(combine, message, tiny, photos):
    kind = type("Broken", (Method,), {"name": "broken", "combine": lambda self, full, *_: combine(full)})
    with pytest.raises(DamroError, match=message) as raised:
        tiny("llava").generate(photos[0], "Hi", method=kind(), max_new_tokens=1)
    assert "weights" not in str(raised.value)


STORED_RUNS = {
    "pope": {"questions": "data/random.jsonl", "method": ["original", "damro", "vcd", "m3id"]},
    "chair": {"questions": "data/captions.jsonl", "synonyms": "data/synonyms.txt", "objects": "data/objects.json"},
    "custom": {"questions": "data/prompts.jsonl"},
}


@pytest.mark.parametrize("task", STORED_RUNS)
def test_a_folder_stored_in_format_1_opens_and_resumes(task, damro, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    assert damro("compare", task, *(["--synonyms", "data/synonyms.txt"] if task == "chair" else []), "--json")
    entries = read_journal(journal := Path(task, "journal.jsonl"))
    journal.write_text(json.dumps(entries[:-3]))
    shutil.rmtree(f"{task}/answers")

    def resume():
        options = {"dtype": "float32", "mesh": "1x1", "max_new_tokens": 4}
        return damro_jax.run_evaluation("model", task, task, **options, **STORED_RUNS[task])

    resume()
    assert len(read_journal(journal)) == len(entries)
    for stored in (STORED / task).glob("answers/*/*"):
        assert stored.relative_to(STORED).read_text() == stored.read_text()
    change_one_weight(Path("model"))
    with pytest.raises(DamroError, match="choose another folder"):
        resume()


def test_a_released_folder_goes_on_with_the_prompts_that_it_stripped(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    asked = Path("data/prompts.jsonl")
    write_rows(asked, [row | {"prompt": f" {row['prompt']}\n"} for row in read_rows(asked)])
    journal = Path("custom/journal.jsonl")
    journal.write_text(json.dumps(read_journal(journal)[:-1]))
    options = {"dtype": "float32", "mesh": "1x1", "max_new_tokens": 4, "questions": asked}
    for _ in range(2):
        damro_jax.run_evaluation("model", "custom", "custom", **options)
        assert "stripped the spaces" in capsys.readouterr().err
    for stored in (STORED / "custom").glob("answers/*/*"):
        assert stored.relative_to(STORED).read_text() == stored.read_text()
    assert damro_jax.run_evaluation("model", "custom", "new", **options).task.questions[0].text[0] == " "


def test_a_released_folder_goes_on_without_the_pictures_that_it_passed_over(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    shutil.copy("data/1.png", "data/3.jfif")
    options = {"dtype": "float32", "mesh": "1x1", "max_new_tokens": 4, "images": "data"}
    options |= {"synonyms": "data/synonyms.txt", "objects": "data/objects.json"}
    assert len(damro_jax.run_evaluation("model", "chair", "chair", **options).task.questions) == 2
    assert "passed over ['3.jfif']" in capsys.readouterr().err
    with pytest.raises(DamroError, match="has nothing on 1 of 3 images"):
        damro_jax.run_evaluation("model", "chair", "new", **options)
