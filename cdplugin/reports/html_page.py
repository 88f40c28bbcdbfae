"""The page of a report."""

import base64
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cdplugin.core.errors import UserError
from cdplugin.data.images import load_image
from cdplugin.data.kinds import IMAGE
from cdplugin.data.stored import FLIPPED_PAIRS, MISTAKES, PREDICTIONS, read_versioned_json
from cdplugin.pages.html import highlighted, rendered
from cdplugin.pages.markup import Cell, ReportTable, Verdict
from cdplugin.reports.boards import Board, Pick
from cdplugin.reports.plots import board_plots
from cdplugin.reports.standings import Standing, picked

MOST_PLOTTED_BOARDS = 20
_MOST_GROUPS, _PAIRS_SHOWN = 8, 3
_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b4fb3", "#8c6d31", "#b2182b", "#1b7f8c"]


class Section(NamedTuple):
    """A board, with what every format shows of it."""

    board: Board
    standings: list[Standing]
    table: ReportTable
    verdict: Verdict


def render_page(
    title: str, intro: list[str], sections: list[Section], others: list[ReportTable], definitions: list[str], out: Path
) -> str:
    names = sorted({method.name for section in sections for method in section.board.methods} - {"ERM"})
    colors = {"ERM": "#59616e", **{name: _COLORS[i % len(_COLORS)] for i, name in enumerate(names)}}
    shown = []
    for number, (board, standings, table, verdict) in enumerate(sections):
        pick, has_room = picked(standings), number < MOST_PLOTTED_BOARDS
        plots = board_plots(board, standings, colors) if has_room else []
        in_order = [pick, *(standing for standing in standings if standing is not pick)]
        shown.append(
            {
                "table": table,
                "verdict": verdict,
                "colors": {standing.method.name: colors[standing.method.name] for standing in standings},
                "groups": None if board.is_by_domain else _group_table(board, standings),
                "has_room": has_room,
                "plots": [(plot.title, base64.b64encode(plot.svg).decode(), plot.overlaps) for plot in plots],
                "pick": pick.method.name,
                "mistakes": _mistakes(board, pick.method.best),
                "runs": [(s.method.name, s.method.best_run(out)) for s in standings],
                "flips": [(s.method.name, pairs) for s in in_order if (pairs := _flipped_pairs(s))],
            }
        )
    return rendered("page.html", title=title, intro=intro, sections=shown, others=others, definitions=definitions)


def _group_table(board: Board, standings: list[Standing]) -> ReportTable:
    by_method = [[pick.split("test")["acc_by_group"] for pick in s.method.picks.values()] for s in standings]
    groups = [group for group, accuracy in by_method[0][0].items() if accuracy is not None]
    means = np.array(
        [np.array([[seed.get(g) for g in groups] for seed in seeds], float).mean(axis=0) for seeds in by_method]
    )
    shown = np.sort(np.argsort(means.min(axis=0), kind="stable")[:_MOST_GROUPS])
    counts = standings[0].method.first.split("test")["count_by_group"]
    header = ["Method", *(f"{board.group_name(groups[g])} ({counts[groups[g]]:,})" for g in shown)]
    rows = [
        [Cell(s.method.name), *(Cell("-") if np.isnan(m) else Cell(f"{m:.3f}", float(m)) for m in row[shown])]
        for s, row in zip(standings, means, strict=True)
    ]
    subtitle = f"The {len(shown)} hardest of {len(groups)} groups." if len(shown) < len(groups) else ""
    is_inferred = board.has_inferred_groups
    return ReportTable(f"Test accuracy by {'inferred ' if is_inferred else ''}group", subtitle, header, rows, [])


def _mistakes(board: Board, run: Pick) -> dict[str, Any] | None:
    """None where the run stored no examples for this epoch, and cannot be made to."""
    path = run.folder / PREDICTIONS / MISTAKES
    if run.harness or not run.is_saved_epoch:
        return None
    if not path.exists():
        return {"note": "This run stored none. Its command with --eval_only adds them.", "examples": []}
    stored, test = read_versioned_json(path), run.split("test")
    key = stored["group"]
    if key not in test["count_by_group"]:
        return None
    n_rows = test["count_by_group"][key]
    n_wrong = round(n_rows * (1 - test["acc_by_group"][key]))
    note = f"Its best seed does worst on “{board.group_name(key)}”, where it gets {n_wrong:,} of {n_rows:,} rows wrong."
    return {"note": note, "examples": list(map(_with_its_picture, stored["mistakes"]))}


def _with_its_picture(mistake: dict[str, Any]) -> dict[str, Any]:
    """A run on a frozen encoder names the image's file, which may since have gone."""
    if "file" not in mistake:
        return mistake
    named = {**mistake, "text": Path(mistake["file"]).name}
    with suppress(UserError):
        named |= IMAGE.preview(load_image(mistake["file"]))
    return named


def _flipped_pairs(standing: Standing) -> list[dict[str, Any]]:
    path = standing.method.first.folder / PREDICTIONS / FLIPPED_PAIRS
    pairs = read_versioned_json(path)["pairs"][:_PAIRS_SHOWN] if path.exists() else []
    for pair in pairs:
        if "text" in pair["original"]:
            pair["original"]["pieces"], pair["edited"]["pieces"] = highlighted(
                pair["original"]["text"], pair["edited"]["text"]
            )
    return pairs
