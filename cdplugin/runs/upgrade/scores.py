"""The scores of format 1, as they are defined now."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from cdplugin.data.stored import read_versioned_json
from cdplugin.evaluation.intervals import wilson
from cdplugin.evaluation.summary import Summary, intervals_of

_FLIPPED = "_flipped"
# These may be given with any attribute, and an edited row was put in another of its groups all the same.
_EDITORS_OF_ANY_ATTRIBUTE = ("gender", "names", "identity")


def upgraded_scores(results: dict[str, Any]) -> dict[str, Any]:
    """A format 1 results.json with current flip rates and intervals, in `splits` and in `history`."""
    config, notes = results["config"], results.get("data", {})
    splits: dict[str, Any] = _upgraded_splits(results["splits"], config, notes)
    for summary in splits.values():
        if summary.pop("intervals_version", None) is None:  # they were bootstrap ones, and too narrow
            summary["intervals"] = intervals_of(summary | {"intervals": {}})
    return results | {"splits": splits, "history": upgraded_epochs(results.get("history", ()), config, notes)}


def upgraded_epochs(
    epochs: Sequence[Mapping[str, Any]], config: Mapping[str, Any], notes: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Also for a checkpoint's epochs, with the dataset's `notes`."""
    upgraded = []
    for epoch in epochs:
        splits = _upgraded_splits(epoch["splits"], config, notes)
        upgraded.append({**epoch, "splits": splits})
        if config.get("val_metric") == "flip_rate" and "flip_rate" in splits["val"]:
            upgraded[-1]["val_score"] = splits["val"]["flip_rate"]
    return upgraded


def with_flip_rate_of_editable_rows(summary: Summary, name: str, path: Path) -> Summary:
    """For a summary that was worked out again from the prediction files of the run whose results.json is `path`."""
    results = read_versioned_json(path)
    if results["format"] == 1:
        _convert_flip_rate(cast(Any, summary), name, results["splits"], results["config"], results.get("data", {}))
    return summary


def _upgraded_splits(
    splits: Mapping[str, Mapping[str, Any]], config: Mapping[str, Any], notes: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    upgraded = {name: dict(summary) for name, summary in splits.items()}
    for name, summary in upgraded.items():
        _convert_flip_rate(summary, name, splits, config, notes)
        if name.endswith(_FLIPPED) and config.get("dataset_kwargs", {}).get("editor") in _EDITORS_OF_ANY_ATTRIBUTE:
            _drop(summary, "group|acc_wg|corr")
            summary |= {"acc_wg": None, "acc_by_group": {}, "count_by_group": {}}
    return upgraded


def _convert_flip_rate(
    summary: dict[str, Any], name: str, splits: Mapping[str, Any], config: Mapping[str, Any], notes: Mapping[str, Any]
) -> None:
    """Rows that came back unchanged were counted too. They never flipped, so only the denominator changes."""
    base, options = name.removesuffix(_FLIPPED), config.get("dataset_kwargs", {})
    if not summary.get("n_pairs") or base not in splits or f"{base}_editable_share" not in notes:
        return
    if options.get("pair") and options.get("editor"):  # no fact tells the flips within a pair from the editor's
        if name != base:  # val's still shows what was selected
            _drop(summary, "^(flip_rate|n_pairs)$")
        return
    n_counted, n_rows = summary["n_pairs"], splits[base]["n"]
    n_labelled = n_rows - splits[base].get("n_inferred", 0)
    n_offered = n_labelled if n_counted <= n_labelled else n_rows
    is_whole = config.get("frac", 1) == 1 and n_rows == notes.get("rows", {}).get(base, n_rows)
    if n_counted < n_offered and not is_whole:  # the editor left rows out itself
        return
    # The share is that of the whole split. For a part of it, as under --frac, it gives an estimate.
    n_flipped = round(summary["flip_rate"] * n_counted)
    n = max(min(n_counted, round(notes[f"{base}_editable_share"] * n_offered)), n_flipped)
    summary |= {"n_pairs": n, "flip_rate": n_flipped / n if n else None}
    if "intervals" in summary:
        summary["intervals"] = summary["intervals"] | {"flip_rate": wilson(n_flipped, n)}


def _drop(summary: dict[str, Any], pattern: str) -> None:
    for name in [name for name in summary if re.search(pattern, name)]:
        del summary[name]
    if "intervals" in summary:
        summary["intervals"] = {
            name: ends for name, ends in summary["intervals"].items() if not re.search(pattern, name)
        }
