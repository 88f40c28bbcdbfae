"""A board's table: rounded for reading, and unrounded in leaderboard.csv."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cdplugin.data.writing import csv_text
from cdplugin.evaluation.summary import OFFICIAL_FIGURES
from cdplugin.pages.markup import Cell, ReportTable
from cdplugin.reports.boards import Board
from cdplugin.reports.collecting import Unfinished
from cdplugin.reports.notes import notes_on, warnings_of
from cdplugin.reports.standings import FURTHER_METRICS, METRICS, Estimate, Standing, picked

_BY_GROUP = ("Worst group", "Worst group, 95%", "Gain over ERM", "Correlation", "Without its bias")
_OFFICIAL_TITLES = {name: f"WILDS's {name}" for name in OFFICIAL_FIGURES} | {"adj_acc_avg": "Average, training mix"}
_DEFINITIONS = (
    "Methods are grouped by the attribute labels that they used, and ranked by their validation score. Every other "
    "figure is on the test rows, as mean ± standard deviation over seeds, and has no say in any choice.",
    "A group is a label with an attribute value. Correlation is that of the predicted probability with the attribute, "
    "in the class where it is largest. Flip rate is the share of predictions that change when only the attribute is "
    "edited. Calibration error is that of the probabilities which the model gives, after temperature scaling on "
    "validation. A point is 0.01 of accuracy.",
    "Intervals are 95%, and allow for both the seeds and the sample of test rows. The gain is in worst-group accuracy, "
    "paired by seed. From two seeds on it has an interval, and * marks one that excludes 0. Two methods cannot be told "
    "apart if that interval for their difference includes 0.",
)
_DEFINITIONS_BY_DOMAIN = (
    "In DomainBed, methods are ranked by their accuracy on the training domains' validation rows. The held-out domain "
    "has no say in any choice. Figures are the mean ± standard deviation over trials, and a point is "
    "0.01 of accuracy.",
    "The gain there is in the held-out domain, paired by trial, and * marks one whose 95% interval excludes 0. Two "
    "methods cannot be told apart if that interval for their difference includes 0.",
)


def definitions_for(boards: list[Board]) -> list[str]:
    lines: list[str] = []
    if not all(board.is_by_domain for board in boards):
        lines += _DEFINITIONS
    if any(board.is_by_domain for board in boards):
        lines += _DEFINITIONS_BY_DOMAIN
    return lines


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


def _calibration_error(standing: Standing) -> Cell:
    """Of the probabilities that users get. A run finds its temperature only for the epoch that it keeps."""
    scaled, raw = (estimate_cell(standing.metrics[name]) for name in ("ece_scaled", "ece"))
    return scaled if scaled.value is not None or raw.value is None else raw._replace(text=f"{raw.text} unscaled")


def _validation(standing: Standing) -> Cell:
    if not standing.method.first.results.get("is_validation_held_out", True):
        return Cell("not held out")
    return estimate_cell(standing.validation)


def leaderboard_table(board: Board, standings: list[Standing]) -> ReportTable:
    pick = picked(standings)
    columns: dict[str, Callable[[Standing], Cell]] = {
        "Method": lambda s: Cell(s.method.name + (" (constant!)" if s.method.is_constant else ""), is_bold=s is pick),
        "Validation": _validation,
        board.headline: partial(_metric_cell, "acc_wg"),
        f"{board.headline}, 95%": lambda s: Cell(_interval(s.metrics["acc_wg"]) or "-", s.metrics["acc_wg"].low),
        "Gain over ERM": lambda s: _gain(s.gain),
        "Average": partial(_metric_cell, "acc_avg"),
        **{title: partial(_metric_cell, name) for name, title in _OFFICIAL_TITLES.items()},
        "WILDS's worst group": partial(_metric_cell, "wilds_acc_wg"),
        "Correlation": partial(_metric_cell, "corr_within_y"),
        "Without its bias": partial(_metric_cell, "corr_within_y_debiased"),
        "Flip rate": partial(_metric_cell, "flip_rate"),
        "Calibration error": _calibration_error,
        "Seeds": lambda s: Cell(str(len(s.method.picks)), len(s.method.picks)),
        "Training": lambda s: Cell(f"{s.seconds:.0f} s" if s.seconds < 120 else f"{s.seconds / 60:.0f} min", s.seconds),
        "Needs": lambda s: Cell(s.needs or "nothing"),
    }
    cells = {title: [cell(standing) for standing in standings] for title, cell in columns.items()}
    if [cell.text for cell in cells["WILDS's worst group"]] == [cell.text for cell in cells[board.headline]]:
        del cells["WILDS's worst group"]
    if len(board.first.results.get("held_out_domains", ())) == 1:
        del cells["Average"]
    if board.has_inferred_groups:
        cells = {f"{title} (inferred)" if title in _BY_GROUP else title: column for title, column in cells.items()}
    cells = {title: column for title, column in cells.items() if any(cell.text != "-" for cell in column)}
    rows = [list(row) for row in zip(*cells.values(), strict=True)]
    headings = {i: s.budget.heading for i, s in enumerate(standings) if not i or s.budget != standings[i - 1].budget}
    return ReportTable(board.title, board.subtitle, list(cells), rows, notes_on(board), warnings_of(board), headings)


def unfinished_table(runs: list[Unfinished]) -> ReportTable:
    rows = [[Cell(run.description), Cell(run.reason), Cell(run.folder.name)] for run in runs]
    return ReportTable("Runs without a result", "They count in no figure above.", ["Run", "Reason", "Folder"], rows, [])


def as_csv(boards: list[tuple[Board, list[Standing]]], unfinished: list[Unfinished], out: Path) -> str:
    further = [
        name for name in FURTHER_METRICS if any(not np.isnan(s.metrics[name].mean) for _, own in boards for s in own)
    ]
    header = [
        *("board", "data", "method", "status", "seeds"),
        *_columns([*METRICS, "gain_over_erm"]),
        *("train_seconds", "needs", "chosen", "run"),
        *_columns(further),
        *("train_labels", "val_labels", "title", "budget", "val_score", "val_score_std", "is_picked"),
    ]
    rows: list[list[Any]] = []
    for board, standings in boards:
        pick = picked(standings)
        for s in standings:
            status = "constant" if s.method.is_constant else "ok"
            chosen = ", ".join(f"{key}={value}" for key, value in s.method.chosen.items())
            row: list[Any] = [board.titled(board.first.results["dataset"]), board.subtitle, s.method.name, status]
            row += [len(s.method.picks), *_numbers([*(s.metrics[name] for name in METRICS), s.gain])]
            row += [s.seconds, s.needs, chosen, s.method.best_run(out), *_numbers([s.metrics[n] for n in further])]
            row += [s.labels.get("train", ""), s.labels.get("val", ""), board.title, s.budget.words]
            rows.append([*row, *_numbers([s.validation])[:2], int(s is pick)])
    rows += [["", "", run.description, run.reason, *[""] * (len(header) - 4)] for run in unfinished]
    return csv_text(header, rows)


def _columns(names: list[str]) -> list[str]:
    return [f"{name}{part}" for name in names for part in ("", "_std", "_low", "_high")]


def _numbers(estimates: list[Estimate]) -> list[Any]:
    return ["" if np.isnan(number) else number for estimate in estimates for number in estimate]
