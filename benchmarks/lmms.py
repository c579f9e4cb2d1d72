"""The real lmms-eval against `damro evaluate` on the same POPE questions: their greedy answers, and their time."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.subjects import SMOLVLM
from benchmarks.timing import others_cpu_seconds, seconds
from damro_jax.cli import Parser, run
from damro_jax.support.errors import DamroError
from damro_jax.tasks.registry import load_task

TASK, TOKENS = "pope_local", 16
# As on the hub, every row holds its own copy of its picture.
TASK_FILE = """\
task: {task}
dataset_path: parquet
dataset_kwargs:
  data_files:
    test: {rows}
test_split: test
output_type: generate_until
doc_to_visual: image
doc_to_text: prompt
doc_to_target: label
generation_kwargs:
  max_new_tokens: {tokens}
  do_sample: false
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    ignore_case: true
    ignore_punctuation: true
"""


def write_task(folder: Path, pope: Any, family: str) -> None:
    from datasets import Dataset, Image

    columns = {
        "image": [{"bytes": Path(question.path).read_bytes(), "path": None} for question in pope.questions],
        "prompt": [pope.prompt(question, family) for question in pope.questions],
        "label": [question.label for question in pope.questions],
    }
    folder.mkdir(parents=True, exist_ok=True)
    Dataset.from_dict(columns).cast_column("image", Image()).to_parquet(rows := folder.resolve() / "rows.parquet")
    (folder / "task.yaml").write_text(TASK_FILE.format(task=TASK, rows=json.dumps(str(rows)), tokens=TOKENS))


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="python -m benchmarks.lmms", description=__doc__)
    add = parser.add_argument
    add("--questions", type=Path, nargs="+", required=True, metavar="FILE", help="POPE files")
    add("--images", type=Path, required=True, metavar="DIR")
    add("--task-folder", type=Path, required=True, metavar="DIR", help="where to write the task, for --include_path")
    add("--repeats", type=int, default=3, metavar="N", help="warm runs of each, in turn (default: %(default)s)")
    args = parser.parse_args(argv)
    from lmms_eval.evaluator import simple_evaluate
    from lmms_eval.tasks import TaskManager

    from damro_jax.integrations.lmms_model import DamroLmms

    data = {"questions": args.questions, "images": args.images}
    write_task(args.task_folder, load_task("pope", data), "smolvlm")
    adapter = DamroLmms(SMOLVLM, "damro", tiles=False, dtype="float32")
    tasks = TaskManager(include_path=str(args.task_folder), include_defaults=False)
    answers: dict[str, list[str]] = {}

    def through_lmms_eval() -> None:
        samples = simple_evaluate(adapter, tasks=[TASK], task_manager=tasks, log_samples=True)["samples"][TASK]
        answers["lmms-eval"] = [sample["filtered_resps"][0] for sample in sorted(samples, key=lambda s: s["doc_id"])]

    def through_evaluate() -> None:
        with tempfile.TemporaryDirectory() as out:
            done = adapter.model.evaluate("pope", out, method="damro", greedy=True, max_new_tokens=TOKENS, **data)
            answers["damro evaluate"] = [answer.text for split in done.answers["damro"].values() for answer in split]

    ways = through_lmms_eval, through_evaluate
    for way in ways:
        way()
    others = others_cpu_seconds()
    times = [[seconds(way) for way in ways] for _ in range(args.repeats)]
    busy = max(0, others_cpu_seconds() - others) / sum(map(sum, times))
    theirs, ours = map(median, zip(*times, strict=True))
    same = sum(one == other for one, other in zip(*answers.values(), strict=True))
    print(f"{same} of {len(answers['lmms-eval'])} answers are the same.")
    print(f"lmms-eval {theirs:.1f} s, damro evaluate {ours:.1f} s: {theirs / ours:.2f}x; the target is 1.2x or less.")
    print(f"Other programs kept {busy:.2f} cores busy.")
    if same < len(answers["lmms-eval"]):
        raise DamroError("the answers differ")


if __name__ == "__main__":
    run(main)
