"""Which runs --solver exact can fit."""

from collections.abc import Mapping
from typing import Any

from cdplugin.algorithms.base import Algorithm

_HOOKS_OF_SGD = {
    "augment": "it draws new inputs at every step",
    "views": "it draws new inputs at every step",
    "build": "it trains parameters of its own",
    "objective": "its objective needs more than the logits",
}


def obstacle_to_exact(algorithm: type[Algorithm], flags: Mapping[str, Any]) -> str | None:
    """Why a run with these flags cannot use --solver exact, or None if it can."""
    if flags.get("wilds_dir"):
        return "a WILDS checkout trains in its own way"
    if not flags.get("freeze_featurizer"):
        return "it has no linear head without --freeze_featurizer"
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
