"""Against transformers, block by block and over whole generations, in every family."""

import jax
import numpy as np
import pytest
import torch
from PIL import Image

import damro_jax
from convert.reference import Reference, contrast
from damro_jax.checkpoint import open_checkpoint
from damro_jax.engine.device.rules import LogitsProbe
from damro_jax.engine.device.vision import normalised
from damro_jax.engine.host.batch import load_tiles, random_key
from damro_jax.inputs.pictures import read_image
from damro_jax.methods import Noised, make_decoding
from damro_jax.nn.attention import tree_blocks
from damro_jax.nn.decoder import rotation_at

PROMPT = "Is there a dog in the image?"
TOKENS = 6
SIZES = [(640, 480), (480, 640), (333, 777), (1001, 335), (57, 57), (5, 3), (1, 1), (2, 90), (225, 113), (113, 224)]


def close(ours, theirs, atol=2e-4):
    np.testing.assert_allclose(np.asarray(ours), theirs.numpy(), atol=atol, rtol=0)


def noise_picture(size):
    return Image.fromarray(np.random.default_rng(size).integers(0, 256, (size[1], size[0], 3), np.uint8))


def pixels_of(processor, picture):
    return normalised(processor.tiles(read_image(picture)), processor.normalisation)


def test_pixels_and_token_counts_over_many_sizes(family, folder, reference):
    processor, oracle = open_checkpoint(folder(family)).processor, reference(family)
    for size in SIZES:
        seen = oracle.encode(picture := noise_picture(size))
        close(pixels_of(processor, picture), seen.tiles.pixels.permute(0, 2, 3, 1), atol=1e-5)
        assert len(processor.items(PROMPT, processor.layout(size), None)) == len(oracle.whole(seen, PROMPT).embeddings)


@pytest.mark.parametrize(("name", "options"), [("llava", {"pad": True}), ("smolvlm", {"tiles": False})])
def test_pixels_under_picture_options(name, options, folder):
    processor, oracle = open_checkpoint(folder(name), **options).processor, Reference(folder(name), **options)
    for picture in map(noise_picture, SIZES):
        close(pixels_of(processor, picture), oracle.inputs.tiles(picture).pixels.permute(0, 2, 3, 1), atol=1e-5)


def test_each_vision_layer(family, tiny, reference):
    for ours, theirs in zip(tiny(family).network.vision.layers, reference(family).vision_layers, strict=False):
        x = torch.randn(2, 150, theirs.layer_norm1.weight.shape[0], generator=torch.Generator().manual_seed(0))
        expected = theirs(x) if family == "instructblip" else theirs(x, None)
        close(ours(x.numpy())[0], expected)


def test_tower_ranking_and_connector(family, tiny, reference, photos):
    model, oracle = tiny(family), reference(family)
    processor, seen = model.checkpoint.processor, oracle.encode(photos[0])
    pixels = pixels_of(processor, photos[0])
    close(model.network.vision(pixels)[0][:, -seen.states.shape[1] :], seen.states)
    encoded, saliency = model.network.encode(pixels)
    assert np.argsort(-saliency[0])[:16].tolist() == seen.outliers(16)
    features = model.network.whole([encoded], np.array([[processor.connector_ids(PROMPT)]], np.int32))
    close(features, oracle.project(seen.states, PROMPT))


def test_each_decoder_layer(family, tiny, reference):
    decoder, theirs = tiny(family).network.decoder, reference(family).decoder
    tokens, config = 300, decoder.config
    x = torch.randn(1, tokens, config.hidden_size, generator=torch.Generator().manual_seed(0))
    positions = torch.arange(tokens)[None]
    causal = torch.full((tokens, tokens), -torch.inf).triu(1)[None, None]
    rotate = rotation_at(positions.numpy(), config.head_width, config.rope_theta)
    blocks = tree_blocks(np.full((1, tokens), tokens), tokens)
    for ours, layer in zip(decoder.layers, theirs.layers, strict=True):
        expected = layer(x, attention_mask=causal, position_embeddings=theirs.rotary_emb(x, positions))
        close(ours.prefill(x.numpy(), rotate, blocks)[0], expected)


