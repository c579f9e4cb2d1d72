"""One table across runs: which runs share a row, which share a column, and what stands in each cell."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from damro_jax.reports.paper_table import Cell, Heading, PaperTable
from damro_jax.reports.saved import read_board
from damro_jax.reports.scoreboard import SAMPLED, Scoreboard, is_control
from damro_jax.reports.sides import Side, run_sides
from damro_jax.runs.folder import IMAGES, RECORD, read_run, same_code
from damro_jax.runs.variants import BASELINE, shortest, stored_variants
from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName, as_path, digest, read_json
from damro_jax.tasks.base import Column, Task
from damro_jax.tasks.registry import BENCHMARKS, reading_options


def results_table(
    runs: PathName | Iterable[PathName],
    *,
    metrics: Sequence[str] | None = None,
    method: Sequence[str] | None = None,
    splits: bool = False,
    intervals: bool = False,
    **scoring: Any,
) -> PaperTable:
    """Do what `damro table` does, with its options as keywords. The result's `records()` suit pandas."""
    if unknown := scoring.keys() - {option.name for option in reading_options()}:
        raise DamroError(f"unknown option {min(unknown)!r}")
    scoring |= {option.name: _listed(scoring.get(option.name)) for option in reading_options() if option.many}
    metrics, method = ([name.lower() for name in _listed(names)] for names in (metrics, method))
    boards, remarks = _read_boards(_find_runs(_listed(runs)), scoring)
    headings: dict[Heading, None] = {}
    cells: dict[tuple[str, str], dict[Heading, Cell]] = {}
    for (model, title), board in boards.items():
        task, rows = board.task, _chosen_rows(board, method)
        own_splits = [*task.splits] if splits and len(task.splits) > 1 else []
        own = [Heading(title, split, column) for split in [*own_splits, ""] for column in _columns(task, metrics)]
        headings |= dict.fromkeys(own)
        for heading in own:
            for row, cell in _cells(board, rows, heading).items():
                cells.setdefault((model, row), {})[heading] = cell
    known = dict.fromkeys(column.metric for board in boards.values() for column in board.task.columns)
    if absent := [name for name in metrics if name not in known]:
        raise DamroError(f"--metrics: these runs have no {absent[0]!r}, only {', '.join(known)}")
    if absent := [name for name in method if not any(_chosen_rows(board, [name]) for board in boards.values())]:
        raise DamroError(f"--method: these runs have no {absent[0]!r}")
    if unpaired := dict.fromkeys(f"{model}, {title}" for (model, title), board in boards.items() if _unpaired(board)):
        remarks.append(f"some methods have no original with the same decoding, and so no mark: {'; '.join(unpaired)}")
    models = list(dict.fromkeys(model for model, _ in boards))
    ordered = dict(sorted(cells.items(), key=lambda item: models.index(item[0][0])))
    titles = list(dict.fromkeys(heading.task for heading in headings))
    return PaperTable(sorted(headings, key=lambda each: titles.index(each.task)), ordered, intervals, remarks)


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | os.PathLike) else list(value or ())


def _find_runs(names: Sequence[PathName]) -> list[Path]:
    """A folder that is no run stands for those in it, up to two levels down."""
    found: dict[Path, Path] = {}
    for path in map(as_path, names):
        if not path.is_dir():
            raise DamroError(f"{path}: is not a folder; `damro score` and `damro compare` take answers files")
        inside = sorted(record.parent for depth in ("*", "*/*") for record in path.glob(f"{depth}/{RECORD}"))
        if not (runs := [path] if (path / RECORD).is_file() else inside):
            raise DamroError(f"{path}: is not a run's folder, and holds none")
        found |= {run.resolve(): run for run in runs}
    if not found:
        raise DamroError("name at least one run")
    return list(found.values())


def _read_boards(
    folders: Sequence[Path], scoring: Mapping[str, Any]
) -> tuple[dict[tuple[str, str], Scoreboard], list[str]]:
    """By model and column title. Folders of one model and the same data are pooled. Other data gets other columns."""
    records = {folder: read_run(folder) for folder in folders}
    unscored = [folder for folder, record in records.items() if not _has_scored_answers(record)]
    remarks = [f"{folder}: has no answers with a score, and is left out" for folder in unscored]
    if len(unscored) == len(records):
        raise DamroError(f"{unscored[0]}: has no answers with a score; open questions and --expected-only give none")
    records = {folder: record for folder, record in records.items() if folder not in unscored}
    models = _model_names(records)
    pools: dict[tuple[str, str], list[Side]] = defaultdict(list)
    for folder, record in records.items():
        sides = run_sides(folder)
        own_scoring = {key: value for key, value in record.get("scoring", {}).items() if not scoring.get(key)}
        data = [record["settings"]["questions"], read_json(folder / IMAGES), own_scoring]
        pools[models[folder], digest(data)] += sides
    for sides in pools.values():
        _refuse_namesakes(sides)
    read = [(model, sides, *read_board(sides, scoring)) for (model, _), sides in pools.items()]
    order = [each.task.name for each in BENCHMARKS]
    titles: dict[str, str] = {}
    boards: dict[tuple[str, str], Scoreboard] = {}
    for model, sides, board, notes in sorted(read, key=lambda each: order.index(each[2].task.name)):
        title, folder = board.task.title, sides[0].path.parents[1]
        identity = _column_identity(board.task, sides[0])
        if (model, titles.get(identity)) in boards:
            identity += str(folder)
        if identity not in titles:
            if title in titles.values():
                remarks.append(
                    f"{folder} has other data, prompts or scoring than the first {title} run, and its own columns"
                )
                title = f"{title} ({folder})"
            titles[identity] = title
        boards[model, titles[identity]] = board
        remarks += [*notes, *(f"{folder}: {text}" for text in board.warnings())]
    by_model = list(dict.fromkeys(models.values()))
    ranked = sorted(boards, key=lambda key: (list(titles.values()).index(key[1]), by_model.index(key[0])))
    return {key: boards[key] for key in ranked}, list(dict.fromkeys(remarks))


