"""`damro study`: H and F on worked cases, and a whole run against transformers."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from damro_jax import DamroError, study_attention
from damro_jax.attention_maps.consistency import PROMPT, Caption, summarise
from damro_jax.attention_maps.probes import outlier_share, overlap_counts
from damro_jax.attention_maps.study_plots import save_plots
from damro_jax.cli.study import main

TOKENS = 10


def test_h_and_f_on_a_worked_case():
    saliency = -np.arange(12.0)  # The encoder ranks the tokens 0, 1, 2, ...
    attention = np.zeros(12)
    attention[[1, 0, 11, 2, 10, 3, 4, 5, 6, 7, 8, 9]] = np.arange(12, 0, -1) / 200  # And the decoder, in this order.
    assert overlap_counts(saliency, attention).tolist() == [0, 2, 2, 3, 3, 4, 5, 6, 7, 8]
    assert outlier_share(saliency, attention) == pytest.approx((11 + 12 + 9) / 78)
    assert outlier_share(saliency, 0 * attention) == 0


def caption(values, mentions):
    return Caption(np.repeat(np.array(values, float)[:, None], 11, 1), mentions)


def test_a_caption_counts_once_and_so_does_each_mention():
    levels = summarise(
        [
            caption([0.1, 0.2, 0.6], [(0, False), (2, True)]),
            caption([0.4, 0.8], [(0, False), (1, False)]),
            caption([0.2], []),
            caption([], []),
        ]
    )
    found = {
        (level, group): (each.get("count"), each["F"]["value"])
        for level in levels
        for group, each in levels[level].items()
    }
    assert found == {
        ("sentence", "hallucinated"): (1, pytest.approx(0.3)),
        ("sentence", "true"): (2, pytest.approx(0.4)),
        ("sentence", "difference"): (None, pytest.approx(-0.1)),
        ("object", "hallucinated"): (1, pytest.approx(0.6)),
        ("object", "true"): (3, pytest.approx(1.3 / 3)),
        ("object", "difference"): (None, pytest.approx(0.6 - 1.3 / 3)),
    }


def test_repeating_a_mention_in_one_image_does_not_narrow_the_interval():
    values = np.random.default_rng(0).uniform(size=30)
    once, often = (summarise([caption([v], [(0, True)] * n) for v in values])["object"] for n in (1, 20))
    assert often["hallucinated"]["F"] == pytest.approx(once["hallucinated"]["F"])
    assert once["hallucinated"]["F"]["high"] - once["hallucinated"]["F"]["low"] == pytest.approx(
        2 * 2.045 * values.std(ddof=1) / 30**0.5, rel=0.1
    )


def test_an_empty_group_is_null_and_still_plots(tmp_path):
    levels = summarise([caption([0.5], [])])
    assert levels["object"]["hallucinated"]["F"] == {"value": None, "low": None, "high": None}
    json.dumps(levels, allow_nan=False)
    save_plots(levels, tmp_path)
    assert Image.open(tmp_path / "overlap.png").format == "PNG"


@pytest.fixture
def data(photos, tmp_path):
    """A random model's words are w700, w701 and so on. The even ones name a dog, which is there; the odd, a cat."""
    (tmp_path / "images").mkdir()
    for number, photo in enumerate(photos[:3]):
        shutil.copy(photo, tmp_path / "images" / f"{number}.jpg")
    lines = [", ".join([name, *(f"w{n}" for n in range(odd, 960, 2))]) for odd, name in enumerate(["dog", "cat"])]
    (tmp_path / "synonyms.txt").write_text("\n".join(lines))
    (tmp_path / "objects.json").write_text(json.dumps({number: ["dog"] for number in range(3)}))
    return {name.partition(".")[0]: tmp_path / name for name in ("images", "synonyms.txt", "objects.json")}


