"""A board's plots, each as an SVG of its own. No user's text enters a figure: the page has the legend."""

import io
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from cdplugin.core.grouping import grouped
from cdplugin.evaluation.metrics import N_BINS
from cdplugin.reports.boards import Board, Method
from cdplugin.reports.overlaps import Series, overlapping
from cdplugin.reports.standings import Standing

Colors = Mapping[str, str]  # by a method's name
_STYLE = {
    "font.size": 9.5,
    "font.family": "sans-serif",
    "svg.hashsalt": "cdplugin",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3af",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceff3",
}
_LEAST_IN_BIN, _MOST_WIDTHS = 10, 4


class Plot(NamedTuple):
    """`overlaps` holds the sets of methods that lie on one another in it."""

    title: str
    svg: bytes
    overlaps: list[list[str]]


def board_plots(board: Board, standings: list[Standing], colors: Colors) -> list[Plot]:
    """Only those that have something to show."""
    drawings: dict[str, Callable[[Any, Board, list[Standing], Colors], list[list[str]]]] = {}
    families = grouped(standings, lambda standing: standing.method.family).values()
    if any(len({_n_labels(standing) for standing in family}) > 1 for family in families):
        drawings["Worst group against attribute labels"] = _by_labels
    if not board.is_by_domain:
        drawings["Worst group against average"] = _trade_off
    if any(len(standing.method.first.results["history"]) > 1 for standing in standings):
        drawings["Learning curves"] = _curves
    if "reliability" in board.first.results["splits"]["test"]:
        drawings["Reliability before temperature scaling"] = _reliability
    plots = []
    with mpl.rc_context(_STYLE):
        for title, draw in drawings.items():
            figure, buffer = Figure(figsize=(4.3, 3.2)), io.BytesIO()
            figure.subplots_adjust(0.15, 0.15, 0.93, 0.97)
            overlaps = draw(figure.subplots(), board, standings, colors)
            figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
            plots.append(Plot(title, buffer.getvalue(), overlaps))
    return plots


def _n_labels(standing: Standing) -> int:
    return sum(standing.labels.values())


def _by_labels(axes: Any, board: Board, standings: list[Standing], colors: Colors) -> list[list[str]]:
    """A line joins the budgets of one method. The axis is logarithmic, and starts from none."""

    def place(standing: Standing) -> float:
        return float(np.log10(1 + _n_labels(standing) / 10))

    lines, line_colors = [], {}
    for name, family in grouped(standings, lambda standing: standing.method.family).items():
        family.sort(key=_n_labels)
        if len(family) > 1:
            worst = np.array([standing.metrics["acc_wg"].mean for standing in family])
            lines.append(Series(name, np.array([place(standing) for standing in family]), worst))
            line_colors[name] = colors[family[-1].method.name]
    for standing in standings:
        estimate = standing.metrics["acc_wg"]
        axes.vlines(place(standing), estimate.low, estimate.high, colors[standing.method.name], alpha=0.45)
    points = [_point(s.method.name, place(s), s.metrics["acc_wg"].mean) for s in standings]
    overlaps = _draw_lines(axes, lines, line_colors) + _draw_points(axes, points, colors)
    ticks = [0, *(10**power for power in range(1, len(str(max(map(_n_labels, standings)))) + 1))]
    axes.set_xticks(np.log10(1 + np.array(ticks) / 10), [f"{tick:,}" for tick in ticks])
    axes.set(xlabel="attribute labels used", ylabel=_worst(standings, "test"))
    return overlaps


def _trade_off(axes: Any, board: Board, standings: list[Standing], colors: Colors) -> list[list[str]]:
    for standing in standings:
        tests = [pick.split("test") for pick in standing.method.picks.values()]
        seeds = np.array([[test.get(standing.average_name), test["acc_wg"]] for test in tests], float).T
        axes.scatter(*seeds, 14, colors[standing.method.name], alpha=0.4, linewidths=0)
    mix = "" if standings[0].average_name == "acc_avg" else " under the training mix"
    axes.set(xlabel=f"test average accuracy{mix}", ylabel=_worst(standings, "test"))
    axes.locator_params(axis="x", nbins=6)
    points = [_point(s.method.name, s.average.mean, s.metrics["acc_wg"].mean) for s in standings]
    return _draw_points(axes, points, colors)


