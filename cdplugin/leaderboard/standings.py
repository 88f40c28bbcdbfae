"""A board as numbers: means, spreads and intervals over seeds, and paired differences from ERM."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from cdplugin.evaluation.summary import single_value
from cdplugin.leaderboard.selection import Board, Method, Pick

METRICS = {"acc_avg": "test", "acc_wg": "test", "corr_within_y": "test", "flip_rate": "test_flipped", "ece": "test"}


class Estimate(NamedTuple):
    mean: float = np.nan
    spread: float = np.nan  # the standard deviation over seeds
    low: float = np.nan
    high: float = np.nan

    @classmethod
    def over_seeds(cls, values: Sequence[float]) -> "Estimate":
        """With Student's 95% interval for the mean. NaN in any seed makes it NaN, never a mean of the rest."""
        if len(values) < 2:
            return cls(*values)
        mean, spread = float(np.mean(values)), float(np.std(values, ddof=1))
        half = float(stdtrit(len(values) - 1, 0.975)) * spread / len(values) ** 0.5
        return cls(mean, spread, mean - half, mean + half)

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


class Standing(NamedTuple):
    method: Method
    metrics: dict[str, Estimate]
    gain: Estimate  # in worst-group accuracy over ERM, seed by seed
    seconds: float
    needs: str


def standings(board: Board) -> list[Standing]:
    by_name = {method.name: method for method in board.methods}
    rows = []
    for method in board.methods:
        picks = list(method.picks.values())
        same_host = "ERM (in WILDS)" if "in WILDS" in method.name else "ERM"
        erm = by_name.get(same_host) or by_name.get("ERM") or by_name.get("ERM (in WILDS)")
        shared = [] if erm is None or erm is method else sorted(method.picks.keys() & erm.picks.keys())
        gains = [_value(method.picks[seed], "acc_wg") - _value(erm.picks[seed], "acc_wg") for seed in shared if erm]
        rows.append(
            Standing(
                method,
                {name: _estimate(picks, name) for name in METRICS},
                Estimate.over_seeds(gains),
                float(np.mean([pick.results["train_seconds"] for pick in picks])),
                ", ".join(picks[0].results["needs"]),
            )
        )
    return sorted(rows, key=lambda row: -np.nan_to_num(row.metrics["acc_wg"].mean, nan=-1))


def _value(pick: Pick, name: str) -> float:
    return single_value(pick.split(METRICS[name]), name)


def _estimate(picks: list[Pick], name: str) -> Estimate:
    estimate = Estimate.over_seeds([_value(pick, name) for pick in picks])
    if len(picks) > 1:
        return estimate._replace(low=float(np.clip(estimate.low, 0, 1)), high=float(np.clip(estimate.high, 0, 1)))
    interval = picks[0].split(METRICS[name]).get("intervals", {}).get(name)  # one seed: over test rows instead
    if not isinstance(interval, list) or None in interval:
        return estimate
    return estimate._replace(low=interval[0], high=interval[1])
