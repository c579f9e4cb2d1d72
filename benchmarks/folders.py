"""Everything in a Hugging Face checkpoint but its weights, laid out as on the hub, for any family and shape."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import vocabulary

Json = dict[str, Any]

CLIP_PIXELS = {
    "do_convert_rgb": True,
    "do_normalize": True,
    "do_rescale": True,
    "do_resize": True,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "resample": 3,
    "rescale_factor": 1 / 255,
}
SMOLVLM_CHAT = (
    "<|im_start|>{% for turn in messages %}{{ turn['role'] | capitalize }}:"
    "{% if turn['content'][0]['type'] != 'image' %} {% endif %}"
    "{% for part in turn['content'] %}{{ '<image>' if part['type'] == 'image' else part['text'] }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
MISTRAL_CHAT = (
    "{% for turn in messages %}{% set parts = turn['content'] %}{% if turn['role'] == 'user' %}[INST] "
    "{% for part in parts if part['type'] == 'image' %}{{ '<image>\n' }}{% endfor %}"
    "{% for part in parts if part['type'] == 'text' %}{{ part['text'] }}{% endfor %} [/INST]"
    "{% elif turn['role'] == 'system' %}{{ '<<SYS>>\n' ~ parts[0]['text'] ~ '\n<</SYS>>\n\n' }}"
    "{% else %}{{ ' ' ~ parts[0]['text'] ~ '</s> ' }}{% endif %}{% endfor %}"
)
QWEN_CHAT = (
    "{% for turn in messages %}<|im_start|>{{ turn['role'] }}\n{% for part in turn['content'] %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part['type'] == 'image' else part['text'] }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN_SYSTEM = (
    "{% if messages[0]['role'] != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
)


@dataclass(frozen=True)
class Stack:
    """The shape of one transformer."""

    layers: int
    width: int
    heads: int
    mlp: int

    def config(self, **more: Any) -> Json:
        return {
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "num_attention_heads": self.heads,
            "intermediate_size": self.mlp,
            **more,
        }


@dataclass(frozen=True)
class Shape:
    decoder: Stack
    key_value_heads: int
    vision: Stack
    image_size: int
    """A tile's side; for Qwen, the side of the largest square picture."""
    patch_size: int
    words: int
    """Tokens before the added ones. The embedding table has 64 more rows."""
    qformer: Stack | None = None
    dtype: str = "float16"
    tied: bool = False
    """Whether the output head is the embedding table."""
    head_width: int | None = None
    rope_theta: float = 1e6
    """With `head_width`: for the families that have one of their own."""

    def text_config(self, model_type: str = "llama", **more: Any) -> Json:
        return self.decoder.config(
            model_type=model_type, num_key_value_heads=self.key_value_heads, vocab_size=self.words + 64, **more
        )

    def vision_config(self, model_type: str) -> Json:
        return self.vision.config(model_type=model_type, image_size=self.image_size, patch_size=self.patch_size)


