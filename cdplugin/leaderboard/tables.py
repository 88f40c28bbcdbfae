"""Standings as tables: rounded for reading, or whole in a CSV."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cdplugin.files.writing import csv_text
from cdplugin.leaderboard.collecting import Unfinished
from cdplugin.leaderboard.selection import Board
from cdplugin.leaderboard.standings import METRICS, Estimate, Standing

LEGEND = (
    "Test scores, as mean ± deviation over seeds. Intervals are 95%: over seeds, or over test rows for one seed. "
    "The gain is in worst-group accuracy, paired by seed; * marks one whose interval excludes 0. "
    "Correlation is the largest over classes."
)
_FEW_ROWS = 50


class Cell(NamedTuple):
    text: str
    value: float | None = None  # what the page sorts by


class Table(NamedTuple):
    title: str
    subtitle: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str]


def estimate_cell(estimate: Estimate) -> Cell:
    if np.isnan(estimate.mean):
        return Cell("-")
    return Cell(
        f"{estimate.mean:.3f}" + ("" if np.isnan(estimate.spread) else f" ± {estimate.spread:.3f}"), estimate.mean
    )


def _interval(estimate: Estimate, sign: str = "") -> str:
    return "" if np.isnan(estimate.low) else f"[{estimate.low:{sign}.3f}, {estimate.high:{sign}.3f}]"


def _gain(gain: Estimate) -> Cell:
    text = f"{gain.mean:+.3f}{'*' * gain.excludes_zero} {_interval(gain, '+')}".strip()
    return Cell("-") if np.isnan(gain.mean) else Cell(text, gain.mean)


def leaderboard_table(board: Board, standings: list[Standing]) -> Table:
    columns: dict[str, Callable[[Standing], Cell]] = {
        "Method": lambda s: Cell(s.method.name + " (constant!)" * s.is_constant),
        "Seeds": lambda s: Cell(str(len(s.method.picks)), len(s.method.picks)),
        "Average": lambda s: estimate_cell(s.metrics["acc_avg"]),
        "Worst group": lambda s: estimate_cell(s.metrics["acc_wg"]),
        "Its interval": lambda s: Cell(_interval(s.metrics["acc_wg"]) or "-", s.metrics["acc_wg"].low),
        "Gain over ERM": lambda s: _gain(s.gain),
        "Correlation": lambda s: estimate_cell(s.metrics["corr_within_y"]),
        "Flip rate": lambda s: estimate_cell(s.metrics["flip_rate"]),
        "Calibration error": lambda s: estimate_cell(s.metrics["ece"]),
        "Training": lambda s: Cell(f"{s.seconds:.0f} s" if s.seconds < 120 else f"{s.seconds / 60:.0f} min", s.seconds),
        "Needs": lambda s: Cell(s.needs or "nothing"),
    }
    cells = {title: [cell(standing) for standing in standings] for title, cell in columns.items()}
    cells = {title: column for title, column in cells.items() if any(cell.text != "-" for cell in column)}
    notes = list(board.notes)
    sizes = next(iter(board.methods[0].picks.values())).split("test")["count_by_group"].values()
    if (smallest := min(filter(None, sizes), default=_FEW_ROWS)) < _FEW_ROWS:
        notes.append(f"The smallest test group has {smallest} rows. Intervals over seeds leave that uncertainty out.")
    for standing in standings:
        method = standing.method
        if method.chosen:
            notes.append(
                f"{method.name}: {_chosen(standing)}, chosen on validation from {method.n_candidates} settings."
            )
        if standing.is_constant:
            notes.append(f"{method.name} predicts one class only in at least one seed, so its flip rate means nothing.")
    return Table(
        board.title, board.subtitle, list(cells), [list(row) for row in zip(*cells.values(), strict=True)], notes
    )


def unfinished_table(runs: list[Unfinished]) -> Table:
    rows = [[Cell(run.description), Cell(run.reason), Cell(run.folder.name)] for run in runs]
    return Table("Runs without a result", "They count in no figure above.", ["Run", "Reason", "Folder"], rows, [])


def _chosen(standing: Standing) -> str:
    return ", ".join(f"{key}={value}" for key, value in standing.method.chosen.items())


def as_csv(boards: list[tuple[Board, list[Standing]]], unfinished: list[Unfinished]) -> str:
    """Unrounded, with an empty cell for whatever is unknown."""
    figures = [f"{name}{part}" for name in (*METRICS, "gain_over_erm") for part in ("", "_std", "_low", "_high")]
    header = ["board", "data", "method", "status", "seeds", *figures, "train_seconds", "needs", "chosen"]
    rows: list[list[Any]] = []
    for board, standings in boards:
        for s in standings:
            numbers = ["" if np.isnan(n) else n for estimate in (*s.metrics.values(), s.gain) for n in estimate]
            start = [
                board.title,
                board.subtitle,
                s.method.name,
                "constant" if s.is_constant else "ok",
                len(s.method.picks),
            ]
            rows.append([*start, *numbers, s.seconds, s.needs, _chosen(s)])
    rows += [["", "", run.description, run.reason, *[""] * (len(header) - 4)] for run in unfinished]
    return csv_text(header, rows)
