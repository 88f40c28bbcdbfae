"""A paper's figures beside a sweep's, at the selected and at the last epoch."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cdplugin.core.grouping import grouped
from cdplugin.evaluation.summary import flat
from cdplugin.pages.markup import Cell, ReportTable
from cdplugin.reports import boards as budgets
from cdplugin.reports.boards import Board, Method
from cdplugin.reports.collecting import Collection
from cdplugin.reports.selection import boards_of
from cdplugin.reports.standings import Estimate, Standing
from cdplugin.reports.tables import estimate_cell
from cdplugin.runs.flags import arguments_of

_BUDGETS = {"train": budgets.FOR_TRAINING, "val": budgets.FOR_VALIDATION, "none": budgets.NO_LABELS}


class PublishedFigures(NamedTuple):
    """The [published] table of the sweep in `folder`, for a paper's table."""

    folder: Path
    manifest: dict[str, Any]

    def is_for(self, board: Board) -> bool:
        return any(pick.folder.parent == self.folder for method in board.methods for pick in method.picks.values())

    @property
    def notes(self) -> list[str]:
        published = self.manifest["published"]
        notes = [published["note"]] if "note" in published else []
        if "rows" in published and self.manifest["changes"]:
            notes.append("Our data, size or settings differ from the paper's.")
        return notes

    def worst_groups(self, standings: list[Standing]) -> Iterator[tuple[budgets.Budget, str, float]]:
        """Each figure's budget, name and worst-group accuracy."""
        published = self.manifest["published"]
        for other in published.get("others", ()):
            budget = _BUDGETS.get(other.get("labels"), budgets.NOT_STATED)
            yield budget, f"{other['method']} ({other['source']})", other["acc_wg"]
        rows = {row["metric"]: row for row in published.get("rows", ()) if row["split"] == "test"}
        keys = _published_names([standing.method for standing in standings], published)
        for standing in standings:
            name, groups = keys[standing.method.name], standing.method.first.split("test")["acc_by_group"]
            metrics = ["acc_wg"] if "acc_wg" in rows else [f"acc_{group}" for group in groups]
            if metrics and all(name in rows.get(metric, {}) for metric in metrics):
                yield (
                    standing.budget,
                    f"{standing.method.name} ({published['source']})",
                    min(rows[key][name] for key in metrics),
                )


def _published_names(methods: list[Method], published: dict[str, Any]) -> dict[str, str]:
    """What the table calls each method. A name without a prior is for the paper's, or else for the one that ran."""
    known = {*published.get("methods", ()), *(key for row in published.get("rows", ()) for key in row)}
    names = {method.name: method.name for method in methods}
    for name in sorted(names.keys() - known, key=lambda name: "prior=paper" not in name):
        bare = re.sub(r" \(prior=\w+\)$|(?<=\()prior=\w+, |, prior=\w+", "", name)
        if bare not in names.values():
            names[name] = bare
    return names


def published_tables(folder: Path, found: Collection, rule: str) -> list[ReportTable]:
    manifest = found.manifests[folder]
    published = manifest.get("published")
    if not published:
        return []
    runs = [run for run in found.without_superseded().finished if run.folder.parent == folder]
    notes = [published["note"]] if "note" in published else []
    title, changes = f"Beside {published['source']}", " ".join(arguments_of(manifest["changes"]))
    tables = []
    if "others" in published:
        ours = [f"Our runs had these further flags: {changes}"] if changes else []
        for alike in grouped(boards_of(runs, rule), lambda board: board.data_key).values():
            tables.append(_beside_others(title, alike, published["others"], ours + notes))
    if "rows" not in published:
        return tables
    if changes:
        notes = [f"Data, size or settings differ from the paper's: {changes}", *notes]
    for selected, last in zip(boards_of(runs, rule), boards_of(runs, "last_epoch"), strict=True):
        header, rows = [""], [[Cell(row["title"])] for row in published["rows"]]
        keys = _published_names(selected.methods, published)
        for method, at_last in zip(selected.methods, last.methods, strict=True):
            key = keys[method.name]
            if key not in published.get("methods", [key]):
                continue
            has_figures = any(key in row for row in published["rows"])
            columns = ["paper", "selected", "last"] if has_figures else ["selected", "last"]
            header += [f"{method.name}: {column}" for column in columns]
            for cells, row in zip(rows, published["rows"], strict=True):
                if has_figures:
                    cells.append(estimate_cell(Estimate(row.get(key, np.nan))))
                cells += [_ours(method, row), _ours(at_last, row)]
        tables.append(ReportTable(title, f"{selected.title}: {selected.subtitle}", header, rows, notes))
    return tables


def _beside_others(title: str, boards: list[Board], others: list[dict[str, Any]], notes: list[str]) -> ReportTable:
    """Our methods under published ones, with how each was reached. No test score has a say in the order.

    The boards differ only in their validation metric.
    """
    rows, board = [], boards[0]
    for other in others:
        how = [Cell(other[key]) for key in ("model", "validation", "source")]
        rows.append([Cell(other["method"]), estimate_cell(Estimate(other["acc_wg"])), *how])
    for method in (method for one in boards for method in one.methods):
        config = method.first.config
        model = f"{'frozen' if config.freeze_featurizer else 'fine-tuned'} {config.model}"
        validation = "half fits the head" if method.first.results.get("fits_on_validation") else "selects"
        if not method.first.results.get("is_validation_held_out", True):
            validation = "fits the head"
        score = _ours(method, {"split": "test", "metric": "acc_wg"})
        rows.append([Cell(method.name), score, Cell(model), Cell(validation), Cell("this sweep")])
    header = ["Method", "Worst group", "Model", "Validation", "Source"]
    return ReportTable(title, f"{board.title}: {board.subtitle}", header, rows, notes)


def _ours(method: Method, row: dict[str, Any]) -> Cell:
    summaries = (pick.entry["splits"].get(row["split"]) for pick in method.picks.values())
    values = [flat(summary).get(row["metric"]) if summary else None for summary in summaries]
    return estimate_cell(Estimate.over_seeds([np.nan if value is None else value for value in values]))
