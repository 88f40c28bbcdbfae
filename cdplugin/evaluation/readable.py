"""Summaries as a table for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cdplugin.core.errors import printable
from cdplugin.core.rows import NO_ATTRIBUTE
from cdplugin.data.writing import aligned
from cdplugin.evaluation.summary import OFFICIAL_FIGURES, Summary, group_name, intervals_of

_MOST_GROUPS_SHOWN, _MOST_CLASSES_SHOWN, _MOST_LEFT_OUT_SHOWN = 16, 10, 3


def shown(value: float | None, interval: list[float | None] | None = None) -> str:
    if value is None or np.isnan(value):
        return "-"
    return f"{value:.3f}" + (f" [{shown(interval[0])}, {shown(interval[1])}]" if interval else "")


def readable(splits: Mapping[str, Summary]) -> str:
    return "\n".join([aligned(figure_rows(splits)), *map(printable, notes_on(splits))])


def figure_rows(splits: Mapping[str, Summary]) -> list[list[str]]:
    """Splits side by side under a header, with intervals where the summaries have them."""
    intervals = {split: _intervals_to_show(summary) for split, summary in splits.items()}

    def line(title: str, name: str, key: str | None = None) -> list[str]:
        cells = []
        for split, summary in splits.items():
            value, interval = summary.get(name), intervals[split].get(name)
            if key is not None:
                value, interval = (value or {}).get(key), (interval or {}).get(key)
            cells.append(shown(value, interval))
        return [title, *cells]

    last = list(splits.values())[-1]
    last = next((one for one in [*splits.values()][::-1] if one.get("acc_by_group")), last)
    groups = _groups_to_show(last)
    for summary in splits.values():
        if summary.get("n_inferred") and not summary["acc_by_group"].keys() & last["acc_by_group"].keys():
            groups |= _groups_to_show(summary)
    by_group = [line(f"  {name}", "acc_by_group", key) for key, name in groups.items()]
    lines = [
        line("average accuracy", "acc_avg"),
        *(line(f"WILDS's {name}", name) for name in OFFICIAL_FIGURES),
        line("worst-group accuracy", "acc_wg"),
        *by_group,
        line("worst group of labelled rows", "acc_wg_known"),
        line("worst-class accuracy", "acc_wc"),
    ]
    if any("wilds_acc_wg" in s and shown(s["wilds_acc_wg"]) != shown(s["acc_wg"]) for s in splits.values()):
        lines.append(line("WILDS's own worst group", "wilds_acc_wg"))
    for y in list(last.get("corr_within_y", ()))[:_MOST_CLASSES_SHOWN]:
        lines.append(line(f"|corr| within y={y}", "corr_within_y", y))
        lines.append(line("  without its bias", "corr_within_y_debiased", y))
    is_scaled = "ece_scaled" in last  # and so are the probabilities that a run gives
    lines += [
        line("flip rate", "flip_rate"),
        line("calibration error", "ece_scaled" if is_scaled else "ece"),
        *([line("  before temperature scaling", "ece")] if is_scaled else []),
        line("  of the corrected output G", "ece_corrected"),
    ]
    has_attribute = not any(key.endswith("_" + ":".join(NO_ATTRIBUTE)) for key in last.get("acc_by_group", ()))
    always = ("worst-group", "|corr") if "acc_wg" in last and has_attribute else ()
    known = [cells for cells in lines if set(cells[1:]) != {"-"} or cells[0].startswith(always) or cells in by_group]
    header = [f"{split} (inferred groups)" if summary.get("n_inferred") else split for split, summary in splits.items()]
    return [["", *header], ["rows", *(f"{summary['n']:,}" for summary in splits.values())], *known]


def _groups_to_show(summary: Summary) -> dict[str, str]:
    """Their names, by their keys."""
    keys = list(summary.get("acc_by_group", ()))
    if len(keys) > _MOST_GROUPS_SHOWN:
        keys = sorted((key for key in keys if summary["count_by_group"][key]), key=summary["acc_by_group"].get)[:5]
    return {key: group_name(summary, key) for key in keys}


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


def _intervals_to_show(summary: Summary) -> dict[str, Any]:
    if "intervals" not in summary:
        return {}
    intervals = dict(intervals_of(summary))
    if "corr_within_y_debiased" in summary:  # the plain figure may well lie above the interval
        del intervals["corr_within_y"]
    return intervals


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
