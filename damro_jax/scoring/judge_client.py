"""An OpenAI-compatible endpoint, behind a cache so that no reply is paid for twice."""

import base64
import contextlib
import io
import os
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from damro_jax.inputs.pictures import read_image
from damro_jax.scoring.judge_instructions import read_marks
from damro_jax.support.errors import DamroError
from damro_jax.support.files import digest, file_digest, read_json, write_json
from damro_jax.support.paths import cache_dir
from damro_jax.tasks.records import quoted

CACHE_FORMAT = 1
KEY_VARIABLE = "OPENAI_API_KEY"
DEFAULT_URL = "https://api.openai.com/v1"
TIMEOUT_SECONDS = 180
# Endpoints scale larger pictures down anyway.
MAX_SIDE = 2048


class JudgeReply(NamedTuple):
    text: str
    refused: bool = False
    rejected: bool = False
    """The endpoint would not take this request. That costs nothing, so it is not cached."""

    @property
    def is_blank(self) -> bool:
        """An endpoint under load may send nothing, and do better when asked again."""
        return not (self.text.strip() or self.refused)


class Endpoint:
    def __init__(
        self, model: str, base_url: str | None = None, temperature: float | None = None, retries: int = 6
    ) -> None:
        self._url = (base_url or os.environ.get("OPENAI_BASE_URL") or DEFAULT_URL).rstrip("/")
        self._options: dict[str, Any] = {"model": model} | ({} if temperature is None else {"temperature": temperature})
        self._retries = retries
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        self._folder = cache_dir() / "judge"

    def place(self, image: str, prompt: str) -> Path:
        """Where the reply is, or will be, cached."""
        return (
            self._folder / f"{digest([CACHE_FORMAT, self._url, self._options, file_digest(Path(image)), prompt])}.json"
        )

    def cached(self, place: Path) -> JudgeReply | None:
        with contextlib.suppress(DamroError, TypeError, AttributeError):
            reply = JudgeReply(**read_json(place))
            return None if reply.is_blank else reply
        return None

    @cached_property
    def client(self) -> Any:
        """It waits and tries again after rate limits, server errors and lost connections."""
        try:
            from openai import OpenAI
        except ImportError:
            raise DamroError("judging needs the OpenAI client: install the `judge` extra") from None
        if not (self._key and self._key.isascii() and self._key.isprintable()):
            raise DamroError(f"set {KEY_VARIABLE} to the endpoint's key, or to any word if it needs none")
        if not self._url.startswith(("http://", "https://")):
            raise DamroError("--base-url must start with http:// or https://")
        # Fails now, before anything is paid for, if replies could not be kept.
        write_json(self._folder / "format.json", {"format": CACHE_FORMAT})
        return OpenAI(api_key=self._key, base_url=self._url, max_retries=self._retries, timeout=TIMEOUT_SECONDS)

    def ask(self, image: str, prompt: str, place: Path) -> JudgeReply:
        import openai

        content = [{"type": "text", "text": prompt}, {"type": "image_url", "image_url": {"url": _data_url(image)}}]
        try:
            completion = self.client.chat.completions.create(
                messages=[{"role": "user", "content": content}], **self._options
            )
            choice = completion.choices[0]
            refusal = getattr(choice.message, "refusal", None)
            reply = JudgeReply(
                str(choice.message.content or refusal or ""), bool(refusal) or choice.finish_reason == "content_filter"
            )
            if reply.is_blank or (choice.finish_reason == "length" and not read_marks(reply.text)):
                return reply
        except openai.BadRequestError as error:
            if error.code not in ("content_filter", "content_policy_violation"):
                return JudgeReply(self._without_key(error.message), rejected=True)
            reply = JudgeReply(self._without_key(error.message), refused=True)
        except openai.AuthenticationError:
            # Its message may quote part of the key.
            raise DamroError(f"the endpoint did not accept {KEY_VARIABLE} (HTTP 401)") from None
        except openai.APIError as error:
            raise DamroError(f"the endpoint failed: {quoted(self._without_key(error.message), 200)}") from None
        except (AttributeError, IndexError, TypeError, ValueError):
            raise DamroError("the endpoint's reply is not a chat completion; check --base-url") from None
        write_json(place, reply._asdict())
        return reply

    def _without_key(self, message: str) -> str:
        return message.replace(self._key, "[key]")


def _data_url(path: str) -> str:
    """Encoded afresh: upright, and without the file's metadata."""
    image, encoded = read_image(path), io.BytesIO()
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    image.info.clear()
    image.save(encoded, "JPEG", quality=95)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
