"""The page of a report."""

import base64
from pathlib import Path
from typing import Any

import numpy as np

from cdplugin.files.stored import FLIPPED_PAIRS, PREDICTIONS, read_versioned_json
from cdplugin.reports.cells import Cell, ReportTable
from cdplugin.reports.highlighting import highlighted
from cdplugin.reports.plots import board_plots
from cdplugin.reports.rendering import rendered
from cdplugin.reports.selection import Board
from cdplugin.reports.standings import Standing
from cdplugin.reports.tables import leaderboard_table

MOST_PLOTTED_BOARDS = 20
_MOST_GROUPS, _PAIRS_SHOWN = 8, 3
_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b4fb3", "#8c6d31", "#b2182b", "#1b7f8c"]


def render_page(
    title: str, intro: list[str], boards: list[tuple[Board, list[Standing]]], others: list[ReportTable], out: Path
) -> str:
    names = sorted({method.name for board, _ in boards for method in board.methods} - {"ERM"})
    colors = {"ERM": "#59616e", **{name: _COLORS[i % len(_COLORS)] for i, name in enumerate(names)}}
    sections = [
        {
            "table": leaderboard_table(board, standings),
            "colors": [colors[standing.method.name] for standing in standings],
            "groups": _group_table(standings),
            "plots": base64.b64encode(board_plots(standings, colors)).decode() if i < MOST_PLOTTED_BOARDS else None,
            "runs": [(s.method.name, s.method.best_run(out)) for s in standings],
            "flips": [(s.method.name, pairs) for s in reversed(standings) if (pairs := _flipped_pairs(s))],
        }
        for i, (board, standings) in enumerate(boards)
    ]
    return rendered("page.html", title=title, intro=intro, sections=sections, others=others)


def _group_table(standings: list[Standing]) -> ReportTable:
    by_method = [[pick.split("test")["acc_by_group"] for pick in s.method.picks.values()] for s in standings]
    groups = [group for group, accuracy in by_method[0][0].items() if accuracy is not None]
    means = np.array(
        [np.array([[seed.get(g) for g in groups] for seed in seeds], float).mean(axis=0) for seeds in by_method]
    )
    shown = np.sort(np.argsort(means.min(axis=0), kind="stable")[:_MOST_GROUPS])
    counts = standings[0].method.first.split("test")["count_by_group"]
    header = ["Method", *(f"{groups[g]} ({counts[groups[g]]:,})" for g in shown)]
    rows = [
        [Cell(s.method.name), *(Cell(f"{m:.3f}", float(m)) for m in row[shown])]
        for s, row in zip(standings, means, strict=True)
    ]
    subtitle = f"The {len(shown)} hardest of {len(groups)} groups." if len(shown) < len(groups) else ""
    is_inferred = standings[0].method.first.split("test").get("n_inferred")
    return ReportTable(f"Test accuracy by {'inferred ' if is_inferred else ''}group", subtitle, header, rows, [])


def _flipped_pairs(standing: Standing) -> list[dict[str, Any]]:
    path = standing.method.first.folder / PREDICTIONS / FLIPPED_PAIRS
    pairs = read_versioned_json(path)["pairs"][:_PAIRS_SHOWN] if path.exists() else []
    for pair in pairs:
        if "text" in pair["original"]:
            pair["original"]["pieces"], pair["edited"]["pieces"] = highlighted(
                pair["original"]["text"], pair["edited"]["text"]
            )
    return pairs
