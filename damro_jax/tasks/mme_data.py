"""MME's questions and images: the official folders, in both layouts, or the hub's parquet files."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName, as_path, write_file
from damro_jax.support.progress import remark
from damro_jax.tasks import downloads, mme
from damro_jax.tasks.base import Question, Splits
from damro_jax.tasks.mme import TASK_SIZES, TASKS_BY_LOWER_CASE, Mme, by_task, mme_question, tab_separated, task_named
from damro_jax.tasks.pictures import image_files
from damro_jax.tasks.records import Problems, Record

PARQUET_COLUMNS = ("question_id", "image", "question", "answer", "category")
# Archives unpack with one or two folders around the data.
DEPTHS = ("*", "*/*", "*/*/*")


def load_mme(data: PathName | None = None, tasks: str | Sequence[str] | None = None) -> Mme:
    """The four hallucination tasks, those named, or "all". With no `data`, the hub's copy is fetched."""
    names = [tasks] if isinstance(tasks, str) else list(tasks or ())
    named = [task_named(name, "--tasks") for name in names if name.lower() != "all"]
    wanted = list(TASK_SIZES) if len(named) < len(names) else named or list(Mme.paper_splits)
    root, problems = _find(data), Problems()
    splits = by_task(_read_data_set(root, wanted, problems, pictures=True), problems)
    missing = [task for task in wanted if task not in splits]
    if not splits or set(missing) & set(named):
        raise DamroError(f"{root}: has no folder or parquet rows for MME's {', '.join(missing)}")
    if missing:
        remark(f"{root} lacks {', '.join(missing)}, which will not be run or scored")
    return Mme(splits)


def read_labels(names: Sequence[PathName]) -> Splits:
    """The questions without their pictures, from the data set or from the official `<task>.txt` files."""
    problems, questions = Problems(), []
    for root in map(_find, names):
        found = [question for file in mme.task_files(root) for question in _read_question_file(file, problems)]
        found = found or _read_data_set(root, TASK_SIZES, problems, pictures=False)
        if not found and not problems.found:
            problems.add(f"{root}: has no <task>.txt, folder or parquet rows for any of MME's tasks")
        questions += found
    return by_task(questions, problems)


def check_source(data: PathName | None = None) -> None:
    """Refuses a download that could not be read."""
    if data in (None, downloads.MME_DATASET):
        _pyarrow(downloads.MME_DATASET)


def _pyarrow(source: PathName) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise DamroError(f"{source}: reading parquet needs pyarrow: install the `parquet` extra") from None
    return pyarrow


def _find(data: PathName | None) -> Path:
    check_source(data)
    root = downloads.fetch_mme() if data in (None, downloads.MME_DATASET) else as_path(data or "")
    if not root.exists():
        raise DamroError(f"{root}: no such file or folder")
    return root


def _read_data_set(root: Path, wanted: Collection[str], problems: Problems, *, pictures: bool) -> list[Question]:
    questions = []
    if folders := _task_folders(root):
        for task in filter(wanted.__contains__, folders):
            questions += _read_folder(folders[task], task, problems, pictures=pictures)
    else:
        for path in [root] if root.is_file() else sorted(p for depth in DEPTHS for p in root.glob(f"{depth}.parquet")):
            questions += problems.each(_parquet_question, _parquet_records(path, wanted, pictures=pictures))
    return questions


def _read_question_file(path: Path, problems: Problems) -> list[Question]:
    def convert(line: tuple[str, list[str]]) -> Question:
        where, (image, text, rest) = line
        # A result file serves too: its answers follow the label.
        return mme_question(where, task_named(path.stem, where), image, text, rest.partition("\t")[0])

    return problems.each(convert, tab_separated(path, ("image", "question", "label"), problems))


def _task_folders(root: Path) -> dict[str, Path]:
    for depth in DEPTHS:
        found = [path for path in sorted(root.glob(depth)) if path.name.lower() in TASKS_BY_LOWER_CASE]
        if folders := {
            TASKS_BY_LOWER_CASE[p.name.lower()]: p for p in found if p.is_dir() and "__MACOSX" not in p.parts
        }:
            return folders
    return {}


def _read_folder(folder: Path, task: str, problems: Problems, *, pictures: bool) -> list[Question]:
    texts_folder, images_folder = (
        folder / name if (folder / name).is_dir() else folder for name in ("questions_answers_YN", "images")
    )
    texts = {path.stem: path for path in texts_folder.glob("[!.]*.[tT][xX][tT]")}
    images: dict[str, Path] = {}
    for path in image_files(images_folder) if pictures else texts.values():
        if images.setdefault(path.stem, path) != path:
            problems.add(f"{path}: has the same stem as {images[path.stem].name}, so its questions are not clear")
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


def _parquet_records(path: Path, wanted: Collection[str], *, pictures: bool) -> Iterator[Record]:
    pyarrow, columns = _pyarrow(path), [name for name in PARQUET_COLUMNS if pictures or name != "image"]
    try:
        with pyarrow.parquet.ParquetFile(path) as table:
            if lacking := [name for name in columns if name not in table.schema_arrow.names]:
                raise DamroError(f"{path}: not MME: no column {', '.join(lacking)}")
            rows = (row for batch in table.iter_batches(32, columns=columns) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                if TASKS_BY_LOWER_CASE.get(str(row["category"]).strip().lower()) in wanted:
                    yield Record(f"{path}: row {number}", {k: v for k, v in row.items() if v is not None}, row)
    except pyarrow.ArrowException as error:
        raise DamroError(f"{path}: not a readable parquet file ({type(error).__name__})") from None


def _parquet_question(record: Record) -> Question:
    task, name = task_named(record.text("category"), record.where), str(record.value("question_id"))
    path = _unpack(record.value("image"), record.where) if "image" in record.original else ""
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
