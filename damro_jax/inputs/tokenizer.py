"""Tokenizers. `encode` treats everything as text; special tokens enter a prompt only by id."""

import re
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


def _piece_bytes(piece: str) -> bytes:
    """Of a SentencePiece token."""
    return bytes.fromhex(piece[3:5]) if re.fullmatch(r"<0x[0-9A-F]{2}>", piece) else piece.replace("▁", " ").encode()


class Tokenizer:
    """Runs `tokenizer.json` as it stands, which gives the ids that the models were trained on."""

    def __init__(self, files: SmallFiles) -> None:
        self._backend = _parse(files, "tokenizer.json")
        self._backend.encode_special_tokens = True
        added = self._backend.get_added_tokens_decoder()
        self.special = {token.content: id_ for id_, token in added.items()}
        # No added token can be typed, but some are part of an answer's text, such as Qwen's </think>.
        self._silent = {id_ for id_, token in added.items() if token.special}
        self._backend.add_special_tokens([tokenizers.AddedToken(token, normalized=False) for token in self.special])

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([id_ for id_ in ids if id_ not in self._silent], skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def spellings(self, vocabulary: int) -> list[bytes]:
        """The bytes that each token adds to a text. A special token adds none."""
        pieces = ("" if id_ in self._silent else self._backend.id_to_token(id_) or "" for id_ in range(vocabulary))
        if not isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel):
            return list(map(_piece_bytes, pieces))
        # GPT-2's alphabet keeps the printable bytes, and numbers the rest from 256 on.
        kept = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
        moved = {256 + number: byte for number, byte in enumerate(sorted(set(range(256)) - set(kept)))}
        return [piece.translate(moved).encode("latin-1", "replace") for piece in pieces]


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

    def spellings(self, vocabulary: int) -> list[bytes]:
        pieces = self._pieces
        spelled = (
            id_ < len(pieces) and not (pieces.is_control(id_) or pieces.is_unknown(id_)) for id_ in range(vocabulary)
        )
        return [_piece_bytes(pieces.id_to_piece(id_)) if is_text else b"" for id_, is_text in enumerate(spelled)]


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
