"""Accuracy without labels, from a model of the groups, and the test of the assumption that it rests on."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from cdplugin.causal.group_model import Calibration, estimated_mix, log_posterior
from cdplugin.evaluation.intervals import TAIL

FEWEST_ROWS = 50
_FEWEST_OF_A_GROUP = 10  # rows that it is expected to have, to count for the worst group
_N_CALIBRATIONS, _DRAWS_OF_EACH = 80, 4
# Between two distribution functions. The gap that is harmless, and the chance that sampling alone passes for more.
_TOLERATED_GAP, _FALSE_ALARMS = 0.05, 0.002


class Figures(NamedTuple):
    """Expected of some rows. The last two are flat, with an entry for each group."""

    acc_avg: float
    acc_wg: float
    acc_by_group: np.ndarray  # NaN for one that is expected to have too few rows
    mix: np.ndarray


def expected_figures(flat_logits: np.ndarray, pred: np.ndarray) -> Figures:
    """Of the predictions `pred`, under the likeliest mix of their rows."""
    mix = estimated_mix(flat_logits)
    posterior = np.exp(log_posterior(flat_logits, mix))
    sizes, right = posterior.sum(axis=0).ravel(), (posterior * _is_right(pred, mix.shape)).sum(axis=0).ravel()
    by_group = np.where(sizes >= min(_FEWEST_OF_A_GROUP, sizes.max()), right / sizes.clip(1e-300), np.nan)
    return Figures(float(right.sum() / len(pred)), float(np.nanmin(by_group)), by_group, mix.ravel())


def intervals_around(
    figures: Figures, heads: np.ndarray, pred: np.ndarray, copies: np.ndarray, draws: list[Calibration]
) -> dict[str, Any]:
    """For what labels would show on these very rows. Each draw has its own calibration, mix, and group of each row."""
    rng, found = np.random.default_rng(0), []
    for calibration in draws * _DRAWS_OF_EACH:
        flat_logits = calibration.flat_logits(heads)
        mix = estimated_mix(flat_logits, rng.exponential(size=len(pred))[copies])
        posterior = np.exp(log_posterior(flat_logits, mix)).reshape(len(pred), -1)
        group = (posterior.cumsum(axis=1)[:, :-1] < rng.random((len(pred), 1))[copies]).sum(axis=1)
        is_right, sizes = group // mix.shape[1] == pred, np.bincount(group, minlength=mix.size)
        by_group = np.where(sizes, np.bincount(group, is_right, mix.size) / sizes.clip(1), 1)
        found.append([is_right.mean(), by_group[~np.isnan(figures.acc_by_group)].min(), *sizes / len(pred)])
    # The draws of one calibration are not independent, so their quantiles would lie too close together.
    centres = np.mean(found, axis=0), np.r_[figures.acc_avg, figures.acc_wg, figures.mix]
    reach = stdtrit(len(draws) - 1, 1 - TAIL) * np.std(found, axis=0)
    ends = np.column_stack([np.minimum(*centres) - reach, np.maximum(*centres) + reach])
    average, worst, *mix_bounds = ends.clip(0, 1).tolist()
    return {"acc_avg": average, "acc_wg": worst, "mix": mix_bounds}


def calibration_draws(heads: np.ndarray, group: np.ndarray, shape: tuple[int, ...]) -> list[Calibration]:
    """Those that other validation rows might have given."""
    rng = np.random.default_rng(0)
    return [Calibration.fit(heads, group, shape, rng) for _ in range(_N_CALIBRATIONS)]


def unlikeness(
    readings: np.ndarray, copies: np.ndarray, known: np.ndarray, group: np.ndarray, mix: np.ndarray
) -> float:
    """Above 1 where some column of `readings` is not spread as it is in the `known` rows, weighted to `mix`.

    It is the widest of the Kolmogorov-Smirnov gaps, over what sampling and a harmless drift could make of one.
    """
    weight = mix.ravel()[group] / np.bincount(group)[group]
    uncovered, weight = 1 - weight.sum(), weight / weight.sum()  # a group without known rows may be like anything
    widest = 0.0
    for new, old in zip(np.sort(readings.T), known.T, strict=True):
        # Equal inputs give readings that differ by rounding, and many rows may share one.
        order, slack = np.argsort(old), 1e-2 * old.std() + 1e-9
        old, shares = old[order], np.r_[0, weight[order].cumsum()]
        more_old = shares[1:] - np.searchsorted(new, old + slack, "right") / len(new)
        more_new = np.arange(1, len(new) + 1) / len(new) - shares[np.searchsorted(old, new + slack, "right")]
        widest = max(widest, more_old.max(), more_new.max())
    # Copies are worth less than other rows, but a file of a few rows over and over is no sample of the groups.
    variance = min(np.square(np.bincount(copies) / len(copies)).sum(), 1 / FEWEST_ROWS) + weight @ weight
    chance = np.sqrt(np.log(2 * known.shape[1] / _FALSE_ALARMS) / 2 * variance)
    return float(widest / (chance + _TOLERATED_GAP + uncovered))


def copies_among(readings: np.ndarray, known: np.ndarray) -> np.ndarray:
    """A number for each row, which its copies share. Where `known` rows often coincide, equal ones are no copies."""

    def numbered(rows: np.ndarray) -> np.ndarray:
        return np.unique(rows.round(3), axis=0, return_inverse=True)[1].ravel()

    return numbered(readings) if numbered(known).max() >= 0.9 * len(known) else np.arange(len(readings))


def _is_right(pred: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return (pred[:, None] == np.arange(shape[0]))[:, :, None]
