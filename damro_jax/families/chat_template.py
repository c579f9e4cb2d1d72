"""A checkpoint's own chat template. It runs in a sandbox and never sees users' text, which therefore stays text."""

import re
from functools import cache
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from damro_jax.inputs.messages import Conversation, Turn, as_messages
from damro_jax.inputs.small_files import SmallFiles
from damro_jax.inputs.tokenizer import Tokenizer
from damro_jax.support.errors import DamroError

Piece = str | int
"""Text, a token's id, or -1 - n where picture n stands."""
_SLOT = "\0"


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class ChatTemplate:
    def __init__(self, files: SmallFiles, tokenizer: Tokenizer, image_marker: str, **variables: Any) -> None:
        """The template must write `image_marker` once for each picture."""
        self._source = (
            files.get("chat_template.jinja", b"").decode("utf-8-sig")
            or files.json("chat_template.json").get("chat_template")
            or files.json("tokenizer_config.json").get("chat_template", "")
        )
        self._tokenizer, self._marker, self._variables = tokenizer, image_marker, variables
        marks = sorted({image_marker, _SLOT, *tokenizer.special}, key=len, reverse=True)
        self._marks = re.compile(f"({'|'.join(map(re.escape, marks))})")
        self._render = cache(self._render_outline)
        self.pieces((Turn("user", (0, "")),))

    def _render_outline(self, outline: Conversation) -> str:
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        try:
            return environment.from_string(self._source).render(
                messages=as_messages(outline), add_generation_prompt=True, raise_exception=_refuse, **self._variables
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise DamroError(f"the chat template cannot be rendered: {error}") from None

    def split(self, markup: str) -> list[Piece]:
        """Our own or the template's text, with the special tokens in it as their ids."""
        pieces = filter(None, self._marks.split(markup))
        return [piece if piece == self._marker else self._tokenizer.special.get(piece, piece) for piece in pieces]

    def pieces(self, conversation: Conversation) -> list[Piece]:
        parts = [part for turn in conversation for part in turn.parts]
        texts, pictures = [p for p in parts if isinstance(p, str)], [-1 - p for p in parts if isinstance(p, int)]
        outline = tuple(
            Turn(role, tuple(_SLOT if isinstance(p, str) else 0 for p in own)) for role, own in conversation
        )
        pieces = self.split(self._render(outline))
        if pieces.count(_SLOT) != len(texts) or pieces.count(self._marker) != len(pictures):
            raise DamroError("the chat template is missing, or has no place for each of these texts and pictures")
        fillers: dict[Piece, Any] = {_SLOT: iter(texts), self._marker: iter(pictures)}
        return [next(fillers[piece]) if piece in fillers else piece for piece in pieces]
