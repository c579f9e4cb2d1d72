"""Tokenizers made on the spot. The Llama one cuts the benchmark's prompts into as many tokens as Vicuna's does."""

import re
import string
from collections.abc import Iterable

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

# A bar marks a cut inside a word. COCO's 80 objects, with the commonest in POPE first.
CUT_OBJECTS = re.split(
    r",\s",
    """person, car, d|ining table, chair, cup, bott|le, tr|uck, back|pack, bow|l, hand|bag, tv, c|ouch, sports ball,
sp|oon, traffic light, dog, b|icy|cle, bed, sk|is, laptop, baseball glo|ve, tennis ra|cket, bus, clock, motor|cycle,
p|otted plant, remote, book, v|ase, sink, fork, train, orange, snow|board, ben|ch, ban|ana, bird, wine glass, sand|wich,
bro|cc|oli, um|bre|lla, kn|ife, cell phone, p|izza, to|ile|t, cat, fr|is|be|e, boat, mouse, stop sign, ted|dy bear,
suit|case, tie, k|ite, o|ven, bear, sk|ate|board, sur|f|board, car|rot, horse, re|fr|iger|ator, c|ake, cow, air|plane,
baseball bat, sc|iss|ors, to|oth|br|ush, fire hyd|rant, keyboard, g|ira|ffe, apple, hot dog, z|eb|ra, to|aster,
ele|ph|ant, mic|row|ave, sheep, don|ut, par|king meter, hair d|rier""",
)
OBJECTS = [name.replace("|", "") for name in CUT_OBJECTS]
CUT_TEXT = """|Is |Gener|ate |Des|cribe |What |User |Assistant Yes No yes no |Yes |No |yes |no A chat between a curious
human and an artificial intelligence assistant The gives helpful detailed pol|ite answers to the questions US|ER
A|SS|IST|ANT Is there in image Please answer this question with one word or Gener|ate short ca|ption of Descri|be
describe detail What can you see"""

SMOLVLM_FIRST_SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
SMOLVLM_LAST_SPECIALS = [
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    "<fake_token_around_image>",
    "<image>",
    "<end_of_utterance>",
]
QWEN_SPECIALS = [f"<|{name}|>" for name in ("endoftext", "im_start", "im_end", "vision_start", "vision_end")]
QWEN_SPECIALS += ["<|image_pad|>", "<|video_pad|>"]
QWEN_TEXT = "|system |user |assistant |You are"


def pieces(space: str, more_text: str = "") -> list[str]:
    words = " ".join([CUT_TEXT, *CUT_OBJECTS, more_text]).split()
    return [piece for word in words for piece in (space + word).split("|") if piece != space]


def merge_rules(wanted: Iterable[str]) -> list[tuple[str, str]]:
    """BPE merges under which each wanted piece is one token. Later rules rank lower, so they break no earlier piece."""
    ranks: dict[tuple[str, str], int] = {}
    for piece in wanted:
        parts = list(piece)
        while len(parts) > 1:
            at = min(range(len(parts) - 1), key=lambda i: ranks.get((parts[i], parts[i + 1]), len(ranks)))
            ranks.setdefault((parts[at], parts[at + 1]), len(ranks))
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return list(ranks)


def bpe(alphabet: list[str], space: str, size: int, more_text: str = "", **options: object) -> models.BPE:
    """`size` tokens: the alphabet, the merged pieces, then numbered words so that every id has a spelling."""
    rules = merge_rules(pieces(space, more_text))
    tokens = list(dict.fromkeys([*alphabet, *map("".join, rules)]))
    assert len(tokens) <= size, f"the vocabulary needs {len(tokens)} tokens"
    tokens += [f"{space}w{index}" for index in range(len(tokens), size)]
    return models.BPE({token: index for index, token in enumerate(tokens)}, rules, **options)  # type: ignore[arg-type]


def add_specials(tokenizer: Tokenizer, names: list[str]) -> Tokenizer:
    tokenizer.add_special_tokens([AddedToken(name, normalized=False, special=True) for name in names])
    return tokenizer


def llama_tokenizer(size: int) -> Tokenizer:
    """`<image>` gets the id `size`, and `<pad>` the next."""
    specials = ["<unk>", "<s>", "</s>"]
    alphabet = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters, *".,:?!'"]
    tokenizer = Tokenizer(bpe(alphabet, "▁", size, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return add_specials(tokenizer, [*specials, "<image>", "<pad>"])


def smolvlm_tokenizer(size: int) -> Tokenizer:
    """The image's special tokens start at the id `size`."""
    tokenizer = Tokenizer(bpe([*SMOLVLM_FIRST_SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet())], "Ġ", size))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return add_specials(tokenizer, SMOLVLM_FIRST_SPECIALS + SMOLVLM_LAST_SPECIALS)


def qwen_tokenizer(size: int) -> Tokenizer:
    """The special tokens start at the id `size`."""
    tokenizer = Tokenizer(bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ", size, QWEN_TEXT))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return add_specials(tokenizer, QWEN_SPECIALS)


def qformer_vocabulary() -> list[str]:
    """The lines of a BERT `vocab.txt`."""
    words = " ".join([CUT_TEXT, *OBJECTS]).replace("|", "").lower().split()
    letters = string.ascii_lowercase + string.digits
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    return list(dict.fromkeys([*specials, *string.punctuation, *letters, *(f"##{c}" for c in letters), *words]))
