"""Any tool's MME answers: JSON rows, with or without labels, or the official result files."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from damro_jax.tasks import mme
from damro_jax.tasks.answer_keys import is_our_row
from damro_jax.tasks.base import Answer, Question, Splits
from damro_jax.tasks.matching import Pairs, wording
from damro_jax.tasks.mme_data import read_labels
from damro_jax.tasks.reader import Block, Reader
from damro_jax.tasks.records import Problems, Record, quoted
from damro_jax.tasks.replies import AnswerSet, Reply

# Tools replace this with their own instruction.
INSTRUCTION = re.compile(r"please\s+answer\s+yes\s+or\s+no\W*$|(?<=[?\uff1f])[^?\uff1f]*$", re.IGNORECASE)


class MmeReader(Reader):
    answers_help = "a file, or a folder of official result files"
    questions_help = "the data set or its question files, for rows without labels"

    @classmethod
    def recognises(cls, answers: AnswerSet) -> bool:
        if mme.task_files(answers.path):
            return True
        first = answers.replies(answers.files[0])[0]
        labelled = first.record.key("gt_answer") if is_our_row(first.record) else first.question.label
        names = _task_in_id(first.question), first.record.optional_text("category") if labelled else ""
        return any(name.lower() in mme.TASKS_BY_LOWER_CASE for name in names)

    @classmethod
    def run_files(cls, splits: Sequence[str]) -> list[str]:
        return [mme.ANSWERS_FILE]

    def read_questions(self, names: Sequence[str]) -> Splits:
        return read_labels(names)

    def blocks(self, answers: AnswerSet, splits: Splits) -> list[Block]:
        problems, replies = Problems(), []
        for file in _files(answers):
            if file.suffix.lower() == ".txt":
                replies += _read_result_file(file, problems)
            else:
                replies += problems.each(_identified, answers.replies(file))
        problems.check()
        tasks = {task: [reply for reply in replies if mme.category(reply.question) == task] for task in mme.TASK_SIZES}
        return [Block(task, answers.path, rows) for task, rows in tasks.items() if rows]

    def carried(self, block: Block) -> list[Question] | None:
        if not any(reply.question.label for reply in block.replies):
            return None
        problems = Problems()
        return mme.by_task(problems.each(Reply.labelled, block.replies), problems)[block.name]

    def assign(self, splits: Splits, blocks: Sequence[Block]) -> dict[str, Block]:
        return {block.name: block for block in blocks if block.name in splits}

    def pair(self, questions: Sequence[Question], block: Block) -> Pairs:
        """An image's two questions share an id, so the wording tells them apart, or else the label."""
        places = defaultdict(list)
        for place, question in enumerate(questions):
            places[_stem(question)].append(place)
        paired: list[Reply | None] = [None] * len(questions)
        problems = Problems()
        for reply in block.replies:
            row, candidates = reply.question, places[_stem(reply.question)]
            fitting = _asked_by(row.text, {place: questions[place].text for place in candidates})
            if len(fitting) != 1 and row.label:
                if candidates and row.text and not fitting:
                    self.notes.append(f"The prompts differ: some questions of {block.name} are worded differently.")
                fitting = [place for place in fitting or candidates if questions[place].label == row.label]
            if free := [place for place in fitting if paired[place] is None]:
                paired[free[0]] = reply
            elif fitting:
                problems.add(f"{row.where}: answers a question about {row.id} again")
            elif candidates:
                asked = " and ".join(quoted(questions[place].text) for place in candidates)
                problems.add(f"{row.where}: answers {quoted(row.text)}, but the questions on {row.id} are {asked}")
        return Pairs(paired, problems.found)

    def scorable(self, questions: Sequence[Question], answered: list[int]) -> list[int]:
        counts = Counter(questions[place].image for place in answered)
        return [place for place in answered if counts[questions[place].image] == 2]


def _files(answers: AnswerSet) -> list[Path]:
    """A folder may hold the same answers in both forms."""
    if answers.run_task or not answers.path.is_dir():
        return answers.files
    ours = answers.path / mme.ANSWERS_FILE
    return mme.task_files(answers.path) or ([ours] if ours.is_file() else answers.files)


def _stem(question: Question) -> str:
    """LLaVA's ids end in .png or .txt where the picture is a .jpg."""
    return PurePosixPath(question.image).stem


def _asked_by(prompt: str, questions: Mapping[int, str]) -> list[int]:
    """Which of the questions the prompt holds. Signs count at first, since two sums may differ in nothing else."""

    def characters(text: str) -> str:
        return "".join(unicodedata.normalize("NFKC", text).lower().split())

    def words(text: str) -> str:
        return wording(text).replace("? ", "")

    for spelled in (characters, words):
        cores = {place: spelled(INSTRUCTION.sub("", text.strip())) for place, text in questions.items()}
        if found := {place: len(core) for place, core in cores.items() if core.strip() and core in spelled(prompt)}:
            return [place for place, length in found.items() if length == max(found.values())]
    return []


def _task_in_id(question: Question) -> str:
    return PurePosixPath(str(question.id).replace("\\", "/")).parent.name


def _identified(reply: Reply) -> Reply:
    """With `task/image` as its question's id."""
    row = reply.question
    named = reply.record.optional_text("category") or _task_in_id(row) or reply.record.text("category")
    task = mme.task_named(named, row.where)
    # Some tools number the questions, and name the picture apart.
    numbered = str(row.id).isdigit() and row.image
    name = row.image if numbered else str(reply.record.value("question_id", "image"))
    image = PurePosixPath(name.strip().replace("\\", "/")).name
    return reply._replace(question=row._replace(id=f"{task}/{image}", image=image))


def _read_result_file(path: Path, problems: Problems) -> list[Reply]:
    def convert(line: tuple[str, list[str]]) -> Reply:
        where, (image, text, label, answer) = line
        question = mme.mme_question(where, task, image, text, label)
        return Reply(question, Answer(answer), Record(where, {"label": label}, {}), "output")

    task = mme.task_named(path.stem, str(path))
    lines = mme.tab_separated(path, ("image", "question", "label", "answer"), problems)
    if not lines:
        problems.add(f"{path}: holds no results")
    return problems.each(convert, lines)
