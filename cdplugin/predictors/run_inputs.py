"""New inputs for a finished run, prepared as its training table's were."""

import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from cdplugin.core.errors import UserError, listing
from cdplugin.data.arrays import as_array
from cdplugin.data.features import FeatureEncoding
from cdplugin.data.images import load_image, upright_rgb
from cdplugin.data.kinds import FEATURES, IMAGE, KINDS, TEXT, TEXT_PAIR
from cdplugin.data.layouts import as_frame, is_table, parts_of
from cdplugin.data.recoding import with_class_names
from cdplugin.data.records import Records, cell_text
from cdplugin.data.tables import Table
from cdplugin.models.base import ModelSpec

_ONE_INPUT = "Pass a list of inputs, even for one."

log = logging.getLogger(__name__)


class RunInputs:
    """`columns` are those that the run was trained on, and empty if its data was no table."""

    def __init__(self, spec: ModelSpec, results: Mapping[str, Any]) -> None:
        self.kind, facts = KINDS[spec.modality], results["data"]
        self.n_columns = 2 if self.kind is TEXT_PAIR else 1
        column = results["config"].get("dataset_kwargs", {}).get(self.kind.option)
        self.columns: list[str] = facts.get("input_columns") or ([column] if column else [])
        if self.kind is FEATURES:
            assert spec.n_features is not None
            self.encoding = FeatureEncoding(facts.get("features") or [unscaled(spec.n_features)])
            self.columns, self.n_columns = self.encoding.names, len(self.encoding.names)

    def from_python(self, given: Any) -> Iterator[Any]:
        if isinstance(given, str | os.PathLike | Image.Image):
            raise UserError(_ONE_INPUT)
        if isinstance(given, Mapping) and any(isinstance(x, str | os.PathLike | Image.Image) for x in given.values()):
            raise UserError(_ONE_INPUT)
        if self.kind is FEATURES:
            return iter(self._features(given if is_table(given) else self._as_feature_table(given)))
        return map(self._prepared, self._cells_in(as_frame(given)) if is_table(given) else given)

    def features_in(self, table: Table) -> np.ndarray:
        return self.encoding.encode(with_class_names(table, table.class_names))

    def _features(self, frame: Any) -> np.ndarray:
        if not len(as_frame(frame)):
            return np.empty((0, 0))
        return self.features_in(Table.of_parts(parts_of(frame), self.columns, intact=self.columns))

    def _as_feature_table(self, given: Any) -> Any:
        """From a list of dicts, or from a matrix with the run's columns in their order."""
        matrix = as_array(given)
        if not len(matrix) or isinstance(matrix[0], Mapping):
            frame = pd.DataFrame(matrix.tolist())
            for name in [name for name in frame if str(name) in self.columns]:
                if n_lacking := sum(name not in row for row in matrix):
                    log.warning("%d of %d inputs lack the key %r, which counts as empty.", n_lacking, len(frame), name)
            return frame
        widths = [len(column["mean"]) if column["kind"] == "vector" else 1 for column in self.encoding.columns]
        if matrix.shape[1:] != (sum(widths),):
            raise UserError(
                f"This run reads rows of {sum(widths)} value(s), from {listing(self.columns, 5)}. "
                f"The inputs have the shape {matrix.shape}."
            )
        blocks = zip(self.encoding.columns, np.split(matrix, np.cumsum(widths)[:-1], axis=1), strict=True)
        return pd.DataFrame({c["name"]: list(block if c["kind"] == "vector" else block[:, 0]) for c, block in blocks})

    def _cells_in(self, frame: Any) -> list[Any]:
        """From the columns that the run was trained on, or else from the only ones."""
        records = Records(parts_of(frame)[0].content, [], self.columns, intact=self.columns)
        if len(records.names) < self.n_columns:
            if frame.shape[1] != self.n_columns:
                wanted = listing(self.columns) if self.kind is TEXT_PAIR else f"the one with the {self.kind.name}s"
                raise UserError(f"The inputs have the columns {listing(list(frame))}. Pass {wanted}.")
            return frame.to_numpy(object).tolist()
        if len(gaps := np.flatnonzero(frame.iloc[:, list(records.columns.values())].isna().any(axis=1))):
            raise UserError(f"{records.where(gaps[0])}: the input is missing. Fill it in, or drop the row.")
        return [values for _, values in records]

    def _prepared(self, given: Any) -> Any:
        is_a_row = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim == 1)
        if self.kind is TEXT_PAIR:
            if not is_a_row or len(given) != 2:
                raise UserError("This run reads pairs of texts. Pass a list of tuples, or a DataFrame.")
            return tuple(map(_text, given))
        if is_a_row and len(given) == 1:
            given = given[0]
        return _text(given) if self.kind is TEXT else _image(given)


def unscaled(width: int) -> dict[str, Any]:
    """The one column of a dataset that made its vectors by itself."""
    return {"name": "features", "kind": "vector", "mean": [0.0] * width, "scale": [1.0] * width, "marks_empty": False}


def _text(given: Any) -> str:
    if not isinstance(given, str):
        if not cell_text(given):
            raise UserError(f"An input is missing ({given}). Fill it in, or drop the row.")
        raise UserError(f"This run reads text, not {type(given).__name__}.")
    return cell_text(given)


def _image(given: Any) -> Image.Image:
    if isinstance(given, Image.Image):
        return upright_rgb(given)
    return load_image(Path(given) if isinstance(given, str | os.PathLike) else IMAGE.cell_of(given, Path()))
