"""A board as numbers: means, spreads, intervals and differences from ERM, in the order of the validation scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from cdplugin.core.options import METRIC_OF_RULE
from cdplugin.evaluation.summary import OFFICIAL_FIGURES, intervals_of, single_value
from cdplugin.reports.boards import DOMAINS, Board, Budget, Method, Pick, budget_of
from cdplugin.reports.selection import mean_score
from cdplugin.runs.label_use import in_words, labels_used, reads_attribute

METRICS = {"acc_avg": "test", "acc_wg": "test", "corr_within_y": "test", "flip_rate": "test_flipped", "ece": "test"}
# Those that only some datasets have.
FURTHER_METRICS = dict.fromkeys(("corr_within_y_debiased", *OFFICIAL_FIGURES, "wilds_acc_wg", "ece_scaled"), "test")
_SPLIT_OF = METRICS | FURTHER_METRICS
_WITH_INTERVALS = ("acc_avg", "acc_wg", "flip_rate", "corr_within_y", "corr_within_y_debiased")  # over test rows


class Estimate(NamedTuple):
    """A figure over seeds, with the ends of its 95% interval. What is unknown is NaN."""

    mean: float = np.nan
    spread: float = np.nan  # the standard deviation over seeds
    low: float = np.nan
    high: float = np.nan

    @classmethod
    def over_seeds(cls, values: Sequence[float], n_tries: int = 1) -> "Estimate":
        """With Student's 95% interval for the mean, which holds for `n_tries` such means at once.

        NaN in any seed makes it NaN, never a mean of the rest.
        """
        if len(values) < 2:
            return cls(*values)
        mean, spread = float(np.mean(values)), float(np.std(values, ddof=1))
        half = float(stdtrit(len(values) - 1, 1 - 0.025 / n_tries)) * spread / len(values) ** 0.5
        return cls(mean, spread, mean - half, mean + half)

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


class Standing(NamedTuple):
    """One method's row on a board."""

    method: Method
    metrics: dict[str, Estimate]
    gain: Estimate  # in worst-group accuracy over ERM
    seconds: float
    needs: str
    labels: dict[str, int]  # the attribute labels that it used of the training and the validation split, if known
    budget: Budget
    validation: Estimate
    validation_kind: str | None  # scores of one kind can be compared, and None marks one that cannot rank a method

    @property
    def average_name(self) -> str:
        """Waterbirds' test split is balanced, so its papers weight the average by the training groups."""
        return "acc_avg" if np.isnan(self.metrics["adj_acc_avg"].mean) else "adj_acc_avg"

    @property
    def average(self) -> Estimate:
        return self.metrics[self.average_name]


def standings(board: Board) -> list[Standing]:
    """By budget, and within one by validation score. No test score has a say in the order."""
    return sorted((_standing(method, board) for method in board.methods), key=lambda s: (s.budget, _by_validation(s)))


def picked(standings: list[Standing]) -> Standing:
    """The best on validation of all whose scores can be compared with those of the largest budget."""
    rankable = [standing for standing in standings if standing.validation_kind is not None] or standings
    return min((s for s in rankable if s.validation_kind == rankable[0].validation_kind), key=_by_validation)


def _by_validation(standing: Standing) -> tuple[bool, list[float], bool, int, int, str]:
    """A tie goes to ERM, and then to the method that needs less."""
    method = standing.method
    scores = [-score for score in mean_score(method.picks)]
    n_labels, n_needs = sum(standing.labels.values()), len(method.first.results["needs"])
    return standing.validation_kind is None, scores, not method.is_erm, n_labels, n_needs, method.name


def _standing(method: Method, board: Board) -> Standing:
    picks, erm = list(method.picks.values()), erm_for(method, board)
    needs = [word for word in picks[0].results["needs"] if word != "attribute labels"]
    labels: dict[str, int] = {}
    budget = DOMAINS
    if not board.is_by_domain:
        labels = _labels_of(method, board.rule)
        budget = budget_of(labels, picks[0].results["data"]["rows"])
        needs.insert(0, in_words(labels))
    sign = -1 if picks[0].config.val_metric_decreasing and board.rule not in METRIC_OF_RULE else 1
    scores = [sign * pick.val_score[0] if np.isfinite(pick.val_score[0]) else np.nan for pick in picks]
    return Standing(
        method,
        {name: _estimate(picks, name) for name in _SPLIT_OF},
        Estimate() if erm is None or erm is method or board.has_unchecked_groups else gain_over(erm, method),
        float(np.mean([pick.results["train_seconds"] for pick in picks])),
        ", ".join(filter(None, needs)),
        labels,
        budget,
        Estimate.over_seeds(scores),
        _validation_kind(method, board),
    )


def _validation_kind(method: Method, board: Board) -> str | None:
    """A score on the rows that fitted the head is too high, and a constant model wins on flip rate."""
    is_constant = all(pick.entry["splits"]["val"]["is_constant"] for pick in method.picks.values())
    if is_constant or not method.first.results.get("is_validation_held_out", True):
        return None
    if reads_attribute(board.metric) and method.first.split("val").get("n_inferred"):
        return f"on groups inferred under attribute_labels={method.first.config.attribute_labels}"
    return "on true groups"


