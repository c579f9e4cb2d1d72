"""MME: two yes-or-no questions an image, scored per task out of 200 (Fu et al., 2023)."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from damro_jax.support.errors import DamroError
from damro_jax.support.files import digest, read_text
from damro_jax.tasks import published
from damro_jax.tasks.base import Answer, Answers, Column, Figures, Metrics, Option, Question, Splits, YesNoTask, percent
from damro_jax.tasks.records import Problems, Record, numbered_lines, quoted

# The number of images in each official task.
TASK_SIZES = {
    "existence": 30,
    "count": 30,
    "position": 30,
    "color": 30,
    "posters": 147,
    "celebrity": 170,
    "scene": 200,
    "landmark": 200,
    "artwork": 200,
    "OCR": 20,
    "commonsense_reasoning": 70,
    "numerical_calculation": 20,
    "text_translation": 20,
    "code_reasoning": 20,
}
HALLUCINATION_TASKS = ("existence", "count", "position", "color")
TASKS_BY_LOWER_CASE = {name.lower(): name for name in TASK_SIZES}
ANSWERS_FILE = "mme.jsonl"


@dataclass
class Mme(YesNoTask):
    name = "mme"
    title = "MME"
    about = "MME's yes-or-no tasks"
    options = (
        Option("data", "PATH", "MME's folder, or its parquet files (default: fetch lmms-lab/MME)"),
        Option("tasks", "NAME", "which of its tasks to run, or `all` (default: the four on hallucination)", many=True),
    )
    paper_splits, paper_table = HALLUCINATION_TASKS, 11
    defaults_for = "yes-or-no"
    columns = (
        Column("score", "score", top=200),
        Column("accuracy", "accuracy"),
        Column("accuracy_plus", "both right"),
        Column("yes_ratio", "says yes", better=0),
        Column("unparsed", "unparsed", better=-1),
    )
    headline = ("score",)
    overall_name = "total"

    def parse(self, text: str, label: str) -> str:
        start = one_line(text).lower()[:4]
        return "yes" if "yes" in start else "no" if "no" in start else ""

    def image_key(self, split: str, question: Question) -> Hashable:
        return split, question.image

    def count_verdicts(self, split: str, verdicts: np.ndarray) -> np.ndarray:
        right = self.right(split, verdicts)
        pairs = self._pairs(split)
        both = np.empty_like(right)
        both[pairs] = right[pairs].prod(1, keepdims=True)
        return np.stack([np.ones_like(right), right, both, *verdicts.T], -1)

    def _pairs(self, split: str) -> np.ndarray:
        """[images, 2]: the places of each image's questions."""
        return np.argsort([question.image for question in self.splits[split]], kind="stable").reshape(-1, 2)

    def metrics(self, sums: np.ndarray) -> Metrics:
        questions, right, both, yes, no = np.moveaxis(sums, -1, 0)
        return {
            "score": percent(right + both, questions),
            "accuracy": percent(right, questions),
            "accuracy_plus": percent(both, questions),
            "yes_ratio": percent(yes, questions),
            "unparsed": percent(np.maximum(questions - yes - no, 0), questions),
        }

    def overall(self, splits: Sequence[Metrics]) -> Metrics:
        return super().overall(splits) | {"score": np.sum([metrics["score"] for metrics in splits], 0)}

    def answer_files(self, answers: Answers, model_id: str) -> dict[str, str]:
        """One file like the released script's, and the official result files, which are read two lines at a time."""

        def result_line(question: Question, answer: Answer) -> str:
            return "\t".join(map(one_line, (question.image, question.text, question.label.title(), answer.text))) + "\n"

        files = {ANSWERS_FILE: "".join(super().answer_files(answers, model_id).values())}
        for task, asked in self.splits.items():
            files[f"{task}.txt"] = "".join(result_line(asked[n], answers[task][n]) for n in self._pairs(task).ravel())
        return files

    def summary(self, values: Figures, *, by_split: bool) -> dict[str, Any]:
        return {split: metrics["score"] for split, metrics in values.items()}

    def legend(self) -> str:
        return "A task scores up to 200. The total adds the tasks' scores, and averages the percentages."

    def caveats(self, answers: Answers) -> list[str]:
        caveats = []
        if tuple(self.splits) not in (HALLUCINATION_TASKS, tuple(TASK_SIZES)):
            caveats.append(f"The total covers only {', '.join(self.splits)}.")
        sizes = {task: len(asked) // 2 for task, asked in self.splits.items()}
        if odd := [f"{task} has {n} of {TASK_SIZES[task]}" for task, n in sizes.items() if n != TASK_SIZES[task]]:
            caveats.append(f"These are not the official sets of images: {', '.join(odd)}.")
        return caveats

    def fingerprint(self, split: str) -> str:
        return digest([split, sorted(PurePosixPath(question.image).stem for question in self.splits[split])])

    def published(self, family: str, method: str, top_tokens: int = 0) -> Figures:
        scores = published.MME_TOP.get(top_tokens) or published.MME[family].get(method) or ()
        return {split: {"score": score} for split, score in zip((*self.paper_splits, "total"), scores, strict=False)}


def one_line(text: str) -> str:
    return " ".join(text.replace("\t", " ").splitlines())


def task_named(name: str, where: str) -> str:
    if name.strip().lower() not in TASKS_BY_LOWER_CASE:
        raise DamroError(f"{where}: {quoted(name)} is not one of MME's tasks: {', '.join(TASK_SIZES)}")
    return TASKS_BY_LOWER_CASE[name.strip().lower()]


def mme_question(where: str, task: str, image: str, text: str, label: Any, path: str = "") -> Question:
    record = Record(where, {"question": text, "label": label}, {})
    image, label = PurePosixPath(image.strip()).name, record.label("label")
    extra = {"category": task, "gt_answer": label.title()}
    return Question(where, f"{task}/{image}", image, record.text("question"), label, extra, path)


def category(question: Question) -> str:
    return str(question.id).partition("/")[0]


def by_task(questions: Sequence[Question], problems: Problems) -> Splits:
    """In the official order of tasks. Raises whatever problems there are, by then."""
    # A bad line has been reported already, and would be again as half a pair.
    if not problems.found:
        counts, texts = Counter(q.id for q in questions), Counter((q.id, q.text, q.label) for q in questions)
        for question in {question.id: question for question in questions}.values():
            if counts[question.id] != 2:
                problems.add(f"{question.where}: {question.id} has {counts[question.id]} questions, not 2")
            elif texts[question.id, question.text, question.label] == 2:
                problems.add(f"{question.where}: {question.id} has the same question twice")
    problems.check()
    splits = {task: [question for question in questions if category(question) == task] for task in TASK_SIZES}
    return {task: asked for task, asked in splits.items() if asked}


def tab_separated(path: Path, fields: Sequence[str], problems: Problems) -> list[tuple[str, list[str]]]:
    """Each line's place and fields. The last field may be empty, or hold tabs."""
    lines = []
    for where, line in numbered_lines(read_text(path), path):
        values = line.split("\t", len(fields) - 1)
        if len(values) == len(fields):
            lines.append((where, values))
        else:
            problems.add(f"{where}: expected {', '.join(fields)} between tabs, not {quoted(line)}")
    return lines


def task_files(path: Path) -> list[Path]:
    """The `<task>.txt` that this is or holds."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [file for file in files if file.suffix.lower() == ".txt" and file.stem.lower() in TASKS_BY_LOWER_CASE]
