import json
import os
import re
import shutil
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import sentencepiece
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig

import damro_jax
from damro_jax.checkpoint import digests, open_checkpoint, orbax_format
from damro_jax.cli import convert
from damro_jax.engine.host import devices
from damro_jax.families.instructblip import EvaConfig
from damro_jax.families.smolvlm import SiglipConfig
from damro_jax.nn.config import DecoderConfig, VisionConfig
from damro_jax.nn.qformer import QFormerConfig
from damro_jax.support.errors import DamroError


@pytest.fixture
def copy(folder, tmp_path):
    return lambda name="llava": shutil.copytree(folder(name), tmp_path / name)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(change(tensors) or tensors, folder / "model.safetensors")


def assert_same_weights(path, model):
    loaded = damro_jax.load(path, dtype=model.dtype, mesh="1x1")
    for ours, theirs in zip(jax.tree.leaves(loaded.network), jax.tree.leaves(model.network), strict=True):
        assert np.array_equal(ours, theirs)
    return loaded


def test_converted_and_saved_folders_stand_alone(family, tiny, copy, tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_format, "PART_BYTES", 400_000)
    model, source = tiny(family), copy(family)
    open_checkpoint(source).convert(tmp_path / "converted")
    model.save(tmp_path / "saved")
    shutil.rmtree(source)
    for name in ("converted", "saved"):
        processor = assert_same_weights(tmp_path / name, model).checkpoint.processor
        assert processor.items("Hi?", (), 2) == model.checkpoint.processor.items("Hi?", (), 2)
        assert processor.end_ids == model.checkpoint.processor.end_ids
    assert sorted(path.name for path in tmp_path.iterdir()) == ["converted", "saved"]


def test_conversion_keeps_the_source_type_and_saving_keeps_the_loaded_one(copy, tmp_path):
    edit_tensors(source := copy(), lambda tensors: {name: x.astype(np.float16) for name, x in tensors.items()})
    open_checkpoint(source).convert(tmp_path / "converted")
    model = damro_jax.load(source, dtype="bfloat16", mesh="1x2")
    model.save(tmp_path / "saved")
    assert_same_weights(tmp_path / "saved", model)
    for name, dtype in (("converted", "float16"), ("saved", "bfloat16")):
        assert {tensor.read().dtype.name for tensor in open_checkpoint(tmp_path / name).tensors().values()} == {dtype}


def test_large_tensors_are_arranged_like_small_ones(family, tiny, folder, monkeypatch):
    model = tiny(family)
    monkeypatch.setattr("damro_jax.checkpoint.weights.SMALL_TENSOR", 500)
    assert_same_weights(folder(family), model)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"vision_tower.vision_model.": "vision_tower."},
        {
            "vision_tower.vision_model.": "model.vision_tower.",
            "multi_modal": "model.multi_modal",
            "language_model.model.": "model.language_model.",
            "language_model.lm_head": "lm_head",
        },
    ],
)
def test_every_name_layout_loads_from_shards(layout, tiny, copy):
    source = copy()
    tensors = {name: stored.read() for name, stored in open_checkpoint(source).tensors().items()}
    for old, new in layout.items():
        tensors = {re.sub(f"^{old}", new, name): tensor for name, tensor in tensors.items()}
    (source / "model.safetensors").unlink()
    shard_of = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: x for name, x in tensors.items() if shard_of[name] == shard}, source / shard)
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert_same_weights(source, tiny("llava"))
    (source / shard).unlink()
    with pytest.raises(DamroError, match=f"{shard} is missing"):
        damro_jax.load(source)


def test_the_full_size_names_and_shapes(shared, tmp_path):
    hub = shutil.copytree(shared / "hub/llava-1.5-7b-hf", tmp_path / "hub", copy_function=shutil.copyfile)
    hub.chmod(0o755)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(shared / "reference/llava" / name, hub / name)
    checkpoint = open_checkpoint(hub)
    needed = {name for weight in checkpoint.weights for name in weight.sources}
    listed = set(json.loads((hub / "model.safetensors.index.json").read_text())["weight_map"])
    assert needed <= listed
    assert all(map(checkpoint.abstract_network().never_reads, listed - needed))
    assert (checkpoint.half_type, round(checkpoint.parameter_count / 1e7)) == ("float16", 705)


