"""transformers' models without weights, and the hub's names for their parameters."""

import re
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

# transformers has regrouped some families' modules since the hub's files were written. The first match applies.
LLAVA_RENAMES = (
    (r"^model\.vision_tower\.(vision_model\.)?", "vision_tower.vision_model."),
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
    (r"^model\.", ""),
)
RENAMES = {
    "llava": LLAVA_RENAMES,
    "llava_next": LLAVA_RENAMES,
    "qwen2_5_vl": ((r"^model\.visual\.", "visual."), (r"^model\.language_model\.", "model.")),
}


def hub_name(name: str, model_type: str) -> str:
    for pattern, replacement in RENAMES.get(model_type, ()):
        if re.match(pattern, name):
            return re.sub(pattern, replacement, name)
    return name


def skeleton(config: Any, **options: Any) -> Any:
    """The model with its parameters on the meta device, where they take no memory, and its buffers real."""

    def to_meta(module: Any, name: str, parameter: Any) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), requires_grad=False)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return AutoModelForImageTextToText.from_config(config, **options).eval()


def hub_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    return {hub_name(name, model.config.model_type): tuple(value.shape) for name, value in model.named_parameters()}