def erm_for(method: Method, board: Board) -> Method | None:
    """With the same labels, host and solver if there is one, and otherwise with every label."""
    own = method.first.config

    def likeness(erm: Method) -> tuple[bool, ...]:
        config = erm.first.config
        has_same_host = bool(config.wilds_dir) == bool(own.wilds_dir)
        labels = config.attribute_labels == own.attribute_labels, config.attribute_labels == "all"
        return *labels, has_same_host, config.solver == own.solver

    return max((one for one in board.methods if one.is_erm), key=likeness, default=None)


def _labels_of(method: Method, rule: str) -> dict[str, int]:
    """A search's winner and an exact head's strength were chosen by the run's own metric, whatever the rule."""
    results = method.first.results
    is_by_own_metric = rule in ("val_metric", "last_epoch") or method.is_searched or "l2" in results
    reads_own = is_by_own_metric and reads_attribute(method.first.config.val_metric)
    return labels_used(results, rule == "worst_group" or reads_own)


def _value(pick: Pick, name: str) -> float:
    return single_value(pick.split(_SPLIT_OF[name]), name)


def _estimate(picks: list[Pick], name: str) -> Estimate:
    """The seeds' interval and that of the test rows add up as independent errors do."""
    estimate = Estimate.over_seeds([_value(pick, name) for pick in picks])
    if np.isnan(estimate.mean):
        return estimate
    if not _has_counts(picks[0]):
        return _over_trials(estimate, least=0)
    if name not in _WITH_INTERVALS:
        return estimate._replace(low=float(np.clip(estimate.low, 0, 1)), high=float(np.clip(estimate.high, 0, 1)))
    centre, low, high = np.mean([_over_rows(pick, name) for pick in picks], axis=0)
    over_seeds = np.nan_to_num(estimate.high - estimate.mean)
    low, high = centre - np.hypot(centre - low, over_seeds), centre + np.hypot(high - centre, over_seeds)
    return estimate._replace(low=float(np.clip(low, 0, 1)), high=float(np.clip(high, 0, 1)))


def _has_counts(pick: Pick) -> bool:
    """DomainBed does not record how many rows it scored."""
    return "n" in pick.split("test")


def _over_trials(estimate: Estimate, least: float) -> Estimate:
    """Trials that agree exactly show that the test rows are few, and not that the figure is certain."""
    if not estimate.spread > 1e-9:
        return Estimate(estimate.mean, estimate.spread)
    return estimate._replace(low=max(estimate.low, least), high=min(estimate.high, 1.0))


def _over_rows(pick: Pick, name: str) -> np.ndarray:
    """One run's figure, and the two ends of its interval. NaN where the run has none."""
    centre, intervals = _value(pick, name), intervals_of(pick.split(_SPLIT_OF[name]))
    if name.startswith("corr_within_y"):  # the interval lies around the figure without its bias
        name, debiased = "corr_within_y_largest", _value(pick, "corr_within_y_debiased")
        centre = centre if np.isnan(debiased) else debiased
    return np.array([centre, *intervals.get(name, [None, None])], float)


def seed_differences(erm: Method, method: Method, name: str) -> list[float]:
    """In a metric, for each seed that both have."""
    seeds = sorted(method.picks.keys() & erm.picks.keys())
    return [_value(method.picks[seed], name) - _value(erm.picks[seed], name) for seed in seeds]


def gain_over(erm: Method, method: Method, n_rivals: int = 1) -> Estimate:
    """Paired by seed, with the test rows' uncertainty on top. One seed says nothing of the others, so it gets none.

    A lucky seed shows on validation too, so the pick of `n_rivals` methods has had that many tries.
    """
    gain = Estimate.over_seeds(seed_differences(erm, method, "acc_wg"), n_rivals)
    if np.isnan(gain.low):
        return gain
    if not _has_counts(method.first):
        return _over_trials(gain, least=-1)
    seeds = sorted(method.picks.keys() & erm.picks.keys())
    ours, theirs = (_Margins(*np.mean([_margins(m.picks[seed]) for seed in seeds], axis=0)) for m in (method, erm))
    over_seeds = gain.high - gain.mean
    low = gain.mean - theirs.bias - np.linalg.norm([over_seeds, ours.below, theirs.above])
    high = gain.mean + ours.bias + np.linalg.norm([over_seeds, ours.above, theirs.below])
    return gain._replace(low=max(float(low), -1.0), high=min(float(high), 1.0))


class _Margins(NamedTuple):
    """How far the true worst-group accuracy may lie from the measured one."""

    below: float
    above: float
    bias: float  # further above, since the lowest of several scores runs low. Unlike noise, this never cancels.


def _margins(pick: Pick) -> _Margins:
    test = pick.split("test")
    intervals = intervals_of(test)
    lowest = min(test["acc_by_group"][group] for group in intervals["acc_by_group"])
    plain_high = min(high for _, high in intervals["acc_by_group"].values())
    low, high = intervals["acc_wg"]
    return _Margins(lowest - low, plain_high - lowest, high - plain_high)
