"""A scoreboard in detail: a row for each method, however many seeds it has."""

from damro_jax.reports.scoreboard import EXPECTED, SAMPLED, YES_BIAS, Scoreboard
from damro_jax.reports.tables import INTERVALS, MARKS, SEEDS, Table, cell, in_full
from damro_jax.scoring.scores import headline_columns
from damro_jax.tasks.base import Column

NEITHER = Column("unparsed", "first token is neither")


def board_tables(board: Scoreboard) -> list[Table]:
    """Those that have any rows."""
    tables = [_differences(board), _scores(board), _by_split(board), _against_controls(board), _expected(board)]
    return [table for table in tables if table.rows]


def _differences(board: Scoreboard) -> Table:
    task, scores = board.task, board.folded[board.kinds[0]]
    columns, rows = headline_columns(task), []
    for row in board.rows:
        if not board.method_of(row).startswith(YES_BIAS) and (baseline := board.baseline_of(row)):
            difference = scores[row].headline() - scores[baseline]
            rows.append([row, *(cell(difference, task.overall_name, column) for column in columns)])
    header = ["method", *(_heading(board, column) for column in columns)]
    return Table(f"{task.title}: paired differences from original", header, rows, [MARKS])


def _heading(board: Scoreboard, column: Column) -> str:
    prefix = "expected " if board.kinds[0] == EXPECTED and column.metric in board.task.headline else ""
    return prefix + column.heading + (column.arrow if column.metric in board.task.headline else "")


def _scores(board: Scoreboard) -> Table:
    task, kind = board.task, board.kinds[0]
    columns = [NEITHER if kind == EXPECTED and each.metric == NEITHER.metric else each for each in task.columns]
    seeds = ["seeds"] * board.has_seeds
    rows = [
        [row, *[str(len(board.rows[row]))] * len(seeds), *(cell(scores, task.overall_name, each) for each in columns)]
        for row, scores in board.folded[kind].items()
    ]
    notes = [task.legend(), INTERVALS, *[SEEDS] * len(seeds), *task.caveats(next(iter(board.answers.values())))]
    if kind == SAMPLED:
        notes += board.warnings()
    if any(board.method_of(row).startswith(YES_BIAS) for row in board.rows):
        notes.append("A yes-bias is computed from original's first token, and matched to the method's share of yes.")
    title = (
        f"{task.title}: the {task.overall_name} of {len(task.splits)} splits" if len(task.splits) > 1 else task.title
    )
    return Table(title, ["method", *seeds, *(_heading(board, column) for column in columns)], rows, notes)


def _by_split(board: Scoreboard) -> Table:
    task, column = board.task, headline_columns(board.task)[0]
    shown = board.folded[board.kinds[0]] if len(task.splits) > 1 and not board.is_grid else {}
    rows = [
        [row, *(cell(scores, split, column) for split in task.splits)]
        for row, scores in shown.items()
        if not board.method_of(row).startswith(YES_BIAS)
    ]
    return Table(f"{task.title}: {_heading(board, column)} in each split", ["method", *task.splits], rows)


def _against_controls(board: Scoreboard) -> Table:
    column, scores = headline_columns(board.task)[0], board.folded[board.kinds[0]]
    leads: dict[str, dict[str, str]] = {}
    for row in board.rows:
        for control in board.controls_of(row):
            name = board.method_of(control)
            lead = scores[row].overall[column.metric] - scores[control].overall[column.metric]
            # A control that was swept along an axis which this method lacks stands here at each of its points.
            alone = sum(board.method_of(other) == name for other in board.controls_of(row)) == 1
            heading = "yes-bias" if name.startswith(YES_BIAS) else name if alone else control
            leads.setdefault(row, {})[heading] = in_full(lead, column.decimals)
    headings = list(dict.fromkeys(heading for found in leads.values() for heading in found))
    rows = [[row, *(found.get(heading, "") for heading in headings)] for row, found in leads.items()]
    title = f"{board.task.title}: each method's {_heading(board, column)} minus each control's"
    return Table(title, ["method", *headings], rows)


def _expected(board: Scoreboard) -> Table:
    """Beside the scores of the answers. Where there are none, the other tables hold these."""
    task, column = board.task, headline_columns(board.task)[0]
    scores, rows = board.folded[EXPECTED] if EXPECTED in board.kinds[1:] else {}, []
    for row in (row for row in scores if not board.method_of(row).startswith(YES_BIAS)):
        own, baseline = scores[row].overall[column.metric], board.baseline_of(row)
        gain = in_full(own - scores[baseline].overall[column.metric], column.decimals) if baseline else ""
        rows.append([row, in_full(own, column.decimals), gain, cell(scores[row], task.overall_name, NEITHER)])
    header = ["method", f"expected {column.heading}", "minus original's", NEITHER.heading]
    note = "Expected scores are exact for sampling the first token; a token that is neither yes nor no is wrong."
    return Table(f"{task.title}: without sampling noise", header, rows, [note])
