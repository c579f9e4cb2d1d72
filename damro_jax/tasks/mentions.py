"""CHAIR's reading of a caption: which COCO objects it names, and where (Rohrbach et al., 2018)."""

import re
from collections.abc import Callable, Collection
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName, as_path, read_text
from damro_jax.tasks import downloads

LEMMATIZERS = ("plurals", "wordnet")
ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "animal", "cub")
# Pairs whose first or second word alone would name the wrong object. An empty name stands for nothing.
SPECIAL_PAIRS = {
    **{(age, animal): animal for age in ("baby", "adult") for animal in ANIMALS},
    ("passenger", "jet"): "jet",
    ("passenger", "train"): "train",
    ("bow", "tie"): "tie",
    ("toilet", "seat"): "toilet",
    ("home", "plate"): "",
    ("train", "track"): "",
}
# The table spells these with a stray space or a capital, so the paper's scorer never finds them.
UNSEEN_BY_THE_PAPER = ("cheesecake", "motor bike", "iphone")
IRREGULAR_ENDINGS = {
    "man": "men",
    "child": "children",
    "mouse": "mice",
    "goose": "geese",
    "knife": "knives",
    "calf": "calves",
    "thief": "thieves",
    "bus": "busses",
}
# As in the Penn Treebank's rules: hyphens and slashes join, and punctuation stands between words.
TOKEN = re.compile(r"(\w+(?:[-/]\w+)*|\S)")

Span = tuple[int, int]
# A lower-cased caption's lemmas, and the place of the n-th.
Words = tuple[list[str], Callable[[int], Span]]


class Mention(NamedTuple):
    start: int
    end: int
    """`caption[start:end]` is the word, or the pair of words."""
    object: str
    """The COCO category."""
    hallucinated: bool


class Lexicon:
    """The synonym table, and a way to make words singular."""

    def __init__(self, synonyms: PathName | list[str] | None = None, lemmatizer: str = "plurals") -> None:
        """`synonyms` is the table's file or its lines. By default it is fetched."""
        if lemmatizer not in LEMMATIZERS:
            raise DamroError(f"unknown lemmatizer {lemmatizer!r}; choose from {', '.join(LEMMATIZERS)}")
        self.lemmatizer = lemmatizer
        self.table = synonyms if isinstance(synonyms, list) else _read_table(synonyms)
        self._all_objects = _objects_by_name(self.table)
        self.objects = self.known_to(lemmatizer)
        two_word_names = {tuple(name.split()): name for name in self._all_objects if name.count(" ") == 1}
        self._pairs = two_word_names | SPECIAL_PAIRS
        self._first_words = {*self.objects, *(pair[0] for pair in self._pairs)}
        words = {word for name in (*self.objects, *map(" ".join, self._pairs)) for word in name.split()}
        self._singulars = {plural: word for word in sorted(words) for plural in _plurals(word)}
        self._words = _wordnet_reader() if lemmatizer == "wordnet" else self._look_up_plurals

    def known_to(self, lemmatizer: str) -> dict[str, str]:
        """The object of each name that is found under that lemmatizer."""
        unseen = UNSEEN_BY_THE_PAPER if lemmatizer == "wordnet" else ()
        return {name: found for name, found in self._all_objects.items() if name not in unseen}

    def mentions(self, caption: str, true_objects: Collection[str] = ()) -> list[Mention]:
        """Every mention in order, repeats included. One is hallucinated unless its object is among the true ones."""
        # U+0130 is the one letter whose lower case is longer, which would move every later span.
        lemmas, span = self._words(caption.replace("\u0130", "i").lower())
        names, merged = [], -1
        for first in [index for index, lemma in enumerate(lemmas) if lemma in self._first_words]:
            if first > merged:
                pair = tuple(lemmas[first : first + 2])
                merged = first + (pair in self._pairs)
                names.append((self._pairs.get(pair, lemmas[first]), first, merged))
        ignored = "seat" if any(name == "toilet" for name, _, _ in names) else None
        return [
            Mention(span(first)[0], span(last)[1], self.objects[name], self.objects[name] not in true_objects)
            for name, first, last in names
            if name in self.objects and name != ignored
        ]

    def _look_up_plurals(self, caption: str) -> Words:
        pieces = TOKEN.split(caption)
        words, ends = pieces[1::2], list(accumulate(map(len, pieces)))
        return list(map(self._singulars.get, words, words)), lambda n: (ends[2 * n], ends[2 * n + 1])


def _read_table(name: PathName | None) -> list[str]:
    path = as_path(name) if name else downloads.fetch(downloads.CHAIR_SYNONYMS)
    lines = [line.strip() for line in read_text(path).lower().splitlines() if line.strip()]
    objects = _objects_by_name(lines)
    if len(objects) == len(set(objects.values())):
        raise DamroError(f"{path}: expected a line per object, with its names between commas")
    return lines


def _objects_by_name(lines: list[str]) -> dict[str, str]:
    """Each name's object: the first name on its line."""
    objects: dict[str, str] = {}
    for line in lines:
        if names := [" ".join(name.split()) for name in line.split(",") if name.strip()]:
            objects |= dict.fromkeys(names, names[0])
    return objects


def _plurals(word: str) -> list[str]:
    forms = [word.removesuffix(end) + plural for end, plural in IRREGULAR_ENDINGS.items() if word.endswith(end)]
    if re.search(r"[^aeiou]y$", word):
        return [*forms, word[:-1] + "ies"]
    if word.endswith(("s", "x", "ch", "sh")):
        return [*forms, word + "es"]
    return [*forms, word + "s", *([word + "es"] if word.endswith("o") else [])]


@cache
def _wordnet_reader() -> Callable[[str], Words]:
    """The paper's way: NLTK's tokens, lemmatised by WordNet under their tagged part of speech."""
    try:
        import nltk
    except ImportError:
        raise DamroError("--lemmatizer wordnet needs NLTK: install the `wordnet` extra") from None

    def read(caption: str) -> Words:
        tokens = nltk.word_tokenize(caption)
        spans, end = [], 0
        for token in tokens:
            # NLTK respells quotation marks, so only words are looked for.
            start = caption.find(token, end) if any(map(str.isalnum, token)) else -1
            end = start + len(token) if start >= 0 else end
            spans.append((start, end))
        parts_of_speech = {"J": "a", "V": "v", "R": "r"}
        return [lemma(token, parts_of_speech.get(tag[0], "n")) for token, tag in tagger.tag(tokens)], spans.__getitem__

    try:
        tagger, lemma = nltk.tag.PerceptronTagger(), cache(nltk.stem.WordNetLemmatizer().lemmatize)
        read("cats")
    except LookupError:
        raise DamroError(
            "--lemmatizer wordnet needs NLTK's data: "
            "python -m nltk.downloader punkt_tab averaged_perceptron_tagger_eng wordnet"
        ) from None
    return read
