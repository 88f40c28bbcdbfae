"""What the confirming rows say of each suggested cue, and how a run trains against it."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from cdplugin.data.attributes import CHECK
from cdplugin.data.writing import claim_outputs, csv_text, write_text
from cdplugin.evaluation.intervals import exact_bounds
from cdplugin.scans.cues import Suggestion
from cdplugin.scans.evidence import Counts, holm
from cdplugin.scans.rows import ScannedRows

FALSE_ALARM_RATE = 0.05
_EXAMPLES_A_SIDE = 3
_MOST_ALIKE, _MOST_CELLS_SHOWN, _LONGEST_CELL = 6, 3, 80


def tested(suggested: list[Suggestion], rows: ScannedRows, pred: np.ndarray) -> list[tuple[Suggestion, dict[str, Any]]]:
    """Each suggestion with its entry, the strongest first."""
    if not suggested:
        return []
    at = rows.confirming
    has_cue = np.column_stack([one.rows[at] for one in suggested]).astype(float)
    counts = Counts.of(has_cue, rows.y[at], (pred != rows.y)[at], len(rows.classes))
    strengths = counts.leanings(np.array([one.tied_class for one in suggested]))
    p_values = holm(np.array([counts.p_value(i, one.tied_class) for i, one in enumerate(suggested)]))
    found = [
        (one, _entry(one, rows, pred, float(strength), float(p)))
        for one, strength, p in zip(suggested, strengths, p_values, strict=True)
    ]
    return sorted(found, key=lambda pair: -pair[1]["strength"])


def _entry(one: Suggestion, rows: ScannedRows, pred: np.ndarray, strength: float, p_value: float) -> dict[str, Any]:
    at, is_right = rows.confirming, pred == rows.y
    has_cue, is_tied = one.rows[at], rows.y[at] == one.tied_class
    sides = {"cue_with_other_label": at[has_cue & ~is_tied], "label_without_cue": at[~has_cue & is_tied]}
    mistakes = [row for side in sides.values() for row in side[~is_right[side]][:_EXAMPLES_A_SIDE].tolist()]
    return {
        "kind": one.cue.kind,
        "name": one.cue.name,
        "field": one.cue.field,
        "alike": [cue.name for cue in one.alike[:_MOST_ALIKE]],
        "confirmed": p_value < FALSE_ALARM_RATE,
        "strength": strength,
        "p_value": p_value,
        "label": rows.classes[one.tied_class],
        "label_share": {"with_cue": _share(is_tied[has_cue]), "without_cue": _share(is_tied[~has_cue])},
        "accuracy": {
            **{name: _share(is_right[side]) for name, side in sides.items()},
            "disagree": _share(is_right[at[has_cue != is_tied]]),
            "agree": _share(is_right[at[has_cue == is_tied]]),
        },
        "examples": [_example(row, one, rows, pred) for row in mistakes],
        "typical": [_example(row, one, rows, pred) for row in one.cue.typical],
    }


def _share(is_so: np.ndarray) -> dict[str, Any]:
    if not len(is_so):
        return {"n": 0, "value": None, "interval": None}
    ends = exact_bounds(is_so.mean(), len(is_so))
    return {"n": len(is_so), "value": float(is_so.mean()), "interval": [float(end) for end in ends]}


def _example(row: int, one: Suggestion, rows: ScannedRows, pred: np.ndarray) -> dict[str, Any]:
    table = rows.table
    names = [name for name in rows.other_columns if name not in table.objects]
    names.sort(key=lambda name: name != one.cue.field)
    return {
        "row": int(table.positions[row]),
        "where": table.where(row),
        "label": rows.classes[rows.y[row]],
        "pred": rows.classes[pred[row]],
        "has_cue": bool(one.rows[row]),
        "cells": {name: table.cells[name].iloc[row][:_LONGEST_CELL] for name in names[:_MOST_CELLS_SHOWN]},
        **rows.kind.preview(rows.kind.load(rows.cells[row])),
    }


def attribute_options(
    confirmed: list[Suggestion], rows: ScannedRows, folder: Path, inputs: list[Path]
) -> list[dict[str, str]]:
    """For each cue, the options of `table` that make it the attribute.

    Those that are no word and no plain column go into a file in `folder`, which is none of the `inputs`.
    """
    in_file = {f"cue_{rank}": one for rank, one in enumerate(confirmed, 1) if one.cue.options is None}
    if not in_file:
        return [one.cue.options or {} for one in confirmed]
    cells = np.full((len(rows.label_cells), len(in_file)), "", object)  # a row that was dropped has no cue
    cells[rows.table.positions] = np.where(np.column_stack([one.rows for one in in_file.values()]), "yes", "no")
    lines = ([row, label, *own] for row, (label, own) in enumerate(zip(rows.label_cells, cells, strict=True)))
    text = csv_text(["row", CHECK, *in_file], lines)
    # Named by its content, so that a later scan never changes the data of a run.
    path = folder / f"cues_{hashlib.sha256(text.encode()).hexdigest()[:8]}.csv"
    if not path.is_file() or path.read_bytes() != text.encode(errors="replace"):
        claim_outputs([path], inputs=inputs)
        write_text(path, text)
    return [
        one.cue.options or {"attribute_path": str(path), "attribute": f"cue_{rank}"}
        for rank, one in enumerate(confirmed, 1)
    ]
