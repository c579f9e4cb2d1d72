"""Reading question files and finding their images, with every problem reported at once."""

import os
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from pathlib import Path

from damro_jax.support.files import PathName, as_path, file_digest
from damro_jax.tasks import downloads
from damro_jax.tasks.base import Question, Splits, Task
from damro_jax.tasks.coco import ImageId, image_id
from damro_jax.tasks.pictures import image_files
from damro_jax.tasks.records import Problems, Record, id_key, quoted, read_records

QuestionFiles = PathName | Sequence[PathName]


def question_files(given: QuestionFiles | None, *pinned: downloads.Download) -> list[Path]:
    """The user's files, or else the pinned ones."""
    if not given:
        return [downloads.fetch(source) for source in pinned]
    return [as_path(name) for name in ([given] if isinstance(given, str | os.PathLike) else given)]


def by_id(question: Question) -> Hashable:
    return None if question.id is None else id_key(question.id)


def read_splits(
    files: Sequence[Path],
    convert: Callable[[Record], Question],
    images: PathName | None = None,
    *,
    locate: bool = True,
    unique: Callable[[Question], Hashable] = by_id,
    unpack: Callable[[Record], list[Record]] = lambda record: [record],
) -> tuple[Splits, dict[str, str]]:
    """One split a file, named by its stem, and the files' digests. With `locate` they are made ready to ask.

    `unpack` makes one record a question, where a row may hold several.
    """
    problems, splits = Problems(), Splits()
    folder = as_path(images) if images else None
    if folder and not folder.is_dir():
        problems.add(f"--images {folder}: not a folder")
        locate = False
    finder = ImageFinder(problems)
    for path in files:
        rows = problems.each(unpack, read_records(path, problems))
        questions = problems.each(convert, chain.from_iterable(rows))
        report_repeats(questions, unique, problems)
        if path.stem.lower() in (Task.overall_name, *map(str.lower, splits)):
            problems.add(f"{path}: results go by the file's stem, and {path.stem!r} is taken; rename the file")
        report_missing_ids(questions, problems)
        if locate and all(question.id is None for question in questions):
            questions = [question._replace(id=number) for number, question in enumerate(questions, 1)]
        splits[path.stem] = finder.locate(questions, folder, path.parent) if locate else questions
    problems.check()
    finder.fetch()
    return splits, {str(path): file_digest(path) for path in files}


def report_repeats(questions: Sequence[Question], key: Callable[[Question], Hashable], problems: Problems) -> None:
    first: dict[Hashable, Question] = {}
    for question in questions:
        identity = key(question)
        if identity is not None and first.setdefault(identity, question) is not question:
            problems.add(f"{question.where}: repeats id {quoted(question.id)} of {first[identity].where}")


def report_missing_ids(questions: Sequence[Question], problems: Problems) -> None:
    missing = [question for question in questions if question.id is None]
    for question in missing if len(missing) < len(questions) else ():
        problems.add(f"{question.where}: has no id, though other rows have")


class ImageFinder:
    """Looks in the user's folder. Without one: beside the question file, and then among COCO's val2014 photographs."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._paths: dict[Path, dict[str, str]] = {}
        self._to_fetch: dict[str, None] = {}
        self._names: dict[Path, dict[ImageId, list[str]]] = {}

    def locate(self, questions: Sequence[Question], folder: Path | None, beside: Path) -> list[Question]:
        home = folder or beside
        paths = self._paths.setdefault(home, {})

        def found(question: Question, name: str) -> str:
            if name not in paths:
                paths[name] = self._find(question, home, name, may_fetch=not folder)
            return paths[name]

        located = []
        for question in questions:
            if chat := question.chat:
                chat = chat._replace(paths=tuple(found(question, name) for name in chat.images))
                located.append(question._replace(chat=chat))
            else:
                image = question.image or self._name_of(question.id, home)
                located.append(question._replace(image=image, path=found(question, image)))
        return located

    def fetch(self) -> None:
        downloads.fetch_photographs(list(self._to_fetch))

    def _name_of(self, image: ImageId, folder: Path) -> str:
        """For a question that gives only its image's id."""
        if folder not in self._names:
            self._names[folder] = {}
            for path in image_files(folder, quiet=True):
                self._names[folder].setdefault(image_id(path.name), []).append(path.name)
        names = self._names[folder].get(image, [])
        if len(names) > 1:
            self._problems.add(f"{folder}: image {quoted(image)} could be any of {quoted(names)}")
        if names:
            return names[0]
        return f"COCO_val2014_{image:012}.jpg" if isinstance(image, int) else image

    def _find(self, question: Question, folder: Path, name: str, *, may_fetch: bool) -> str:
        path = str(folder / name.replace("\\", "/"))
        if os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on an overlong name)
            return path
        if may_fetch and downloads.COCO_PHOTOGRAPH.fullmatch(name):
            self._to_fetch[name] = None
            return str(downloads.photographs_dir() / name)
        hint = "; name their folder with --images" if may_fetch else ""
        self._problems.add(f"{question.where}: no image {quoted(name)} in {folder}{hint}")
        return path
