"""Summaries as a table for a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cdplugin.core import registry
from cdplugin.core.errors import printable
from cdplugin.core.rows import NO_ATTRIBUTE
from cdplugin.data.writing import aligned
from cdplugin.evaluation.summary import OFFICIAL_FIGURES, Summary, figure, group_name, single_value

_MOST_GROUPS_SHOWN, _MOST_CLASSES_SHOWN, _MOST_LEFT_OUT_SHOWN = 16, 10, 3


class _Line(NamedTuple):
    """A figure, or its `part` for one class or group. Unless it is `expected`, it is left out if no split has it."""

    title: str
    name: str
    part: str | None = None
    expected: bool = False

    def cell(self, summary: Summary) -> str:
        interval: Any = summary.get("intervals", {}).get(self.name)
        if self.name + "_debiased" in summary:  # the plain figure may well lie above the interval
            interval = None
        if self.part is None:
            return shown(single_value(summary, self.name), interval)
        parts = figure(summary, self.name)
        return shown(parts.get(self.part), (interval or {}).get(self.part)) if isinstance(parts, dict) else "-"


def shown(value: float | None, interval: Sequence[float | None] | None = None) -> str:
    if value is None or np.isnan(value):
        return "-"
    return f"{value:.3f}" + (f" [{shown(interval[0])}, {shown(interval[1])}]" if interval else "")


def readable(splits: Mapping[str, Summary]) -> str:
    return "\n".join([aligned(figure_rows(splits)), *map(printable, notes_on(splits))])


def figure_rows(splits: Mapping[str, Summary]) -> list[list[str]]:
    """Splits side by side under a header, with intervals where the summaries have them."""
    header = [f"{split} (inferred groups)" if summary.get("n_inferred") else split for split, summary in splits.items()]
    table = [["", *header], ["rows", *(f"{summary['n']:,}" for summary in splits.values())]]
    for line in _lines(list(splits.values())):
        cells = [line.cell(summary) for summary in splits.values()]
        if line.expected or set(cells) != {"-"}:
            table.append([line.title, *cells])
    return table


def _lines(summaries: list[Summary]) -> Iterator[_Line]:
    last = next((one for one in reversed(summaries) if one.get("acc_by_group")), summaries[-1])
    groups = last.get("acc_by_group", {})
    has_attribute = "acc_wg" in last and not any(key.endswith("_" + ":".join(NO_ATTRIBUTE)) for key in groups)
    yield _Line("average accuracy", "acc_avg")
    yield from (_Line(f"WILDS's {name}", name) for name in OFFICIAL_FIGURES)
    yield _Line("worst-group accuracy", "acc_wg", expected=has_attribute)
    names = _groups_to_show(last)
    for summary in summaries:
        if summary.get("n_inferred") and summary["acc_by_group"].keys().isdisjoint(groups):
            names |= _groups_to_show(summary)
    yield from (_Line(f"  {name}", "acc_by_group", key, expected=True) for key, name in names.items())
    yield _Line("worst group of labelled rows", "acc_wg_known")
    yield _Line("worst-class accuracy", "acc_wc")
    if any("wilds_acc_wg" in s and shown(single_value(s, "wilds_acc_wg")) != shown(s["acc_wg"]) for s in summaries):
        yield _Line("WILDS's own worst group", "wilds_acc_wg")
    for y in list(last.get("corr_within_y", ()))[:_MOST_CLASSES_SHOWN]:
        yield _Line(f"|corr| within y={y}", "corr_within_y", y, expected=has_attribute)
        yield _Line("  without its bias", "corr_within_y_debiased", y)
    yield _Line("demographic parity gap", "demographic_parity")
    yield _Line("equalised odds gap", "equalized_odds")
    yield _Line("flip rate", "flip_rate")
    if "ece_scaled" in last:  # as are the probabilities that a run gives
        yield _Line("calibration error", "ece_scaled")
    yield _Line("  before temperature scaling" if "ece_scaled" in last else "calibration error", "ece")
    yield _Line("  of the corrected output G", "ece_corrected")
    yield from (_Line(name, name) for name in registry.metrics.targets if not registry.metrics.is_ours(name))


def _groups_to_show(summary: Summary) -> dict[str, str]:
    """Their names, by their keys. Of many, the five worst."""
    accuracies = summary.get("acc_by_group", {})
    keys = list(accuracies)
    if len(keys) > _MOST_GROUPS_SHOWN:
        keys = sorted((key for key in keys if summary["count_by_group"][key]), key=lambda key: accuracies[key])[:5]
    return {key: group_name(summary, key) for key in keys}


def notes_on(splits: Mapping[str, Summary]) -> Iterator[str]:
    for split, summary in splits.items():
        if summary["is_constant"]:
            yield f"Warning: on {split} the model predicts one class only, so a low flip rate means nothing."
        if summary.get("n_inferred"):
            yield (
                f"In {split}, the attribute is inferred for {summary['n_inferred']:,} of {summary['n']:,} rows. "
                "Figures by group and correlations are only as right as that inference."
            )
        if summary.get("edits_keep_group") and split.endswith("_flipped"):
            yield f"In {split}, each row is in its original's group: the editor is not known to change the attribute."
        if note := left_out_note(summary):
            yield f"In {split}, {note}"


def left_out_note(summary: Summary) -> str | None:
    left_out = summary.get("groups_left_out")
    if not left_out or not left_out["count"]:
        return None
    worst = "; ".join(
        f"{group_name(summary, group['name'])} ({group['accuracy']:.3f} on {group['n']} row(s))"
        for group in left_out["worst"][:_MOST_LEFT_OUT_SHOWN]
    )
    return (
        f"the worst group is taken over {len(summary['acc_by_group']):,} group(s), and leaves out "
        f"{left_out['count']:,} group(s) with under {summary['min_group_size']} rows (min_group_size). "
        f"The worst of those left out: {worst}."
    )