def test_a_run_matches_transformers_and_changes_no_token(tiny, reference, data, tmp_path):
    model, oracle = tiny("llava"), reference("llava")
    study = study_attention(model, tmp_path / "out", max_new_tokens=TOKENS, **data)
    written = (tmp_path / "out" / "answers" / "original" / "captions.jsonl").read_text().splitlines()
    shares = {True: [], False: []}
    for path, found, row in zip(
        sorted(data["images"].iterdir()), study.captions, map(json.loads, written), strict=True
    ):
        plain, seen = model.generate(path, PROMPT, method="original", max_new_tokens=TOKENS), oracle.encode(path)
        assert row["caption"] == plain.text
        attention = oracle.attention(oracle.whole(seen, PROMPT), plain.token_ids).numpy()
        share = attention[:, seen.outliers(3)].sum(1) / attention.sum(1)
        overlap = [
            [len({*seen.outliers(i)} & {*np.argsort(-each)[:i]}) / i for i in range(1, 11)] for each in attention
        ]
        np.testing.assert_allclose(found.measures, np.column_stack([overlap, share]), rtol=1e-3)
        named = sorted(row["hallucinated"] + row["correct"], key=lambda mention: mention["span"])
        for (token, hallucinated), mention in zip(found.mentions, named, strict=True):
            assert mention["word"].startswith(oracle.tokenizer.decode(plain.token_ids[token]).strip())
            assert hallucinated == (mention["object"] == "cat")
            shares[hallucinated].append(share[token])
    assert all(shares.values())
    saved = json.loads((tmp_path / "out" / "study.json").read_text())["levels"]
    assert saved == study.levels
    for group, hallucinated in {"hallucinated": True, "true": False}.items():
        assert saved["object"][group]["F"]["value"] == pytest.approx(np.mean(shares[hallucinated]), rel=1e-3)


def test_an_interrupted_run_resumes_to_the_same_result(tiny, data, tmp_path, monkeypatch):
    model, options = tiny("llava"), data | {"max_new_tokens": TOKENS}
    whole, run, answered = study_attention(model, tmp_path / "whole", **options), model.answer, []

    def one_answer_at_a_time(*args, **keywords):
        for count, answer in enumerate(run(*args, **keywords)):
            if count and len(answered) == 1:
                raise KeyboardInterrupt
            answered.append(answer[0])
            yield answer

    monkeypatch.setattr(model, "answer", one_answer_at_a_time)
    with pytest.raises(KeyboardInterrupt):
        study_attention(model, tmp_path / "out", **options)
    assert not (tmp_path / "out" / "study.json").exists()
    resumed = study_attention(model, tmp_path / "out", **options)
    assert sorted(answered) == [0, 1, 2]
    for first, second in zip(whole.captions, resumed.captions, strict=True):
        np.testing.assert_allclose(first.measures, second.measures, rtol=1e-4)
        assert first.mentions == second.mentions
    with pytest.raises(DamroError, match="layer was 1, is 0"):
        study_attention(model, tmp_path / "out", layer=0, **options)


def arguments(model, data, out):
    options = data | {"model": model, "out": out, "mesh": "1x1", "max-new-tokens": TOKENS}
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]


def test_the_command_prints_a_table_and_writes_plots(folder, data, tmp_path, capsys):
    main(arguments(folder("llava"), data, tmp_path / "out"))
    saved = json.loads((tmp_path / "out" / "study.json").read_text())
    assert f"{saved['levels']['object']['true']['F']['value']:.4f} [" in capsys.readouterr().out
    assert json.loads((tmp_path / "out" / "run.json").read_text())["settings"]["prompt"] == PROMPT
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == {"overlap.png", "share.png"}


@pytest.mark.parametrize(
    ("name", "options", "message"), [("instructblip", [], "not patches"), ("llava", ["--layer", "9"], "--layer")]
)
def test_bad_input_is_refused_before_the_folder_is_made(folder, data, tmp_path, name, options, message):
    with pytest.raises(DamroError, match=message):
        main([*arguments(folder(name), data, tmp_path / "out"), *options])
    assert not (tmp_path / "out").exists()
