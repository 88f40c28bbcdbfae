"""Predicting with a finished run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy.special import softmax

from cdplugin.core import registry
from cdplugin.core.choices import PriorKind
from cdplugin.core.devices import best_device
from cdplugin.core.errors import UserError, listing
from cdplugin.core.options import convert
from cdplugin.evaluation.post_hoc import post_hoc_offsets
from cdplugin.files.records import match_columns
from cdplugin.files.stored import MANIFEST, PREDICTIONS, RESULTS, SCHEMA, read_versioned_json
from cdplugin.files.tables import code_of
from cdplugin.inputs.kinds import KINDS
from cdplugin.models.base import ModelSpec
from cdplugin.models.building import build_model
from cdplugin.models.frozen import FrozenFeatures, linear_head
from cdplugin.models.tokens import to_device
from cdplugin.runs.config import RunConfig
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.weights import load_tensors, model_weights, restore_model

_BATCH_SIZE = 32


class Run:
    """A finished run's selected model. `classes` names its outputs, and `results` is its results.json."""

    def __init__(self, log_dir: str | os.PathLike[str], device: str | None) -> None:
        self._folder = Path(log_dir)
        if (self._folder / MANIFEST).is_file():
            raise UserError(f"{self._folder} is a sweep. Choose one of its runs: the `run` column of leaderboard.csv.")
        if not (self._folder / RESULTS).is_file():
            raise UserError(f"{self._folder} holds no finished run: it has no {RESULTS}.")
        self.results = read_versioned_json(self._folder / RESULTS)
        self.classes: list[str] = self.results["classes"]
        if self.results["model"] is None:
            raise UserError("This run's model reads neither text nor images, so only WILDS can load it.")
        config = replace(RunConfig.from_stored(self.results["config"]), log_dir=str(self._folder))
        self._spec = ModelSpec(**{"input_rules": config.input_rules, **self.results["model"]})
        self._kind, self._column = KINDS[self._spec.modality], config.dataset_kwargs.get(self._spec.modality)
        self._device = torch.device(device or best_device())
        weights = model_weights(load_tensors(RunFolder(config).model_file("best")))
        with torch.random.fork_rng(devices=[]):  # building draws weights, which are all replaced
            if config.freeze_featurizer:
                features = FrozenFeatures(self._spec, config.model_kwargs, self._device, cache=None)
                self._model = linear_head(features, torch.zeros_like(weights["head.weight"]), len(self.classes))
            else:
                untrained = {} if config.model in registry.models else {"pretrained": False}
                self._model = build_model(self._spec, {**config.model_kwargs, **untrained})
        restore_model(self._model, weights)
        self._model.to(self._device).eval()

    def predict(
        self, inputs: Sequence[Any], *, z: Sequence[Any] | None = None, prior: PriorKind = "paper"
    ) -> list[str]:
        """A class name for each text, PIL image or image path, or for each row of a DataFrame of them."""
        return [self.classes[k] for k in self.predict_proba(inputs, z=z, prior=prior).argmax(axis=1)]

    def predict_proba(
        self,
        inputs: Sequence[Any],
        *,
        calibrated: bool = False,
        z: Sequence[Any] | None = None,
        prior: PriorKind = "paper",
    ) -> np.ndarray:
        """Rows × classes. `calibrated` applies the temperature fitted on validation.

        For an ERM run, giving each input's attribute value as `z` applies prior correction after training.
        """
        if isinstance(inputs, str | os.PathLike | Image.Image):
            raise UserError("Pass a list of inputs, even for one.")
        logits = self._logits(self._input_column(inputs) if isinstance(inputs, pd.DataFrame | Mapping) else inputs)
        if z is None:
            return softmax(logits / (self.results["temperature"] if calibrated else 1), axis=1)
        if calibrated or len(z) != len(logits):
            raise UserError("z needs one value for each input, and excludes calibrated=True.")
        try:
            convert(prior, PriorKind)
        except ValueError as error:
            raise UserError(f"prior {error}.") from None
        names = read_versioned_json(self._folder / PREDICTIONS / SCHEMA)["z"]
        offsets = post_hoc_offsets(self._folder / PREDICTIONS, prior)
        return softmax(logits - offsets[[code_of(str(value), names, "attribute value") for value in z]], axis=1)

    def _input_column(self, table: Any) -> Any:
        """The only column, or the one that the run was trained on. Iterating would give the columns' names."""
        names, wanted = list(table), self._column
        found = match_columns(wanted, list(map(str, names)), "the inputs", is_required=False) if wanted else {}
        if not found and len(names) != 1:
            raise UserError(
                f"The inputs have the columns {listing(names)}. Pass the one with the {self._spec.modality}s."
            )
        column = table[names[next(iter(found.values()), 0)]]
        if isinstance(column, str | os.PathLike | Image.Image):
            raise UserError("Pass a list of inputs, even for one.")
        return column

    @torch.no_grad()
    def _logits(self, inputs: Sequence[Any]) -> np.ndarray:
        preprocess, stream = self._model.preprocess, map(self._kind.from_user, inputs)
        parts = [torch.empty(0, len(self.classes))]
        while chunk := list(islice(stream, _BATCH_SIZE)):
            preprocess.prime(chunk)
            parts.append(self._model(to_device(preprocess.collate([preprocess(x) for x in chunk]), self._device)).cpu())
        return torch.cat(parts).double().numpy()


def load_run(log_dir: str | os.PathLike[str], device: str | None = None) -> Run:
    """The selected model of a finished run, with `classes`, `results`, `predict` and `predict_proba`.

    Args:
        log_dir: The run's folder.
        device: Such as "cpu" or "cuda:1". By default it is a GPU, if there is one.

    Example:
        load_run("logs").predict(["The lid broke in a week."])
    """
    return Run(log_dir, device)
