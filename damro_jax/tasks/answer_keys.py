"""Which key of another tool's rows holds the model's reply. A wrong guess would score a label or a prompt."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from damro_jax.support.errors import DamroError
from damro_jax.tasks.records import Record, quoted

PROMPT_KEYS = ("prompt", "question", "instruction", "query", "input")
# Each of these is the reply for one tool, and the prompt, the label or a reference caption for another.
TWO_FACED_KEYS = ("text", "answer", "caption")
REPLY_KEYS = (
    *("output", *TWO_FACED_KEYS, "prediction", "pred", "response", "reply", "completion", "generation", "ans"),
    *("generated_text", "model_answer", "model_output", "model_response", "pred_answer", "outputs", "predict"),
)
# Words in the name of a key that is not listed above.
REPLY_WORD = re.compile(r"pred|resp|output|generat|reply|completion|answer|caption|hypothesis|result")
OTHER_WORDS = {
    *("id", "ids", "uuid", "file", "path", "url", "name", "type", "category", "time", "stop", "finish"),
    *("gt", "true", "truth", "target", "gold", "reference", "ref", "expected", "correct"),
}
# These rule a key out only where no word speaks for it, as one does in `pred_label`.
INPUT_WORDS = {"image", "img", "label", "system", *PROMPT_KEYS}
MODEL_WORD = re.compile(r"pred|resp|output|generat|reply|completion|model")
YES_OR_NO = re.compile(r"\W*(?:yes|no)\b", re.IGNORECASE)
PROSE = re.compile(r"[^\W\d]\W? [^\W\d]+\W? [^\W\d]")
REQUEST = re.compile(
    r"^\W*(?:<image>|(?:please|briefly|describe|generate|write|give|provide|create|tell|list|explain|summari[sz]e"
    r"|analy[sz]e|caption (?:the|this))\b)|^[^.!]*[?\uff1f]|[?\uff1f]\s*$",
    re.IGNORECASE,
)


def mostly(test: Callable[[str], object], texts: Sequence[str]) -> bool:
    return 2 * sum(bool(test(text)) for text in texts) > len(texts)


def is_our_row(record: Record) -> bool:
    return {"model_id", "image", "prompt", "stop_reason", "tokens"} <= record.fields.keys()


def reply_key(records: Sequence[Record], path: Path) -> str:
    """One key for the whole file, so that a row that lacks its reply is never scored by its label."""
    if is_our_row(records[0]) and (key := records[0].key("output", "caption")):
        return key
    names = dict.fromkeys(name.strip().lower() for record in records for name in record.original)
    texts = {name: [text for row in records if isinstance(text := row.fields.get(name), str)] for name in names}
    candidates = [name for name in names if name in REPLY_KEYS or _could_be_replies(name, texts[name])]
    if texts.get("output"):
        candidates = [name for name in candidates if name not in TWO_FACED_KEYS]
    if "text" in candidates and names.keys().isdisjoint(PROMPT_KEYS) and mostly(REQUEST.search, texts["text"]):
        candidates.remove("text")
        if not candidates:
            raise holds_prompts(path, texts["text"][0])
    spellings = [name for name in records[0].original if [name.strip().lower()] == candidates]
    candidates = spellings if len(spellings) > 1 else candidates
    if len(candidates) == 1 and candidates[0] in REPLY_KEYS:
        return candidates[0]
    if candidates:
        raise DamroError(f"{path}: the answer could be {' or '.join(map(repr, candidates))}; choose with --answer-key")
    raise DamroError(f"{path}: no answer among its keys {quoted(list(names), 120)}; choose with --answer-key")


def holds_prompts(path: Path, example: str) -> DamroError:
    return DamroError(
        f"{path}: holds the questions, not answers to them: 'text' is {quoted(example, 50)}; "
        "if that is an answer, add --answer-key text"
    )


def _could_be_replies(name: str, texts: Sequence[str]) -> bool:
    """By its name, or because it holds yes and no, or sentences that differ from row to row."""
    words = set(re.findall(r"[a-z]+", name))
    if not texts or words & OTHER_WORDS or (words & INPUT_WORDS and not MODEL_WORD.search(name)):
        return False
    varies = len(texts) == 1 or len(set(texts)) > 1
    return bool(REPLY_WORD.search(name)) or mostly(YES_OR_NO.match, texts) or (varies and mostly(PROSE.search, texts))
