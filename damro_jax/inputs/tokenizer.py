"""Tokenizers. `encode` treats everything as text; special tokens enter a prompt only by id."""

from collections.abc import Sequence

import tokenizers

from damro_jax.inputs.small_files import SmallFiles
from damro_jax.support.errors import DamroError


def _parse(files: SmallFiles, name: str) -> tokenizers.Tokenizer:
    content = files[name]
    try:
        parsed = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # The library raises nothing narrower.
        raise DamroError(f"{name} cannot be read: {error}") from None
    parsed.no_padding()
    parsed.no_truncation()
    return parsed


class Tokenizer:
    """Runs `tokenizer.json` as it stands, which gives the ids that the models were trained on."""

    def __init__(self, files: SmallFiles) -> None:
        self._backend = _parse(files, "tokenizer.json")
        self._backend.encode_special_tokens = True
        self.special = {token.content: id_ for id_, token in self._backend.get_added_tokens_decoder().items()}
        self._backend.add_special_tokens([tokenizers.AddedToken(token, normalized=False) for token in self.special])

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=True)

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)


class SentencePieceTokenizer(Tokenizer):
    """For checkpoints in LLaVA's original format, which ship `tokenizer.model` alone."""

    def __init__(self, files: SmallFiles) -> None:
        from sentencepiece import SentencePieceProcessor

        try:
            self._pieces = SentencePieceProcessor(model_proto=files["tokenizer.model"])
        except RuntimeError:
            raise DamroError("tokenizer.model is not a SentencePiece model") from None
        self.special = {}

    def encode(self, text: str) -> list[int]:
        return self._pieces.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._pieces.decode([id_ for id_ in ids if id_ < len(self._pieces) and id_ != self._pieces.unk_id()])

    def token_id(self, token: str) -> int | None:
        id_ = self._pieces.piece_to_id(token)
        return id_ if self._pieces.id_to_piece(id_) == token else None


def read_tokenizer(files: SmallFiles) -> Tokenizer:
    return (
        SentencePieceTokenizer(files)
        if "tokenizer.model" in files and "tokenizer.json" not in files
        else Tokenizer(files)
    )


def read_qformer_tokenizer(files: SmallFiles) -> tokenizers.Tokenizer:
    if "qformer_tokenizer/tokenizer.json" in files:
        parsed = _parse(files, "qformer_tokenizer/tokenizer.json")
    else:
        words = files["qformer_tokenizer/vocab.txt"].decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
        vocabulary = {word: id_ for id_, word in enumerate(words.split("\n"))}
        lowercase = files.json("qformer_tokenizer/tokenizer_config.json").get("do_lower_case", True)
        parsed = tokenizers.Tokenizer.from_str(
            tokenizers.BertWordPieceTokenizer(vocabulary, lowercase=lowercase).to_str()
        )
    parsed.encode_special_tokens = True
    return parsed
