"""The command lines of the DAMRO authors' four evaluation scripts."""

import shutil
from argparse import BooleanOptionalAction
from collections.abc import Sequence
from pathlib import Path

from damro_jax.cli import Parser
from damro_jax.support.files import as_path, digest, file_digest, refuse_to_replace, write_file
from damro_jax.support.progress import remark
from damro_jax.tasks import released
from damro_jax.tasks.registry import BENCHMARKS

TELLTALES = ("--model_path", "--image_folder", "--question_file", "--answers_file", "--use_damro", "--damro_")


def is_released(argv: Sequence[str]) -> bool:
    return any(word.startswith(TELLTALES) for word in argv)


def translate(argv: Sequence[str]) -> tuple[list[str], Path]:
    """The same run in our options, and the answers file. The scripts' own defaults apply, and ours may be mixed in."""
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

    names_task = any(rest[:1] == [each.task.name] for each in BENCHMARKS)
    task = rest.pop(0) if names_task else released.task_of(old.question_file)
    new = {"temperature": old.temperature, "top-p": old.top_p, "top-k": old.top_k}
    if tuple(new.values()) != (1, 1, 0):
        remark("--temperature, --top_p and --top_k take effect here; the released scripts accept them and ignore them")
    new["method"] = "damro" if old.use_damro else "original"
    if old.use_damro:
        new |= {"alpha": old.damro_alpha, "outliers": old.damro_topk, "beta": old.damro_beta}
    if old.model_path:
        new["model"] = as_path(old.model_path) if old.model_path.startswith("~") else old.model_path
    new |= released.data_options(task, old.question_file, old.image_folder)
    # One of our own options takes the place of the script's.
    given = {word.partition("=")[0] for word in rest}
    options = [f"--{name}={value}" for name, value in new.items()] + ["--as-released"] * old.as_released

    answers_file = as_path(old.answers_file)
    refuse_to_replace(answers_file, [old.question_file])
    # The scripts reuse one answers file for any settings, so each command line gets its own folder.
    out = _runs_folder(answers_file) / digest([task, options, rest])[:12]
    options = [option for option in options if option.partition("=")[0] not in given - {"--questions"}]
    return [task, *options, f"--out={out}", *rest], answers_file


def _runs_folder(answers_file: Path) -> Path:
    return answers_file.with_name(f"{answers_file.name}.runs")


def deliver(answers: Path, answers_file: Path) -> None:
    """Put the answers where the script would, and keep whatever stood there: it may be a PyTorch run's."""
    if answers_file.exists() and (old := file_digest(answers_file)) != file_digest(answers):
        kept = _runs_folder(answers_file) / f"replaced-{old[:12]}{answers_file.suffix}"
        kept.parent.mkdir(exist_ok=True)
        shutil.copyfile(answers_file, kept)
        remark(f"the earlier {answers_file} is kept as {kept}")
    write_file(answers_file, answers.read_bytes())
