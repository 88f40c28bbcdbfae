"""The splits and the preprocessing of a format 1 run. It stored neither, so they are worked out as they were then."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cdplugin.core.rows import MOST_JOINT_VALUES
from cdplugin.data.examples import Examples
from cdplugin.data.features import (
    Feature,
    FeatureEncoding,
    category_column,
    holds_vectors,
    numbers_or_categories,
    values_in,
)
from cdplugin.data.spellings import folded
from cdplugin.data.splits import first_alike
from cdplugin.data.tables import Table
from cdplugin.datasets.interface import Dataset
from cdplugin.datasets.preparation import Preparation
from cdplugin.editors.base import Editor
from cdplugin.runs.upgrade.words import ATTRIBUTE_WORDS_PATTERN, former_editor


class FormerPreparation(Preparation):
    """Under a43dcd7, or under 6363c04's `--input_rules 1`, a table was read and dealt more coarsely."""

    tries_every_edit = drops_repeats = False

    def __init__(self, stored: Mapping[str, Any]) -> None:
        super().__init__(stored)
        self._is_coarse = stored["format_1"]["input_rules"] == 1
        if self._is_coarse:
            self.tolerance = math.inf

    def table(self, table: Table) -> Table:
        cells = table.columns.get("features")  # the column that an array becomes
        if cells is not None and cells.dtype in ("M8[ns]", "m8[ns]"):  # NumPy gave such times as integers
            table = replace(table, columns={**table.columns, "features": cells.astype(np.int64).where(cells.notna())})
        return super().table(replace(table, class_names={}) if self._is_coarse else table)

    def settled(self, examples: Examples) -> Examples:
        table, label, columns = examples.table, examples.spec.label, examples.columns
        if self._is_coarse and label and "values" not in self.facts:  # +1 and 1 were two values
            names = [name for name in (label, *columns["attribute"]) if name not in columns["continuous"]]
            self.facts["values"] = {
                name: values
                for name in names
                if (values := table.categories(name, folded).values) != table.categories(name).values
                and (name == label or len(values) <= MOST_JOINT_VALUES)
            }
        return super().settled(examples)

    def word_pattern(self) -> str:
        return self._fact("word_pattern", lambda: ATTRIBUTE_WORDS_PATTERN)

    def largest_listed_set(self) -> int:
        return self._fact("largest_listed_set", lambda: 2**31) if self._is_coarse else super().largest_listed_set()

    def editor(self, name: str, dataset: Dataset) -> Editor:
        return former_editor(name, dataset.rows.z.values) or super().editor(name, dataset)

    def ids(self, table: Table, column: str) -> np.ndarray:
        if self._is_coarse:
            table = table.with_column(column, [text.lower() for text in table.texts(column)])
        return table.pair_ids(column)

    def copies(self, examples: Examples) -> np.ndarray:
        """Of features, only equal vectors were."""
        if not (examples.spec.features and examples.inputs):
            return super().copies(examples)
        table, columns = examples.uncut, examples.inputs.columns
        if not (vectors := [values_in(table, _vector(name)) for name in columns if holds_vectors(table, name)]):
            return np.arange(len(table))
        return first_alike([row if np.isnan(x).any() else x.tobytes() for row, x in enumerate(np.hstack(vectors))])

    def order_of_strata(self, strata: np.ndarray) -> np.ndarray:
        return strata

    def new_encoding(self, table: Table, columns: Sequence[str], is_train: np.ndarray) -> FeatureEncoding:
        return FeatureEncoding([_feature(table, name, is_train) for name in columns])


def _vector(name: str) -> Feature:
    return {"name": name, "kind": "vector", "dtype": "float32"}


def _feature(table: Table, name: str, is_train: np.ndarray) -> Feature:
    """Declared types and dates were unknown, and no part of a vector was scaled up by over ten times the others."""
    column = (
        _vector(name) if holds_vectors(table, name) else Feature(name=name, kind=numbers_or_categories(table, name))
    )
    if column["kind"] == "category":
        return category_column(table, name, is_train)
    values = values_in(table, column)[is_train]
    known = np.ma.masked_invalid(values.astype(np.float64))
    mean, deviation = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
    scale = np.maximum(deviation, 0.1 * deviation.mean()) if deviation.any() else np.ones_like(deviation)
    figures: Feature = {"mean": mean.astype(np.float32).tolist(), "scale": scale.astype(np.float32).tolist()}
    return column | figures | {"marks_empty": bool(np.isnan(values).all(axis=1).any())}
