"""The command that trains against what a scan or an audit has found."""

import os
import shlex
from dataclasses import fields
from typing import Any

import regex

from cdplugin.data.spec import Request
from cdplugin.runs.flags import arguments_of


def training_command(
    path: str | os.PathLike[str], request: Request, name: str, options: dict[str, str], flags: dict[str, Any]
) -> str:
    """`options` are further ones of `table`, and `flags` choose the algorithm and the model."""
    changed = {one.name: value for one in fields(request) if (value := getattr(request, one.name)) != one.default}
    run = {
        **flags,
        "dataset": "table",
        "dataset_kwargs": {"path": os.fspath(path), **changed, **options},
        "log_dir": _free_folder(name),
    }
    return shlex.join(["run_expt.py", *arguments_of(run)])


def _free_folder(name: str) -> str:
    folder = base = "logs/without_" + (regex.sub(r"\W+", "_", name).strip("_")[:40] or "cue")
    number = 1
    while os.path.lexists(folder):
        number += 1
        folder = f"{base}_{number}"
    return folder
