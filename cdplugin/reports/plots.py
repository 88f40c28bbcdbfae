"""The figures that a board has by itself."""

from collections.abc import Iterator, Mapping

import numpy as np

from cdplugin.evaluation.metrics import N_BINS
from cdplugin.evaluation.summary import single_value
from cdplugin.reports.boards import Board
from cdplugin.reports.figures import Figure, Point
from cdplugin.reports.methods import Method

DIALLED_SPLITS = {"val": "validation", "test": "test"}
_LEAST_IN_BIN = 10


def figures_of(board: Board, colors: Mapping[str, str]) -> Iterator[Figure]:
    """Those that have something to show."""
    methods, worst = board.ranked, worst_words(board, "test")
    if len({(method.family, method.n_labels) for method in methods}) > len({method.family for method in methods}):
        rising = sorted(methods, key=lambda method: method.n_labels)
        points = [Point(one.family, one.n_labels, *one.metrics["acc_wg"].with_interval) for one in rising]
        own = {method.family: colors[method.name] for method in rising}
        yield Figure("Worst group against attribute labels", "attribute labels used", worst, points, own, "counts")
    if not board.is_by_domain:
        average = board.picked.average_name
        label = f"test average accuracy{'' if average == 'acc_avg' else ' under the training mix'}"
        points = [point for method in methods for point in _trade_off(method, average)]
        yield Figure("Worst group against average", label, worst, points, colors)
    if any(len(run.record.history) > 1 for run in board.runs):
        metric, label = (
            ("acc_avg", "validation accuracy") if board.is_by_domain else ("acc_wg", worst_words(board, "val"))
        )
        points = [point for method in methods for point in _learning(method, metric)]
        unit = "step" if board.record.harness else "epoch"
        yield Figure("Learning curves", unit, label, points, colors, "whole", has_bands=True)
    if all("reliability" in run.record.splits["test"] for run in board.runs):
        points, title = (
            [point for one in methods for point in _reliability(one)],
            "Reliability before temperature scaling",
        )
        yield Figure(title, "confidence", "test accuracy", points, colors, has_diagonal=True)
    for split, title in DIALLED_SPLITS.items():
        if points := [point for method in methods for point in _dial(method, split)]:
            label = f"{title} average under the training mix"
            yield Figure(f"The dial on {title}", label, worst_words(board, split), points, colors)


def worst_words(board: Board, split: str) -> str:
    title = f"{DIALLED_SPLITS[split]} worst"
    if board.is_by_domain:
        return f"accuracy in the {board.headline.lower()}"
    if board.record.has_classes_alone:
        return f"{title} class"
    are_inferred = [method.first.split(split).get("n_inferred") for method in board.methods]
    return f"{title} group ({'' if all(are_inferred) else 'some '}inferred)" if any(are_inferred) else f"{title} group"


def _trade_off(method: Method, average: str) -> Iterator[Point]:
    yield Point(method.name, method.average.mean, method.metrics["acc_wg"].mean)
    for test in method.split("test").values():
        yield Point(method.name, single_value(test, average), single_value(test, "acc_wg"), kind="seed")


def _learning(method: Method, metric: str) -> Iterator[Point]:
    """The band runs from the lowest seed to the highest."""
    for seeds in zip(*(run.record.history for run in method.runs.values()), strict=False):
        scores = np.array([single_value(seed["splits"]["val"], metric) for seed in seeds])
        yield Point(method.name, seeds[0]["epoch"], scores.mean(), scores.min(), scores.max())


def _reliability(method: Method) -> Iterator[Point]:
    """The seeds' bins are pooled."""
    saved = [run.record.splits["test"]["reliability"] for run in method.runs.values()]
    confidence, accuracy, count = (np.hstack([one[k] for one in saved]) for k in ("confidence", "accuracy", "count"))
    bins = np.minimum((confidence * N_BINS).astype(int), N_BINS - 1)
    sizes = np.bincount(bins, count)
    used = sizes >= min(_LEAST_IN_BIN, sizes.max())
    x, y = (np.bincount(bins, count * values)[used] / sizes[used] for values in (confidence, accuracy))
    return (Point(method.name, *place) for place in zip(x.tolist(), y.tolist(), strict=True))


def _dial(method: Method, split: str) -> Iterator[Point]:
    """Of its best seed. Every setting has its two intervals."""
    if dial := method.best.record.dial:
        for one in dial["curves"].get(split, ()):
            numbers = [one["acc_avg"], one["acc_wg"], *one["intervals"]["acc_wg"], *one["intervals"]["acc_avg"]]
            point = Point(method.name, *np.array(numbers, float).tolist())
            yield point._replace(kind="chosen") if one["t"] == dial["t"] else point
