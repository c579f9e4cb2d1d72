import io
import json
import subprocess
import sys

import pytest

from damro_jax import cli
from damro_jax.cli import convert, generate

WITHOUT = "import sys; sys.modules.update(dict.fromkeys({!r})); from damro_jax.cli import main; main()"


def damro(*argv, without=("torch", "transformers")):
    command = [sys.executable, "-c", WITHOUT.format(without), *map(str, argv)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_convert_then_generate_without_torch_and_from_cached_programs(
    tiny, reference, folder, photos, tmp_path, monkeypatch
):
    expected = tiny("llava").generate(photos[0], "Describe.", alpha=1, seed=3, max_new_tokens=7)
    monkeypatch.setenv("DAMRO_CACHE", str(tmp_path / "cache"))
    assert damro("convert", folder("llava"), tmp_path / "orbax").returncode == 0
    argv = ["generate", "--model", tmp_path / "orbax", "--image", photos[0], "--prompt", "Describe."]
    argv += ["--alpha", 1, "--seed", 3, "--max-new-tokens", 7]

    as_json = json.loads(damro(*argv, "--json").stdout)
    assert as_json.pop("logprobs") == pytest.approx(expected.logprobs, abs=1e-4)
    ids = as_json.pop("prompt_token_ids")
    assert ids == [960 if each < 0 else each for each in reference("llava").inputs.ids("Describe.")]
    assert as_json == {
        name: getattr(expected, name) for name in ("text", "token_ids", "outlier_indices", "stop_reason")
    }
    compiled = set((tmp_path / "cache/compiled").glob("*-cache"))

    streamed = damro(*argv)
    assert streamed.stdout == expected.text + "\n"
    assert "7 tokens" in streamed.stderr
    assert compiled
    assert set((tmp_path / "cache/compiled").glob("*-cache")) == compiled
    assert f"Running {tmp_path / 'orbax'} on the CPU in float32" in streamed.stderr

    damaged = max(compiled, key=lambda path: path.stat().st_size)
    damaged.write_bytes(damaged.read_bytes()[:100])
    mended = damro(*argv)
    assert mended.stdout == streamed.stdout and "Warning" not in mended.stderr and damaged.stat().st_size > 100


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_needs_no_jax(command):
    finished = damro(command, "--help", without=("jax", "torch"))
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "usage:" in finished.stdout


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--image", "absent.jpg"], "absent.jpg: no such image"),
        (["--model", "./absent"], "./absent is neither a checkpoint folder nor a hub id"),
        (["--outliers", "999"], "--outliers must be"),
        (["--prompt", "dog " * 9000], "past the model's context"),
        (["--prompt", "Hello"], "--prompt is given 2 times"),
        (
            ["--method", "m3id", "--alpha", "5"],
            "m3id has no setting --alpha; its settings are --forgetting, --threshold",
        ),
        (["--noise-step", "5"], "damro has no setting --noise-step"),
        (["--mesh", "big"], "--mesh must be"),
        (["--mesh", "64x2"], "needs 128 devices"),
    ],
)
def test_bad_input_gets_one_line(extra, message, folder, photos):
    argv = ["--model", str(folder("llava")), "--image", str(photos[0]), "--prompt", "Hi", *extra]
    with pytest.raises(SystemExit) as stop:
        cli.run(generate.main, argv)
    assert message in stop.value.code
    assert "\n" not in stop.value.code


def test_convert_refuses_a_folder_that_is_no_checkpoint(tmp_path):
    with pytest.raises(SystemExit, match=r"config\.json is missing"):
        cli.run(convert.main, [str(tmp_path), str(tmp_path / "new")])


def test_a_list_option_that_is_given_again_keeps_both_lists():
    parser = cli.Parser()
    parser.add_argument_group().add_argument("--method", nargs="+", default=("default",))
    assert parser.parse_args(["--method", "a", "b", "--method", "c"]).method == ["a", "b", "c"]


def test_a_terminal_without_a_character_gets_its_escape(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    cli.run(lambda _: print("caf\xe9 \u732b", flush=True), [])
    assert written.getvalue() == b"caf\xe9 \\u732b\n"


def test_leaving_a_stream_early_is_quiet(folder, photos):
    program = "import damro_jax, sys; stream = damro_jax.load(sys.argv[1], mesh='1x1').stream(sys.argv[2], 'Hi')"
    finished = subprocess.run(
        [sys.executable, "-c", f"{program}; next(stream)", folder("llava"), photos[0]], capture_output=True, text=True
    )
    assert finished.returncode == 0 and "Traceback" not in finished.stderr
