"""The correlation of a model's scores with the attribute within each class: its value, its bias and its interval."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import ncfdtr, ncfdtrinc, ndtri, stdtrit

from cdplugin.core.rows import Rows
from cdplugin.evaluation.predictions import Predictions

_NO_SPREAD = 1e-24  # a variance that is only rounding
_NEARLY_ONE = 1 - 1e-12
_LARGE_NONCENTRALITY = 1e4  # past this a normal approximation is close, and SciPy's search is slow


class _Tie(NamedTuple):
    """The scores of one class, and one attribute that varies within it."""

    label: str
    rows: np.ndarray
    scores: np.ndarray  # standardised
    values: np.ndarray  # likewise, or the codes of a nominal attribute
    is_nominal: bool  # whether it has more than two named values

    def fitted(self) -> np.ndarray:
        """Each row's score, as far as the attribute explains it."""
        if self.is_nominal:
            return (np.bincount(self.values, self.scores) / np.bincount(self.values))[self.values]
        return np.mean(self.scores * self.values) * self.values


def within_classes(rows: Rows, scores: np.ndarray) -> dict[str, float]:
    """The largest over attributes of the correlation ratio, or of |Pearson| for a continuous one.

    The two agree for two values. It is NaN where the scores or the attributes are constant.
    """
    largest = dict.fromkeys(rows.classes, np.nan)
    for tie in _ties(rows, scores):
        correlation = min(np.sqrt(np.mean(tie.fitted() ** 2)), 1.0)
        largest[tie.label] = float(np.fmax(largest[tie.label], correlation))
    return largest


def _ties(rows: Rows, scores: np.ndarray) -> Iterator[_Tie]:
    y = rows.y.astype(np.min_scalar_type(len(rows.classes)))  # NumPy sorts short integers in linear time
    members = np.split(np.argsort(y, kind="stable"), np.bincount(rows.y).cumsum())
    for label, own in zip(rows.classes, members, strict=False):
        if not len(own) or scores[own].var() <= _NO_SPREAD:
            continue
        standard = _standardised(scores[own])
        for column in rows.attributes:
            values = column.codes[own] if column.numbers is None else column.numbers[own]
            if column.numbers is None and np.count_nonzero(np.bincount(values)) > 2:
                yield _Tie(label, own, standard, np.unique(values, return_inverse=True)[1], is_nominal=True)
            elif values.var() > _NO_SPREAD:
                yield _Tie(label, own, standard, _standardised(values), is_nominal=False)


class _Pearson:
    """For two values or a continuous attribute: Fisher's interval for the signed correlation, folded at 0."""

    def __init__(self, tie: _Tie, unit: np.ndarray) -> None:
        r = float(np.mean(tie.scores * tie.values))
        self.estimate, self.n = min(abs(r), 1.0), len(unit)
        squares = _influence(tie.scores, tie.values, r, unit) ** 2
        self.error = np.sqrt(squares.sum())  # the sandwich estimate, which assumes no distribution
        satterthwaite = 2 * squares.sum() ** 2 / max(((squares - squares.mean()) ** 2).sum(), _NO_SPREAD)
        self.freedom = max(1.0, min(satterthwaite, len(squares) - 1))  # few where a handful of rows make up that error

    def bounds(self, tail: float) -> tuple[float, float]:
        if self.n <= 3:
            return 0.0, 1.0
        r = min(self.estimate, _NEARLY_ONE)
        # The sandwich is too small when a small group happens to be uniform, so normal theory is its floor.
        half = max(-ndtri(tail) / np.sqrt(self.n - 3), -stdtrit(self.freedom, tail) * self.error / (1 - r**2))
        low, high = np.tanh(np.arctanh(r) + np.array([-half, half]))
        return max(low, 0.0), max(high, self.estimate)


