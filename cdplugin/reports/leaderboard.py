"""A board's table: rounded for reading, and unrounded in leaderboard.csv."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cdplugin.data.writing import csv_text
from cdplugin.evaluation.summary import OFFICIAL_FIGURES
from cdplugin.pages.tables import Cell, ReportTable
from cdplugin.reports.boards import Board
from cdplugin.reports.collection import Unfinished
from cdplugin.reports.estimates import Estimate
from cdplugin.reports.methods import FURTHER_METRICS, METRICS, Budget, Method
from cdplugin.reports.verdict import notes_on, verdict_on, warnings_of

_BY_GROUP = ("Worst group", "Worst group, 95%", "Gain over ERM", "Correlation", "Without its bias")
_TITLES = {
    "acc_avg": "Average",
    **{name: f"WILDS's {name}" for name in OFFICIAL_FIGURES},
    "adj_acc_avg": "Average, training mix",
    "wilds_acc_wg": "WILDS's worst group",
    "corr_within_y": "Correlation",
    "corr_within_y_debiased": "Without its bias",
    "flip_rate": "Flip rate",
}
_DEFINITIONS = (
    "Methods are grouped by the attribute labels that they used, and ranked by their validation score. Every other "
    "figure is on the test rows, as mean ± standard deviation over seeds, and has no say in any choice.",
    "A group is a label with an attribute value. Correlation is that of the predicted probability with the attribute, "
    "in the class where it is largest. Flip rate is the share of predictions that change when only the attribute is "
    "edited. Calibration error is that of the probabilities which the model gives, after temperature scaling on "
    "validation. A point is 0.01 of accuracy.",
)
_DEFINITIONS_BY_DOMAIN = (
    "In DomainBed, methods are ranked by their accuracy on the training domains' validation rows. The held-out domain "
    "has no say in any choice. Figures are the mean ± standard deviation over trials, and a point is 0.01 of accuracy. "
    "The gain there is in the held-out domain.",
)
_OF_INTERVALS = (
    "Intervals are 95%, and allow for both the seeds and the sample of test rows. The gain is in the worst group, "
    "paired by seed, and by test row where runs keep their predictions. From two seeds on it has an interval. A * "
    "marks a gain that stays clear of 0 once all of the board's comparisons are allowed for, by Holm's rule, and the "
    "verdict tells methods apart in the same way."
)


def definitions_for(boards: list[Board]) -> list[str]:
    kinds = sorted({board.is_by_domain for board in boards})
    lines = [line for is_by_domain in kinds for line in (_DEFINITIONS_BY_DOMAIN if is_by_domain else _DEFINITIONS)]
    return [*lines, _OF_INTERVALS] if boards else []


def leaderboard(board: Board) -> ReportTable:
    rows = [_row(board, method) for method in board.ranked]
    titles = [title for title in rows[0] if any(row[title].text != "-" for row in rows)]
    for title in ("WILDS's worst group", "Average") if board.is_by_domain else ("WILDS's worst group",):
        if title in titles and all(row[title].text == row[board.headline].text for row in rows):
            titles.remove(title)  # it would only repeat the headline
    header = [f"{title} (inferred)" if board.has_inferred_groups and title in _BY_GROUP else title for title in titles]
    return ReportTable(
        board.title,
        board.subtitle,
        header,
        [[row[title] for title in titles] for row in rows],
        notes_on(board),
        warnings_of(board),
        headings_of([method.budget for method in board.ranked]),
        verdict_on(board),
    )


def headings_of(budgets: list[Budget]) -> dict[int, str]:
    """For rows that are sorted by budget."""
    return {budgets.index(budget): f"With {budget.words}" for budget in budgets}


def estimate_cell(estimate: Estimate) -> Cell:
    spread = "" if np.isnan(estimate.spread) else f" ± {estimate.spread:.3f}"
    return Cell("-") if np.isnan(estimate.mean) else Cell(f"{estimate.mean:.3f}{spread}", estimate.mean)


def _row(board: Board, method: Method) -> dict[str, Cell]:
    worst, gain, seconds = method.metrics["acc_wg"], board.gain(method), method.seconds
    gained = f"{gain.mean:+.3f}{'*' if board.is_clear(method) else ''} {_interval(gain, '+')}".strip()
    # Users get the scaled probabilities, but a run finds its temperature only for the epoch that it keeps.
    calibration, unscaled = estimate_cell(method.metrics["ece_scaled"]), estimate_cell(method.metrics["ece"])
    if calibration.value is None and unscaled.value is not None:
        calibration = Cell(f"{unscaled.text} unscaled", unscaled.value)
    is_held_out = method.first.record.is_validation_held_out
    return {
        "Method": Cell(method.name + (" (constant!)" if method.is_constant else ""), is_bold=method is board.picked),
        "Validation": estimate_cell(method.validation) if is_held_out else Cell("not held out"),
        board.headline: estimate_cell(worst),
        f"{board.headline}, 95%": Cell(_interval(worst) or "-", worst.low),
        "Gain over ERM": Cell("-") if np.isnan(gain.mean) else Cell(gained, gain.mean),
        **{title: estimate_cell(method.metrics[name]) for name, title in _TITLES.items()},
        "Calibration error": calibration,
        "Seeds": Cell(str(len(method.runs)), len(method.runs)),
        "Training": Cell(f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min", seconds),
        "Needs": Cell(method.needs or "nothing"),
    }


def _interval(estimate: Estimate, sign: str = "") -> str:
    return "" if np.isnan(estimate.low) else f"[{estimate.low:{sign}.3f}, {estimate.high:{sign}.3f}]"


def unfinished_table(runs: list[Unfinished]) -> ReportTable:
    rows = [[Cell(run.description), Cell(run.reason), Cell(run.folder.name)] for run in runs]
    return ReportTable("Runs without a result", "They count in no figure above.", ["Run", "Reason", "Folder"], rows, [])


def as_csv(boards: list[Board], unfinished: list[Unfinished], out: Path) -> str:
    methods = [(board, method) for board in boards for method in board.ranked]
    further = [name for name in FURTHER_METRICS if any(not np.isnan(m.metrics[name].mean) for _, m in methods)]
    header = ["board", "data", "method", "status", "seeds", *_columns([*METRICS, "gain_over_erm"])]
    header += ["train_seconds", "needs", "chosen", "run", *_columns(further)]
    header += [
        "train_labels",
        "val_labels",
        "title",
        "budget",
        "val_score",
        "val_score_std",
        "is_picked",
        "gain_is_clear",
    ]
    rows = [_csv_row(board, method, out) for board, method in methods]
    rows += [{"method": run.description, "status": run.reason} for run in unfinished]
    return csv_text(header, ([row.get(column, "") for column in header] for row in rows))


def _csv_row(board: Board, method: Method, out: Path) -> dict[str, object]:
    estimates = method.metrics | {"gain_over_erm": board.gain(method), "val_score": method.validation}
    numbers = zip(_columns(estimates), (number for one in estimates.values() for number in one), strict=True)
    return {
        "board": board.titled(board.record.config.dataset_name),
        "data": board.subtitle,
        "title": board.title,
        "method": method.name,
        "status": "constant" if method.is_constant else "ok",
        "seeds": len(method.runs),
        "train_seconds": method.seconds,
        "needs": method.needs,
        "chosen": ", ".join(f"{key}={value}" for key, value in method.chosen.items()),
        "run": method.best_folder(out),
        "budget": method.budget.words,
        "is_picked": int(method is board.picked),
        "gain_is_clear": int(board.is_clear(method)),
        **{f"{split}_labels": n for split, n in method.labels.items()},
        **{column: number for column, number in numbers if not np.isnan(number)},
    }


def pairs_as_csv(boards: list[Board]) -> str:
    """Each method's gain over each other one of its board."""
    rows = []
    for board in boards:
        for base, other in board.gains:
            numbers = ["" if np.isnan(number) else number for number in board.gain(other, base)]
            rows.append(
                [board.title, board.subtitle, other.name, base.name, *numbers, int(board.is_clear(other, base))]
            )
    return csv_text(["title", "data", "method", "over", *_columns(["gain"]), "is_clear"], rows)


def _columns(names: Iterable[str]) -> list[str]:
    return [f"{name}{part}" for name in names for part in ("", "_std", "_low", "_high")]
