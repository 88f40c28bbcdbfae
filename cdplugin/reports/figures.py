"""A figure as its points, and from those its SVG for a page, its PDF for a paper and its CSV."""

import base64
import io
import textwrap
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Literal, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from cdplugin.core.errors import printable
from cdplugin.core.grouping import grouped
from cdplugin.data.writing import csv_text

_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b4fb3", "#8c6d31", "#b2182b", "#1b7f8c"]
_MARKERS = "osD^vPX"  # as many as share no factor with the colours, and they survive a print in grey
_STYLE = {
    "font.size": 9.5,
    "svg.hashsalt": "cdplugin",
    "pdf.fonttype": 42,  # publishers refuse the default's Type 3 fonts
    "text.parse_math": False,  # a user's names stay text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3af",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceff3",
}
_WIDTH, _HEIGHT, _LINE = 4.3, 3.2, 0.17  # in inches; the last is a line of the legend
_SHEER = 0.75  # a line or a point lets what lies under it show through


class Point(NamedTuple):
    """A `level` is a method that has no x, and a `seed` is one of those behind a mean."""

    method: str
    x: float
    y: float
    low: float = np.nan
    high: float = np.nan
    x_low: float = np.nan
    x_high: float = np.nan
    kind: Literal["", "seed", "chosen", "level"] = ""


@dataclass(frozen=True)
class Figure:
    """A line joins each method's points in their order. The first method lies on top."""

    title: str
    x_label: str
    y_label: str
    points: list[Point]
    colors: Mapping[str, str]
    x_scale: Literal["linear", "whole", "log", "counts"] = "linear"
    has_bands: bool = False  # in place of bars
    has_diagonal: bool = False

    def as_csv(self) -> str:
        names = {"x": self.x_label, "y": self.y_label}
        cells = [["" if value != value else value for value in point] for point in self.points]
        used = [i for i in range(len(Point._fields)) if i < 3 or any(row[i] != "" for row in cells)]
        header = [names.get(Point._fields[i], Point._fields[i]) for i in used]
        return csv_text(header, ([row[i] for i in used] for row in cells))

    def drawn(self, has_legend_on_a_page: bool = False) -> tuple[str, bytes]:
        """The SVG in base 64, and the PDF."""
        svg, pdf = io.BytesIO(), io.BytesIO()
        with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # a name may lack a glyph
            canvas = Canvas(figsize=(_WIDTH, _HEIGHT))
            canvas.subplots_adjust(0.15, 0.15, 0.93, 0.97)
            handles = self._draw(canvas.subplots())
            if not has_legend_on_a_page:
                canvas.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
            labels = [textwrap.fill(printable(name), 64) for name in handles]
            below = _LINE * sum(label.count("\n") + 1 for label in labels) + 0.1
            canvas.set_figheight(height := _HEIGHT + below)
            canvas.subplots_adjust(bottom=(0.15 * _HEIGHT + below) / height, top=1 - 0.03 * _HEIGHT / height)
            canvas.legend(handles.values(), labels, loc="lower center", frameon=False, fontsize=8)
            if has_legend_on_a_page:
                canvas.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
            canvas.savefig(pdf, format="pdf", metadata={"CreationDate": None, "Creator": None, "Producer": None})
        return base64.b64encode(svg.getvalue()).decode(), pdf.getvalue()

    def _draw(self, axes: Axes) -> dict[str, Any]:
        """Returns what stands for each method in a legend."""
        names, handles = dict.fromkeys(point.method for point in self.points), {}
        by_method = {name: [point for point in self.points if point.method == name] for name in names}
        for (name, points), marker in reversed(list(zip(by_method.items(), cycle(_MARKERS)))):
            color, kinds = self.colors[name], grouped(points, lambda point: point.kind)
            for level in kinds.get("level", ()):
                handles[name] = axes.axhline(level.y, color=color, linestyle="--", linewidth=1.2)
                axes.axhspan(level.low, level.high, color=color, alpha=0.07, lw=0)
            for seed in kinds.get("seed", ()):
                axes.scatter(seed.x, seed.y, 14, color, alpha=0.4, linewidths=0)
            for chosen in kinds.get("chosen", ()):
                axes.scatter(chosen.x, chosen.y, 130, "none", edgecolors=color, linewidths=2)
            if on_line := [point[1:-1] for point in points if point.kind in ("", "chosen")]:
                x, y, low, high, x_low, x_high = np.array(on_line, float).T
                size = 8 if "seed" in kinds else 4 * (len(x) < 25)
                (handles[name],) = axes.plot(x, y, color=color, marker=marker, markersize=size, alpha=_SHEER)
                if self.has_bands:
                    axes.fill_between(x, low, high, color=color, alpha=0.12, lw=0)
                else:
                    axes.vlines(x, low, high, color, alpha=0.3)
                    axes.hlines(y, x_low, x_high, color, alpha=0.3)
        self._set_axes(axes)
        return {name: handles[name] for name in by_method if name in handles}

    def _set_axes(self, axes: Axes) -> None:
        axes.set(xlabel=printable(self.x_label), ylabel=self.y_label)
        if self.x_scale == "counts":  # logarithmic, yet it starts from none
            axes.set_xscale("symlog", linthresh=10)
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.set_xlim(left=-2)
        elif self.x_scale == "log":
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        else:
            axes.locator_params(axis="x", integer=self.x_scale == "whole", min_n_ticks=1, nbins=6)
        if self.has_diagonal:
            axes.axline((1, 1), slope=1, linestyle=":", color="#9aa3af", linewidth=1)
            axes.set(xlim=(min(0.5, axes.get_xlim()[0]), 1.01), ylim=(min(0.4, axes.get_ylim()[0]), 1.02))


def palette(names: set[str]) -> dict[str, str]:
    return {"ERM": "#59616e", **dict(zip(sorted(names - {"ERM"}), cycle(_COLORS)))}
