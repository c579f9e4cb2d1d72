"""What the DAMRO authors' run_pope.py, run_chair.py, run_mme.py and run_gpt4v_aided.py read."""

from damro_jax.support.errors import DamroError
from damro_jax.support.files import as_path
from damro_jax.tasks.downloads import MME_DATASET
from damro_jax.tasks.records import Problems, read_records

TASK_BY_KEY = {"label": "pope", "instruction": "qa90", "text": "pope", "image_id": "chair"}


def data_options(task: str, question_file: str, image_folder: str) -> dict[str, str]:
    if task == "mme":
        return {"data": question_file, "tasks": "all"}
    return {"questions": question_file, "images": image_folder or "."}


def task_of(question_file: str) -> str:
    """The four scripts take the same options, so only the data tells them apart."""
    path, problems = as_path(question_file), Problems()
    if path.is_dir() or path.suffix.lower() == ".parquet" or question_file == MME_DATASET:
        return "mme"
    for record in read_records(path, problems):
        if key := record.key(*TASK_BY_KEY):
            return TASK_BY_KEY[key]
    problems.check()
    raise DamroError(f"{path}: holds no questions or images that a released script would read")
