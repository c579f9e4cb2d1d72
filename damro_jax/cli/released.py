"""The command lines of the authors' run_pope.py, run_chair.py, run_mme.py and run_gpt4v_aided.py."""

import shutil
from argparse import BooleanOptionalAction
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from damro_jax.cli import Parser
from damro_jax.support.errors import DamroError
from damro_jax.support.files import as_path, digest, file_digest, refuse_to_replace, write_file
from damro_jax.support.progress import remark

TELLTALES = ("--model_path", "--image_folder", "--question_file", "--answers_file", "--use_damro", "--damro_")
TASK_BY_KEY = {"label": "pope", "instruction": "qa90", "text": "pope", "image_id": "chair"}


class Translation(NamedTuple):
    argv: list[str]
    """The same run, in our options."""
    answers_file: Path


def is_released(argv: Sequence[str]) -> bool:
    return any(word.startswith(TELLTALES) for word in argv)


def translate(argv: Sequence[str], tasks: Collection[str]) -> Translation:
    """The scripts' own defaults apply. Our other options may be mixed in."""
    parser = Parser(prog="damro evaluate", add_help=False, allow_abbrev=False)
    add = parser.add_argument
    add("--model_path")
    add("--image_folder", default="")
    add("--question_file", default="tables/question.jsonl")
    add("--answers_file", default="answer.jsonl")
    add("--use_damro", action="store_true")
    add("--damro_alpha", type=float, default=2.0)
    add("--damro_topk", type=int, default=10)
    add("--damro_beta", type=float, default=0.1)
    add("--temperature", type=float, default=1.0)
    add("--top_p", type=float, default=1.0)
    add("--top_k", type=int, default=0)
    # It counts questions and changes no answer, so the faster batch that memory allows is used.
    add("--batch_size", type=int)
    add("--as-released", action=BooleanOptionalAction, default=True)
    old, rest = parser.parse_known_args(argv)

    task = rest.pop(0) if rest and rest[0] in tasks else _task_of(old.question_file)
    new = {"temperature": old.temperature, "top-p": old.top_p, "top-k": old.top_k}
    if tuple(new.values()) != (1, 1, 0):
        remark("--temperature, --top_p and --top_k take effect here; the released scripts accept them and ignore them")
    new["method"] = "damro" if old.use_damro else "original"
    if old.use_damro:
        new |= {"alpha": old.damro_alpha, "outliers": old.damro_topk, "beta": old.damro_beta}
    if old.model_path:
        new["model"] = as_path(old.model_path) if old.model_path.startswith("~") else old.model_path
    if task == "mme":
        new |= {"data": old.question_file, "tasks": "all"}
    else:
        new |= {"questions": old.question_file, "images": old.image_folder or "."}
    # One of our own options takes the place of the script's.
    given = {word.partition("=")[0] for word in rest}
    options = [f"--{name}={value}" for name, value in new.items()] + ["--as-released"] * old.as_released

    answers_file = as_path(old.answers_file)
    refuse_to_replace(answers_file, [old.question_file])
    # The scripts reuse one answers file for any settings, so each command line gets its own folder.
    out = _runs_folder(answers_file) / digest([task, options, rest])[:12]
    options = [option for option in options if option.partition("=")[0] not in given - {"--questions"}]
    return Translation([task, *options, f"--out={out}", *rest], answers_file)


def _runs_folder(answers_file: Path) -> Path:
    return answers_file.with_name(f"{answers_file.name}.runs")


def _task_of(question_file: str) -> str:
    """The four scripts take the same options, so only the data tells them apart."""
    from damro_jax.tasks.downloads import MME_DATASET
    from damro_jax.tasks.records import Problems, read_records

    path, problems = as_path(question_file), Problems()
    if path.is_dir() or path.suffix.lower() == ".parquet" or question_file == MME_DATASET:
        return "mme"
    for record in read_records(path, problems):
        if key := record.key(*TASK_BY_KEY):
            return TASK_BY_KEY[key]
    problems.check()
    raise DamroError(f"{path}: holds no questions or images that a released script would read")


def deliver(answers: Path, answers_file: Path) -> None:
    """Put the answers where the script would, and keep whatever stood there: it may be a PyTorch run's."""
    if answers_file.exists() and (old := file_digest(answers_file)) != file_digest(answers):
        kept = _runs_folder(answers_file) / f"replaced-{old[:12]}{answers_file.suffix}"
        kept.parent.mkdir(exist_ok=True)
        shutil.copyfile(answers_file, kept)
        remark(f"the earlier {answers_file} is kept as {kept}")
    write_file(answers_file, answers.read_bytes())