def test_cached_decoding_equals_uncached_passes_in_both_branches(family, tiny, reference, photos):
    oracle, decoding = reference(family), make_decoding("damro", outliers=3, max_new_tokens=12)
    requests = [(photos[1], PROMPT), (photos[1], "Is there a cat in the image?"), (photos[3], "Describe.")]
    for index, _, result in tiny(family).run(requests, [decoding], lengths=[12] * 3, probe=LogitsProbe()):
        photo, prompt = requests[index]
        seen, read = oracle.encode(photo), result.token_ids[:-1]
        close(result.observed["full"], oracle.logits(oracle.whole(seen, prompt), read))
        close(result.observed["negative"], oracle.logits(oracle.picked(seen, prompt, seen.outliers(3)), read))


def m3id(forgetting, threshold):
    def combine(full, negative, step):
        seen, blind = full.log_softmax(-1), negative.log_softmax(-1)
        return seen + np.expm1(forgetting * step) * (seen - blind) if seen.max().exp() < threshold else seen

    return combine


def noise_of(model, photo, step):
    """The same draws as the engine's, applied by the formula."""
    _, digest = load_tiles(model.checkpoint.processor, photo)
    key, share = jax.random.wrap_key_data(random_key(42, digest)), Noised(step).signal_share

    def edit(pixels):
        shape = (*pixels.shape[2:], 3)
        noise = np.stack([jax.random.normal(jax.random.fold_in(key, tile), shape) for tile in range(len(pixels))])
        return share**0.5 * pixels + (1 - share) ** 0.5 * torch.from_numpy(noise).permute(0, 3, 1, 2)

    return edit


def test_every_method_equals_two_plain_passes(family, tiny, reference, photos):
    model, oracle, photo = tiny(family), reference(family), photos[0]
    names = ["original", "damro", "vcd", "m3id", "outliers-only", "cutoff-only", "random-tokens"]
    settings = {"alpha": 1.5, "beta": 0.05, "outliers": 5, "noise_step": 700, "forgetting": 0.2}
    decodings = [make_decoding(name, greedy=True, max_new_tokens=TOKENS, **settings) for name in names]
    results = {names[way]: result for _, way, result in model.run([(photo, PROMPT)], decodings)}

    seen = oracle.encode(photo)
    whole, outliers = oracle.whole(seen, PROMPT), oracle.picked(seen, PROMPT, seen.outliers(5))
    noised = oracle.whole(oracle.encode(photo, noise_of(model, photo, 700)), PROMPT)
    drawn = results["random-tokens"].outlier_indices
    passes = {
        "original": (whole, None, None),
        "damro": (whole, outliers, contrast(1.5, 0.05)),
        "vcd": (whole, noised, contrast(1.5, 0.05)),
        "m3id": (whole, oracle.blind(PROMPT), m3id(0.2, 0.9)),
        "outliers-only": (outliers, None, None),
        "cutoff-only": (whole, None, contrast(0, 0.05)),
        "random-tokens": (whole, oracle.picked(seen, PROMPT, drawn), contrast(1.5, 0.05)),
    }
    for name, arguments in passes.items():
        expected = oracle.generate(*arguments, max_new_tokens=TOKENS)
        assert results[name].token_ids == expected.token_ids, name
        close(results[name].logprobs, torch.tensor(expected.logprobs), atol=1e-3)
    assert results["damro"].outlier_indices == results["outliers-only"].outlier_indices == seen.outliers(5)
    assert len(set(drawn)) == 5
    assert drawn != seen.outliers(5)


@pytest.mark.parametrize(
    ("options", "bound"),
    [({"dtype": "bfloat16"}, 0.03), ({"dtype": "float16"}, 0.004), ({"dtype": "float32", "quantize": "int8"}, 0.03)],
)
def test_narrower_weights_stay_near_float32(options, bound, folder, reference, photos):
    model, oracle = damro_jax.load(folder("llava"), mesh="1x1", **options), reference("llava")
    ((_, _, result),) = model.run([(photos[0], PROMPT)], [make_decoding("original")], lengths=[4], probe=LogitsProbe())
    expected = oracle.logits(oracle.whole(oracle.encode(photos[0]), PROMPT), result.token_ids[:-1]).numpy()
    assert 0 < np.linalg.norm(result.observed["full"] - expected) / np.linalg.norm(expected) < bound
