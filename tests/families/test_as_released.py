"""`--as-released` against values recorded from transformers 4.43.1, which the DAMRO authors' scripts are built on."""

import json
import shutil
import zlib

import numpy as np
import pytest

import damro_jax
from damro_jax.checkpoint import open_checkpoint
from tests.families.test_parity import noise_picture


@pytest.mark.parametrize(
    ("size", "tokens", "order", "pixels"),
    [
        ((640, 427), 234, 2610702264, 3900976726),
        ((333, 777), 104, 2221879583, 2742767884),
        ((1001, 335), 82, 2379229215, 2395518536),
        ((225, 113), 200, 1517632419, 2217661930),
        ((60, 90), 240, 2493210023, 3534274651),
        ((45, 101), 104, 278323405, 727147881),
    ],
)
def test_llava_nexts_tiles_and_the_order_of_their_tokens(size, tokens, order, pixels, folder):
    """The checksums are of `pack_image_features` over numbered patches, and of the image processor's bytes."""
    processor = open_checkpoint(folder("llava-next"), as_released=True).processor
    items = np.minimum(processor.image_items(processor.layout(size), None), 0).astype("<i4")
    assert (len(items), zlib.crc32(items.tobytes())) == (tokens, order)
    assert zlib.crc32(processor.tiles(noise_picture(size)).tobytes()) == pixels


@pytest.mark.parametrize("name", ["llava", "llava-next"])
def test_vicunas_ids(shared, name):
    for as_released, start, around in [
        (False, [1, 319, 13563], [29871, 32000, 29871, 13]),
        (True, [1, 29909, 13563], [29871, 32000, 13, 3624]),
    ]:
        processor = open_checkpoint(shared / "reference" / name, as_released=as_released).processor
        ids = processor.ids_of(processor.items("Is it?", processor.layout((640, 480)), None))
        assert ids[:3] == start and ids[ids.index(32000) - 1 :][:4] == around


@pytest.mark.parametrize(
    ("config", "start", "after"),
    [
        ({"add_prefix_space": None}, "A", "<0x0A>"),
        ({"add_prefix_space": True}, "▁A", "<0x0A>"),
        ({"legacy": True}, "▁A", "▁"),
    ],
)
def test_the_spaces_follow_the_tokenizers_config(config, start, after, folder, tmp_path):
    path = shutil.copytree(folder("llava"), tmp_path / "model") / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    processor = open_checkpoint(path.parent, as_released=True).processor
    ids = processor.ids_of(processor.items("Hi", (), None))
    assert [ids[1], ids[ids.index(960) + 1]] == list(map(processor.tokenizer.token_id, (start, after)))


def test_it_implies_the_released_indexing(folder, photos):
    def logprobs(**options):
        model = damro_jax.load(folder("instructblip"), mesh="1x1", **options)
        return model.generate(photos[0], "Hi", beta=0, max_new_tokens=1).logprobs

    assert logprobs(as_released=True) == logprobs(released_indexing=True) != logprobs()
