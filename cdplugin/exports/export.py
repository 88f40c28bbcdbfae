"""A run's model as a folder that needs no cdplugin."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

import torch
from safetensors import SafetensorError

from cdplugin.core.errors import UserError, first_line, unknown
from cdplugin.core.options import ExportFormat
from cdplugin.data.writing import write_text
from cdplugin.exports.card import model_card
from cdplugin.exports.plain import plain_model
from cdplugin.exports.to_huggingface import write_huggingface
from cdplugin.exports.to_onnx import write_onnx
from cdplugin.models.huggingface import quietly
from cdplugin.predictors.run import Run


def export_run(run: Run, out: Path, to: ExportFormat) -> None:
    """`run` must be on the CPU. The folder appears only once its model has given the run's answers."""
    if to not in get_args(ExportFormat):
        raise unknown("export format", to, get_args(ExportFormat))
    if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists, and may hold someone's work. Choose a new or empty folder.")
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        _naming(out),
        tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch,
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
        quietly(),
    ):
        folder, plain = Path(scratch, "model"), plain_model(run)
        folder.mkdir()
        usage = write_onnx(plain, folder) if to == "onnx" else write_huggingface(plain, folder)
        write_text(folder / "README.md", model_card(run, usage, for_the_hub=to == "huggingface"))
        if not out.exists():
            folder.rename(out)
            return
        for file in folder.iterdir():  # the empty folder may be someone's working directory
            shutil.move(file, out)


@contextmanager
def _naming(out: Path) -> Iterator[None]:
    """The libraries that write its files name none when the disk is full."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"{out} cannot be written: {cause}.") from None
