"""Stop texts as a table from a state and a token to the next state, so that the device finds them without decoding."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from damro_jax.engine.device.choosing import STOP_FOUND
from damro_jax.inputs.tokenizer import Tokenizer

WHITESPACE = b" \t\n\r\v\f"


def _byte_table(stops: list[bytes]) -> np.ndarray:
    """[states, 256]. A state is the longest end of the text that begins a stop text.

    State 0 is the start, where whitespace does not count, since answers are stripped. The last row is `STOP_FOUND`.
    """
    beginnings = dict.fromkeys(stop[:length] for stop in stops for length in range(len(stop)))
    states = {text: number for number, text in enumerate(beginnings, 1)}
    table = np.full((len(states) + 2, 256), states[b""], np.int16)
    for text, state in states.items():
        for byte in set(b"".join(stops)):
            longer = text + bytes([byte])
            ends = (longer[start:] for start in range(len(longer) + 1))
            table[state, byte] = (
                STOP_FOUND if longer.endswith(tuple(stops)) else next(states[e] for e in ends if e in states)
            )
    table[0], table[STOP_FOUND] = table[states[b""]], STOP_FOUND
    table[0, list(WHITESPACE)] = 0
    return table


@lru_cache(maxsize=8)
def stop_table(tokenizer: Tokenizer, stops: tuple[str, ...], vocabulary: int) -> np.ndarray:
    """[states, vocabulary]"""
    by_byte, spellings = _byte_table([stop.encode() for stop in stops]), tokenizer.spellings(vocabulary)
    lengths = np.array(list(map(len, spellings)))
    starts, spelled = np.cumsum(lengths) - lengths, np.frombuffer(b"".join(spellings), np.uint8)
    table = np.repeat(np.arange(len(by_byte) - 1, dtype=np.int16)[:, None], vocabulary, axis=1)
    for place in range(lengths.max()):
        tokens = np.flatnonzero(lengths > place)
        table[:, tokens] = by_byte[table[:, tokens], spelled[starts[tokens] + place]]
    return table


def stop_state(table: np.ndarray, tokens: Sequence[int]) -> int:
    state = 0
    for token in tokens:
        state = max(table[state, token], 0)
    return state


def before_stop(text: str, stops: Sequence[str], *, growing: bool) -> str:
    """A text that is still growing also holds back an end that may turn out to begin a stop text."""
    text = text.lstrip()
    text = text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]
    held = (length for stop in stops for length in range(len(stop)) if growing and text.endswith(stop[:length]))
    return text[: len(text) - max(held, default=0)].rstrip()
