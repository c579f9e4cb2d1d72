"""A checkpoint's small files, held in memory: configs, tokenizers and the chat template."""

import json
from pathlib import Path
from typing import Any

from damro_jax.support.errors import DamroError
from damro_jax.support.files import Json, parse_object

SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "qformer_tokenizer/tokenizer.json",
    "qformer_tokenizer/tokenizer_config.json",
    "qformer_tokenizer/vocab.txt",
)


class SmallFiles(dict[str, bytes]):
    @classmethod
    def read(cls, folder: Path) -> "SmallFiles":
        return cls({name: (folder / name).read_bytes() for name in SMALL_FILES if (folder / name).is_file()})

    def __missing__(self, name: str) -> bytes:
        raise DamroError(f"{name} is missing")

    def json(self, name: str) -> Json:
        """Empty where the file is absent."""
        return parse_object(self[name], name) if name in self else {}

    def set_json(self, name: str, content: Any) -> None:
        self[name] = json.dumps(content, indent=2).encode()

    def write(self, folder: Path) -> None:
        for name, content in self.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