def vicuna_files(shape: Shape) -> Json:
    return {
        "tokenizer.json": vocabulary.llama_tokenizer(shape.words).to_str(),
        "tokenizer_config.json": {
            "tokenizer_class": "LlamaTokenizer",
            "add_bos_token": True,
            "add_eos_token": False,
            "legacy": False,
            "bos_token": "<s>",
            "eos_token": "</s>",
            "unk_token": "<unk>",
            "pad_token": "<pad>",
            "padding_side": "left",
            "clean_up_tokenization_spaces": False,
        },
        "generation_config.json": {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": shape.words + 1},
    }


def llava_files(shape: Shape) -> Json:
    side = shape.image_size
    return vicuna_files(shape) | {
        "config.json": {
            "architectures": ["LlavaForConditionalGeneration"],
            "model_type": "llava",
            "image_token_index": shape.words,
            "pad_token_id": shape.words + 1,
            "projector_hidden_act": "gelu",
            "text_config": shape.text_config(max_position_embeddings=4096, rms_norm_eps=1e-5),
            "vision_config": shape.vision_config("clip_vision_model"),
            "vision_feature_layer": -2,
            "vision_feature_select_strategy": "default",
        },
        "preprocessor_config.json": CLIP_PIXELS
        | {
            "image_processor_type": "CLIPImageProcessor",
            "do_center_crop": True,
            "crop_size": {"height": side, "width": side},
            "size": {"shortest_edge": side},
        },
        "processor_config.json": {
            "processor_class": "LlavaProcessor",
            "image_token": "<image>",
            "num_additional_image_tokens": 1,
            "patch_size": shape.patch_size,
            "vision_feature_select_strategy": "default",
        },
    }


def llava_next_files(shape: Shape) -> Json:
    files = llava_files(shape)
    grids = [(1, 2), (2, 1), (2, 2), (3, 1), (1, 3)]
    pinpoints = {"image_grid_pinpoints": [[count * shape.image_size for count in grid] for grid in grids]}
    files["config.json"] |= pinpoints | {
        "architectures": ["LlavaNextForConditionalGeneration"],
        "model_type": "llava_next",
        "use_image_newline_parameter": True,
    }
    files["preprocessor_config.json"] |= pinpoints | {"image_processor_type": "LlavaNextImageProcessor", "do_pad": True}
    files["processor_config.json"]["processor_class"] = "LlavaNextProcessor"
    return files


def llava_next_mistral_files(shape: Shape) -> Json:
    files: Json = llava_next_files(shape) | {"chat_template.json": {"chat_template": MISTRAL_CHAT}}
    files["config.json"]["text_config"] = shape.text_config(
        "mistral", max_position_embeddings=32768, rms_norm_eps=1e-5, rope_theta=shape.rope_theta, sliding_window=None
    )
    return files


def instructblip_files(shape: Shape) -> Json:
    assert shape.qformer
    words = vocabulary.qformer_vocabulary()
    return vicuna_files(shape) | {
        "config.json": {
            "architectures": ["InstructBlipForConditionalGeneration"],
            "model_type": "instructblip",
            "image_token_index": shape.words,
            "num_query_tokens": 32,
            "use_decoder_only_language_model": True,
            "text_config": shape.text_config(max_position_embeddings=2048, rms_norm_eps=1e-6),
            "vision_config": shape.vision_config("instructblip_vision_model"),
            "qformer_config": shape.qformer.config(
                model_type="instructblip_qformer", vocab_size=len(words), encoder_hidden_size=shape.vision.width
            ),
        },
        "preprocessor_config.json": CLIP_PIXELS
        | {
            "image_processor_type": "BlipImageProcessor",
            "size": {"height": shape.image_size, "width": shape.image_size},
        },
        "processor_config.json": {"processor_class": "InstructBlipProcessor", "num_query_tokens": 32},
        "qformer_tokenizer/vocab.txt": "\n".join(words) + "\n",
        "qformer_tokenizer/tokenizer_config.json": {
            "tokenizer_class": "BertTokenizer",
            "do_lower_case": True,
            "model_max_length": 512,
        },
    }


def smolvlm_files(shape: Shape) -> Json:
    tokenizer = vocabulary.smolvlm_tokenizer(shape.words)
    merged = 2
    sizes = {"max_image_size": {"longest_edge": shape.image_size}, "size": {"longest_edge": 2 * shape.image_size}}
    return {
        "config.json": {
            "architectures": ["Idefics3ForConditionalGeneration"],
            "model_type": "idefics3",
            "image_token_id": tokenizer.token_to_id("<image>"),
            "pad_token_id": 2,
            "scale_factor": merged,
            "text_config": shape.text_config(max_position_embeddings=8192, rms_norm_eps=1e-5, rope_theta=100000),
            "vision_config": shape.vision_config("idefics3") | sizes | {"hidden_act": "gelu_pytorch_tanh"},
        },
        "generation_config.json": {
            "bos_token_id": 0,
            "eos_token_id": tokenizer.token_to_id("<end_of_utterance>"),
            "pad_token_id": 2,
        },
        "preprocessor_config.json": CLIP_PIXELS
        | sizes
        | {
            "image_processor_type": "Idefics3ImageProcessor",
            "do_image_splitting": True,
            "do_pad": True,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "resample": 1,
        },
        "processor_config.json": {
            "processor_class": "Idefics3Processor",
            "image_seq_len": (shape.image_size // shape.patch_size // merged) ** 2,
        },
        "chat_template.json": {"chat_template": SMOLVLM_CHAT},
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": {
            "tokenizer_class": "GPT2Tokenizer",
            "add_prefix_space": False,
            "bos_token": "<|im_start|>",
            "eos_token": "<end_of_utterance>",
            "pad_token": "<|im_end|>",
            "unk_token": "<|endoftext|>",
            "chat_template": SMOLVLM_CHAT,
            "clean_up_tokenization_spaces": False,
        },
    }


def qwen_files(shape: Shape, chat: str, pixels: Json, **vision: Any) -> Json:
    """What the two Qwen families have in common."""
    ids = {name.strip("<|>"): shape.words + number for number, name in enumerate(vocabulary.QWEN_SPECIALS)}
    patches = {"patch_size": shape.patch_size, "temporal_patch_size": 2}
    vision |= patches | {"spatial_merge_size": 2, "out_hidden_size": shape.decoder.width}
    vision |= {"depth": shape.vision.layers, "num_heads": shape.vision.heads}
    vision |= {"hidden_size": shape.vision.width, "intermediate_size": shape.vision.mlp}
    return {
        "config.json": {
            "image_token_id": ids["image_pad"],
            "video_token_id": ids["video_pad"],
            "vision_start_token_id": ids["vision_start"],
            "vision_end_token_id": ids["vision_end"],
            "vision_config": vision,
        },
        "generation_config.json": {
            "eos_token_id": [ids["im_end"], ids["endoftext"]],
            "pad_token_id": ids["endoftext"],
            "do_sample": True,
            "top_k": 1,
            "repetition_penalty": 1.05,
        },
        "preprocessor_config.json": pixels
        | patches
        | {"image_processor_type": "Qwen2VLImageProcessor", "merge_size": 2},
        "chat_template.json": {"chat_template": chat},
        "tokenizer.json": vocabulary.qwen_tokenizer(shape.words).to_str(),
        "tokenizer_config.json": {"bos_token": None, "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
    }


def qwen2_5_vl_files(shape: Shape) -> Json:
    """The config is flat. Every eighth block of the tower, counted from the last, sees the whole picture."""
    pixels = CLIP_PIXELS | {"min_pixels": (4 * shape.patch_size) ** 2, "max_pixels": shape.image_size**2}
    full_blocks = sorted(range(shape.vision.layers - 1, -1, -8))
    windows = {"window_size": 8 * shape.patch_size, "fullatt_block_indexes": full_blocks}
    files = qwen_files(shape, QWEN_SYSTEM + QWEN_CHAT, pixels, hidden_act="silu", in_chans=3, **windows)
    head = shape.decoder.width // shape.decoder.heads
    files["config.json"] |= shape.text_config(
        "qwen2_5_vl",
        architectures=["Qwen2_5_VLForConditionalGeneration"],
        bos_token_id=shape.words,
        eos_token_id=shape.words + 2,
        max_position_embeddings=128000,
        rms_norm_eps=1e-6,
        rope_theta=shape.rope_theta,
        rope_scaling={"type": "mrope", "mrope_section": [head // 8, 3 * head // 16, 3 * head // 16]},
        sliding_window=32768,
        use_sliding_window=False,
    )
    return files


def qwen3_vl_files(shape: Shape) -> Json:
    areas = {"shortest_edge": (16 * shape.patch_size) ** 2, "longest_edge": shape.image_size**2}
    pixels = {"size": areas, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    deepstack = sorted({shape.vision.layers * block // 27 for block in (8, 16, 24)})
    files = qwen_files(shape, QWEN_CHAT, pixels, num_position_embeddings=2304, deepstack_visual_indexes=deepstack)
    head = shape.head_width or shape.decoder.width // shape.decoder.heads
    files["config.json"] |= {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "text_config": shape.text_config(
            "qwen3_vl_text",
            head_dim=head,
            max_position_embeddings=262144,
            rope_theta=shape.rope_theta,
            rope_scaling={"rope_type": "default", "mrope_section": [3 * head // 16, 5 * head // 32, 5 * head // 32]},
        ),
    }
    return files


FILES = {
    "llava": llava_files,
    "llava-next": llava_next_files,
    "llava-next-mistral": llava_next_mistral_files,
    "instructblip": instructblip_files,
    "smolvlm": smolvlm_files,
    "qwen2.5-vl": qwen2_5_vl_files,
    "qwen3-vl": qwen3_vl_files,
}


def write_folder(family: str, shape: Shape, folder: Path) -> Path:
    files = FILES[family](shape)
    files["config.json"] |= {"tie_word_embeddings": shape.tied, "torch_dtype": shape.dtype}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content, indent=1), "utf-8")
    return folder
