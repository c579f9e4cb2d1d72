"""The paper's attention study: a run of captions that also keeps H and F for every token."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from damro_jax.attention_maps.consistency import GROUPS, Caption, study_task, summarise
from damro_jax.attention_maps.probes import OVERLAP_SIZES, ConsistencyProbe, watched_layer
from damro_jax.attention_maps.spelling import Spelling
from damro_jax.checkpoint.loaded import LoadedModel
from damro_jax.methods import Method
from damro_jax.reports.results import complete
from damro_jax.reports.tables import Table, with_interval
from damro_jax.runs.hosts import Hosts
from damro_jax.runs.lazy_model import MODEL_OPTIONS, LazyModel
from damro_jax.runs.runner import Run
from damro_jax.runs.work import Entry, Work, entry_for
from damro_jax.scoring.intervals import Estimate
from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName, write_json
from damro_jax.tasks.base import Answer, Question
from damro_jax.tasks.registry import StudiedTask

FORMAT = 1
SHOWN_OVERLAPS = (1, 10)


@dataclass(frozen=True)
class Study:
    """`print` it for the table."""

    folder: Path
    layer: int
    captions: list[Caption]
    """In the order of the images."""
    levels: dict[str, Any]
    """As in study.json: by level, then "hallucinated", "true" or "difference", then "H" (a list of ten) or "F"."""

    def __str__(self) -> str:
        def cell(found: dict[str, Any], signed: bool) -> str:
            return "-" if found["low"] is None else with_interval(Estimate(**found), 4, signed=signed)

        rows = [
            [level, group, str(found.get("count", ""))]
            + [cell(each, group not in GROUPS) for each in (found["F"], *(found["H"][i - 1] for i in SHOWN_OVERLAPS))]
            for level, groups in self.levels.items()
            for group, found in groups.items()
        ]
        header = ["level", "group", "count", "F", *(f"H_{size}" for size in SHOWN_OVERLAPS)]
        notes = ["95% intervals over images. Where one holds 0, these images do not tell the groups apart."]
        return str(Table(f"Attention study: {len(self.captions)} images, layer {self.layer}", header, rows, notes, 2))


class ProbedWork(Work):
    """An entry ends with what the probe saw."""

    def __init__(self, task: StudiedTask, family: str) -> None:
        super().__init__(task, family, variants=1)
        self.observed: dict[str, dict[str, Any]] = {}
        """By image path."""

    def record(self, entry: Entry) -> None:
        super().record(entry[:-1])
        self.observed[str(self.requests[entry[0]].image)] = entry[-1]


class StudyRun(Run):
    outputs = (*Run.outputs, "study.json", "overlap.png", "share.png")
    growing = ()
    task: StudiedTask
    work: ProbedWork

    def __init__(self, model: LazyModel, task: Any, method: str | Method, layer: int, decoding: dict[str, Any]) -> None:
        checkpoint = model.checkpoint
        if not checkpoint.processor.tokens_are_patches:
            raise DamroError(
                f"{checkpoint.name}: H and F match the encoder's patches with the decoder's image tokens, and this "
                "model's are Q-Former outputs, not patches; `damro inspect` shows what applies"
            )
        super().__init__(model, task, method, decoding)
        if len(self.variants) > 1:
            raise DamroError("a study takes one method, with one value for each setting")
        self.layer = watched_layer(checkpoint, layer, self.variants[0].decoding)
        self.work = ProbedWork(task, checkpoint.family.name)
        self.settings |= {"task": "study", "layer": self.layer, "study_format": FORMAT}

    def _answer(self, done: np.ndarray, hosts: Hosts, batch_size: int | None) -> Iterator[Entry]:
        wanted, probe = self.work.share(done, hosts.index, hosts.count), ConsistencyProbe(self.layer)
        results = self.model.loaded.answer(self.checked, wanted=wanted, batch_size=batch_size, probe=probe)
        for request, variant, result in results:
            observed = {name: values.tolist() for name, values in result.observed.items()}
            yield *entry_for(request, variant, result), observed | {"token_ids": result.token_ids}

    def caption(self, question: Question, answer: Answer) -> Caption:
        observed = self.work.observed[question.path]
        spelling = Spelling(self.model.checkpoint.processor.tokenizer.decode, observed["token_ids"])
        stripped = spelling.text.index(answer.text)
        mentions = self.task.mentions(question, answer)
        measures = np.column_stack([np.divide(observed["overlap"], np.arange(1, OVERLAP_SIZES + 1)), observed["share"]])
        return Caption(
            measures[:-1] if answer.stop_reason == "eos" else measures,
            [(spelling.token_at(stripped + mention.start), mention.hallucinated) for mention in mentions],
        )

    def study(self, out: PathName, hosts: Hosts, batch_size: int | None = None) -> Study | None:
        """None on every host but the first."""
        from damro_jax.attention_maps.study_plots import save_plots

        evaluation = complete(self, out, hosts, batch_size)
        if not evaluation.answers:
            return None
        captions = [self.caption(*pair) for pair in self.task.pairs(self.work.answers(0))]
        levels = summarise(captions)
        save_plots(levels, evaluation.folder)
        about = {"format": FORMAT, "images": len(captions), "layer": self.layer}
        write_json(evaluation.folder / "study.json", about | {"levels": levels})
        return Study(evaluation.folder, self.layer, captions, levels)


def study_attention(
    model: LoadedModel | PathName,
    out: PathName,
    *,
    method: str | Method = "original",
    layer: int = -1,
    batch_size: int | None = None,
    **options: Any,
) -> Study:
    """Do what `damro study` does, with its options as keywords. `model` is a loaded Model or a name."""
    lazy = LazyModel(model, **{name: options.pop(name) for name in MODEL_OPTIONS if name in options})
    data = {option.name: options.pop(option.name, None) for option in StudiedTask.options}
    study = StudyRun(lazy, study_task(out, data, Hosts()), method, layer, options)
    return cast(Study, study.study(out, Hosts(), batch_size))
