"""A run beside the paper's figures, and where the two protocols part."""

from typing import Any, NamedTuple

from damro_jax.methods import make_decoding
from damro_jax.reports.scoreboard import SAMPLED, Scoreboard
from damro_jax.reports.tables import Table, with_interval
from damro_jax.runs.folder import changes
from damro_jax.runs.grid import Variant
from damro_jax.runs.runner import Run
from damro_jax.runs.variants import StoredVariant, axes_of, stored_variants
from damro_jax.scoring.intervals import Estimate
from damro_jax.scoring.scores import headline_columns, rounded, shown_splits
from damro_jax.tasks import published
from damro_jax.tasks.base import Task

PAPER_METHODS = ("original", "vcd", "m3id", "damro")
OUTSIDE = "\u2020"
# Published figures are rounded to one decimal at worst.
ROUNDING = 0.05


class Pairing(NamedTuple):
    method: str
    split: str
    metric: str
    ours: Estimate
    published: float

    @property
    def outside(self) -> bool:
        return not self.ours.low - ROUNDING <= self.published <= self.ours.high + ROUNDING

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | rounded({"ours": self.ours._asdict(), "published": self.published})


def reference_family(run: Run) -> str:
    """Whose figures stand beside this run's."""
    family = run.model.checkpoint.family.name
    return family if family in published.MODELS else "llava"


def beside_the_paper(run: Run, board: Scoreboard, *, regardless: bool = False) -> list[Pairing]:
    """For the paper's models on its questions, or `regardless` of that. Ours are scored with the paper's parser."""
    if not (regardless or run.model.is_paper_model):
        return []
    task, family = run.task.as_in_paper(), reference_family(run)
    splits = published.paper_splits(task, by_name=True) if regardless else {}
    splits |= published.paper_splits(task)
    figures = {}
    for row, (variant, *_) in board.rows.items() if splits else ():
        # Of a grid, only the paper's own point.
        if not any(name in board.axes[variant.method] for name, _, _ in _other_settings(run, variant)):
            alone = (family, variant.method) == ("llava", "outliers-only")
            figures[row] = task.published(family, variant.method, alone and variant.settings["outliers"])
    if not any(figures.values()):
        return []
    answered = [variant for variant in board.variants if variant.name in board.answers]
    scores = (board if task == run.task else Scoreboard(task, answered, board.answers)).folded[SAMPLED]
    return [
        Pairing(row, split, metric, scores[row].splits[split][metric].estimate, value)
        for row in filter(figures.get, figures)
        for split in scores[row].splits
        for metric, value in figures[row].get(splits.get(split, ""), {}).items()
    ]


def paper_gains(board: Scoreboard, pairings: list[Pairing]) -> dict[str, float]:
    """By row: the published difference from `original` in the task's first metric, over all of its splits."""
    whole = shown_splits(board.task)[-1], headline_columns(board.task)[0].metric
    figures: dict[Any, float] = {each.method: each.published for each in pairings if (each.split, each.metric) == whole}
    baselines = {row: board.baseline_of(row) for row in figures}
    return {row: figures[row] - figures[plain] for row, plain in baselines.items() if plain in figures}


def _other_settings(run: Run, variant: StoredVariant) -> list[tuple[str, Any, Any]]:
    """Each setting that is not the paper's, with the paper's value and ours. No seed repeats the paper's draws."""
    if variant.method not in (*PAPER_METHODS, "outliers-only"):
        return []
    paper = make_decoding(variant.method).with_defaults(run.model.checkpoint.defaults(run.task.defaults_for))
    free = ("seed", "outliers") if variant.method == "outliers-only" else ("seed",)
    found = changes(Variant(variant.method, {}, paper).settings(), variant.settings)
    return [change for change in found if change[0] not in free]


def departures(run: Run) -> list[str]:
    """Where this run's protocol is not the paper's."""
    task, model, methods = run.task, run.settings["model"], {variant.method for variant in run.variants}
    family, name = model["family"], run.model.checkpoint.name
    found = {
        "Each published figure is one sampled run, from PyTorch's random numbers, which no seed here repeats.": True,
        f"The model is {name}, but the published figures are {published.MODELS[reference_family(run)]}'s.": (
            not run.model.is_paper_model
        ),
        f"The {task.title} data is not the paper's.": not published.is_paper_data(task),
        "DAMRO for SmolVLM is our extension.": family == "smolvlm",
        "DAMRO for Qwen is our extension.": family.startswith("qwen"),
        f"Arithmetic is {model['dtype']}; the released code runs in float32.": model["dtype"] != "float32",
        f"The decoder's weights are held as {model['quantize']}.": bool(model["quantize"]),
        "Pictures are padded to a square; the released code crops them.": model["pad"],
        "The prompt's ids are those that the model was trained on; the released code's tokenizer leaves out some "
        "spaces (--as-released).": family in published.MODELS and not model["as_released"],
        "LLaVA-NeXT is tiled as in current transformers; the released code's version swaps the grid's axes "
        "(--as-released).": family == "llava-next" and not model["as_released"],
        "We take InstructBLIP's outlier states; the released code takes those before them (--released-indexing).": (
            family == "instructblip" and "damro" in methods and not (model["released_indexing"] or model["as_released"])
        ),
        "VCD's noise is drawn once per image and seed; its own code draws it per question.": "vcd" in methods,
        "M3ID is a reconstruction: the paper's version of it was not released.": "m3id" in methods,
    } | dict.fromkeys(task.departures(family), True)
    variants = stored_variants(run.settings["methods"])
    axes = axes_of(variants)
    for variant in variants:
        for setting, paper, ours in _other_settings(run, variant):
            found[f"{setting} is {ours} here, and {paper} in the paper."] = setting not in axes[variant.method]
    return [text for text, applies in found.items() if applies]


def published_table(task: Task, pairings: list[Pairing], notes: list[str]) -> Table:
    columns = [column for column in task.columns if any(pairing.metric == column.metric for pairing in pairings)]
    by_place = {(pairing.method, pairing.split, pairing.metric): pairing for pairing in pairings}
    rows = []
    for method, split in dict.fromkeys((pairing.method, pairing.split) for pairing in pairings):
        rows.append([method, split])
        for column in columns:
            pairing = by_place[method, split, column.metric]
            flag = f" {OUTSIDE}" if pairing.outside else "  "
            rows[-1] += [with_interval(pairing.ours, column.decimals), f"{pairing.published:.{column.decimals}f}{flag}"]
    header = ["method", "split", *(heading for column in columns for heading in (column.heading, "published"))]
    parser = " Ours are scored with the paper's parser." if "parser" in task.scoring() else ""
    legend = f"{OUTSIDE} marks a published figure outside our 95% interval.{parser}"
    return Table(f"{task.title} beside the published PyTorch figures", header, rows, [legend, *notes], labels=2)
