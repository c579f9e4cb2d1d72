"""The paired difference between two sets of answers, and the questions behind it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from damro_jax.analysis.alignment import Alignment, task_of
from damro_jax.analysis.scoring import INTERVALS, headline_columns, mark, score, shown_splits
from damro_jax.analysis.sides import Side
from damro_jax.analysis.tables import Table, with_interval
from damro_jax.errors import DamroError
from damro_jax.evaluation.folder import IMAGES, changes
from damro_jax.files import read_json
from damro_jax.tasks.base import Answer, Question, YesNoTask
from damro_jax.tasks.chair import Chair
from damro_jax.tasks.records import quoted

SHOWN_CHARACTERS = 48


class Outcome(NamedTuple):
    right: bool | None
    """None where nothing says what is right."""
    gist: str
    """Two answers disagree where this differs."""


class Comparison:
    """B against A."""

    def __init__(
        self,
        first: Side,
        second: Side,
        *,
        questions: Sequence[str] | None = None,
        parser: str = "default",
        answer_key: str | None = None,
        **truth: Any,
    ) -> None:
        self.sides = first, second
        self._aligned = aligned = Alignment(self.sides, answer_key)
        name = self._task_name(bool(questions))
        readers = {
            "pope": lambda: aligned.as_pope(questions, parser),
            "chair": lambda: aligned.as_chair(**truth),
            "mme": aligned.as_mme,
        }
        self.task = task = readers.get(name, aligned.as_open_questions)()
        self.task_name = name
        self.scores = {}
        if task.scored:
            self.scores = score(
                task, {side: mark(task, answers) for side, answers in zip("ab", aligned.answers, strict=True)}
            )
            self.scores["difference"] = self.scores["b"] - self.scores["a"]
        self.disagreements = self._disagreements()
        partial = ["Only what both sides answer is compared."] if aligned.caveats else []
        self.caveats = [
            *aligned.caveats,
            *partial,
            *self._other_images(),
            *self._other_prompts(),
            *self._other_settings(),
        ]

    def _task_name(self, has_questions: bool) -> str:
        """A run knows its task; a bare file's is read off its keys."""
        names = [task_of(side) for side in sorted(self.sides, key=lambda side: not side.run)]
        if names[0] != names[1] and (all(side.run for side in self.sides) or {"chair", "mme"} & set(names)):
            raise DamroError(f"the two sides answer different tasks: {' and '.join(names)}")
        if has_questions and names[0] in ("chair", "mme"):
            raise DamroError(f"--questions is for POPE, and these are answers to {names[0]}")
        return "pope" if has_questions else names[0]

    def _outcome(self, question: Question, answer: Answer) -> Outcome:
        if isinstance(self.task, YesNoTask):
            said = self.task.parse(answer.text, question.label)
            return Outcome(said == question.label, said or "unparsed")
        if isinstance(self.task, Chair):
            false = sorted({mention.object for mention in self.task.mentions(question, answer) if mention.hallucinated})
            return Outcome(not false, f"hallucinates {', '.join(false) or 'nothing'}")
        return Outcome(None, answer.text.strip())

    def _disagreements(self) -> list[dict[str, Any]]:
        found = []
        for split, asked in self.task.splits.items():
            for question, *answers in zip(asked, *(side[split] for side in self._aligned.answers), strict=True):
                a, b = (self._outcome(question, answer) for answer in answers)
                if a.gist != b.gist:
                    found.append(
                        {"split": split, "id": question.id, "image": question.image, "question": question.text}
                        | {"label": question.label, "a": a.gist, "b": b.gist}
                        | {"change": "other" if a.right == b.right else "fixed" if b.right else "broken"}
                        | {"a_text": answers[0].text, "b_text": answers[1].text}
                    )
        return found

    def changes_by_label(self) -> dict[str, dict[str, int]]:
        """How many answers B has right that A has wrong, and the reverse. A caption is right if it invents nothing."""
        asked = Counter(question.label for question in self.task.questions)
        changed = Counter((found["label"], found["change"]) for found in self.disagreements)
        return {
            label or "all": {
                "answers": asked[label],
                "fixed": changed[label, "fixed"],
                "broken": changed[label, "broken"],
            }
            for label in sorted(asked, reverse=True)
        }

    def _other_images(self) -> list[str]:
        if not all(side.run for side in self.sides):
            return []
        first, second = (dict(read_json(side.run_folder / IMAGES)) for side in self.sides)
        changed = [name for name in first if second.get(name, first[name]) != first[name]]
        return [f"The data differ: images of the same name are not the same: {quoted(changed)}."] if changed else []

    def _other_prompts(self) -> list[str]:
        first, second = (self._prompt(number) for number in range(2))
        return [f"The prompts differ: {first!r} in A, {second!r} in B."] if first and second and first != second else []

    def _prompt(self, number: int) -> str | None:
        """Another tool's file shows its prompt only where that holds more than the question."""
        if run := self.sides[number].run:
            return run["settings"]["prompt"]
        for sample in self._aligned.samples[number][:1]:
            if self.task_name == "chair":
                return sample.question.text
            for question in self.task.questions:
                if question.text and question.text in sample.question.text and question.text != sample.question.text:
                    return sample.question.text.replace(question.text, "{question}")
        return None

    def _other_settings(self) -> list[str]:
        first, second = self.sides
        if not (first.run and second.run):
            return self._unrecorded_settings()
        model = [
            "other weights" if name == "checkpoint" else f"{name} {a} and {b}"
            for name, a, b in changes(first.run["settings"]["model"], second.run["settings"]["model"])
        ]
        # A setting that only one method has goes without saying.
        decoding = [
            f"{name} {a} and {b}" for name, a, b in changes(first.decoding, second.decoding) if None not in (a, b)
        ]
        parts = {"model": model, "decoding": decoding}
        return [f"The {part} differs: {'; '.join(listed)}." for part, listed in parts.items() if listed]

    def _unrecorded_settings(self) -> list[str]:
        unknown = " or ".join(letter for letter, side in zip("AB", self.sides, strict=True) if not side.run)
        found = [f"No run.json goes with {unknown}, so decoding and prompts may differ unseen."]
        models = [rows[0].record.fields.get("model_id") for rows in self._aligned.samples if rows]
        if models and all(models) and models[0] != models[1]:
            found.append(f"The model names differ: {quoted(models[0])} in A, {quoted(models[1])} in B.")
        return found

    def as_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"task": self.task_name, "files": [str(side.path) for side in self.sides]}
        found |= {name: scores.intervals() for name, scores in self.scores.items()}
        found |= {"by_label": self.changes_by_label()} if self.scores else {}
        return found | {"caveats": self.caveats, "disagreements": self.disagreements}

    def tables(self, shown: int) -> list[Table]:
        notes = [*(f"{letter} is {side.path}" for letter, side in zip("AB", self.sides, strict=True)), *self.caveats]
        if not self.scores:
            return [
                self._disagreements_table(shown, [*notes, "These answers have no score; `damro judge` rates them."])
            ]
        rows = [[label, *map(str, counts.values())] for label, counts in self.changes_by_label().items()]
        changed = Table("Answers that B fixes and breaks", ["label", "answers", "fixed", "broken"], rows)
        return [self._scores_table([INTERVALS, *notes]), changed, self._disagreements_table(shown, [])]

    def _scores_table(self, notes: list[str]) -> Table:
        """The headline for each split, and every metric for the whole."""
        a, b, difference = (scores.estimates for scores in self.scores.values())
        splits, rows = shown_splits(self.task), []
        for split in splits:
            for metric, heading, decimals in self.task.columns if split == splits[-1] else headline_columns(self.task):
                values = (f"{side[split][metric].value:.{decimals}f}" for side in (a, b))
                rows.append([split, heading, *values, with_interval(difference[split][metric], decimals, signed=True)])
        return Table(f"{self.task.title}: B against A", ["split", "metric", "A", "B", "B - A"], rows, notes, labels=2)

    def _disagreements_table(self, shown: int, notes: list[str]) -> Table:
        listed = self.disagreements[:shown]
        keys = [
            key for key in ("split", "id", "image", "question", "label", "a", "b") if any(row[key] for row in listed)
        ]
        rows = [[_clipped(str(row[key])) for key in keys] for row in listed]
        title = f"They disagree on {len(self.disagreements)} of {len(self.task.questions)} answers"
        more = ["--show N lists more, and --json all."] if len(listed) < len(self.disagreements) else []
        return Table(
            title, [key.upper() if len(key) == 1 else key for key in keys], rows, more + notes, labels=len(keys)
        )


def _clipped(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else text[: SHOWN_CHARACTERS - 3] + "..."