class _Ratio:
    """For more values: the correlation ratio less what chance explains (Kelley's epsilon), and the F interval."""

    def __init__(self, tie: _Tie, unit: np.ndarray) -> None:
        n_values, fitted = int(tie.values.max()) + 1, tie.fitted()
        explained, residuals = min(float(np.mean(fitted**2)), _NEARLY_ONE), tie.scores - fitted
        # Rows that share an id and a value tell less than as many independent ones.
        cell = np.unique(unit * n_values + tie.values, return_inverse=True)[1]
        repetition = (np.bincount(cell, residuals) ** 2).sum() / max((residuals**2).sum(), _NO_SPREAD)
        self.n = len(unit) / max(1.0, repetition)
        self.between, self.within = n_values - 1, self.n - n_values  # the degrees of freedom of F
        self.estimate = self.statistic = self.error = 0.0
        if self.within > 0 and explained > _NO_SPREAD:
            self.statistic = explained / self.between / ((1 - explained) / self.within)
            self.estimate = float(np.sqrt(max(0.0, 1 - (1 - explained) * (self.n - 1) / self.within)))
            self.error = np.sqrt((_influence(tie.scores, _standardised(fitted), np.sqrt(explained), unit) ** 2).sum())

    def bounds(self, tail: float) -> tuple[float, float]:
        if self.within <= 1:
            return 0.0, 1.0
        low = min(self._ratio_at(1 - tail, self.statistic), self.estimate)
        # Groups that are more alike than chance would leave them are no proof of exactly 0.
        high = max(self._ratio_at(tail, max(self.statistic, 1.0)), self.estimate)
        # F assumes equal spreads. Where the sandwich finds more error than that implies, the interval grows.
        assumed = (1 - self.estimate**2) * np.sqrt((1 - self.estimate**2 / 2) / self.n)
        growth = max(1.0, self.error / max(assumed, 1e-12))
        low, high = self.estimate + growth * (np.array([low, high]) - self.estimate)
        return max(low, 0.0), min(high, 1.0)

    def _ratio_at(self, probability: float, statistic: float) -> float:
        """The true ratio under which F falls below `statistic` with this probability."""
        explained = statistic * self.between
        if explained > _LARGE_NONCENTRALITY:
            spread = np.sqrt(max(4 * explained - 2 * self.between, 0) + 2 * explained**2 / self.within)
            noncentrality = max(explained - self.between - ndtri(probability) * spread, 0.0)
        elif ncfdtr(self.between, self.within, 0, statistic) <= probability:
            noncentrality = 0.0
        else:
            noncentrality = ncfdtrinc(self.between, self.within, probability, statistic)
        return float(np.sqrt(noncentrality / (noncentrality + self.n)))


class Correlations:
    """How far `corr_within_y` can be trusted. It is biased upwards where an attribute has more than two values."""

    def __init__(self, predictions: Predictions) -> None:
        rows, copies = predictions.rows, predictions.copies
        has_pairs = len(np.unique(rows.id)) < len(rows)
        units = rows.id if copies is None or has_pairs else copies.family[copies.text]
        self._by_class: dict[str, list[_Pearson | _Ratio]] = {name: [] for name in rows.classes}
        self.are_biased = False
        for tie in _ties(rows, predictions.label_probabilities):
            unit = np.unique(units[tie.rows], return_inverse=True)[1]
            self._by_class[tie.label].append(_Ratio(tie, unit) if tie.is_nominal else _Pearson(tie, unit))
            self.are_biased |= tie.is_nominal

    def debiased(self) -> dict[str, float]:
        return {name: max((one.estimate for one in found), default=np.nan) for name, found in self._by_class.items()}

    def intervals(self, tail: float) -> dict[str, list[float]]:
        return {name: _of_largest(found, tail) for name, found in self._by_class.items()}

    def interval_of_largest(self, tail: float) -> list[float]:
        return _of_largest([one for found in self._by_class.values() for one in found], tail)


def _of_largest(found: list[_Pearson | _Ratio], tail: float) -> list[float]:
    """The lower bound fails if any one's does, so they share its tail."""
    low = max((one.bounds(tail / len(found))[0] for one in found), default=np.nan)
    high = max((one.bounds(tail)[1] for one in found), default=np.nan)
    return [float(low), float(high)]


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / values.std()


def _influence(a: np.ndarray, b: np.ndarray, r: float, unit: np.ndarray) -> np.ndarray:
    """How much each unit moves the correlation `r` of two standardised arrays."""
    return np.bincount(unit, a * b - r * (a**2 + b**2) / 2) / len(a)
