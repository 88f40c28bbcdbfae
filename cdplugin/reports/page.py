"""The page of a report, with its plots. No user's text enters a plot: the page has the legend."""

import base64
import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, cast

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cdplugin.core.errors import UserError
from cdplugin.core.grouping import grouped
from cdplugin.data.images import load_image
from cdplugin.data.kinds import IMAGE
from cdplugin.data.stored import FLIPPED_PAIRS, MISTAKES, PREDICTIONS, read_versioned_json
from cdplugin.evaluation.metrics import N_BINS
from cdplugin.evaluation.readable import shown
from cdplugin.evaluation.summary import single_value
from cdplugin.pages.html import highlighted, rendered
from cdplugin.pages.tables import Cell, ReportTable
from cdplugin.reports.boards import Board
from cdplugin.reports.methods import Method

Colors = Mapping[Method, str]
_MOST_PLOTTED_BOARDS, _MOST_GROUPS, _PAIRS_SHOWN, _LEAST_IN_BIN = 20, 8, 3, 10
_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b4fb3", "#8c6d31", "#b2182b", "#1b7f8c"]
_STYLE = {
    "font.size": 9.5,
    "svg.hashsalt": "cdplugin",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3af",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceff3",
    "lines.markersize": 3.5,
}
_DIALLED_SPLITS = {"val": "validation", "test": "test"}
_SHEER = 0.75  # a line or a point lets what lies under it show through


def page(boards: Mapping[Board, ReportTable], out: Path, **values: object) -> str:
    """`values` are the template's: title, intro, the `others` among the tables, and definitions."""
    names = sorted({method.name for board in boards for method in board.methods} - {"ERM"})
    palette = {"ERM": "#59616e", **{name: _COLORS[i % len(_COLORS)] for i, name in enumerate(names)}}
    sections = []
    for number, (board, table) in enumerate(boards.items()):
        colors = {method: palette[method.name] for method in board.ranked}
        pick_first = dict.fromkeys([board.picked, *board.ranked])
        sections.append(
            {
                "board": board,
                "table": table,
                "colors": colors,
                "plots": _plots(board, colors) if number < _MOST_PLOTTED_BOARDS else None,
                "groups": None if board.is_by_domain else _group_table(board),
                "dials": list(_dial_tables(board)),
                "mistakes": _mistakes(board),
                "flips": {method.name: pairs for method in pick_first if (pairs := _flipped_pairs(method))},
            }
        )
    return rendered(Path(__file__).with_name("page.html"), sections=sections, out=out, **values)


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
    if run.record.harness or not run.is_at_its_saved_epoch:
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


def _plots(board: Board, colors: Colors) -> dict[str, str]:
    """Those that have something to show, by title, as SVG in base 64."""
    drawings: dict[str, Callable[[Axes, Board, Colors], None]] = {}
    if len({(method.family, method.n_labels) for method in colors}) > len({method.family for method in colors}):
        drawings["Worst group against attribute labels"] = _by_labels
    if not board.is_by_domain:
        drawings["Worst group against average"] = _trade_off
    if any(len(run.record.history) > 1 for run in board.runs):
        drawings["Learning curves"] = _curves
    if all("reliability" in run.record.splits["test"] for run in board.runs):
        drawings["Reliability before temperature scaling"] = _reliability
    if any(method.best.record.dial for method in colors):
        drawings |= {f"The dial on {title}": partial(_dial, split) for split, title in _DIALLED_SPLITS.items()}
    plots = {}
    with mpl.rc_context(_STYLE):
        for title, draw in drawings.items():
            figure, buffer = Figure(figsize=(4.3, 3.2)), io.BytesIO()
            figure.subplots_adjust(0.15, 0.15, 0.93, 0.97)
            draw(figure.subplots(), board, dict(reversed([*colors.items()])))  # the first row lies on top
            figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
            plots[title] = base64.b64encode(buffer.getvalue()).decode()
    return plots


def _by_labels(axes: Axes, board: Board, colors: Colors) -> None:
    """A line joins the budgets of one method."""
    for family in grouped(sorted(colors, key=lambda method: method.n_labels), lambda method: method.family).values():
        n_labels, own = [method.n_labels for method in family], [colors[method] for method in family]
        mean, _, low, high = np.transpose([method.metrics["acc_wg"] for method in family])
        axes.plot(n_labels, mean, color=own[-1], alpha=_SHEER)
        axes.vlines(n_labels, low, high, own, alpha=0.45)
        axes.scatter(n_labels, mean, 70, own, alpha=_SHEER)
    axes.set_xscale("symlog", linthresh=10)  # logarithmic, yet it starts from none
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlim=(-2, None), xlabel="attribute labels used", ylabel=_worst(board, "test"))


