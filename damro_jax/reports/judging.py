"""Each pair of answers is judged in both orders, since judges favour a position."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from damro_jax.inputs.messages import read_messages
from damro_jax.inputs.pictures import image_size
from damro_jax.reports.sides import Side, answer_sets
from damro_jax.reports.tables import INTERVALS, MARKS, Table, cell
from damro_jax.scoring.judge_client import Endpoint, JudgeReply
from damro_jax.scoring.judge_instructions import CRITERIA, REFUSAL, TOP_MARK, fill, read_marks
from damro_jax.scoring.scores import score
from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName, as_path
from damro_jax.support.progress import progress
from damro_jax.tasks import published
from damro_jax.tasks.answered import Answered, line_up
from damro_jax.tasks.base import Column, Metrics, Question, Task, ratio
from damro_jax.tasks.prompts import Custom, OpenReader, references_note
from damro_jax.tasks.questions import ImageFinder
from damro_jax.tasks.records import Problems, Record, quoted

UNSCORED = ("refused", "unreadable", "rejected")


@dataclass
class Ratings(Task):
    name = "judge"
    title = "Judged out of 10"
    columns = tuple(Column(criterion, criterion, top=TOP_MARK) for criterion in CRITERIA)
    headline = CRITERIA

    def metrics(self, sums: np.ndarray) -> Metrics:
        return {criterion: ratio(sums[..., n], sums[..., 0]) for n, criterion in enumerate(CRITERIA, 1)}


class Case(NamedTuple):
    question: Question
    a: str
    b: str


def _answers_a_conversation(row: Record) -> bool:
    """Our rows hand on a question's `messages`, and their `prompt` is only the last one's text."""
    if not (row.key("messages") and row.key("stop_reason")):
        return False
    try:
        images, turns = read_messages(row.value("messages"))
    except DamroError:  # Then the key is the user's own.
        return False
    return len(turns) > 1 or len(images) != 1


def read_cases(
    sides: tuple[Side, Side], images: PathName | None, answer_key: str | None
) -> tuple[list[Case], list[str]]:
    """The pairs of answers, and notes on them. Both sides must answer the same questions."""
    sets, problems = answer_sets(sides, answer_key), Problems()
    aligned = line_up(OpenReader(Custom, {}), sets)
    questions = aligned.task.questions
    if aligned.gaps:
        raise DamroError(f"{sides[0].path} and {sides[1].path} must answer the same questions. {aligned.gaps[0]}")
    for reply in (reply for side in sets for file in side.files for reply in side.replies(file)):
        if _answers_a_conversation(reply.record):
            raise DamroError(
                f"{reply.record.where}: is a conversation, and the judge sees one question and one picture"
            )
    for question in questions:
        # The picture is uploaded, so a file from elsewhere must not be able to name any picture on the disk.
        name = PureWindowsPath(question.image)
        if not question.image or name.anchor or ".." in name.parts:
            problems.add(f"{question.where}: 'image' must name a file inside --images, not {quoted(question.image)}")
    problems.check()
    finder = ImageFinder(problems)
    questions = finder.locate(questions, as_path(images) if images else None, sets[0].files[0].parent)
    problems.check()
    finder.fetch()
    problems.each(image_size, {question.path for question in questions})
    problems.check()
    texts = ([answer.text for split in side.values() for answer in split] for side in aligned.answers)
    return list(map(Case, questions, *texts)), _notes(sides, aligned)


def _notes(sides: Sequence[Side], aligned: Answered) -> list[str]:
    rows = [sample.record for sample in aligned.samples]
    notes = [f"{name} is {side.path}{references_note(row)}" for name, side, row in zip("AB", sides, rows, strict=True)]
    for family, (original, damro) in published.JUDGED.items():
        if len(aligned.task.questions) == published.JUDGED_QUESTIONS and all(
            published.is_paper_model(str(row.fields.get("model_id")), family) for row in rows
        ):
            notes.append(
                f"The paper's GPT-4V gave {published.MODELS[family]} {original} plain, and {damro} with DAMRO."
            )
    return notes


def request_ratings(
    cases: Sequence[Case], template: str, endpoint: Endpoint, workers: int
) -> list[tuple[JudgeReply, JudgeReply]]:
    """For each case, the replies with A first and with B first."""
    requests = [(q.path, fill(template, q.text, *order)) for q, a, b in cases for order in ((a, b), (b, a))]
    places = [endpoint.place(*request) for request in requests]
    replies = {place: reply for place in places if (reply := endpoint.cached(place))}
    if missing := {place: request for place, request in zip(places, requests, strict=True) if place not in replies}:
        replies |= _ask(missing, endpoint, workers, len(replies))
    return [(replies[first], replies[second]) for first, second in zip(places[::2], places[1::2], strict=True)]


def _ask(
    requests: dict[Path, tuple[str, str]], endpoint: Endpoint, workers: int, cached: int
) -> dict[Path, JudgeReply]:
    with (
        endpoint.client,
        ThreadPoolExecutor(workers) as pool,
        progress("judge", len(requests) + cached, "replies", cached) as bar,
    ):
        jobs = {pool.submit(endpoint.ask, *request, place): place for place, request in requests.items()}
        try:
            for job in as_completed(jobs):
                job.result()
                bar.update()
        except DamroError as error:
            raise DamroError(f"{error}; replies so far are cached, so the same command goes on from here") from None
        finally:
            pool.shutdown(cancel_futures=True)
    return {place: job.result() for job, place in jobs.items()}


def status(reply: JudgeReply) -> str:
    if reply.rejected or reply.refused:
        return "rejected" if reply.rejected else "refused"
    return "scored" if read_marks(reply.text) else "refused" if REFUSAL.search(reply.text) else "unreadable"


class Judgement:
    """A question counts only if both of its replies can be scored; one order alone would bring the bias back."""

    def __init__(self, cases: Sequence[Case], replies: Sequence[tuple[JudgeReply, JudgeReply]]) -> None:
        self._cases, self._pairs = cases, replies
        self.replies = Counter(status(reply) for pair in replies for reply in pair)
        kept = [n for n, pair in enumerate(replies) if {*map(status, pair)} == {"scored"}]
        if not kept:
            example = next(reply.text for pair in replies for reply in pair if status(reply) != "scored")
            raise DamroError(f"no question could be scored ({self._unscored()}); one reply was {quoted(example, 200)}")
        self.scored = len(kept)
        # [questions, order, criterion, side]
        marks = np.array([[read_marks(reply.text) for reply in replies[n]] for n in kept])
        marks[:, 1] = marks[:, 1, :, ::-1].copy()
        leads = np.sign(marks[..., 0] - marks[..., 1])
        self.reversals = int((leads[:, 0] * leads[:, 1] < 0).any(-1).sum())
        self._task = Ratings({"all": [cases[n].question for n in kept]})
        by_side = {side: np.c_[np.ones(len(kept)), marks[..., n].mean(1)] for n, side in enumerate("ab")}
        self.scores = score(self._task, {side: {"all": found} for side, found in by_side.items()})
        self.scores["difference"] = self.scores["b"] - self.scores["a"]

    def _unscored(self) -> str:
        return ", ".join(f"{self.replies[kind]} {kind}" for kind in UNSCORED)

    def as_json(self) -> dict[str, Any]:
        counts = {"questions": len(self._cases), "scored": self.scored, "reversals": self.reversals}
        found = {name: scores.intervals()["all"] for name, scores in self.scores.items()}
        return found | counts | {kind: self.replies[kind] for kind in UNSCORED}

    def rows(self) -> list[dict[str, Any]]:
        """One for each reply."""
        return [
            {"id": case.question.id, "image": case.question.image, "prompt": case.question.text, "order": order}
            | {"status": status(reply), "reply": reply.text}
            | (marks._asdict() if status(reply) == "scored" and (marks := read_marks(reply.text)) else {})
            for case, pair in zip(self._cases, self._pairs, strict=True)
            for order, reply in zip(("ab", "ba"), pair, strict=True)
        ]

    def table(self, notes: list[str]) -> Table:
        rows = [
            [label, *(cell(scores, "all", column) for column in self._task.columns)]
            for label, scores in zip(("A", "B", "B - A"), self.scores.values(), strict=True)
        ]
        counts = f"{self.scored} of {len(self._cases)} questions were scored. Replies not scored: {self._unscored()}."
        reversals = f"On {self.reversals} of them, swapping the answers reversed a preference."
        return Table(self._task.title, ["", *CRITERIA], rows, [*notes, counts, reversals, INTERVALS, MARKS])
