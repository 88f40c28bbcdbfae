"""Predicting with a finished run."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from html import escape
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import softmax

from cdplugin.core.devices import best_device
from cdplugin.core.errors import UserError, printable
from cdplugin.core.labels import typed_classes
from cdplugin.core.options import DEFAULT_PRIOR, ExportFormat, PriorKind, convert
from cdplugin.data.arrays import one_column, order_conflict
from cdplugin.data.kinds import InputKind
from cdplugin.data.stored import MANIFEST, PREDICTIONS, RESULTS, SCHEMA, read_versioned_json
from cdplugin.data.tables import code_of
from cdplugin.evaluation.prediction_files import post_hoc_offsets
from cdplugin.evaluation.readable import figure_rows, notes_on, readable
from cdplugin.models.base import Classifier, ModelSpec
from cdplugin.models.frozen import model_to_restore
from cdplugin.models.tokens import batches_by_length, to_device
from cdplugin.predictors.run_inputs import RunInputs
from cdplugin.runs.config import RunConfig
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.upgrade import read_record
from cdplugin.runs.weights import load_tensors, model_weights, restore_model


class Probabilities(np.ndarray):
    """Rows × classes. `class_names` follows a choice of rows or columns, and is None after any other change."""

    class_names: tuple[str, ...] | None = None

    @classmethod
    def of(cls, values: np.ndarray, class_names: Sequence[str]) -> "Probabilities":
        named = values.view(cls)
        named.class_names = tuple(class_names)
        return named

    def __getitem__(self, key: Any) -> Any:
        chosen, names = self.view(np.ndarray)[key], self.class_names
        if names is None or not isinstance(chosen, np.ndarray):
            return chosen
        if self.ndim == 1:  # one class's column
            return self.of(chosen, names)
        # The same choice among the columns' numbers tells which column each value came from.
        origin = np.broadcast_to(np.arange(len(names)), self.shape)[key]
        if origin.ndim > 2 or not origin.size or (origin != origin[0]).any():
            return chosen
        return self.of(chosen, [names[k] for k in np.ravel(origin[0])])

    def __array_wrap__(self, result: Any, *_: Any) -> Any:
        return result.view(np.ndarray)[()]

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))


_IMAGES_AT_ONCE, _OTHERS_AT_ONCE = 32, 1024


class Run:
    """A finished run's selected model. `classes` names its outputs, and `results` is the results.json in `log_dir`."""

    def __init__(self, log_dir: str | os.PathLike[str], device: str | None) -> None:
        self.log_dir = Path(log_dir)
        if (self.log_dir / MANIFEST).is_file():
            raise UserError(f"{self.log_dir} is a sweep. Choose one of its runs: the `run` column of leaderboard.csv.")
        if not (self.log_dir / RESULTS).is_file():
            cause = f"it has no {RESULTS}" if self.log_dir.is_dir() else "there is no such folder"
            raise UserError(f"{self.log_dir} holds no finished run: {cause}.")
        self.results = read_record(self.log_dir / RESULTS)
        self.class_names: list[str] = self.results["classes"]
        self.classes = typed_classes(self.class_names, self.results["class_type"])
        if self.results["model"] is None:
            raise UserError("This run's model reads neither text nor images, so only WILDS can load it.")
        self.config = config = replace(RunConfig.from_stored(self.results["config"]), log_dir=str(self.log_dir))
        self.spec = ModelSpec(**self.results["model"])
        self.inputs = RunInputs(self.spec, self.results)
        self._device = torch.device(device or best_device())
        weights = model_weights(load_tensors(RunFolder(config).model_file("best")))
        self.model = model_to_restore(
            self.spec, config.model_kwargs, config.freeze_featurizer, weights, self._device, self.log_dir
        )
        restore_model(self.model, weights)
        self.model.to(self._device).eval()
        self.temperature: float = self.results["temperature"]

    def __repr__(self) -> str:
        return f"{self._title()}\n{readable(self.results['splits'])}"

    def _repr_html_(self) -> str:
        """How a notebook shows it."""
        header, *rows = figure_rows(self.results["splits"])
        lines = ["".join(f"<th>{escape(cell)}</th>" for cell in header)]
        lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows]
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        notes = "".join(f"<p>{escape(note)}</p>" for note in notes_on(self.results["splits"]))
        # Without that class, Jupyter takes a class named $5 for mathematics.
        table = f"<table><caption>{escape(self._title())}</caption>{body}</table>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{notes}</div>'

    def predict(self, inputs: Any, *, z: Any = None, prior: PriorKind = DEFAULT_PRIOR) -> list[Any]:
        """One of `classes` for each text, pair of texts, image or image path, or each row of a DataFrame or matrix."""
        return [self.classes[k] for k in self.predict_proba(inputs, z=z, prior=prior).argmax(axis=1)]

    def predict_proba(
        self, inputs: Any, *, calibrated: bool = True, z: Any = None, prior: PriorKind = DEFAULT_PRIOR
    ) -> np.ndarray:
        """Rows × classes. `calibrated` applies the temperature fitted on validation.

        For an ERM run, giving each input's attribute value as `z` applies prior correction after training.
        """
        logits = self.logits_of(self.inputs.from_python(inputs))
        if z is not None:
            logits = logits - self._offsets(inputs, z, prior, len(logits))
        return Probabilities.of(softmax(logits / (self.temperature if calibrated else 1), axis=1), self.class_names)

    def _offsets(self, inputs: Any, z: Any, prior: PriorKind, n_rows: int) -> np.ndarray:
        if conflict := order_conflict({"inputs": inputs, "z": z}):
            raise UserError(conflict)
        z = one_column("z", z)
        if len(z) != n_rows:
            raise UserError(f"z needs one value for each input, but has {len(z):,} for {n_rows:,}.")
        try:
            convert(prior, PriorKind)
        except ValueError as error:
            raise UserError(f"prior {error}.") from None
        names = read_versioned_json(self.log_dir / PREDICTIONS / SCHEMA)["z"]
        offsets = post_hoc_offsets(self.log_dir / PREDICTIONS, prior)
        return offsets[[code_of(str(value), names, "attribute value") for value in z]]

    def export(self, out: str | os.PathLike[str], *, to: ExportFormat) -> None:
        """Writes a folder that needs no cdplugin, for "huggingface" or "onnx"."""
        from cdplugin.exports.export import export_run

        export_run(Run(self.log_dir, "cpu"), Path(out), to)  # a copy, since exporting changes its layers

    def was_trained_on(self, data: Any) -> bool:
        """Whether `data` is the path of its table."""
        if self.config.dataset != "table" or not isinstance(data, str | os.PathLike):
            return False
        return Path(self.config.dataset_kwargs["path"]).resolve() == Path(data).resolve()

    def logits_of(self, inputs: Iterator[Any]) -> np.ndarray:
        return logits_of(self.model, self.inputs.kind, inputs, len(self.classes))

    def probabilities_of(self, inputs: Iterator[Any]) -> np.ndarray:
        """Calibrated, for inputs that are prepared already."""
        return softmax(self.logits_of(inputs) / self.temperature, axis=1)

    def _title(self) -> str:
        config = self.config
        return printable(
            f"{config.method_name} with {config.model_name}, in {self.log_dir}. Brackets are 95% intervals."
        )


