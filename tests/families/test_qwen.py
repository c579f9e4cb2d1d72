"""Qwen2.5-VL and Qwen3-VL against transformers: block by block, under the methods, and in any batch."""

import json
import shutil
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import damro_jax
from convert.reference import Encoded, contrast
from convert.references import open_reference
from damro_jax.checkpoint import open_checkpoint
from damro_jax.engine.device.cell_views import edit_cells, rank_cells
from damro_jax.engine.device.vision import normalised
from damro_jax.engine.host import plan
from damro_jax.engine.host.batch import load_tiles, random_key
from damro_jax.inputs.pictures import read_image
from damro_jax.methods import METHODS, Contrastive, Edited, Noised, Outliers, RandomPick, make_decoding
from damro_jax.methods.identity import Keyed
from damro_jax.nn import qwen_vision
from damro_jax.nn.attention import tree_blocks
from damro_jax.nn.cells import Cells, arrange, cut_into_cells, join_cells
from damro_jax.support.errors import DamroError
from tests.engine.test_sharing import answers, assert_same
from tests.families.test_parity import PROMPT, SIZES, close, m3id, noise_picture

QWENS = ("qwen2.5-vl", "qwen3-vl")


@pytest.fixture(params=QWENS)
def qwen(request):
    return request.param


def cells_of(processor, picture):
    return normalised(processor.tiles(read_image(picture)), processor.normalisation)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 40), st.integers(1, 40))
