"""From a confirmed cue to the run that trains against it."""

import hashlib
import os
import re
import shlex
import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from cdplugin.api.scanning.choosing import Suggestion
from cdplugin.api.scanning.rows import Request, ScannedRows
from cdplugin.datasets.table_attributes import CHECK
from cdplugin.files.writing import csv_text, write_text
from cdplugin.runs.flags import arguments_of


def attribute_options(confirmed: list[Suggestion], rows: ScannedRows, out: Path | None) -> list[dict[str, str]]:
    """For each cue, the options of `table` that make it the attribute.

    Those that are no word and no plain column go into a file in `out`, or else in a new temporary folder.
    """
    in_file = {f"cue_{rank}": one for rank, one in enumerate(confirmed, 1) if one.cue.options is None}
    if not in_file:
        return [one.cue.options or {} for one in confirmed]
    cells = np.full((len(rows.label_cells), len(in_file)), "", object)  # a row that was dropped has no cue
    cells[rows.table.positions] = np.where(np.column_stack([one.rows for one in in_file.values()]), "yes", "no")
    lines = ([row, label, *own] for row, (label, own) in enumerate(zip(rows.label_cells, cells, strict=True)))
    text = csv_text(["row", CHECK, *in_file], lines)
    folder = out or Path(tempfile.mkdtemp(prefix="cdplugin-"))
    # Named by its content, so that a later scan never changes the data of a run.
    path = folder / f"cues_{hashlib.sha256(text.encode()).hexdigest()[:8]}.csv"
    write_text(path, text)
    return [
        one.cue.options or {"attribute_path": str(path), "attribute": f"cue_{rank}"}
        for rank, one in enumerate(confirmed, 1)
    ]


def training_command(
    path: str | os.PathLike[str], request: Request, name: str, options: dict[str, str], flags: dict[str, Any]
) -> str:
    """`flags` choose the model."""
    changed = {one.name: value for one in fields(request) if (value := getattr(request, one.name)) != one.default}
    run = {
        "algorithm": "PriorCorrectedERM",
        "algorithm_kwargs": {"prior": "balanced"},
        **flags,
        "dataset": "table",
        "dataset_kwargs": {"path": os.fspath(path), **changed, **options},
        "log_dir": _free_folder(name),
    }
    return shlex.join(["run_expt.py", *arguments_of(run)])


def _free_folder(name: str) -> str:
    folder = base = "logs/without_" + (re.sub(r"\W+", "_", name).strip("_")[:40] or "cue")
    number = 1
    while os.path.lexists(folder):
        number += 1
        folder = f"{base}_{number}"
    return folder
