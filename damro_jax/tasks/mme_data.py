"""MME's questions and images: the official folders, in both layouts, or the hub's parquet files."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from damro_jax.errors import DamroError
from damro_jax.files import PathName, as_path, write_file
from damro_jax.progress import remark
from damro_jax.tasks import downloads
from damro_jax.tasks.base import Question
from damro_jax.tasks.mme import (
    HALLUCINATION_TASKS,
    TASK_SIZES,
    TASKS_BY_LOWER_CASE,
    Mme,
    by_task,
    mme_question,
    tab_separated,
    task_named,
)
from damro_jax.tasks.questions import image_files
from damro_jax.tasks.records import Problems, Record

PARQUET_COLUMNS = ("question_id", "image", "question", "answer", "category")
# Archives unpack with one or two folders around the data.
DEPTHS = ("*", "*/*", "*/*/*")


def load_mme(data: PathName | None = None, tasks: str | Sequence[str] | None = None) -> Mme:
    """The four hallucination tasks, those named, or "all". With no `data`, the hub's copy is fetched."""
    names = [tasks] if isinstance(tasks, str) else list(tasks or ())
    named = [task_named(name, "--tasks") for name in names if name.lower() != "all"]
    wanted = list(TASK_SIZES) if len(named) < len(names) else named or list(HALLUCINATION_TASKS)
    root = downloads.fetch_mme() if data in (None, downloads.MME_DATASET) else as_path(data or "")
    if not root.exists():
        raise DamroError(f"{root}: no such file or folder")
    problems, questions = Problems(), []
    if folders := _task_folders(root):
        for task in filter(wanted.__contains__, folders):
            questions += _read_folder(folders[task], task, problems)
    else:
        for path in [root] if root.is_file() else sorted(p for depth in DEPTHS for p in root.glob(f"{depth}.parquet")):
            questions += problems.each(_parquet_question, _parquet_records(path, wanted))
    splits = by_task(questions, problems)
    missing = [task for task in wanted if task not in splits]
    if not splits or set(missing) & set(named):
        raise DamroError(f"{root}: has no folder or parquet rows for MME's {', '.join(missing)}")
    if missing:
        remark(f"{root} lacks {', '.join(missing)}, which will not be run or scored")
    return Mme(splits)


def _task_folders(root: Path) -> dict[str, Path]:
    for depth in DEPTHS:
        found = [path for path in sorted(root.glob(depth)) if path.name.lower() in TASKS_BY_LOWER_CASE]
        if folders := {
            TASKS_BY_LOWER_CASE[p.name.lower()]: p for p in found if p.is_dir() and "__MACOSX" not in p.parts
        }:
            return folders
    return {}


def _read_folder(folder: Path, task: str, problems: Problems) -> list[Question]:
    apart = (folder / "images").is_dir()
    texts_folder = folder / "questions_answers_YN" if apart else folder
    images = {path.stem: path for path in image_files(folder / "images" if apart else folder)}
    texts = {path.stem: path for path in texts_folder.glob("[!.]*.[tT][xX][tT]")}
    for stem in sorted(images.keys() ^ texts.keys()):
        problems.add(f"{texts[stem]}: has no image" if stem in texts else f"{images[stem]}: has no questions")

    def convert(entry: tuple[Path, str, list[str]]) -> Question:
        image, where, (text, label) = entry
        return mme_question(where, task, image.name, text, label, str(image))

    questions = []
    for stem in sorted(images.keys() & texts.keys()):
        lines = tab_separated(texts[stem], ("question", "label"), problems)
        if not lines:
            problems.add(f"{texts[stem]}: holds no questions")
        questions += problems.each(convert, [(images[stem], *line) for line in lines])
    return questions


def _parquet_records(path: Path, wanted: Collection[str]) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise DamroError(f"{path}: reading parquet needs pyarrow: install the `parquet` extra") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as table:
            if lacking := [name for name in PARQUET_COLUMNS if name not in table.schema_arrow.names]:
                raise DamroError(f"{path}: not MME: no column {', '.join(lacking)}")
            rows = (row for batch in table.iter_batches(32, columns=PARQUET_COLUMNS) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                if TASKS_BY_LOWER_CASE.get(str(row["category"]).strip().lower()) in wanted:
                    yield Record(f"{path}: row {number}", {k: v for k, v in row.items() if v is not None}, row)
    except pyarrow.ArrowException as error:
        raise DamroError(f"{path}: not a readable parquet file ({type(error).__name__})") from None


def _parquet_question(record: Record) -> Question:
    task, name = task_named(record.text("category"), record.where), str(record.value("question_id"))
    path = _unpack(record.value("image"), record.where)
    return mme_question(record.where, task, name, record.text("question"), record.value("answer"), str(path))


def _unpack(image: Any, where: str) -> Path:
    """Into the cache, named by content, so that no name from the file reaches the disk."""
    content = image.get("bytes") if isinstance(image, dict) else image
    if not isinstance(content, bytes):
        raise DamroError(f"{where}: holds no image")
    path = downloads.data_dir() / "mme" / hashlib.sha256(content).hexdigest()
    if not path.is_file():
        write_file(path, content)
    return path
