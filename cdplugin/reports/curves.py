"""--curve: a test metric against a numeric option of the data, the method or the model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeGuard

import numpy as np

from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.core.grouping import grouped
from cdplugin.pages.tables import latex_text
from cdplugin.reports.boards import METRIC_WORDS, boards_of
from cdplugin.reports.collection import Run
from cdplugin.reports.figures import Figure, Point, palette
from cdplugin.reports.methods import FURTHER_METRICS, METRICS, Method
from cdplugin.reports.plots import worst_words

_WIDE_RANGE = 50  # from this ratio of its ends on, an axis is logarithmic


class Curve(NamedTuple):
    """A figure, with what a paper says beneath it."""

    figure: Figure
    caption: str

    def as_latex(self, file: str) -> str:
        lines = [r"\centering", rf"\includegraphics[width=\linewidth,height=3.6in,keepaspectratio]{{{file}}}"]
        lines = [r"\begin{figure}", *lines, rf"\caption{{{latex_text(self.caption)}}}", r"\end{figure}"]
        return "\n".join(["% Needs the graphicx package.", *lines, ""])


def _setting_named(option: str, runs: Sequence[Run]) -> str:
    """The one setting of that name, such as algorithm_kwargs.tau, that has several numbers among the runs."""
    numbers = grouped(
        (item for run in runs for item in run.settings.items() if _is_number(item[1])), lambda one: one[0]
    )
    varied = [name for name, items in numbers.items() if len(set(items)) > 1 and name != "seed"]
    found = [name for name in varied if option in (name, name.rpartition(".")[2])]
    if len(found) > 1:
        raise UserError(f"--curve {option} may mean {' or '.join(found)}. Give one of those.")
    if not found:
        others = listing([name.rpartition(".")[2] for name in varied]) or "none: give a list in the sweep file"
        raise UserError(
            f"--curve needs an option that has several numbers, and {option} has not. Here those are {others}."
        )
    return found[0]


def curves_of(runs: Sequence[Run], option: str, metric: str) -> Iterator[Curve]:
    """One for each set of boards that differ in nothing else. The boards are its own, so a report's tables stay."""
    setting = _setting_named(option, runs)
    if not setting.startswith(("dataset_kwargs.", "frac")):  # the data's options make boards already
        runs = [replace(run, apart=(*run.apart, setting)) for run in runs]
    boards = [board for board in boards_of(runs) if not board.is_outdated]
    if metric not in (*METRICS, *FURTHER_METRICS):
        raise unknown("--metric", metric, [*METRICS, *FURTHER_METRICS])
    option, n_curves = setting.rpartition(".")[2], 0
    for alike in grouped(boards, lambda board: board.key_without(setting)).values():
        methods = [method for board in alike for method in board.ranked]
        points = [point for method in methods if not np.isnan((point := _point(method, setting, metric)).y)]
        places = sorted({point.x for point in points if point.kind != "level"})
        if len(places) < 2:
            continue
        if len({point[:2] for point in points if point.kind != "level"}) < sum(one.kind != "level" for one in points):
            raise UserError(f"Two boards of {alike[0].title} have one value of {option}. Report on fewer folders.")
        points.sort(key=lambda point: (point.method != "ERM", point.method, point.x))
        words = f"test {METRIC_WORDS.get(metric, metric)}{' before scaling' * (metric == 'ece')}"
        is_plain = metric != "acc_wg" or worst_words(alike[0], "test") == "test worst group"
        label = words if is_plain else worst_words(alike[0], "test")
        scale = "log" if places[0] > 0 and places[-1] >= _WIDE_RANGE * places[0] else "linear"
        title = f"{label[0].upper()}{label[1:]} against {option}: {alike[0].title_without(setting)}"
        figure = Figure(title, option, label, points, palette({point.method for point in points}), scale)  # type: ignore[arg-type]
        n_curves += 1
        yield Curve(figure, _caption(figure, methods))
    if not n_curves:
        raise UserError(f"No runs that differ in {option} alone have the test metric {metric}, so there is no curve.")


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _point(method: Method, setting: str, metric: str) -> Point:
    x, y = method.first.settings.get(setting), method.metrics[metric].with_interval
    if _is_number(x):
        return Point(method.name_without(setting), x, *y)
    return Point(method.name, np.nan, *y, kind="level")


def _caption(figure: Figure, methods: list[Method]) -> str:
    fewest, most = (end(len(method.runs) for method in methods) for end in (min, max))
    seeds = (
        f"Points are means over {most if fewest == most else f'{fewest} to {most}'} seeds, and bars are 95% intervals"
    )
    sentences = [f"{seeds} for the seeds and the test rows."]
    if most == 1:
        sentences = ["Each point is from one seed, and bars are 95% intervals for the test rows."]
    if any(point.kind == "level" for point in figure.points):
        sentences.append(f"A dashed line is a method that has no number for {figure.x_label}.")
    return " ".join([f"{figure.title}.", *sentences, "Validation chose every other setting."])
