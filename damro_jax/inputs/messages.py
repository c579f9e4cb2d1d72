"""Conversations: transformers' chat form outside, and a small hashable form inside."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from damro_jax.support.errors import DamroError

ROLES = ("system", "user", "assistant")
MAX_PICTURES = 32
IMAGE_MARKER = "<image>"
PICTURE_KEYS = ("image", "path", "url")


class Turn(NamedTuple):
    role: str
    parts: tuple[str | int, ...]
    """Texts, and pictures by their number."""


Conversation = tuple[Turn, ...]


def _without_marker(prompt: str) -> str:
    if leading := re.match(rf"\s*{IMAGE_MARKER}\s*", prompt):
        return prompt[leading.end() :]
    trimmed = prompt.rstrip()
    return trimmed.removesuffix(IMAGE_MARKER).rstrip() if trimmed.endswith(IMAGE_MARKER) else prompt


def single_turn(text: str, pictures: int = 1, system: str | None = None) -> Conversation:
    """The pictures, and then the text. Their place is fixed, so one marker for it at either end is dropped."""
    question = Turn("user", (*range(pictures), _without_marker(text) if pictures else text))
    return (question,) if system is None else (Turn("system", (system,)), question)


def plain_text(conversation: Conversation) -> str | None:
    """The text of a conversation that is only one picture and then one text."""
    match conversation:
        case [Turn("user", (0, str(text)))]:
            return text
    return None


def last_question(conversation: Conversation) -> str:
    return " ".join(part for part in conversation[-1].parts if isinstance(part, str))


def as_messages(conversation: Conversation) -> list[dict[str, Any]]:
    """Each image part holds its picture's number."""

    def as_part(part: str | int) -> dict[str, Any]:
        return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}

    return [{"role": role, "content": list(map(as_part, parts))} for role, parts in conversation]


def _lower_keys(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise DamroError(f"{where} must be an object, not {type(value).__name__}")
    return {str(key).strip().lower(): each for key, each in value.items() if each is not None}


def _read_part(given: Any, where: str, pictures: list[Any]) -> str | int:
    part = {"type": "text", "text": given} if isinstance(given, str) else _lower_keys(given, where)
    kind = str(part.get("type", "")).strip().lower()
    if kind == "text" and isinstance(part.get("text"), str):
        return part["text"]
    if kind == "image" and (keys := [key for key in PICTURE_KEYS if key in part]):
        pictures.append(part[keys[0]])
        return len(pictures) - 1
    raise DamroError(f'{where} must be {{"type": "text", "text": TEXT}} or {{"type": "image", "image": PATH}}')


def read_messages(messages: Any) -> tuple[tuple[Any, ...], Conversation]:
    """The pictures in the order that they come, and the conversation that refers to them."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise DamroError("messages must be a list of objects, each with a role and content")
    pictures: list[Any] = []
    turns = []
    for number, given in enumerate(messages, 1):
        where = f"message {number}"
        message = _lower_keys(given, where)
        role, content = str(message.get("role", "")).strip().lower(), message.get("content")
        if role not in ROLES or (role == "system" and number > 1):
            raise DamroError(f"{where}: the role must be user or assistant, or system in the first, not {role!r}")
        if not isinstance(content, str | list | tuple):
            raise DamroError(f"{where}: the content must be text or a list of parts")
        listed = [content] if isinstance(content, str) else content
        parts = tuple(_read_part(part, f"{where}, part {n}", pictures) for n, part in enumerate(listed, 1))
        if role != "user" and not all(isinstance(part, str) for part in parts):
            raise DamroError(f"{where}: only the user's messages may hold pictures")
        turns.append(Turn(role, parts))
    if turns[-1].role != "user":
        raise DamroError("the last message must be the user's, for the model to answer")
    return tuple(pictures), tuple(turns)
