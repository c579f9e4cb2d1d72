import shutil

import pytest

from damro_jax.checkpoint import open_checkpoint
from damro_jax.methods import make_decoding
from damro_jax.support.errors import DamroError


@pytest.fixture
def checkpoint(family, folder):
    return open_checkpoint(folder(family))


def items(checkpoint, prompt):
    processor = checkpoint.processor
    return processor.items(prompt, processor.layout((90, 60)), None)


def test_ids_are_those_of_transformers(checkpoint, family, reference):
    for prompt in ["Is there a dog?", "", "  two\nlines, {braces} and ünïcode 猫 123"]:
        ours = checkpoint.processor.items(prompt, (), 1)
        text = [item for item in ours if 0 <= item < checkpoint.processor.decoder.vocab_size]
        assert text == [item for item in reference(family).inputs.ids(prompt) if item >= 0]


def test_one_marker_at_either_end_is_dropped(checkpoint):
    for prompt in ["<image>\nWhat is it?", " <image> What is it?", "What is it?\r\n<image>\r\n"]:
        assert items(checkpoint, prompt) == items(checkpoint, "What is it?")


def test_other_special_tokens_stay_text(checkpoint):
    tokenizer = checkpoint.processor.tokenizer
    prompt = "a " + " ".join(tokenizer.special) + " b"

    def specials(found):
        return [item for item in found if item < 0 or item in tokenizer.special.values()]

    assert specials(items(checkpoint, prompt)) == specials(items(checkpoint, "a b"))
    assert prompt in tokenizer.decode([item for item in items(checkpoint, prompt) if item >= 0])


def test_the_qformer_reads_its_special_tokens_as_text(folder):
    processor = open_checkpoint(folder("instructblip")).processor
    ids = processor.connector_ids("a [SEP] b [CLS]")
    assert ids.count(ids[0]) == ids.count(ids[-1]) == 1


def test_bad_requests_are_refused_without_weights(checkpoint, photos):
    damro = [make_decoding()]
    for prompt, problem in [
        ("dog " * 9000, "past the model's context"),
        ("a" * 10**7, "characters is past"),
        ("\udcff", "Unicode"),
    ]:
        with pytest.raises(DamroError, match=problem):
            checkpoint.check([(photos[0], prompt)], damro)
    with pytest.raises(DamroError, match="--outliers must be a whole number from 1 to 64, not 65"):
        checkpoint.check([(photos[0], "Hi")], [make_decoding(outliers=65)])
    with pytest.raises(DamroError, match="path or a PIL image"):
        checkpoint.check([({"path": photos[0]}, "Hi")], damro)


def test_llava_next_token_counts_at_full_size(shared):
    from transformers import AutoProcessor

    folder = shared / "reference/llava-next"
    ours, theirs = open_checkpoint(folder).processor, AutoProcessor.from_pretrained(folder)
    sides = [1, 7, 100, 335, 336, 337, 427, 480, 500, 640, 673, 1009, 2999]
    for size in ((width, height) for width in sides for height in sides):
        expected = theirs._get_number_of_features(size[1], size[0], 336, 336) - 1
        assert len(ours.image_items(ours.layout(size), None)) == expected, size


def test_a_llava_of_another_conversation_is_refused(folder, tmp_path):
    copy = shutil.copytree(folder("llava-next"), tmp_path / "model")
    (copy / "chat_template.jinja").write_text("{{ '<|im_start|>assistant\\n' }}")
    with pytest.raises(DamroError, match="not Vicuna's or Mistral's"):
        open_checkpoint(copy).processor.items("What?", (), 1)
