"""Limits on metrics, which make an audit a gate."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from cdplugin.core import registry
from cdplugin.core.errors import UserError, unknown
from cdplugin.data.records import value_key
from cdplugin.evaluation.summary import Summary

_OF_AN_EDITOR = ("flip_rate", "editable", "mean_change")
_FURTHER = ("n", "n_pairs", "acc_wc", "acc_by_group", "corr_within_y_debiased", "ece_scaled", "log_loss_scaled")
_ROUNDING = 1e-12  # so that 0.1 + 0.2 is at most 0.3


class Limit(NamedTuple):
    """`part` is one class, group or editor. Without it, the limit holds for each."""

    side: Literal["min", "max"]
    metric: str
    part: str | None
    bound: float

    @classmethod
    def of(cls, side: Literal["min", "max"], text: str) -> "Limit":
        name, _, number = text.rpartition("=")
        metric, _, part = name.strip().partition(":")
        try:
            bound = float(number)
        except ValueError:
            bound = math.nan
        if not metric or not math.isfinite(bound):
            raise UserError(f"--{side} takes METRIC=NUMBER, such as acc_wg=0.8, not {text!r}.")
        known = dict.fromkeys([*registry.metrics.targets, *_OF_AN_EDITOR, *_FURTHER])
        if metric not in known:
            raise unknown("metric", metric, known)
        is_a_share = metric.startswith(("acc_", "corr_", "ece")) or metric in _OF_AN_EDITOR
        if is_a_share and not 0 <= bound <= 1:  # --max flip_rate=5 would pass anything
            raise UserError(f"{metric} lies from 0 to 1, so the limit {number} means nothing. Write 5% as 0.05.")
        return cls(side, metric, part or None, bound)


class Check(NamedTuple):
    """One figure against one limit. The value is NaN where it cannot be computed."""

    name: str
    limit: Limit
    value: float

    @property
    def passes(self) -> bool:
        if self.limit.side == "min":
            return self.value >= self.limit.bound - _ROUNDING
        return self.value <= self.limit.bound + _ROUNDING

    @property
    def demand(self) -> str:
        return f"{'at least' if self.limit.side == 'min' else 'at most'} {self.limit.bound:g}"

    @property
    def verdict(self) -> str:
        if math.isnan(self.value):
            return f"{self.name} cannot be computed here, and must be {self.demand}.{_what_it_needs(self.limit.metric)}"
        digits = 4
        while not self.passes and float(f"{self.value:.{digits}g}") == self.limit.bound:
            digits += 1
        return f"{self.name} is {self.value:.{digits}g}, and must be {self.demand}."


def checks_of(limits: list[Limit], splits: Mapping[str, Summary]) -> list[Check]:
    """A limit holds in every split that has its metric, and fails if none has."""
    checks = []
    for limit in limits:
        found = [
            Check(f"{name} in {split}" if len(splits) > 1 else name, limit, math.nan if value is None else float(value))
            for split, summary in splits.items()
            for name, value in _values(limit, summary)
        ]
        checks += found or [Check(f"{limit.metric}:{limit.part}" if limit.part else limit.metric, limit, math.nan)]
    return checks


def _what_it_needs(metric: str) -> str:
    if metric in _OF_AN_EDITOR:
        return " It needs an --editor that changes some rows" + (", or --pair." if metric == "flip_rate" else ".")
    if metric in ("acc_wg", "acc_by_group") or metric.startswith("corr_"):
        return " It needs --label and --attribute."
    if metric in ("ece", "log_loss"):
        return " It needs --label, and probabilities."
    return " It needs --label." if metric in ("acc_avg", "acc_wc") else ""


def _values(limit: Limit, summary: Summary) -> Iterator[tuple[str, Any]]:
    own, editors = summary.get(limit.metric), summary.get("editors", {})
    parts = dict(own) if isinstance(own, dict) else {}
    if limit.metric in _OF_AN_EDITOR:
        parts |= {name: found[limit.metric] for name, found in editors.items()}
    if limit.metric in summary and not isinstance(own, dict) and limit.part is None:
        yield limit.metric, own
    for part, value in parts.items():
        if limit.part is None or value_key(limit.part) == value_key(part):
            yield f"{limit.metric}:{part}", value
