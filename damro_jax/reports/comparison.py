"""The paired difference between two sets of answers, and the questions behind it."""

import re
from collections import Counter
from typing import Any

from damro_jax.reports.findings import Finding
from damro_jax.reports.sides import Seeds, Side, answer_sets
from damro_jax.reports.tables import INTERVALS, MARKS, SEEDS, Table, in_full, with_spread
from damro_jax.runs.folder import IMAGES, changes
from damro_jax.scoring.scores import Scores, count, headline_columns, score, shown_splits
from damro_jax.support.files import read_json
from damro_jax.tasks.answered import line_up
from damro_jax.tasks.records import quoted
from damro_jax.tasks.registry import reader_for

SHOWN_CHARACTERS = 48
LISTED_KEYS = ("seed", "split", "id", "image", "question", "label", "a", "b")


class Comparison:
    """B against A."""

    def __init__(
        self, first: Seeds, second: Seeds, *, task: str | None = None, answer_key: str | None = None, **options: Any
    ) -> None:
        """`options` say where the questions are and how to score. What they leave open is as in a run."""
        self.seeds = {"a": first, "b": second}
        # Questions are compared seed by seed, as far as the two sides share seeds.
        pairs = [(a, b) for a in first for b in second if a.decoding.get("seed") == b.decoding.get("seed")]
        self._pairs = pairs or [(first[0], second[0])]
        self.sides = self._pairs[0]
        every = [*self.sides, *(side for side in (*first, *second) if side not in self.sides)]
        sets = answer_sets(every, answer_key)
        self._aligned = aligned = line_up(reader_for(sets, options, task), sets)
        self.task, self._answers = aligned.task, dict(zip(every, aligned.answers, strict=True))
        self.scores = {}
        if self.task.scored:
            measured = score(self.task, {side: count(self.task, answers) for side, answers in self._answers.items()})
            self.scores = {name: Scores.mean([measured[side] for side in seeds]) for name, seeds in self.seeds.items()}
            self.scores["difference"] = self.scores["b"] - self.scores["a"]
        self.compared, self.other_texts = len(self._pairs) * len(self.task.questions), 0
        self.disagreements: list[dict[str, Any]] = []
        for pair in self._pairs:
            self._compare(*pair)
        sides = {letter: self._answers[side] for letter, side in zip("ab", self.sides, strict=True)}
        partial = ["Only what both sides answer is compared."] if aligned.gaps else []
        self.caveats = [
            *aligned.gaps,
            *partial,
            *aligned.notes,
            *(f"{side.upper()}: {text}" for side, answers in sides.items() for text in self.task.warnings(answers)),
            *self._other_images(),
            *self._other_prompts(),
            *self._other_settings(),
        ]

    def _compare(self, first: Side, second: Side) -> None:
        seed = {"seed": first.decoding["seed"]} if len(self._pairs) > 1 else {}
        for split, asked in self.task.splits.items():
            for question, one, other in zip(
                asked, self._answers[first][split], self._answers[second][split], strict=True
            ):
                if one.text == other.text:
                    continue
                self.other_texts += one.text.strip() != other.text.strip()
                a, b = self.task.outcome(question, one), self.task.outcome(question, other)
                if a.gist != b.gist:
                    self.disagreements.append(
                        {"split": split, "id": question.id, "image": question.image, "question": question.text}
                        | {"label": question.label, "a": a.gist, "b": b.gist}
                        | {"change": "other" if a.right == b.right else "fixed" if b.right else "broken"}
                        | {"a_text": one.text, "b_text": other.text, **seed}
                    )

    def changes_by_label(self) -> dict[str, dict[str, int]]:
        """How many answers B has right that A has wrong, and the reverse. A caption is right if it invents nothing."""
        asked = Counter(question.label for question in self.task.questions * len(self._pairs))
        changed = Counter((found["label"], found["change"]) for found in self.disagreements)
        return {
            label or "all": {"answers": asked[label]} | {kind: changed[label, kind] for kind in ("fixed", "broken")}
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
        prompt = self._aligned.samples[number].question.text
        if not any(question.text for question in self.task.questions):
            return prompt
        for question in self.task.questions:
            if question.text and question.text in prompt and question.text != prompt:
                return prompt.replace(question.text, "{question}")
        return None

    def _other_settings(self) -> list[str]:
        first, second = self.sides
        if not (first.run and second.run):
            return self._unrecorded_settings()
        changed = list(changes(first.run["settings"]["model"], second.run["settings"]["model"]))
        model = [f"{name} {a} and {b}" for name, a, b in changed if name != "checkpoint"]
        weights = {run.get("fingerprints", {}).get("weights") for run in (first.run, second.run)} - {None}
        if len(model) < len(changed) or len(weights) > 1:
            model.insert(0, "other weights")
        # A setting that only one method has goes without saying.
        known = [(name, a, b) for name, a, b in changes(first.decoding, second.decoding) if None not in (a, b)]
        repeated = any(len(seeds) > 1 for seeds in self.seeds.values())
        decoding = [f"{name} {a} and {b}" for name, a, b in known if not (repeated and name == "seed")]
        parts = {"model": model, "decoding": decoding}
        return [f"The {part} differs: {'; '.join(listed)}." for part, listed in parts.items() if listed]

    def _unrecorded_settings(self) -> list[str]:
        unknown = " or ".join(letter for letter, side in zip("AB", self.sides, strict=True) if not side.run)
        found = [f"No run.json goes with {unknown}, so decoding and prompts may differ unseen."]
        models = [sample.record.fields.get("model_id") for sample in self._aligned.samples[:2]]
        if all(models) and models[0] != models[1]:
            found.append(f"The model names differ: {quoted(models[0])} in A, {quoted(models[1])} in B.")
        return found

    def _scoring(self) -> dict[str, str]:
        return {name: value for name, value in self.task.scoring().items() if isinstance(value, str)}

    def as_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"task": self.task.name, "files": [str(side.path) for side in self.sides]}
        found |= {name: scores.intervals() for name, scores in self.scores.items()}
        found |= {"by_label": self.changes_by_label()} if self.scores else {}
        found |= {
            "seeds": [len(seeds) for seeds in self.seeds.values()],
            "answers": self.compared,
            "texts_differ": self.other_texts,
        }
        found |= {"labels_differ": len(self.disagreements), "scoring": self._scoring()} if self.scores else {}
        return found | {"caveats": self.caveats, "disagreements": self.disagreements}

    def finding(self) -> Finding:
        a, b = (_name(seeds) for seeds in self.seeds.values())
        a, b = (f"{a} in A", f"{b} in B") if a == b else (a, b)
        return Finding(b, self.scores["b"], a, self.scores["a"])

    def tables(self, shown: int) -> list[Table]:
        notes = []
        for letter, side, repeats in zip("AB", self.sides, self.seeds.values(), strict=True):
            others = [each.method for each in repeats if each is not side]
            notes.append(f"{letter} is {side.path}" + (f", with {', '.join(others)}" if others else ""))
        notes += self.caveats
        if not self.scores:
            hint = "These answers have no score. `damro judge` rates them, and --task scores them as a benchmark's."
            return [self._disagreements_table(shown, [*notes, hint])]
        rows = [[label, *map(str, counts.values())] for label, counts in self.changes_by_label().items()]
        changed = Table("Answers that B fixes and breaks", ["label", "answers", "fixed", "broken"], rows)
        seeds = [SEEDS] * any(len(seeds) > 1 for seeds in self.seeds.values())
        scores = self._scores_table([self.task.legend(), INTERVALS, MARKS, *seeds, *notes])
        return [scores, changed, self._disagreements_table(shown, [])]

    def _scores_table(self, notes: list[str]) -> Table:
        """The headline for each split, and every metric for the whole."""
        a, b, difference = (scores.splits for scores in self.scores.values())
        splits, rows = shown_splits(self.task), []
        for split in splits:
            for column in self.task.columns if split == splits[-1] else headline_columns(self.task):
                values = (with_spread(side[split][column.metric], column.decimals) for side in (a, b))
                change = in_full(difference[split][column.metric], column.decimals)
                rows.append([split, column.heading + column.arrow, *values, change])
        return Table(f"{self.task.title}: B against A", ["split", "metric", "A", "B", "B - A"], rows, notes, labels=2)

    def _disagreements_table(self, shown: int, notes: list[str]) -> Table:
        listed = self.disagreements[:shown]
        keys = [key for key in LISTED_KEYS if any(row.get(key) not in (None, "") for row in listed)]
        rows = [[_clipped(str(row[key])) for key in keys] for row in listed]
        total = self.compared
        title = f"They disagree on {len(self.disagreements)} of {total} {self.task.gist_name}"
        title += f", and {self.other_texts} of {total} texts differ" if self.scores else ""
        more = ["--show N lists more, and --json all."] if len(listed) < len(self.disagreements) else []
        header = [key.upper() if len(key) == 1 else key for key in keys]
        return Table(title, header, rows, more + notes, labels=len(keys))


def _name(seeds: Seeds) -> str:
    """Of the method without its seed, or else of the file."""
    name = seeds[0].method or seeds[0].path.name
    return re.sub(r"_seed=\d+", "", name) if len(seeds) > 1 else name


def _clipped(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else text[: SHOWN_CHARACTERS - 3] + "..."