def _has_scored_answers(record: dict[str, Any]) -> bool:
    open_tasks = [each.task.name for each in BENCHMARKS if not each.task.columns]
    return record["settings"].get("task") not in open_tasks and not record["settings"].get("expected_only")


def _refuse_namesakes(sides: Sequence[Side]) -> None:
    """Two methods of one name and the same settings would pass for seeds of one row."""
    first: dict[Any, tuple[Any, Side]] = {}
    for side in sides:
        if code := (side.run or {}).get("fingerprints", {}).get("methods", {}).get(side.method):
            (variant,) = stored_variants({side.method: side.decoding})
            other_code, other = first.setdefault(variant.row, (code, side))
            if not same_code(other_code, code):
                raise DamroError(f"{other.path} and {side.path} are not from the same code; give each its own `name`")


def _column_identity(task: Task, side: Side) -> str:
    """Equal where scores can be compared. Families word a question differently, but a caption's prompt decides much."""
    asked = sorted(sorted((each.image, each.text, each.label) for each in split) for split in task.splits.values())
    prompt = side.run["settings"]["prompt"] if side.run else ""
    return digest([task.title, asked, task.scoring(), "" if "{question}" in prompt else prompt])


def _model_names(records: Mapping[Path, dict[str, Any]]) -> dict[Path, str]:
    """As short as still tells the models apart. Runs of the same weights, held in the same way, share a name."""
    weights = {folder: record.get("fingerprints", {}).get("weights") for folder, record in records.items()}
    settings = {folder: record["settings"]["model"] for folder, record in records.items()}
    first = {}
    for folder in records:
        # A folder from 0.1.0 has no hash of the weights, and goes by their sample in the settings.
        same = (
            x for x in records if settings[x] == settings[folder] and len({weights[x], weights[folder]} - {None}) < 2
        )
        first[folder] = next(same)
    short = {
        folder: PurePath(records[folder]["model"]).name or records[folder]["model"] for folder in set(first.values())
    }
    names = {}
    for folder, name in short.items():
        namesakes = [settings[other] for other in short if short[other] == name]
        apart = [key for key, value in settings[folder].items() if any(each.get(key) != value for each in namesakes)]
        told = [
            f"{key}={shortest(settings[folder][key])}"
            for key in apart
            if key != "checkpoint" and settings[folder][key] is not None
        ]
        names[folder] = f"{name} ({', '.join(told)})" if told else name
    taken = Counter(names.values())
    return {folder: names[own] if taken[names[own]] == 1 else f"{names[own]} ({own})" for folder, own in first.items()}


def _columns(task: Task, metrics: Sequence[str]) -> list[Column]:
    by_metric = {column.metric: column for column in task.columns}
    return [
        by_metric[name] for name in dict.fromkeys(metrics or (*task.headline, *task.also_tabled)) if name in by_metric
    ]


def _chosen_rows(board: Scoreboard, methods: Sequence[str]) -> list[str]:
    """By default `original`, then the methods, then the controls."""
    if not methods:
        return sorted(board.rows, key=lambda row: (board.method_of(row) != BASELINE, is_control(board.method_of(row))))
    named = (row for name in methods for row in board.rows if name in (row.lower(), board.method_of(row).lower()))
    return list(dict.fromkeys(named))


def _unpaired(board: Scoreboard) -> bool:
    return any(board.method_of(row) != BASELINE and not board.baseline_of(row) for row in board.rows)


def _cells(board: Scoreboard, rows: Sequence[str], heading: Heading) -> dict[str, Cell]:
    column, split = heading.column, heading.split or board.task.overall_name
    scores = {row: found.splits[split][column.metric] for row, found in board.folded[SAMPLED].items()}
    # Scores that look the same are all the best.
    merits = {row: column.better * round(scores[row].value, column.decimals) for row in rows}
    cells = {}
    for row in rows:
        baseline = board.baseline_of(row)
        best = bool(column.better) and len(rows) > 1 and merits[row] == max(merits.values())
        cells[row] = Cell(scores[row], scores[row] - scores[baseline] if baseline else None, best, len(board.rows[row]))
    return cells
