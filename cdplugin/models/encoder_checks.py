"""For a frozen run that has no digest of its encoder: whether that still gives the numbers that the run stored."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cdplugin.core.errors import UserError
from cdplugin.data.kinds import IMAGE
from cdplugin.data.stored import FLIPPED_PAIRS, MISTAKES, PREDICTIONS, RESULTS, read_versioned_json
from cdplugin.models.base import Classifier, ModelSpec

_ROUNDING = 0.02  # of a standardised feature or of a logit, with room for another device and for bf16
_CUT_AT = 2000  # characters of a stored example
_REFUSAL = "The encoder is not the one that this run began with: it gives other {}. Restore its files, or train again."


def check_training_features(standardise: Any, saved: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """A hook for when the run's weights are loaded, which hold the mean of its training features."""
    mean, now = saved[f"{prefix}mean"].cpu(), standardise.mean.cpu()
    if mean.shape != now.shape or ((mean - now) / standardise.scale.cpu()).abs().mean() > _ROUNDING:
        raise UserError(_REFUSAL.format("features"))


@torch.no_grad()
def check_stored_examples(model: Classifier, spec: ModelSpec, run_folder: Path) -> None:
    """The mistakes and flipped pairs that a report shows were stored with the model's confidence."""
    examples = _stored(run_folder, MISTAKES, "mistakes")
    examples += [pair[side] for pair in _stored(run_folder, FLIPPED_PAIRS, "pairs") for side in ("original", "edited")]
    inputs = (_input_of(example, spec, run_folder) for example in examples)
    known = [(x, example["confidence"]) for x, example in zip(inputs, examples, strict=True) if x is not None]
    if not known:
        return
    features = torch.stack(model.preprocess.once([x for x, _ in known]))
    if features.shape[1] != model.last_layer().in_features:
        raise UserError(_REFUSAL.format("features"))
    confidences = model(features).double().softmax(dim=1).amax(dim=1), torch.tensor([p for _, p in known]).double()
    now, then = (p.logit(eps=1e-4) for p in confidences)  # near certainty, a probability has few digits left
    if ((now - then).abs() / (1 + then.abs())).mean() > _ROUNDING:
        raise UserError(_REFUSAL.format("predictions"))


def _stored(run_folder: Path, name: str, key: str) -> list[dict[str, Any]]:
    file = run_folder / PREDICTIONS / name
    return read_versioned_json(file)[key] if file.is_file() else []


def _input_of(example: dict[str, Any], spec: ModelSpec, run_folder: Path) -> Any:
    """None unless it was stored whole, or is a file that has not been written since."""
    if spec.modality == "image":
        file, stored_at = example.get("file", ""), os.path.getmtime(run_folder / RESULTS)
        return IMAGE.load(file) if os.path.isfile(file) and os.path.getmtime(file) < stored_at else None
    sides = tuple(example.get("text", "").split(" ‖ ")) if spec.modality == "text_pair" else (example.get("text", ""),)
    if len(sides) != 1 + (spec.modality == "text_pair") or not 0 < max(map(len, sides)) < _CUT_AT:
        return None
    return sides if spec.modality == "text_pair" else sides[0]
