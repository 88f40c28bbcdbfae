"""A paper's figures beside a sweep's, at the selected and at the last epoch."""

from pathlib import Path
from typing import Any

import numpy as np

from cdplugin.evaluation.summary import flat
from cdplugin.reports.collecting import Collection
from cdplugin.reports.selection import Method, boards_of
from cdplugin.reports.standings import Estimate
from cdplugin.reports.tables import Cell, ReportTable, estimate_cell
from cdplugin.runs.flags import arguments_of


def published_tables(folder: Path, found: Collection, rule: str) -> list[ReportTable]:
    manifest = found.manifests[folder]
    published = manifest.get("published")
    if not published:
        return []
    runs = [run for run in found.without_superseded().finished if run.folder.parent == folder]
    notes = [published["note"]] if "note" in published else []
    if changes := manifest["changes"]:
        notes.insert(0, f"Data, size or settings differ from the paper's: {' '.join(arguments_of(changes))}")
    tables = []
    for selected, last in zip(boards_of(runs, rule), boards_of(runs, "last_epoch"), strict=True):
        header, rows = [""], [[Cell(row["title"])] for row in published["rows"]]
        for method, at_last in zip(selected.methods, last.methods, strict=True):
            if method.name not in published.get("methods", [method.name]):
                continue
            has_figures = any(method.name in row for row in published["rows"])
            columns = ["paper", "selected", "last"] if has_figures else ["selected", "last"]
            header += [f"{method.name}: {column}" for column in columns]
            for cells, row in zip(rows, published["rows"], strict=True):
                if has_figures:
                    cells.append(estimate_cell(Estimate(row.get(method.name, np.nan))))
                cells += [_ours(method, row), _ours(at_last, row)]
        tables.append(
            ReportTable(f"Beside {published['source']}", f"{selected.title}: {selected.subtitle}", header, rows, notes)
        )
    return tables


def _ours(method: Method, row: dict[str, Any]) -> Cell:
    summaries = (pick.entry["splits"].get(row["split"]) for pick in method.picks.values())
    values = [flat(summary).get(row["metric"]) if summary else None for summary in summaries]
    return estimate_cell(Estimate.over_seeds([np.nan if value is None else value for value in values]))
