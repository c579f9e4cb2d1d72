"""`python -m convert`: .bin shards, and a comparison that passes what is right and finds what is wrong."""

import io
import json
import re
import shutil

import numpy as np
import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file

from convert import source
from convert.__main__ import main
from convert.bin_files import read_bin
from convert.inputs import LLAVA_PROMPT
from convert.verify import close, same_outliers
from damro_jax import DamroError
from damro_jax.checkpoint import open_checkpoint
from damro_jax.cli import run

STAGES = ["prompt", "pixels", "vision", "projector", "saliency", "outlier choice", "full logits", "negative logits"]


def verdicts(capsys):
    return dict(re.findall(r"^(.+?) +(ok|MISMATCH) ", capsys.readouterr().out, re.MULTILINE))


def write_bin_shards(tensors, folder):
    where = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(tensors)}
    for shard in set(where.values()):
        torch.save({name: tensors[name] for name in tensors if where[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": where}))


def without_weights(origin, folder):
    shutil.copytree(origin, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    return load_file(origin / "model.safetensors")


def original_format(origin, folder, *, own_tower):
    """As liuhaotian/llava-v1.5-7b is: a flat config, tokenizer.model alone, and CLIP apart, all in .bin files."""
    config, tensors = json.loads((origin / "config.json").read_text()), load_file(origin / "model.safetensors")
    (tower := folder / "clip").mkdir(parents=True)
    pixels = json.loads((origin / "preprocessor_config.json").read_text()) | {"size": 112, "crop_size": 112}
    (tower / "preprocessor_config.json").write_text(json.dumps(pixels))
    (tower / "config.json").write_text(json.dumps({"model_type": "clip", "vision_config": config["vision_config"]}))
    clip = {name.removeprefix("vision_tower."): tensors.pop(name) for name in list(tensors) if "vision_tower" in name}
    torch.save(
        clip | {"logit_scale": torch.ones(()), "text_projection.weight": torch.ones(2, 2)}, tower / "pytorch_model.bin"
    )
    renames = {"language_model.": "", "multi_modal_projector.linear_1": "model.mm_projector.0"}
    for old, new in (renames | {"multi_modal_projector.linear_2": "model.mm_projector.2"}).items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    if own_tower:
        tensors |= {f"model.vision_tower.vision_tower.{name}": 0.9 * tensor for name, tensor in clip.items()}
    write_bin_shards(tensors, folder)
    flat = {"architectures": ["LlavaLlamaForCausalLM"], "model_type": "llava", "rms_norm_eps": 0.01}
    flat |= {"mm_vision_tower": str(tower), "mm_projector_type": "mlp2x_gelu", "mm_vision_select_layer": -2}
    (folder / "config.json").write_text(json.dumps(config["text_config"] | flat))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([LLAVA_PROMPT]), model_writer=pieces, vocab_size=340, model_type="bpe",
        byte_fallback=True, remove_extra_whitespaces=False, normalization_rule_name="identity", minloglevel=2,
    )  # fmt: skip
    (folder / "tokenizer.model").write_bytes(pieces.getvalue())
    return folder


def test_every_family_verifies(family, folder, photos, tmp_path, capsys):
    main([str(folder(family)), str(tmp_path / "copy"), "--verify", "--image", str(photos[0])])
    assert verdicts(capsys) == dict.fromkeys(STAGES, "ok")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen2.5-vl-tied", "qwen3-vl", "qwen3-vl-tied", "llava-next-mistral"])
def test_the_later_families_verify(name, folder, photos, tmp_path, capsys):
    test_every_family_verifies(name, folder, photos, tmp_path, capsys)


@pytest.mark.parametrize("own_tower", [False, True])
def test_the_original_format_verifies(folder, tmp_path, capsys, own_tower):
    origin = original_format(folder("llava"), tmp_path / "original", own_tower=own_tower)
    main([str(origin), str(tmp_path / "copy"), "--verify"])
    assert verdicts(capsys) == dict.fromkeys(STAGES, "ok")


@pytest.mark.parametrize(
    ("tensor", "first_wrong"),
    [
        ("vision_tower.vision_model.encoder.layers.1.mlp.fc2.weight", "vision"),
        ("multi_modal_projector.linear_2.weight", "projector"),
        ("language_model.model.layers.1.mlp.down_proj.weight", "full logits"),
    ],
)
def test_one_percent_on_one_tensor_is_found_at_its_stage(folder, tmp_path, capsys, tensor, first_wrong):
    tensors = without_weights(folder("llava"), tmp_path / "changed")
    save_file(tensors | {tensor: 1.01 * tensors[tensor]}, tmp_path / "changed" / "model.safetensors")
    main([str(tmp_path / "changed"), str(tmp_path / "copy")])
    with pytest.raises(SystemExit, match=f"first at: {first_wrong}$"):
        run(main, [str(folder("llava")), str(tmp_path / "copy"), "--verify-only"])
    assert verdicts(capsys)["negative logits"] == "MISMATCH"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_bin_shards_convert_bit_for_bit(folder, tmp_path, dtype):
    tensors = without_weights(folder("smolvlm"), tmp_path / "bin")
    # Transposed twice, so that the stored layout is not the logical one.
    tensors = {name: each.to(dtype).transpose(0, -1).contiguous().transpose(0, -1) for name, each in tensors.items()}
    write_bin_shards(tensors, tmp_path / "bin")
    main([str(tmp_path / "bin"), str(tmp_path / "copy")])
    copied = open_checkpoint(tmp_path / "copy").tensors()
    assert copied.keys() == tensors.keys()
    for name, stored in copied.items():
        assert f"torch.{stored.dtype}" == str(dtype)
        np.testing.assert_array_equal(stored.read().astype(np.float32), tensors[name].float())


def test_a_bin_file_with_code_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"weight": Payload()}, tmp_path / "model.bin")
    with pytest.raises(DamroError, match=r"model\.bin holds more than weights"):
        read_bin(tmp_path / "model.bin")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_bin_file_is_named(tmp_path, kept):
    torch.save({"weight": torch.ones(1000)}, path := tmp_path / "model.bin")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(DamroError, match=r"model\.bin is damaged"):
        read_bin(path)


@pytest.mark.parametrize(
    ("options", "message"), [(["--image", "absent.jpg"], r"absent\.jpg"), (["--prompt", "a </s> b"], "--prompt")]
)
def test_bad_input_is_refused_before_anything_is_written(folder, tmp_path, options, message):
    with pytest.raises(DamroError, match=message):
        main([str(folder("llava")), str(tmp_path / "copy"), "--verify", *options])
    assert not (tmp_path / "copy").exists()


def test_the_source_model_keeps_no_matrix(folder):
    model = source.streamed_model(folder("llava"))
    assert model(input_ids=torch.tensor([[1, 5]])).logits.isfinite().all()
    assert all(each.weight.is_meta for each in model.modules() if isinstance(each, torch.nn.Linear))


def test_only_a_tie_excuses_other_outliers_and_nothing_excuses_nan():
    saliency = np.array([3.0, 3.0 + 1e-6, 2.0])
    assert same_outliers([0, 1], [1, 0], saliency).agrees
    assert not same_outliers([1, 2], [1, 0], saliency).agrees
    assert not close("logits", [np.nan], [1.0]).agrees


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
def test_instructblip_verifies_with_a_start_token_that_tokenizer_json_does_not_name(folder, tmp_path, capsys, file):
    origin = shutil.copytree(folder("instructblip"), tmp_path / "origin")
    config = json.loads((origin / file).read_text()) if (origin / file).exists() else {}
    (origin / file).write_text(json.dumps(config | {"bos_token": "</s>"}))
    assert open_checkpoint(origin).processor.start_ids == [2]
    main([str(origin), str(tmp_path / "copy"), "--verify"])
    assert verdicts(capsys) == dict.fromkeys(STAGES, "ok")
