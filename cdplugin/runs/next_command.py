"""The command that trains against what a scan or an audit has found."""

import os
import shlex
from collections.abc import Mapping

import regex

from cdplugin.runs.flags import arguments_of


def training_command(cue: str, options: Mapping[str, object], flags: Mapping[str, object]) -> str:
    """`options` are those of `table`, and `flags` choose the algorithm and the model. Its folder is a new one."""
    folder = base = "logs/without_" + (regex.sub(r"\W+", "_", cue).strip("_")[:40] or "cue")
    number = 1
    while os.path.lexists(folder):
        number += 1
        folder = f"{base}_{number}"
    run = {**flags, "dataset": "table", "dataset_kwargs": options, "log_dir": folder}
    return shlex.join(["run_expt.py", *arguments_of(run)])
