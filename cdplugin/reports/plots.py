"""A board's three plots, as one SVG."""

import io
from collections.abc import Mapping
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from cdplugin.evaluation.calibration import N_BINS
from cdplugin.reports.selection import Method
from cdplugin.reports.standings import Standing

_STYLE = {
    "font.size": 9.5,
    "font.family": "sans-serif",
    "svg.hashsalt": "cdplugin",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3af",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 10.5,
    "grid.color": "#eceff3",
}
_LEAST_IN_BIN = 10


def board_plots(standings: list[Standing], colors: Mapping[str, str]) -> bytes:
    """The page's table is the legend, so no user's text enters the figure."""
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(12.5, 3.5))
        trade_off, curves, reliability = figure.subplots(1, 3)
        figure.subplots_adjust(0.05, 0.14, 0.99, 0.9, wspace=0.24)
        reliability.axline((1, 1), slope=1, linestyle="--", color="#9aa3af", linewidth=1)
        for standing in standings:
            color = colors[standing.method.name]
            average, worst = standing.metrics["acc_avg"], standing.metrics["acc_wg"]
            tests = [pick.split("test") for pick in standing.method.picks.values()]
            seeds = np.array([[test["acc_avg"], test["acc_wg"]] for test in tests], float).T
            trade_off.scatter(*seeds, 14, color, alpha=0.4, linewidths=0)
            trade_off.scatter(average.mean, worst.mean, 80, color, edgecolors="white", zorder=3)
            _curve(curves, standing.method, color)
            reliability.plot(*_reliability(standing.method), "-o", color=color, markersize=3, linewidth=1.3)
        trade_off.set(
            title="Worst group against average", xlabel="test average accuracy", ylabel=_worst(standings, "test")
        )
        curves.set(title="Learning curves", xlabel="epoch", ylabel=_worst(standings, "val"))
        curves.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        reliability.set(title="Reliability of the saved models", xlabel="confidence", ylabel="test accuracy")
        reliability.set(xlim=(min(0.5, reliability.get_xlim()[0]), 1), ylim=(min(0.4, reliability.get_ylim()[0]), 1.01))
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def _worst(standings: list[Standing], split: str) -> str:
    are_inferred = [standing.method.first.split(split).get("n_inferred") for standing in standings]
    title = f"{'validation' if split == 'val' else split} worst-group accuracy"
    if not any(are_inferred):
        return title
    return f"{title} ({'inferred' if all(are_inferred) else 'some inferred'})"


def _curve(axes: Any, method: Method, color: str) -> None:
    histories = [pick.results["history"] for pick in method.picks.values()]
    by_epoch = list(zip(*histories, strict=False))
    scores = np.array([[entry["splits"]["val"]["acc_wg"] for entry in entries] for entries in by_epoch], float)
    epochs = [entries[0]["epoch"] for entries in by_epoch]
    axes.plot(
        epochs, scores.mean(axis=1), color=color, linewidth=1.6, marker="o" if len(epochs) < 12 else None, markersize=3
    )
    axes.fill_between(epochs, scores.min(axis=1), scores.max(axis=1), color=color, alpha=0.12, linewidth=0)


def _reliability(method: Method) -> tuple[np.ndarray, np.ndarray]:
    """Bins pooled over seeds."""
    saved = [pick.results["splits"]["test"]["reliability"] for pick in method.picks.values()]
    confidence, accuracy, count = (
        np.concatenate([s[key] for s in saved]) for key in ("confidence", "accuracy", "count")
    )
    bins = np.minimum((confidence * N_BINS).astype(int), N_BINS - 1)
    sizes = np.bincount(bins, count)
    used = sizes >= min(_LEAST_IN_BIN, sizes.max())
    confidence, accuracy = (np.bincount(bins, count * values)[used] / sizes[used] for values in (confidence, accuracy))
    return confidence, accuracy
