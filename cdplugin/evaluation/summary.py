"""One split's entry in results.json, and its flat form."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cdplugin.core import registry
from cdplugin.core.errors import UserError
from cdplugin.core.labels import group_words
from cdplugin.evaluation import metrics as calibration
from cdplugin.evaluation.correlations import Correlations
from cdplugin.evaluation.intervals import intervals
from cdplugin.evaluation.metrics import acc_wg, group_accuracies
from cdplugin.evaluation.predictions import Flips, Predictions

Summary = dict[str, Any]
# The figures by which WILDS ranks methods on its benchmarks, where they are not also ours.
OFFICIAL_FIGURES = ("adj_acc_avg", "10th_percentile_acc", "acc_worst_region", "F1-macro_all")
_MOST_LEFT_OUT_NAMED = 100


def summarise(predictions: Predictions, pairs: Predictions | None = None) -> Summary:
    """Every registered metric. `pairs` holds the rows in all their contexts, where those are known."""
    summary: Summary = {"n": len(predictions.y)}
    for name in registry.metrics.targets:
        metric = registry.metrics.load(name)
        subject = pairs if getattr(metric, "on_pairs", False) else predictions
        value = None if subject is None else metric(subject)
        if value is not None:
            summary[name] = _as_numbers(name, value)
    if pairs is not None:
        summary["n_pairs"] = len(pairs.flips().is_flipped)
        if pairs.example is not None and not len(Flips.among(pairs.id, pairs.z, pairs.z).first_row):
            summary["edits_keep_group"] = True
    if (known := predictions.rows.is_known) is not None:
        summary["n_inferred"] = int((~known).sum())
        if known.any() and not known.all():
            labelled = Predictions(predictions.rows.take(np.flatnonzero(known)), None, predictions.pred[known])
            summary["acc_wg_known"] = acc_wg(labelled)
    summary["is_constant"] = bool((predictions.pred == predictions.pred[0]).all())
    summary["acc_by_group"] = _by_group(predictions, group_accuracies(predictions))
    summary["count_by_group"] = _by_group(predictions, predictions.rows.groups.sizes())
    return summary


def _as_numbers(name: str, value: Any) -> float | dict[str, float]:
    try:
        return {key: float(item) for key, item in value.items()} if isinstance(value, dict) else float(value)
    except (TypeError, ValueError):
        raise UserError(
            f"The metric {name!r} returned a {type(value).__name__}, not a number, a dict of numbers or None."
        ) from None


def details(predictions: Predictions, pairs: Predictions | None, temperature: float | None = None) -> Summary:
    """What is too slow or too long to keep for every epoch."""
    correlations = Correlations(predictions)
    found: Summary = {"intervals": intervals(predictions, pairs, correlations)}
    if correlations.are_biased:
        found["corr_within_y_debiased"] = correlations.debiased()
        found["intervals"]["corr_within_y_debiased"] = found["intervals"]["corr_within_y"]
    found |= {"min_group_size": predictions.rows.min_group_size, "groups_left_out": _left_out(predictions)}
    words = group_words(predictions.rows)
    named = [
        *_by_group(predictions, predictions.rows.groups.sizes()),
        *(g["name"] for g in found["groups_left_out"]["worst"]),
    ]
    found["group_names"] = {key: words[key] for key in named}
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


def _left_out(predictions: Predictions) -> dict[str, Any]:
    """The groups that have rows, but too few to count. Of equally bad ones the larger comes first."""
    groups, small = predictions.rows.groups, predictions.rows.small_groups()
    sizes, accuracies = groups.sizes(), groups.means(predictions.pred == predictions.y)
    worst = small[np.lexsort((-sizes[small], accuracies[small]))][:_MOST_LEFT_OUT_NAMED]
    return {
        "count": len(small),
        "worst": [{"name": groups.names[g], "n": int(sizes[g]), "accuracy": float(accuracies[g])} for g in worst],
    }


def _by_group(predictions: Predictions, values: np.ndarray) -> dict[str, Any]:
    """Empty groups are listed, as WILDS lists them, unless a minimum size leaves them out."""
    groups, least = predictions.rows.groups, predictions.rows.min_group_size
    listed = np.flatnonzero(groups.sizes() >= least) if least > 1 else np.arange(len(groups.names))
    return {groups.names[g]: values[g].item() for g in listed}


def group_name(summary: Mapping[str, Any], key: str) -> str:
    """In a reader's words, where the summary has them."""
    return summary.get("group_names", {}).get(key, key)


def single_value(summary: Mapping[str, Any], name: str) -> float:
    """A metric as one number: the worst class where it has several, and NaN where it is absent."""
    value = summary.get(name)
    if isinstance(value, dict):
        values = [np.nan if item is None else item for item in value.values()]
        worst = np.fmax if lower_is_better(name.removesuffix("_debiased")) else np.fmin
        return float(worst.reduce([np.nan, *values]))
    return np.nan if value is None else float(value)


def lower_is_better(name: str) -> bool:
    return name in registry.metrics and getattr(registry.metrics.load(name), "lower_is_better", False)


def is_on_pairs(name: str) -> bool:
    return name in registry.metrics and getattr(registry.metrics.load(name), "on_pairs", False)


def flat(summary: Summary) -> dict[str, float]:
    """A row of an eval CSV, beginning with the columns that WILDS writes."""
    row = {"acc_avg": summary["acc_avg"]}
    for group, accuracy in summary["acc_by_group"].items():
        row |= {f"acc_{group}": accuracy, f"count_{group}": summary["count_by_group"][group]}
    for name, value in summary.items():
        if name not in ("n", "is_constant", "edits_keep_group", "acc_by_group", "count_by_group"):
            row[name] = single_value(summary, name)
            if isinstance(value, dict):
                row |= {f"{name}:{key}": item for key, item in value.items()}
    return row
