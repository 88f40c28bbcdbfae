"""One split's entry in results.json, and its flat and readable forms."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cdplugin import registry
from cdplugin.evaluation import calibration
from cdplugin.evaluation.intervals import intervals
from cdplugin.evaluation.metrics import group_accuracies
from cdplugin.evaluation.predictions import Predictions
from cdplugin.files.writing import aligned

Summary = dict[str, Any]
_MOST_GROUPS_SHOWN = 16


def summarise(predictions: Predictions, pairs: Predictions | None = None) -> Summary:
    """Every registered metric. `pairs` holds the rows in all their contexts, where those are known."""
    summary: Summary = {"n": len(predictions.y)}
    for name in registry.metrics.targets:
        metric = registry.metrics.load(name)
        subject = pairs if getattr(metric, "on_pairs", False) else predictions
        value = None if subject is None else metric(subject)
        if value is not None:
            summary[name] = {k: float(v) for k, v in value.items()} if isinstance(value, dict) else float(value)
    if pairs is not None:
        summary["n_pairs"] = len(pairs.flips())
    summary["is_constant"] = bool((predictions.pred == predictions.pred[0]).all())
    summary["acc_by_group"] = _by_group(predictions, group_accuracies(predictions))
    summary["count_by_group"] = _by_group(predictions, predictions.rows.groups.sizes())
    return summary


def details(predictions: Predictions, pairs: Predictions | None, temperature: float | None = None) -> Summary:
    """What is too slow or too long to keep for every epoch."""
    found: Summary = {"intervals": intervals(predictions, pairs), "min_group_size": predictions.rows.min_group_size}
    if predictions.logits is None:
        return found
    found["reliability"] = calibration.reliability(predictions)
    for suffix, output in (("", predictions), ("_corrected", predictions.corrected())):
        for name, values in (calibration.by_group(output) if output else {}).items():
            found[f"{name}{suffix}_by_group"] = _by_group(predictions, values)
    if temperature is not None:
        scaled = predictions.scaled(temperature)
        found["ece_scaled"] = calibration.expected_error(scaled)
        found["log_loss_scaled"] = float(calibration.row_losses(scaled).mean())
    return found


def _by_group(predictions: Predictions, values: np.ndarray) -> dict[str, Any]:
    """Empty groups are listed, as WILDS lists them, unless a minimum size leaves them out."""
    groups, least = predictions.rows.groups, predictions.rows.min_group_size
    listed = np.flatnonzero(groups.sizes() >= (least if least > 1 else 0))
    return {groups.names[g]: values[g].item() for g in listed}


def single_value(summary: Mapping[str, Any], name: str) -> float:
    """A metric as one number: the worst class where it has several, and NaN where it is absent."""
    value = summary.get(name)
    if isinstance(value, dict):
        values = [np.nan if item is None else item for item in value.values()]
        worst = np.fmax if lower_is_better(name) else np.fmin
        return float(worst.reduce([np.nan, *values]))
    return np.nan if value is None else float(value)


def lower_is_better(name: str) -> bool:
    return name in registry.metrics and getattr(registry.metrics.load(name), "lower_is_better", False)


def flat(summary: Summary) -> dict[str, float]:
    """A row of an eval CSV, beginning with the columns that WILDS writes."""
    row = {"acc_avg": summary["acc_avg"]}
    for group, accuracy in summary["acc_by_group"].items():
        row |= {f"acc_{group}": accuracy, f"count_{group}": summary["count_by_group"][group]}
    for name, value in summary.items():
        if name not in ("n", "is_constant", "acc_by_group", "count_by_group"):
            row[name] = single_value(summary, name)
            if isinstance(value, dict):
                row |= {f"{name}:{key}": item for key, item in value.items()}
    return row


def shown(value: float | None, interval: list[float | None] | None = None) -> str:
    if value is None or np.isnan(value):
        return "-"
    return f"{value:.3f}" + (f" [{shown(interval[0])}, {shown(interval[1])}]" if interval else "")


def readable(splits: Mapping[str, Summary]) -> str:
    """Splits side by side, with intervals where the summaries have them."""

    def line(title: str, name: str, key: str | None = None) -> list[str]:
        cells = []
        for summary in splits.values():
            value, interval = summary.get(name), summary.get("intervals", {}).get(name)
            if key is not None:
                value, interval = (value or {}).get(key), (interval or {}).get(key)
            cells.append(shown(value, interval))
        return [title, *cells]

    last = list(splits.values())[-1]
    groups = list(last["acc_by_group"])
    if len(groups) > _MOST_GROUPS_SHOWN:
        groups = sorted(groups, key=lambda group: np.nan_to_num(last["acc_by_group"][group] or 0, nan=2))[:5]
    lines = [
        line("average accuracy", "acc_avg"),
        line("worst-group accuracy", "acc_wg"),
        *(line(f"  {group}", "acc_by_group", group) for group in groups),
        *(line(f"|corr| within y={y}", "corr_within_y", y) for y in list(last["corr_within_y"])[:10]),
        line("flip rate", "flip_rate"),
        line("calibration error", "ece"),
        line("  after temperature scaling", "ece_scaled"),
        line("  of the corrected output G", "ece_corrected"),
    ]
    known = [cells for cells in lines if set(cells[1:]) != {"-"} or cells[0].startswith(("worst", "|corr", "  y:"))]
    table = aligned([["", *splits], ["rows", *(f"{summary['n']:,}" for summary in splits.values())], *known])
    notes = [
        f"Warning: on {split} the model predicts one class only, so a low flip rate means nothing."
        for split, summary in splits.items()
        if summary["is_constant"]
    ]
    if last.get("min_group_size", 1) > 1:
        notes.append(
            f"{len(last['acc_by_group'])} groups have {last['min_group_size']} rows or more; others are left out."
        )
    return "\n".join([table, *notes])