def _curves(axes: Any, board: Board, standings: list[Standing], colors: Colors) -> list[list[str]]:
    metric, lines = "acc_avg" if board.is_by_domain else "acc_wg", []
    for method in (standing.method for standing in standings):
        by_epoch = list(zip(*(pick.results["history"] for pick in method.picks.values()), strict=False))
        scores = np.array([[entry["splits"]["val"][metric] for entry in entries] for entries in by_epoch], float)
        epochs = np.array([entries[0]["epoch"] for entries in by_epoch])
        lines.append(Series(method.name, epochs, scores.mean(axis=1)))
        axes.fill_between(epochs, scores.min(axis=1), scores.max(axis=1), color=colors[method.name], alpha=0.12, lw=0)
    axes.set(
        xlabel="step" if board.first.harness else "epoch",
        ylabel="validation accuracy" if board.is_by_domain else _worst(standings, "val"),
    )
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1, nbins=6)
    return _draw_lines(axes, lines, colors)


def _reliability(axes: Any, board: Board, standings: list[Standing], colors: Colors) -> list[list[str]]:
    axes.axline((1, 1), slope=1, linestyle=":", color="#9aa3af", linewidth=1)
    overlaps = _draw_lines(axes, [_pooled_bins(standing.method) for standing in standings], colors)
    axes.set(xlabel="confidence", ylabel="test accuracy")
    axes.set(xlim=(min(0.5, axes.get_xlim()[0]), 1.01), ylim=(min(0.4, axes.get_ylim()[0]), 1.02))
    return overlaps


def _pooled_bins(method: Method) -> Series:
    saved = [pick.results["splits"]["test"]["reliability"] for pick in method.picks.values()]
    confidence, accuracy, count = (
        np.concatenate([s[key] for s in saved]) for key in ("confidence", "accuracy", "count")
    )
    bins = np.minimum((confidence * N_BINS).astype(int), N_BINS - 1)
    sizes = np.bincount(bins, count)
    used = sizes >= min(_LEAST_IN_BIN, sizes.max())
    confidence, accuracy = (np.bincount(bins, count * values)[used] / sizes[used] for values in (confidence, accuracy))
    return Series(method.name, confidence, accuracy)


def _point(name: str, x: float, y: float) -> Series:
    return Series(name, np.array([x]), np.array([y]))


def _draw_points(axes: Any, points: list[Series], colors: Colors) -> list[list[str]]:
    """A point under another is drawn larger, so that it shows as a ring."""
    overlaps = overlapping(points)
    n_above = _n_above(overlaps)
    for name, x, y in points:
        axes.scatter(x, y, (9 + 5 * n_above.get(name, 0)) ** 2, colors[name], edgecolors="white", zorder=3)
    return overlaps


def _draw_lines(axes: Any, lines: list[Series], colors: Colors) -> list[list[str]]:
    """A line under another is drawn wider, and one that lies on another is dashed."""
    overlaps = overlapping(lines)
    n_above, on_another = _n_above(overlaps), {name for names in overlaps for name in names[1:]}
    for name, x, y in lines:
        wider = 1.6 * n_above.get(name, 0)
        style = {"linestyle": "--" if name in on_another else "-", "marker": "o" if len(x) < 12 else None}
        axes.plot(x, y, color=colors[name], linewidth=1.5 + wider, markersize=3.5 + 2 * wider, **style)
    return overlaps


def _n_above(overlaps: list[list[str]]) -> dict[str, int]:
    return {name: min(len(names) - 1 - place, _MOST_WIDTHS) for names in overlaps for place, name in enumerate(names)}


def _worst(standings: list[Standing], split: str) -> str:
    are_inferred = [standing.method.first.split(split).get("n_inferred") for standing in standings]
    title = f"{'validation' if split == 'val' else split} worst group"
    if standings[0].method.first.has_classes_alone:
        return title.replace("group", "class")
    if not any(are_inferred):
        return title
    return f"{title} ({'inferred' if all(are_inferred) else 'some inferred'})"
