"""Saving and loading tensors. Nothing is ever unpickled beyond tensors and plain values."""

import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cdplugin.core.errors import UserError
from cdplugin.core.patches import allow_numpy_scalars
from cdplugin.data.stored import start_of
from cdplugin.data.writing import atomic
from cdplugin.models.classifier import Classifier
from cdplugin.models.traced import from_trace

TEST_LOGITS = "test_logits"  # in a model file, the trace of that hook
_PREFIX = "model."  # where WILDS's algorithms keep their model
_BEFORE_ZIP = b"\x80\x02"  # how torch's files began before version 1.6


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    with atomic(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch hides a full disk behind an error of its own
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def check_whole(path: Path) -> None:
    """torch.save writes a zip archive with checksums, which torch.load never reads."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                is_whole = archive.testzip() is None
        else:
            is_whole = start_of(path).startswith(_BEFORE_ZIP)
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, RuntimeError):
        is_whole = False
    if not is_whole:
        raise UserError(
            f"{path} is damaged: its checksums do not match, or it is cut short. It was not loaded. "
            "Restore it from a copy, or train again. --resume writes the model of a run's latest epoch anew."
        )


def load_tensors(path: Path) -> dict[str, Any]:
    if not os.path.exists(path):
        raise UserError(f"{path} does not exist. Was that model kept (--save_best, --save_step, --keep)?")
    check_whole(path)
    allow_numpy_scalars()  # WILDS's own models hold one as their best_val_metric
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        raise UserError(f"{path} is damaged, or holds more than tensors and plain values. It was not loaded.") from None


def model_file_content(state: dict[str, torch.Tensor], epoch: int, best_val_metric: float) -> dict[str, Any]:
    weights = {_PREFIX + name: tensor for name, tensor in state.items()}
    return {"algorithm": weights, "epoch": epoch, "best_val_metric": best_val_metric}


def model_weights(content: dict[str, Any]) -> dict[str, torch.Tensor]:
    named = content["algorithm"].items()
    return {name.removeprefix(_PREFIX).removeprefix("module."): t for name, t in named if name.startswith(_PREFIX)}


def restore_saved(model: Classifier, content: dict[str, Any]) -> None:
    """All of a model file, so that the model predicts as it did."""
    restore_model(model, model_weights(content))
    restore_test_logits(model, content)


def restore_test_logits(model: Classifier, content: dict[str, Any]) -> None:
    if TEST_LOGITS in content:
        model.predict_through(from_trace(content[TEST_LOGITS]))


def restore_model(model: nn.Module, weights: dict[str, torch.Tensor]) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(
            f"The saved weights do not fit this model: {str(error).splitlines()[1].strip()[:200]}"
        ) from None
