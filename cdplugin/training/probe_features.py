"""The features from which a run infers an attribute. Their rows have a length of about 1."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from cdplugin.core import registry
from cdplugin.datasets.interface import Dataset, input_kind
from cdplugin.files.stored import FEATURE_CACHE
from cdplugin.inputs.image import IMAGE
from cdplugin.inputs.scaling import unit_scaled
from cdplugin.models.building import with_revision
from cdplugin.models.frozen import FrozenFeatures
from cdplugin.runs.config import RunConfig
from cdplugin.training.model_spec import model_spec


def probe_features(
    dataset: Dataset, rows: np.ndarray, n_train: int, config: RunConfig, device: torch.device
) -> tuple[str, Any]:
    """What the features are, and one row of them for each of `rows`. The first `n_train` set their scale."""
    kind, train = input_kind(dataset), np.arange(n_train)
    is_pretrained = config.model not in registry.models and config.model_kwargs.get("pretrained") is not False
    if config.freeze_featurizer or (kind is IMAGE and is_pretrained):
        spec = with_revision(model_spec(dataset, config), config.model_kwargs)
        encoder = FrozenFeatures(spec, config.model_kwargs, device, Path(config.root_dir) / FEATURE_CACHE)
        matrix = encoder.of_rows(rows, dataset.get_input, dataset.stored_images)
        return f"frozen {config.model}", unit_scaled(matrix.numpy(), train)
    return kind.coarse_name, kind.scaled_features(map(dataset.get_input, rows.tolist()), train)