def _trade_off(axes: Axes, board: Board, colors: Colors) -> None:
    average = board.picked.average_name
    for method, color in colors.items():
        x, y = ([single_value(test, name) for test in method.split("test").values()] for name in (average, "acc_wg"))
        axes.scatter(x, y, 14, color, alpha=0.4, linewidths=0)
        axes.scatter(method.average.mean, method.metrics["acc_wg"].mean, 70, color, alpha=_SHEER)
    mix = "" if average == "acc_avg" else " under the training mix"
    axes.set(xlabel=f"test average accuracy{mix}", ylabel=_worst(board, "test"))
    axes.locator_params(axis="x", nbins=6)


def _dial(split: str, axes: Axes, board: Board, colors: Colors) -> None:
    """Of each method's best seed. Every setting has its two intervals, and the chosen one is ringed."""
    for method, color in colors.items():
        if (dial := method.best.record.dial) and (curve := dial["curves"].get(split)):
            x, y = np.array([(point["acc_avg"], point["acc_wg"]) for point in curve], float).T
            across, up = (np.array([p["intervals"][name] for p in curve], float).T for name in ("acc_avg", "acc_wg"))
            axes.hlines(y, across[0], across[1], color, alpha=0.15)
            axes.vlines(x, up[0], up[1], color, alpha=0.15)
            axes.plot(x, y, color=color, marker="o", alpha=_SHEER)
            chosen = [point["t"] for point in curve].index(dial["t"])
            axes.scatter(x[chosen], y[chosen], 130, "none", edgecolors=color, linewidths=2)
    axes.set(xlabel=f"{_DIALLED_SPLITS[split]} average under the training mix", ylabel=_worst(board, split))
    axes.locator_params(axis="x", nbins=6)


def _dial_tables(board: Board) -> Iterator[ReportTable]:
    """The numbers behind those curves."""
    for method in board.ranked:
        if dial := method.best.record.dial:
            figures = list(product(dial["curves"], {"acc_avg": "average", "acc_wg": "worst group"}.items()))
            header = ["Setting", *(f"{_DIALLED_SPLITS[split].capitalize()} {title}" for split, (_, title) in figures)]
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


def _curves(axes: Axes, board: Board, colors: Colors) -> None:
    metric = "acc_avg" if board.is_by_domain else "acc_wg"
    for method, color in colors.items():
        by_epoch = list(zip(*(run.record.history for run in method.runs.values()), strict=False))
        scores = np.array([[single_value(seed["splits"]["val"], metric) for seed in seeds] for seeds in by_epoch])
        epochs = [seeds[0]["epoch"] for seeds in by_epoch]
        axes.plot(epochs, scores.mean(axis=1), color=color, marker="o" if len(epochs) < 12 else None, alpha=_SHEER)
        axes.fill_between(epochs, scores.min(axis=1), scores.max(axis=1), color=color, alpha=0.12, lw=0)
    axes.set_xlabel("step" if board.record.harness else "epoch")
    axes.set_ylabel("validation accuracy" if board.is_by_domain else _worst(board, "val"))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=6)


def _reliability(axes: Axes, board: Board, colors: Colors) -> None:
    """The seeds' bins are pooled."""
    axes.axline((1, 1), slope=1, linestyle=":", color="#9aa3af", linewidth=1)
    for method, color in colors.items():
        saved = [run.record.splits["test"]["reliability"] for run in method.runs.values()]
        confidence, accuracy, count = (
            np.hstack([one[k] for one in saved]) for k in ("confidence", "accuracy", "count")
        )
        bins = np.minimum((confidence * N_BINS).astype(int), N_BINS - 1)
        sizes = np.bincount(bins, count)
        used = sizes >= min(_LEAST_IN_BIN, sizes.max())
        x, y = (np.bincount(bins, count * values)[used] / sizes[used] for values in (confidence, accuracy))
        axes.plot(x, y, color=color, marker="o", alpha=_SHEER)
    axes.set(xlabel="confidence", ylabel="test accuracy")
    axes.set(xlim=(min(0.5, axes.get_xlim()[0]), 1.01), ylim=(min(0.4, axes.get_ylim()[0]), 1.02))


def _worst(board: Board, split: str) -> str:
    title = f"{'validation' if split == 'val' else split} worst"
    if board.record.has_classes_alone:
        return f"{title} class"
    are_inferred = [method.first.split(split).get("n_inferred") for method in board.methods]
    return f"{title} group ({'' if all(are_inferred) else 'some '}inferred)" if any(are_inferred) else f"{title} group"