def test_each_cell_has_a_place_beside_the_rest_of_its_window(rows, columns):
    _, (cell,), (window,), (place,) = arrange(rows, columns, 4)
    count, place = rows * columns, place[: rows * columns]
    assert cell[place].tolist() == list(range(count))
    assert np.count_nonzero(window) == count
    row, column = np.divmod(np.arange(count), columns)
    own_windows = row // 4 * columns + column // 4
    assert len(set(zip(own_windows, window[place], place // 16, strict=True))) == len(set(own_windows))
    assert len(set(window[place])) == len(set(own_windows))


@pytest.mark.parametrize("max_pixels", [None, 5000, 200])
def test_pixels_ids_and_positions_over_many_sizes(qwen, max_pixels, folder):
    processor = open_checkpoint(folder(qwen), max_pixels=max_pixels).processor
    oracle = open_reference(folder(qwen), max_pixels=max_pixels)
    scale, mean, deviation = processor.normalisation
    # A side of 7.5 cells goes to 8, and one of 8.5 too.
    for size in [*SIZES, (105, 119), (90, 102)]:
        tiles, layout = oracle.inputs.tiles(picture := noise_picture(size)), processor.layout(size)
        features = torch.zeros(1, tiles.grid[0] * tiles.grid[1], processor.decoder.hidden_size)
        seen = Encoded(tiles, None, features[0, :, 0], features, features[:0])
        pixels = join_cells(processor.tiles(picture).pixels[0], *layout)
        close((pixels * scale - mean) / deviation, seen.tiles.pixels[0].permute(1, 2, 0), atol=1e-5)
        for shown, branch in [(None, oracle.whole(seen, PROMPT)), (3, oracle.picked(seen, PROMPT, seen.outliers(3)))]:
            items = np.array(processor.items(PROMPT, layout, shown))
            assert items[items >= 0].tolist() == [each for each in oracle.inputs.ids(PROMPT) if each >= 0]
            assert processor.positions(items, [layout], shown).T.tolist() == branch.positions.tolist()


@pytest.mark.parametrize(("qwen", "most_scores"), [("qwen2.5-vl", 2**15), ("qwen3-vl", qwen_vision.MOST_SCORES)])
def test_each_block_of_the_tower_its_ranking_and_its_mergers(qwen, most_scores, tiny, reference, monkeypatch):
    """Windows are cut short at both edges. With few scores allowed, the queries go in blocks."""
    monkeypatch.setattr(qwen_vision, "MOST_SCORES", most_scores)
    model, oracle, blocks = tiny(qwen), reference(qwen), []
    picture = noise_picture((130, 100) if most_scores > 2**15 else (220, 210))
    hooks = [layer.register_forward_hook(lambda *call: blocks.append(call[2])) for layer in oracle.vision_layers]
    seen, tower = oracle.encode(picture), model.network.vision
    for hook in hooks:
        hook.remove()
    cells, count = cells_of(model.checkpoint.processor, picture), len(seen.saliency)
    x, rotate, window = tower.embedding(*cells)
    for index, (layer, expected) in enumerate(zip(tower.layers, blocks, strict=True)):
        x, _ = layer(x, rotate, window, None if index in tower.full_blocks else tower.window_patches, False)
        by_cell = np.asarray(x).reshape(-1, 4, x.shape[-1])[cells.arrangement.place[0, :count]]
        close(by_cell, oracle.row_by_row(expected, seen.tiles.grid))
    _, features, saliency = tower(cells)
    close(np.concatenate(features)[:, :count], torch.cat([seen.features, seen.deep]))
    close(saliency[0, :count], seen.saliency, atol=1e-4)


def test_the_ranking_is_of_the_attention_that_transformers_computes(qwen, reference, photos):
    oracle, weights = reference(qwen), []
    module = __import__(type(oracle.tower).__module__, fromlist=["eager_attention_forward"])
    attend = module.eager_attention_forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "eager_attention_forward", lambda *a, **k: weights.append(attend(*a, **k)) or weights[-1])
        seen = oracle.encode(photos[0])
    received = oracle.row_by_row(weights[-1][1].mean((0, 1, 2)), seen.tiles.grid).sum(1)
    torch.testing.assert_close(seen.saliency.exp(), received)


def test_each_decoder_layer_under_three_positions(qwen, tiny, reference):
    decoder, theirs, random = tiny(qwen).network.decoder, reference(qwen).decoder, torch.Generator().manual_seed(0)
    x = torch.randn(1, 40, decoder.config.hidden_size, generator=random)
    positions = torch.randint(300, (3, 1, 40), generator=random)
    causal = torch.full((40, 40), -torch.inf).triu(1)[None, None]
    rotate, blocks = decoder.rotation(positions.permute(1, 2, 0).numpy()), tree_blocks(np.full((1, 40), 40), 40)
    for ours, layer in zip(decoder.layers, theirs.layers, strict=True):
        expected = layer(x, attention_mask=causal, position_embeddings=theirs.rotary_emb(x, positions))
        close(ours.prefill(x.numpy(), rotate, blocks)[0], expected)


@dataclass(frozen=True)
class Mirrored(Edited):
    def edit(self, pixels, key):
        return pixels[:, ::-1] - pixels.mean(axis=(0, 1))


@dataclass(frozen=True)
class Typical(Outliers):
    def rank(self, saliency, key):
        return -jnp.abs(saliency - saliency.mean())


@dataclass(frozen=True)
class Against(Contrastive):
    view: object = None

    def negative(self):
        return self.view


def test_no_view_depends_on_the_padding_of_a_batch():
    picture, keys = np.random.default_rng(0).normal(size=(6, 10, 3)).astype(np.float32), np.array([[1, 2]], np.uint32)
    key, saliency = jax.random.wrap_key_data(keys[0]), picture[:3, :5, 0].ravel()
    noised = []
    for extra in (0, 80):
        arranged = arrange(3, 5, 4)._replace(place=np.zeros((1, 80 + extra), np.int32))
        cells = Cells(np.pad(cut_into_cells(picture, 2), ((0, 65 + extra), (0, 0), (0, 0), (0, 0)))[None], arranged)
        noised.append(edit_cells(Keyed(Noised(500), "noised"), cells, keys).pixels[0, :15])
        mirrored = edit_cells(Keyed(Mirrored(), "mirrored"), cells, keys).pixels[0]
        np.testing.assert_allclose(join_cells(mirrored, 3, 5), Mirrored().edit(picture, key), atol=1e-6)
        padded = np.pad(saliency, (0, 65 + extra), constant_values=-np.inf)[None]
        for view in (Typical(3), RandomPick(3)):
            order = rank_cells(Keyed(view, repr(view)), padded, keys, arranged)
            assert order[0, :15].tolist() == np.argsort(-view.rank(saliency, key)).tolist()
    np.testing.assert_array_equal(*noised)


def noise_of(model, photo, step):
    """The same draws as the engine's, one for each cell, applied by the formula."""
    processor = model.checkpoint.processor
    key, share = (
        jax.random.wrap_key_data(random_key(42, load_tiles(processor, photo).digest)),
        Noised(step).signal_share,
    )
    rows, columns = processor.layout(read_image(photo).size)

    def edit(pixels):
        side = pixels.shape[2] // rows
        draw = jax.vmap(lambda cell: jax.random.normal(jax.random.fold_in(key, cell), (side, side, 3)))
        noise = join_cells(np.array(draw(np.arange(rows * columns))), rows, columns)
        return share**0.5 * pixels + (1 - share) ** 0.5 * torch.from_numpy(noise).permute(2, 0, 1)

    return edit


@pytest.mark.slow
def test_views_equal_two_plain_passes_beside_a_larger_picture(tiny, reference, photos, monkeypatch):
    """Users' edits and rankings get the picture itself, without the padding of its batch."""
    monkeypatch.setitem(plan.PREFILL_TOKENS, "cpu", 10_000)
    model, oracle, photo = tiny("qwen3-vl"), reference("qwen3-vl"), photos[0]
    methods = {name: name for name in ("damro", "vcd", "m3id", "random-tokens")}
    methods |= {"mirrored": Against(view=Mirrored()), "typical": Against(view=Typical(5))}
    settings = {"alpha": 1.5, "beta": 0.05, "outliers": 5, "noise_step": 700, "forgetting": 0.2}
    decodings = [make_decoding(each, greedy=True, max_new_tokens=4, **settings) for each in methods.values()]
    found = answers(model, [(photo, PROMPT), (noise_picture((130, 110)), PROMPT)], decodings)
    results = {name: found[0, way] for way, name in enumerate(methods)}

    seen, drawn = oracle.encode(photo), results["random-tokens"].outlier_indices
    typical = (seen.saliency - seen.saliency.mean()).abs().argsort()[:5].tolist()
    key = jax.random.wrap_key_data(random_key(42, load_tiles(model.checkpoint.processor, photo).digest))
    assert drawn == np.argsort(-jax.random.uniform(key, seen.saliency.shape))[:5].tolist()
    negatives = {
        "damro": oracle.picked(seen, PROMPT, seen.outliers(5)),
        "vcd": oracle.whole(oracle.encode(photo, noise_of(model, photo, 700)), PROMPT),
        "m3id": oracle.blind(PROMPT),
        "random-tokens": oracle.picked(seen, PROMPT, drawn),
        "mirrored": oracle.whole(oracle.encode(photo, lambda x: x.flip(3) - x.mean((2, 3), keepdim=True)), PROMPT),
        "typical": oracle.picked(seen, PROMPT, typical),
    }
    for name, negative in negatives.items():
        combine = m3id(0.2, 0.9) if name == "m3id" else contrast(1.5, 0.05)
        expected = oracle.generate(oracle.whole(seen, PROMPT), negative, combine, 4)
        assert results[name].token_ids == expected.token_ids, name
        close(results[name].logprobs, torch.tensor(expected.logprobs), atol=1e-3)


@pytest.mark.slow
def test_every_method_answers_the_same_on_a_mesh(qwen, tiny, folder, photos):
    requests = [(picture, PROMPT) for picture in photos[:2]]
    decodings = [make_decoding(name, max_new_tokens=3) for name in METHODS]
    split = damro_jax.load(folder(qwen), dtype="float32", mesh="2x2")
    assert_same(answers(split, requests, decodings), answers(tiny(qwen), requests, decodings))


@pytest.mark.slow
def test_int8_on_a_mesh_stays_near_transformers_and_a_tiny_picture_shows_all_that_it_has(folder, reference, photos):
    model = damro_jax.load(folder("qwen2.5-vl"), dtype="float32", mesh="2x2", quantize="int8")
    oracle, pictures = reference("qwen2.5-vl"), [photos[0], noise_picture((9, 9))]
    for picture, found in zip(pictures, model.logits(pictures, PROMPT), strict=True):
        seen = oracle.encode(picture)
        branches = oracle.whole(seen, PROMPT), oracle.picked(seen, PROMPT, seen.outliers(10))
        for ours, expected in zip((found.full, found.negative), map(oracle.logits, branches), strict=True):
            assert 0 < np.linalg.norm(ours - expected.numpy()) / np.linalg.norm(expected) < 0.03
    assert len(seen.saliency) == 4


@pytest.mark.slow
def test_inspect_maps_the_picture_in_its_own_shape(tiny, reference, photos, tmp_path):
    oracle, found = (
        reference("qwen2.5-vl"),
        damro_jax.inspect_attention(tiny("qwen2.5-vl"), photos[0], PROMPT, max_new_tokens=2),
    )
    seen, answer = oracle.encode(photos[0]), found.answers["damro"]
    close(found.vision_attention, seen.saliency.exp().reshape(5, 7), atol=1e-5)
    close(answer.attention, oracle.attention(oracle.whole(seen, PROMPT), answer.result.token_ids), atol=1e-5)
    found.save(tmp_path / "page.html")
    assert 'width="672" height="480"' in (tmp_path / "page.html").read_text()
    found.save_maps(tmp_path / "maps")
    assert Image.open(tmp_path / "maps/damro/0001.png").size == (672, 480)


@pytest.mark.slow
def test_the_plain_network(tiny, reference, photos):
    model, oracle = tiny("qwen3-vl"), reference("qwen3-vl")
    logits = jax.jit(lambda network, inputs: network(**inputs))(model.network, model.inputs(photos[0], PROMPT))
    close(logits[0, -1:], oracle.logits(oracle.whole(oracle.encode(photos[0]), PROMPT)))


def test_the_layout_that_transformers_saves_loads_too(qwen, folder, reference, tmp_path):
    """Its configs are nested, and a raw state dict has other names than the hub's."""
    from safetensors.torch import save_file

    shutil.copytree(folder(qwen), tmp_path / "model")
    reference(qwen).config.save_pretrained(tmp_path / "model")
    save_file(reference(qwen).model.state_dict(), tmp_path / "model/model.safetensors")
    saved, hub = open_checkpoint(tmp_path / "model"), open_checkpoint(folder(qwen))
    assert saved.processor.decoder == hub.processor.decoder
    assert saved.tensors().keys() == hub.tensors().keys()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("qwen2.5-vl", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen2.5-vl", {"rope_scaling": {"type": "yarn", "mrope_section": [2, 3, 3]}}, "yarn"),
        ("qwen2.5-vl", {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 4]}}, "mrope_section"),
        ("qwen3-vl", {"model_type": "qwen3_vl_moe"}, "qwen3_vl_moe"),
        ("llava-next-mistral", {"text_config": {"model_type": "mistral"}}, "sliding_window"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(name, change, message, folder, tmp_path):
    path = shutil.copytree(folder(name), tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(DamroError, match=message):
        open_checkpoint(path.parent)


def test_max_pixels_is_checked(folder):
    for value in (0, 100, 10**9, 5000.5):
        with pytest.raises(DamroError, match="--max-pixels must be a whole number from 196 to"):
            open_checkpoint(folder("qwen2.5-vl"), max_pixels=value)
    with pytest.raises(DamroError, match="--max-pixels does not apply to the llava family"):
        open_checkpoint(folder("llava"), max_pixels=5000)


def test_recorded_outputs(qwen, shared, monkeypatch):
    """The checkpoints' own sampling defaults, a repetition penalty among them, would change these.

    The pictures, of different sizes, share one batch.
    """
    monkeypatch.setitem(plan.PREFILL_TOKENS, "cpu", 10_000)
    model = damro_jax.load(shared / "reference" / qwen, dtype="float32", mesh="1x1")
    cases, processor = json.loads((shared / f"reference/{qwen}.json").read_text())["cases"], model.checkpoint.processor
    requests = [(shared / "coco/images" / case["image"], case["prompt"]) for case in cases]
    results = model.generate(requests, method="original", greedy=True, max_new_tokens=12)
    for case, (path, prompt), result in zip(cases, requests, results, strict=True):
        layout, expected = processor.layout(read_image(path).size), case["original"]
        assert [1, 2 * layout[0], 2 * layout[1]] == case["image_grid_thw"]
        assert processor.ids_of(processor.items(prompt, layout, None)) == case["input_ids"]
        assert result.token_ids == expected["token_ids"]
        np.testing.assert_allclose(result.logprobs, expected["logprobs"], atol=1e-3, rtol=0)


def test_cocos_sizes_take_a_handful_of_shapes(qwen, shared):
    processor = open_checkpoint(shared / "reference" / qwen).processor
    layouts = {processor.layout(Image.open(path).size) for path in (shared / "coco/images").iterdir()}
    assert len(layouts) > 15
    assert len(set(map(processor.tile_tokens, layouts))) <= 5


@pytest.mark.parametrize("name", ["Qwen2.5-VL-3B", "Qwen2.5-VL-7B", "Qwen3-VL-4B", "Qwen3-VL-8B"])
def test_the_hubs_configs_call_for_the_hubs_tensors(name, shared, tmp_path):
    hub = shutil.copytree(shared / f"hub/{name}-Instruct", tmp_path / "model", copy_function=shutil.copyfile)
    hub.chmod(0o755)
    shutil.copyfile(shared / "reference/qwen3-vl/tokenizer.json", hub / "tokenizer.json")
    checkpoint, index = open_checkpoint(hub), json.loads((hub / "model.safetensors.index.json").read_text())
    sizes = {tensor: np.prod(shape) for weight in checkpoint.weights for tensor, shape in weight.sources.items()}
    if checkpoint.defaults("other").tied_embeddings:
        del sizes["lm_head.weight"]
    assert sizes.keys() == index["weight_map"].keys()
    assert 2 * sum(sizes.values()) == index["metadata"]["total_size"]
    assert checkpoint.half_type == "bfloat16"
