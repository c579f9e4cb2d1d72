"""Checkpoints in LLaVA's original format: one flat config, with the CLIP tower in a repository of its own."""

from damro_jax.checkpoint.hub import Location
from damro_jax.inputs.small_files import SmallFiles
from damro_jax.nn.config import supported
from damro_jax.support.errors import DamroError
from damro_jax.support.files import Json

_DECODER_TYPES = {"LlavaLlamaForCausalLM": "llama"}
_NOT_THE_DECODERS = ("mm_", "tune_", "freeze_", "unfreeze_", "use_mm_", "image_", "architectures", "_name_or_path")
# Each option's first value is what LLaVA assumes where it is absent.
_OPTIONS: dict[str, list[object]] = {
    "mm_use_im_start_end": [False],
    "mm_vision_select_feature": ["patch"],
    "mm_patch_merge_type": ["flat"],
    "mm_resampler_type": [None],
    "image_aspect_ratio": [None, "pad", "square"],
}


def is_original(config: Json) -> bool:
    return "mm_vision_tower" in config and "vision_config" not in config


def adopt_tower(files: SmallFiles, model: Location) -> Location:
    """Rewrite `files` into transformers' layout, and return where the tower is."""
    config = files.json("config.json")
    architecture = supported("architectures", (config.get("architectures") or [None])[0], _DECODER_TYPES)
    supported("mm_projector_type", config.get("mm_projector_type", "linear"), ["mlp2x_gelu"])
    for name, choices in _OPTIONS.items():
        supported(name, config.get(name, choices[0]), choices)
    name = config["mm_vision_tower"]
    try:
        tower = Location.find(str(model.folder / name) if (model.folder / name).is_dir() else name)
    except DamroError as error:
        raise DamroError(f"mm_vision_tower: {error}") from None
    tower_files = SmallFiles.read(tower.folder)
    vision = tower_files.json("config.json")
    decoder = {key: value for key, value in config.items() if not key.startswith(_NOT_THE_DECODERS)}
    adopted = {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "dtype": config.get("dtype") or config.get("torch_dtype"),
        "text_config": decoder | {"model_type": _DECODER_TYPES[architecture]},
        "vision_config": vision.get("vision_config", vision),
        "vision_feature_layer": config.get("mm_vision_select_layer", -2),
    }
    files.set_json("config.json", adopted)
    files["preprocessor_config.json"] = tower_files["preprocessor_config.json"]
    return tower
