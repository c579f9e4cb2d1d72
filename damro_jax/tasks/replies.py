"""Reading any tool's answers: one file, or a folder of them."""

import json
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from damro_jax.support.errors import DamroError
from damro_jax.support.files import read_text
from damro_jax.tasks.answer_keys import PROMPT_KEYS, reply_key
from damro_jax.tasks.base import Answer, Question
from damro_jax.tasks.records import Problems, Record, as_record, read_records, yes_or_no

LABEL_KEYS = ("gt_answer", "label", "answer", "ground_truth", "gt_ans", "gt", "target")
IMAGE_KEYS = ("image", "file_name", "image_source", "image_path")
QUESTION_KEYS = ("question_id", "id", "image_id", "image", "prompt", "label", "gt_answer", "true_objects", "model_id")
LMMS_EVAL_KEY = "filtered_resps"


class Reply(NamedTuple):
    question: Question
    """As much of it as the row gives. Its label is empty unless the row has a yes or a no for one."""
    answer: Answer
    record: Record
    key: str
    """Which of the record's keys holds the answer."""

    def labelled(self) -> Question:
        """Its question, which must have a label."""
        return self.question._replace(label=self.record.label(*_label_keys(self.key)))


@dataclass
class AnswerSet:
    """What one model answered in one way."""

    path: Path
    """An answers file, or a folder of them."""
    answer_key: str | None = None
    run_task: str = ""
    """The task, where these are the answers of one of our runs."""
    run_files: list[Path] = field(default_factory=list)
    run_scoring: dict[str, Any] = field(default_factory=dict)
    sibling: "AnswerSet | None" = None
    """Another variant of the same run, whose rows ask the same questions."""
    _replies: dict[Path, list[Reply]] = field(default_factory=dict)

    @property
    def files(self) -> list[Path]:
        """The JSON files."""
        if not self.path.is_dir():
            return [self.path]
        if self.run_files:
            return self.run_files
        if (self.path / "run.json").is_file():
            raise DamroError(f"{self.path}: is a run's folder, whose answers are in answers/<method>")
        files = sorted(path for path in self.path.glob("[!.]*") if path.suffix.lower() in (".jsonl", ".json"))
        if not files:
            raise DamroError(f"{self.path}: is not a run, and holds no answers files")
        return files

    def replies(self, file: Path) -> list[Reply]:
        if file not in self._replies:
            like = self.sibling.replies(self.sibling.path / file.name) if self.sibling and not self.answer_key else None
            self._replies[file] = (like and _replies_like(like, file)) or read_replies(file, self.answer_key)
        return self._replies[file]

    def has_key(self, key: str) -> bool:
        return any(record.key(key.strip().lower()) for record in read_records(self.files[0], Problems()))


def read_replies(path: Path, answer_key: str | None = None) -> list[Reply]:
    problems = Problems()
    records = read_records(path, problems)
    problems.check()
    if records[0].key(LMMS_EVAL_KEY):
        # With several GPUs, lmms-eval writes one process's samples after another's.
        if all(isinstance(record.fields.get("doc_id"), int) for record in records):
            records.sort(key=lambda record: record.fields["doc_id"])
        records = list(map(_flat_sample, records))
        answer_key = answer_key or LMMS_EVAL_KEY
    key = answer_key.strip().lower() if answer_key else reply_key(records, path)
    prompt_keys = [name for name in (*PROMPT_KEYS, "text") if name != key]
    label_keys = _label_keys(key)

    def convert(record: Record) -> Reply:
        image, prompt = record.optional_text(*IMAGE_KEYS), record.optional_text(*prompt_keys)
        label = yes_or_no(record.fields.get(record.key(*label_keys) or ""))
        question = Question(record.where, record.id("question_id", "id"), image, prompt, label)
        return Reply(question, Answer(_reply(record, key), record.optional_text("stop_reason") or None), record, key)

    replies = problems.each(convert, records)
    problems.check()
    if all(reply.question.text and reply.answer.text.strip() == reply.question.text for reply in replies):
        raise DamroError(f"{path}: holds the questions, not answers to them")
    return replies


def _replies_like(replies: list[Reply], path: Path) -> list[Reply] | None:
    """A short cut for a file of ours whose rows ask what these ask. None unless that is so."""
    try:
        rows = json.loads("[" + read_text(path).strip().replace("\n", ",") + "]")
        asked = [key for key in QUESTION_KEYS if key in replies[0].record.original]
        question_of, key = itemgetter(*asked), replies[0].key
        if list(map(question_of, rows)) != [question_of(reply.record.original) for reply in replies]:
            return None
        answers = [Answer(row[key], row["stop_reason"]) for row in rows]
    except (DamroError, ValueError, KeyError, TypeError, RecursionError):
        return None
    if not all(isinstance(answer.text, str) and isinstance(answer.stop_reason, str) for answer in answers):
        return None
    return [Reply(like.question, answer, like.record, key) for like, answer in zip(replies, answers, strict=True)]


def _label_keys(reply_key: str) -> list[str]:
    return [name for name in LABEL_KEYS if name != reply_key]


def _reply(record: Record, key: str) -> str:
    """Tools that decode a batch of one leave the text in a list."""
    value = record.value(key)
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value if isinstance(value, str) else record.text(key, empty=True)


def _flat_sample(sample: Record) -> Record:
    """lmms-eval keeps the question under `doc`. Newer versions drop that, and leave the id in each metric's entry."""
    fields: dict[str, Any] = {}
    for entry in sample.fields.values():
        if isinstance(entry, dict):
            fields |= {name: entry[name] for name in ("question_id", "image_id", "category") if name in entry}
    if isinstance(doc := sample.fields.get("doc"), dict):
        fields |= doc
    return as_record(sample.where, fields | sample.original)
