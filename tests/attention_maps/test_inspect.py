"""`damro inspect`: its arrays against transformers, and its command."""

import numpy as np
import pytest
import torch
from PIL import Image

from convert.reference import Reference, contrast
from damro_jax import DamroError, inspect_attention
from damro_jax.attention_maps.heatmaps import BAR, SIDE, overlay
from damro_jax.attention_maps.spelling import Spelling
from damro_jax.cli.inspect import main
from tests.support import quick_on

PROMPT = "Describe this image."
SETTINGS = {"alpha": 2.0, "outliers": 4, "max_new_tokens": 8}


@pytest.mark.parametrize(
    ("family", "layer"), [("llava", -1), ("llava", 0), ("llava-next", -1), ("instructblip", -1), ("smolvlm", -1)]
)
def test_maps_match_transformers(family, tiny, folder, photos, layer):
    found = inspect_attention(tiny(family), photos[0], PROMPT, layer=layer, **SETTINGS)
    reference = Reference(folder(family))
    seen = reference.encode(photos[0])
    assert found.outlier_indices == seen.outliers(4)
    np.testing.assert_allclose(found.vision_attention.ravel(), seen.saliency.softmax(-1), rtol=1e-3)
    for answer in found.answers.values():
        expected = reference.attention(reference.whole(seen, PROMPT), answer.result.token_ids, layer)
        np.testing.assert_allclose(answer.attention, expected, rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize("name", ["instructblip", "smolvlm"])
def test_the_references_saliency_is_the_towers_own_attention(name, folder, photos):
    reference, kept = Reference(folder(name), tiles=False), []
    attention = reference.vision_layers[-2 if name == "instructblip" else -1].self_attn
    with attention.register_forward_hook(lambda module, args, output: kept.append(output[1][0].mean(0))):
        seen = reference.encode(photos[0])
    if name == "instructblip":
        expected = kept[0][0, 1:]
    else:
        expected = reference.model.model.connector.pixel_shuffle(kept[0].mean(0)[None, :, None], 2)[0].sum(-1)
    torch.testing.assert_close(seen.saliency.exp(), expected)


@pytest.mark.parametrize("greedy", [True, False])
@quick_on("llava")
def test_inspecting_changes_no_token(family, tiny, photos, greedy):
    model = tiny(family)
    found = inspect_attention(model, photos[0], PROMPT, greedy=greedy, **SETTINGS)
    assert list(found.answers) == ["original", "damro"]
    for method, answer in found.answers.items():
        plain = model.generate(photos[0], PROMPT, method=method, greedy=greedy, **SETTINGS)
        assert answer.result.token_ids == plain.token_ids
        assert "".join(answer.tokens).strip() == plain.text.strip()


def test_candidates_hold_each_branchs_probabilities(tiny, folder, photos):
    found = inspect_attention(tiny("llava"), photos[0], PROMPT, greedy=True, **SETTINGS)
    answer, reference = found.answers["damro"], Reference(folder("llava"))
    seen, tokens = reference.encode(photos[0]), answer.result.token_ids
    full = reference.logits(reference.whole(seen, PROMPT), tokens[:-1])
    negative = reference.logits(reference.picked(seen, PROMPT, seen.outliers(4)), tokens[:-1])
    for name, scores in {"full": full, "negative": negative, "final": contrast(2, 0.1)(full, negative, 1)}.items():
        expected = np.take_along_axis(scores.softmax(-1).numpy(), answer.candidates, 1)
        np.testing.assert_allclose(getattr(answer, name), expected, rtol=1e-3)
    np.testing.assert_allclose(answer.cutoff, 0.1 * full.softmax(-1).amax(-1), rtol=1e-3)
    assert answer.changed.tolist() == (full.argmax(-1) != torch.tensor(tokens)).tolist()
    assert 0 < answer.changed.sum() < len(tokens)
    assert found.answers["original"].negative is None


def test_sampling_alone_counts_as_no_change(tiny, photos):
    (answer,) = inspect_attention(tiny("llava"), photos[0], PROMPT, "original", **SETTINGS).answers.values()
    assert (answer.candidates[:, 0] != answer.candidates[:, -1]).any()
    assert not answer.changed.any()


@pytest.mark.parametrize("name", ["llava", "smolvlm"])
def test_a_character_of_several_tokens_belongs_to_its_last(name, tiny):
    tokenizer = tiny(name).checkpoint.processor.tokenizer
    spelling = Spelling(tokenizer.decode, tokenizer.encode("a dog 猫犬 cat"))
    assert spelling.pieces() == ["a", " dog", " ", "", "", "猫", "", "", "犬", " cat"]
    assert [spelling.token_at(spelling.text.index(word)) for word in ("dog", "cat")] == [1, 9]


def test_a_maps_peak_lands_on_its_row_and_column():
    attention = np.zeros((8, 8))
    attention[1, 6] = 1
    painted = np.asarray(overlay(Image.new("RGB", (50, 50)), attention, [2 * 8 + 3])).astype(int)
    cell = SIDE // 8
    assert np.unravel_index(painted[cell // 2 :: cell, cell // 2 :: cell].sum(-1).argmax(), (8, 8)) == (1, 6)
    assert painted[2 * cell + 1, 3 * cell + 1].tolist() == [0x22, 0xE0, 0xFF]


def arguments(folder, photos, tmp_path, name="llava"):
    model = ["--model", str(folder(name)), "--mesh", "1x1", "--max-new-tokens", "3"]
    return [*model, "--image", str(photos[0]), "--prompt", PROMPT, "--out", str(tmp_path / "new" / "report.html")]


@pytest.mark.parametrize(("name", "maps"), [("llava", 7), ("instructblip", 1)])
def test_the_command_writes_the_page_and_the_maps(folder, photos, tmp_path, name, maps):
    main([*arguments(folder, photos, tmp_path, name), "--maps", str(tmp_path / "maps")])
    assert PROMPT in (tmp_path / "new" / "report.html").read_text()
    assert [Image.open(path).size for path in (tmp_path / "maps").rglob("*.png")] == [(SIDE, SIDE + BAR)] * maps
    assert (tmp_path / "maps/damro/0001.png").exists() == (maps > 1) and not list(tmp_path.rglob("0000.png"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--layer", "2"], "--layer must be a whole number from -2 to 1"),
        (["--method", "outliers-only"], "--method outliers-only"),
        (["--outliers", "65"], "--outliers"),
        (["--image", "absent.jpg"], r"absent\.jpg"),
        (["--out", "photo.jpg"], "--out must name an .html file"),
        (["--maps", "."], "already holds something"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(folder, photos, tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(
        "damro_jax.checkpoint.loaded.LoadedModel.from_tensors", lambda *_, **__: pytest.fail("the model was loaded")
    )
    with pytest.raises(DamroError, match=message):
        main([*arguments(folder, photos, tmp_path), *options])
