import json
from importlib import import_module

import pytest

from tests.evaluation.support import SYNONYMS, pope_rows, write_rows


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
        import_module(f"damro_jax.{command}").main(list(map(str, arguments)))
        run.out, run.err = capsys.readouterr()
        return json.loads(run.out) if "--json" in arguments else run.out

    return run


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