@pytest.mark.parametrize(
    ("ours", "model_type"),
    [
        (DecoderConfig, "llama"),
        (VisionConfig, "clip_vision_model"),
        (SiglipConfig, "idefics3_vision"),
        (EvaConfig, "instructblip_vision_model"),
        (QFormerConfig, "instructblip_qformer"),
    ],
)
def test_defaults_are_those_of_transformers(ours, model_type):
    theirs = AutoConfig.for_model(model_type).to_dict()
    theirs |= theirs.get("rope_parameters") or {}
    assert all(value in (None, theirs[name]) for name, value in vars(ours()).items())


NORM = "language_model.model.norm.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.__delitem__(NORM), f"weight {NORM} is missing"),
        (lambda tensors: tensors.update(stray=np.ones(2)), "weight stray is unknown"),
        (lambda tensors: tensors.update({NORM: np.ones(3)}), rf"weight {NORM} has shape \(3,\)"),
        (lambda tensors: tensors.update({NORM: tensors[NORM].astype(np.int8)}), "quantized checkpoints"),
    ],
)
def test_bad_weights_are_refused_by_name(change, message, copy):
    edit_tensors(source := copy(), change)
    with pytest.raises(DamroError, match=message):
        damro_jax.load(source)


def test_non_finite_logits_stop_generation(copy, photos):
    edit_tensors(source := copy(), lambda tensors: tensors.update({NORM: tensors[NORM] * np.nan}))
    with pytest.raises(DamroError, match=r"non-finite logits for .*0\.jpg"):
        damro_jax.load(source, mesh="1x1").generate(photos[0], "Hi", max_new_tokens=1)


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        (None, "model_type", "qwen2_vl"),
        (None, "vision_feature_layer", [-2, -3]),
        (None, "vision_feature_select_strategy", "full"),
        (None, "quantization_config", {"bits": 4}),
        ("text_config", "model_type", "t5"),
        ("text_config", "sliding_window", 4096),
        ("text_config", "rope_scaling", {"type": "linear", "factor": 2}),
        ("text_config", "rope_parameters", {"rope_type": "llama3"}),
        ("vision_config", "model_type", "siglip_vision_model"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(section, key, value, copy):
    edit_json((source := copy()) / "config.json", lambda config: config.get(section, config).update({key: value}))
    with pytest.raises(DamroError, match=f"{key} = .* is not supported"):
        open_checkpoint(source)


def test_an_option_of_another_family_is_refused(folder):
    for name, options in [
        ("smolvlm", {"pad": True}),
        ("llava", {"released_indexing": True}),
        ("llava-next", {"tiles": False}),
    ]:
        with pytest.raises(DamroError, match=f"does not apply to the {name} family"):
            open_checkpoint(folder(name), **options)


def test_half_written_folders_are_refused(copy, tmp_path):
    open_checkpoint(source := copy()).convert(converted := tmp_path / "converted")
    largest = max((path for path in converted.glob("weights/**/*") if path.is_file()), key=lambda p: p.stat().st_size)
    for path, folder in ((largest, converted), (source / "model.safetensors", source)):
        path.write_bytes(path.read_bytes()[:-100])
        with pytest.raises(DamroError, match="half-written"):
            damro_jax.load(folder)
    edit_json(converted / "damro.json", lambda manifest: manifest.update(format_version=99))
    with pytest.raises(DamroError, match="format version 99"):
        damro_jax.load(converted)
    (converted / "damro.json").unlink()
    with pytest.raises(DamroError, match="half-written"):
        damro_jax.load(converted)


def test_a_failed_or_refused_write_leaves_everything_as_it_was(tiny, tmp_path):
    def failing():
        yield "first", np.ones(3)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        orbax_format.write(tmp_path / "new", tiny("llava").checkpoint.files, failing(), 0)
    assert not any(tmp_path.iterdir())
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(DamroError, match="already holds something"):
        tiny("llava").save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_too_little_memory_is_refused_before_loading(folder, monkeypatch):
    monkeypatch.setattr(devices, "host_memory", lambda: (10**5, 10**5))
    with pytest.raises(DamroError, match="too little memory"):
        damro_jax.load(folder("llava"))


def test_identity_follows_the_weights_and_not_the_path(folder, copy):
    before, source = open_checkpoint(folder("llava")).identity(), copy()
    assert open_checkpoint(source).identity() == before
    edit_tensors(source, lambda tensors: {name: x * 2 for name, x in tensors.items()})
    assert open_checkpoint(source).identity() != before


def test_every_byte_of_the_weights_counts_and_is_read_once(copy, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_SECONDS", 0)
    monkeypatch.setattr(digests, "BUFFER_BYTES", 1 << 10)
    monkeypatch.setattr(digests, "PIECE_BYTES", 1 << 16)
    checkpoint = open_checkpoint(copy())
    (path,), seen = checkpoint.weight_files(), {checkpoint.weights_digest()}
    whole, before = path.read_bytes(), path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(digests, "_piece_digest", lambda *_: pytest.fail("the file was read again"))
        assert {checkpoint.weights_digest()} == seen
    for place in (0, (1 << 16) - 1, 1 << 16, 123_457, len(whole) - 1):
        time.sleep(0.02)  # Past a tick of the file system's clock.
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert checkpoint.weights_digest() not in seen
        seen.add(checkpoint.weights_digest())


def test_a_mount_point_is_filled_and_not_replaced(tiny, tmp_path):
    (disk := tmp_path / "disk").joinpath("lost+found").mkdir(parents=True)
    inode = disk.stat().st_ino
    tiny("llava").save(disk)
    assert disk.stat().st_ino == inode and not list(tmp_path.rglob(".*partial*"))
    assert_same_weights(disk, tiny("llava"))


@pytest.mark.parametrize(
    ("destination", "message"), [("gs://bucket/llava", "is an address"), (f"{__file__}/new", "cannot be written")]
)
def test_a_bad_destination_is_refused_before_any_download(destination, message, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("it downloaded"))
    with pytest.raises(DamroError, match=message):
        convert.main(["llava-hf/llava-1.5-7b-hf", destination])


def test_the_hubs_explanation_is_kept(monkeypatch):
    def refuse(*_, **__):
        raise OSError("401 Client Error. (Request ID: Root=1-a)\n\nCannot access gated repo.\nPlease log in.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(DamroError, match=r"hub: 401 Client Error\. Cannot access gated repo\. Please log in\.$"):
        open_checkpoint("someone/gated")


def test_an_older_instructblip_revision(tiny, copy):
    def age(config):
        config.pop("image_token_index", None)
        config["text_config"].update(pad_token_id=-1, eos_token_id=1, bos_token_id=0)

    edit_json((source := copy("instructblip")) / "config.json", age)
    (source / "generation_config.json").write_text('{"pad_token_id": -1, "eos_token_id": 1, "bos_token_id": 0}')
    (source / "processor_config.json").unlink()
    ours, current = open_checkpoint(source).processor, tiny("instructblip").checkpoint.processor
    assert ours.end_ids == current.end_ids == [ours.tokenizer.token_id("</s>")]
    assert ours.items("Hi", (), None) == current.items("Hi", (), None)
    assert_same_weights(source, tiny("instructblip"))


def test_a_sentencepiece_model_serves_as_the_tokenizer(copy):
    (source := copy()).joinpath("tokenizer.json").unlink()
    with (source / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["Yes a dog", "No a cat"] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=290,
            byte_fallback=True,
            minloglevel=2,
        )
    processor = open_checkpoint(source).processor
    assert (processor.start_ids, processor.end_ids) == ([1], [2])
    assert processor.tokenizer.token_id("▁Yes") in processor.yes_no_ids[0]
    assert processor.tokenizer.decode([*processor.tokenizer.encode("a </s> dog"), 2, 1000]) == "a </s> dog"


def test_a_folder_stored_in_format_1_opens():
    stored = orbax_format.tensors(Path(__file__).parents[1] / "stored/orbax-1")
    assert stored["layer.weight"].read().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (stored["layer.weight"].dtype, stored["layer.bias"].read().dtype.name) == ("float16", "bfloat16")