@torch.no_grad()
def logits_of(model: Classifier, kind: InputKind, inputs: Iterator[Any], n_classes: int) -> np.ndarray:
    """For inputs that are prepared already. Nothing is kept of them."""
    preprocess, device, parts = model.preprocess, next(model.parameters()).device, [np.empty((0, n_classes))]
    while chunk := list(islice(inputs, _IMAGES_AT_ONCE if kind.is_in_files else _OTHERS_AT_ONCE)):
        items, logits = preprocess.once(chunk), np.empty((len(chunk), n_classes))
        batches = [np.arange(len(items))]
        if preprocess.varies_in_length:
            batches = batches_by_length([len(item) for item in items], kind.length_a_batch)
        for positions in batches:
            batch = to_device(preprocess.collate([items[i] for i in positions]), device)
            logits[positions] = model(batch).cpu().numpy()
        parts.append(logits)
    return np.concatenate(parts)


def load_run(log_dir: str | os.PathLike[str], device: str | None = None) -> Run:
    """The selected model of a finished run, with `classes`, `results`, `predict`, `predict_proba` and `export`.

    Args:
        log_dir: The run's folder.
        device: Such as "cpu" or "cuda:1". By default it is a GPU, if there is one.

    Example:
        load_run("logs").predict(["The lid broke in a week."])
    """
    return Run(log_dir, device)
