"""The choice of a run's solver."""

import os
from collections.abc import Mapping
from typing import Any

from cdplugin.algorithms.base import Algorithm
from cdplugin.core import registry
from cdplugin.core.errors import UserError
from cdplugin.runs.flags import SGD_FLAGS

_WORLD_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_HOOKS_OF_SGD = {
    "augment": "it draws new inputs at every step",
    "views": "it draws new inputs at every step",
    "build": "it trains parameters of its own",
    "objective": "its objective needs more than the logits",
}


def solver_flags(algorithm: type[Algorithm], settings: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """The solver, which is exact wherever it can be unless another is asked for, and what follows from it."""
    obstacle, for_sgd = obstacle_to_exact(algorithm, settings), [name for name in SGD_FLAGS if name in typed]
    if settings["solver"] == "sgd" or (settings["solver"] is None and (obstacle or for_sgd)):
        return {"solver": "sgd"}
    if obstacle:
        raise UserError(f"--solver exact cannot fit {settings['algorithm']}: {obstacle}. Use --solver sgd.")
    if for_sgd:
        raise UserError(f"--{for_sgd[0]} does nothing with --solver exact, which takes no steps. Drop one of the two.")
    return {"solver": "exact", "n_epochs": 1, "weight_decay": typed.get("weight_decay")}  # None tries the whole path


def is_launched() -> bool:
    """Whether this is one of several processes that train together."""
    return any(int(os.environ.get(name, 1)) > 1 for name in _WORLD_SIZES)


def has_linear_head(flags: Mapping[str, Any]) -> bool:
    """Whether a linear layer is all that the run trains."""
    has_features = flags.get("dataset") == "table" and flags.get("dataset_kwargs", {}).get("features")
    is_linear = flags["model"] == "linear" if flags.get("model") else bool(has_features)
    return bool(flags.get("freeze_featurizer")) or (is_linear and registry.models.is_ours("linear"))


def obstacle_to_exact(algorithm: type[Algorithm], flags: Mapping[str, Any]) -> str | None:
    """Why a run with these flags cannot use --solver exact, or None if it can."""
    if flags.get("wilds_dir"):
        return "a WILDS checkout trains in its own way"
    if is_launched():
        return "it needs one process, and torchrun or accelerate launch has started several"
    if not has_linear_head(flags):
        return "it has no linear head without --freeze_featurizer or --model linear"
    for hook, reason in _HOOKS_OF_SGD.items():
        if getattr(algorithm, hook) is not getattr(Algorithm, hook):
            return reason
    # A subclass that replaces the loss does not inherit what was said of the old one.
    latest = next(own for own in map(vars, algorithm.__mro__) if "loss" in own or "has_convex_loss" in own)
    if not latest.get("has_convex_loss"):
        return "its loss may change from step to step, as it does not declare has_convex_loss"
    sampling = {**algorithm.defaults, **flags}
    if sampling.get("uniform_over_groups") or sampling.get("train_loader") == "group":
        return "it samples its batches by group"
    return None
