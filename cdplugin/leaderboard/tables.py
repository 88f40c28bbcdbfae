"""Standings as tables: rounded for reading, or whole in a CSV."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cdplugin.files.writing import csv_text
from cdplugin.leaderboard.collecting import Unfinished
from cdplugin.leaderboard.notes import chosen_settings, notes_on, warnings_of
from cdplugin.leaderboard.selection import Board
from cdplugin.leaderboard.standings import METRICS, Estimate, Standing

LEGEND = (
    "Test scores, as mean ± deviation over seeds. A group is a label with an attribute value. Correlation is that of "
    "the predicted probability with the attribute, in the class where it is largest. Flip rate is the share of "
    "predictions that change when only the attribute is edited.",
    "Intervals are 95%: over seeds, or over test rows for one seed. The gain is in worst-group accuracy, paired by "
    "seed; * marks one whose interval excludes 0.",
)


class Cell(NamedTuple):
    text: str
    value: float | None = None  # what the page sorts by


class Table(NamedTuple):
    title: str
    subtitle: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str]
    warnings: Sequence[str] = ()  # for the reader of the report, not for a paper's caption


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
        "Method": lambda s: Cell(s.method.name + " (constant!)" * s.method.is_constant),
        "Seeds": lambda s: Cell(str(len(s.method.picks)), len(s.method.picks)),
        "Average": lambda s: estimate_cell(s.metrics["acc_avg"]),
        "Worst group": lambda s: estimate_cell(s.metrics["acc_wg"]),
        "Worst group, 95%": lambda s: Cell(_interval(s.metrics["acc_wg"]) or "-", s.metrics["acc_wg"].low),
        "Gain over ERM": lambda s: _gain(s.gain),
        "Correlation": lambda s: estimate_cell(s.metrics["corr_within_y"]),
        "Flip rate": lambda s: estimate_cell(s.metrics["flip_rate"]),
        "Calibration error": lambda s: estimate_cell(s.metrics["ece"]),
        "Training": lambda s: Cell(f"{s.seconds:.0f} s" if s.seconds < 120 else f"{s.seconds / 60:.0f} min", s.seconds),
        "Needs": lambda s: Cell(s.needs or "nothing"),
    }
    cells = {title: [cell(standing) for standing in standings] for title, cell in columns.items()}
    cells = {title: column for title, column in cells.items() if any(cell.text != "-" for cell in column)}
    rows = [list(row) for row in zip(*cells.values(), strict=True)]
    return Table(board.title, board.subtitle, list(cells), rows, notes_on(board), warnings_of(board))


def unfinished_table(runs: list[Unfinished]) -> Table:
    rows = [[Cell(run.description), Cell(run.reason), Cell(run.folder.name)] for run in runs]
    return Table("Runs without a result", "They count in no figure above.", ["Run", "Reason", "Folder"], rows, [])


def as_csv(boards: list[tuple[Board, list[Standing]]], unfinished: list[Unfinished], out: Path) -> str:
    """Unrounded, with an empty cell for whatever is unknown."""
    figures = [f"{name}{part}" for name in (*METRICS, "gain_over_erm") for part in ("", "_std", "_low", "_high")]
    header = ["board", "data", "method", "status", "seeds", *figures, "train_seconds", "needs", "chosen", "run"]
    rows: list[list[Any]] = []
    for board, standings in boards:
        for s in standings:
            numbers = ["" if np.isnan(n) else n for estimate in (*s.metrics.values(), s.gain) for n in estimate]
            status = "constant" if s.method.is_constant else "ok"
            start = [board.title, board.subtitle, s.method.name, status, len(s.method.picks)]
            rows.append([*start, *numbers, s.seconds, s.needs, chosen_settings(s.method), s.method.best_run(out)])
    rows += [["", "", run.description, run.reason, *[""] * (len(header) - 4)] for run in unfinished]
    return csv_text(header, rows)
