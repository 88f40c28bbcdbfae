"""The page of a report."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, cast

import numpy as np

from cdplugin.core.errors import UserError
from cdplugin.data.images import load_image
from cdplugin.data.kinds import IMAGE
from cdplugin.data.stored import FLIPPED_PAIRS, MISTAKES, PREDICTIONS, read_versioned_json
from cdplugin.evaluation.readable import shown
from cdplugin.pages.html import highlighted, rendered
from cdplugin.pages.tables import Cell, ReportTable
from cdplugin.reports.boards import Board
from cdplugin.reports.methods import Method
from cdplugin.reports.plots import DIALLED_SPLITS

_MOST_GROUPS, _PAIRS_SHOWN = 8, 3


def page(
    boards: Mapping[Board, ReportTable],
    plots: Mapping[Board, Mapping[str, str]],
    colors: Mapping[str, str],
    **values: object,
) -> str:
    """`plots` are SVG by title. `values` are the template's: out, title, intro, curves, others and definitions."""
    sections = []
    for board, table in boards.items():
        pick_first = [] if board.first.is_bundled else dict.fromkeys([board.picked, *board.ranked])
        sections.append(
            {
                "board": board,
                "table": table,
                "colors": {method: colors[method.name] for method in board.ranked},
                "plots": plots.get(board),
                "groups": None if board.is_by_domain else _group_table(board),
                "dials": list(_dial_tables(board)),
                "mistakes": _mistakes(board),
                "flips": {method.name: pairs for method in pick_first if (pairs := _flipped_pairs(method))},
            }
        )
    return rendered(Path(__file__).with_name("page.html"), sections=sections, **values)


def _group_table(board: Board) -> ReportTable:
    test = board.ranked[0].first.split("test")
    groups = [group for group, accuracy in test["acc_by_group"].items() if accuracy is not None]

    def mean_by_group(method: Method) -> np.ndarray:
        seeds = [[one["acc_by_group"].get(group) for group in groups] for one in method.split("test").values()]
        return np.array(seeds, float).mean(axis=0)

    means = np.array([mean_by_group(method) for method in board.ranked])
    kept = np.sort(np.argsort(means.min(axis=0), kind="stable")[:_MOST_GROUPS])
    header = [f"{board.group_names.get(key, key)} ({test['count_by_group'][key]:,})" for key in np.take(groups, kept)]
    rows = [
        [Cell(method.name), *(Cell("-") if np.isnan(m) else Cell(f"{m:.3f}", float(m)) for m in row[kept])]
        for method, row in zip(board.ranked, means, strict=True)
    ]
    title = f"Test accuracy by {'inferred ' if board.has_inferred_groups else ''}group"
    subtitle = f"The {len(kept)} hardest of {len(groups)} groups." if len(kept) < len(groups) else ""
    return ReportTable(title, subtitle, ["Method", *header], rows, [])


def _mistakes(board: Board) -> dict[str, Any] | None:
    """Of the pick's best seed. None where the run stored no examples for this epoch, and cannot be made to."""
    run = board.picked.best
    path = run.folder / PREDICTIONS / MISTAKES
    if run.record.harness or run.is_bundled or not run.is_at_its_saved_epoch:
        return None
    if not path.exists():
        return {"note": "This run stored none. Its command with --eval_only adds them.", "mistakes": []}
    stored, test = read_versioned_json(path), run.split("test")
    if (key := stored["group"]) not in test["count_by_group"]:
        return None
    for mistake in stored["mistakes"]:
        if "file" in mistake:  # a run on a frozen encoder names the image's file, which may since have gone
            mistake["text"] = Path(mistake["file"]).name
            with suppress(UserError):
                mistake |= IMAGE.preview(load_image(mistake["file"]))
    group, n_rows = board.group_names.get(key, key), test["count_by_group"][key]
    n_wrong = round(n_rows * (1 - test["acc_by_group"][key]))
    return stored | {
        "note": f"Its best seed does worst on “{group}”, where it gets {n_wrong:,} of {n_rows:,} rows wrong."
    }


def _flipped_pairs(method: Method) -> list[dict[str, Any]]:
    path = method.first.folder / PREDICTIONS / FLIPPED_PAIRS
    pairs = read_versioned_json(path)["pairs"][:_PAIRS_SHOWN] if path.exists() else []
    for original, edited in ((pair["original"], pair["edited"]) for pair in pairs):
        if "text" in original:
            original["pieces"], edited["pieces"] = highlighted(original["text"], edited["text"])
    return pairs


def _dial_tables(board: Board) -> Iterator[ReportTable]:
    """The numbers behind those curves."""
    for method in board.ranked:
        if dial := method.best.record.dial:
            figures = list(product(dial["curves"], {"acc_avg": "average", "acc_wg": "worst group"}.items()))
            header = ["Setting", *(f"{DIALLED_SPLITS[split].capitalize()} {title}" for split, (_, title) in figures)]
            rows = []
            for points in zip(*dial["curves"].values(), strict=True):
                t, at = points[0]["t"], cast(dict[str, Any], dict(zip(dial["curves"], points, strict=True)))
                cells = [Cell(f"{t:.2f}" + " (chosen)" * (t == dial["t"]), t)]
                for split, (name, _) in figures:
                    value = at[split][name]
                    cells.append(Cell(shown(value, at[split]["intervals"][name]), value, t == dial["t"]))
                rows.append(cells)
            subtitle = "0 is ERM's level, and 1 is balanced. Averages are under the training mix. Validation chose."
            yield ReportTable(f"The dial of {method.name}", subtitle, header, rows, [])
