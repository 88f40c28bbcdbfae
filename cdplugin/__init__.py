"""Measure and remove shortcut learning. The names below are the whole public API (docs/api.md)."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `--help` and `audit` never wait for torch.
_PUBLIC = {
    "Algorithm": "algorithms.base",
    "AttributeDataset": "datasets.base",
    "Batch": "algorithms.base",
    "Classifier": "models.base",
    "Example": "causal.protocols",
    "FlippedTest": "datasets.flipped",
    "ModelSpec": "models.base",
    "Predictions": "evaluation.predictions",
    "PriorCorrectedLoss": "algorithms.prior_corrected_loss",
    "PriorCorrectedTrainer": "hosts.trainer",
    "StructuralModel": "causal.structural",
    "TrainingSummary": "algorithms.base",
    "UserError": "errors",
    "appendix_model": "causal.paper_models",
    "audit": "auditing",
    "get_dataset": "datasets.loading",
    "load_run": "inference",
    "metric": "evaluation.metrics",
    "register": "hosts.checkout.launch",
    "review_model": "causal.paper_models",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'cdplugin' has no attribute {name!r}")
    return getattr(import_module(f"cdplugin.{_PUBLIC[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
