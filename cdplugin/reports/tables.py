"""Standings as tables: rounded for reading, or whole in a CSV."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cdplugin.evaluation.summary import OFFICIAL_FIGURES
from cdplugin.files.writing import csv_text
from cdplugin.reports.cells import Cell, ReportTable
from cdplugin.reports.collecting import Unfinished
from cdplugin.reports.notes import chosen_settings, notes_on, warnings_of
from cdplugin.reports.selection import Board
from cdplugin.reports.standings import FURTHER_METRICS, METRICS, Estimate, Standing

CSV_START = ("board", "data", "method", "status", "seeds")
_BY_GROUP = ("Worst group", "Worst group, 95%", "Gain over ERM", "Correlation", "Without its bias")
LEGEND = (
    "Test scores, as mean ± deviation over seeds. A group is a label with an attribute value. Correlation is that of "
    "the predicted probability with the attribute, in the class where it is largest. Flip rate is the share of "
    "predictions that change when only the attribute is edited.",
    "Intervals are 95%, and allow for both the seeds and the sample of test rows. The gain is in worst-group accuracy, "
    "paired by seed. From two seeds on it has an interval, and * marks one that excludes 0.",
)


def estimate_cell(estimate: Estimate) -> Cell:
    if np.isnan(estimate.mean):
        return Cell("-")
    return Cell(
        f"{estimate.mean:.3f}" + ("" if np.isnan(estimate.spread) else f" ± {estimate.spread:.3f}"), estimate.mean
    )


def _metric_cell(name: str, standing: Standing) -> Cell:
    return estimate_cell(standing.metrics[name])


def _interval(estimate: Estimate, sign: str = "") -> str:
    return "" if np.isnan(estimate.low) else f"[{estimate.low:{sign}.3f}, {estimate.high:{sign}.3f}]"


def _gain(gain: Estimate) -> Cell:
    text = f"{gain.mean:+.3f}{'*' if gain.excludes_zero else ''} {_interval(gain, '+')}".strip()
    return Cell("-") if np.isnan(gain.mean) else Cell(text, gain.mean)


def leaderboard_table(board: Board, standings: list[Standing]) -> ReportTable:
    columns: dict[str, Callable[[Standing], Cell]] = {
        "Method": lambda s: Cell(f"{s.method.name} (constant!)" if s.method.is_constant else s.method.name),
        "Seeds": lambda s: Cell(str(len(s.method.picks)), len(s.method.picks)),
        "Average": partial(_metric_cell, "acc_avg"),
        **{f"WILDS's {name}": partial(_metric_cell, name) for name in OFFICIAL_FIGURES},
        "Worst group": partial(_metric_cell, "acc_wg"),
        "Worst group, 95%": lambda s: Cell(_interval(s.metrics["acc_wg"]) or "-", s.metrics["acc_wg"].low),
        "Gain over ERM": lambda s: _gain(s.gain),
        "WILDS's worst group": partial(_metric_cell, "wilds_acc_wg"),
        "Correlation": partial(_metric_cell, "corr_within_y"),
        "Without its bias": partial(_metric_cell, "corr_within_y_debiased"),
        "Flip rate": partial(_metric_cell, "flip_rate"),
        "Calibration error": partial(_metric_cell, "ece"),
        "Training": lambda s: Cell(f"{s.seconds:.0f} s" if s.seconds < 120 else f"{s.seconds / 60:.0f} min", s.seconds),
        "Needs": lambda s: Cell(s.needs or "nothing"),
    }
    cells = {title: [cell(standing) for standing in standings] for title, cell in columns.items()}
    if [cell.text for cell in cells["WILDS's worst group"]] == [cell.text for cell in cells["Worst group"]]:
        del cells["WILDS's worst group"]
    if board.has_inferred_groups:
        cells = {f"{title} (inferred)" if title in _BY_GROUP else title: column for title, column in cells.items()}
    cells = {title: column for title, column in cells.items() if any(cell.text != "-" for cell in column)}
    rows = [list(row) for row in zip(*cells.values(), strict=True)]
    return ReportTable(board.title, board.subtitle, list(cells), rows, notes_on(board), warnings_of(board))


def unfinished_table(runs: list[Unfinished]) -> ReportTable:
    rows = [[Cell(run.description), Cell(run.reason), Cell(run.folder.name)] for run in runs]
    return ReportTable("Runs without a result", "They count in no figure above.", ["Run", "Reason", "Folder"], rows, [])


def as_csv(boards: list[tuple[Board, list[Standing]]], unfinished: list[Unfinished], out: Path) -> str:
    """Unrounded, with an empty cell for whatever is unknown."""
    further = [
        name for name in FURTHER_METRICS if any(not np.isnan(s.metrics[name].mean) for _, own in boards for s in own)
    ]
    header = [
        *CSV_START,
        *_columns([*METRICS, "gain_over_erm"]),
        "train_seconds",
        "needs",
        "chosen",
        "run",
        *_columns(further),
        "train_labels",
        "val_labels",
    ]
    rows: list[list[Any]] = []
    for board, standings in boards:
        for s in standings:
            status = "constant" if s.method.is_constant else "ok"
            row = [board.title, board.subtitle, s.method.name, status, len(s.method.picks)]
            row += _numbers([*(s.metrics[name] for name in METRICS), s.gain])
            row += [s.seconds, s.needs, chosen_settings(s.method), s.method.best_run(out)]
            rows.append([*row, *_numbers([s.metrics[name] for name in further]), s.labels["train"], s.labels["val"]])
    rows += [["", "", run.description, run.reason, *[""] * (len(header) - 4)] for run in unfinished]
    return csv_text(header, rows)


def _columns(names: list[str]) -> list[str]:
    return [f"{name}{part}" for name in names for part in ("", "_std", "_low", "_high")]


def _numbers(estimates: list[Estimate]) -> list[Any]:
    return ["" if np.isnan(number) else number for estimate in estimates for number in estimate]
