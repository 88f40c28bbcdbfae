"""The splits and the preprocessing of a format 1 run. It stored neither, so they are worked out as they were then."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cdplugin.core.rows import MOST_JOINT_VALUES, Column, Rows
from cdplugin.data.features import FeatureEncoding, category_column, holds_vectors, numbers_or_categories, values_in
from cdplugin.data.records import folded
from cdplugin.data.splits import TOLERATED_SHARE, first_alike, stratified_splits
from cdplugin.data.tables import Table
from cdplugin.datasets.interface import Dataset
from cdplugin.datasets.preparation import Preparation
from cdplugin.datasets.table_splits import SplitRequest, strata_of, table_splits
from cdplugin.editors.base import Editor
from cdplugin.runs.upgrade.words import ATTRIBUTE_WORDS_PATTERN, former_editor


class FormerPreparation(Preparation):
    """Under a43dcd7, or under 6363c04's `--input_rules 1`, a table was read and dealt more coarsely."""

    tries_every_edit = False

    def __init__(self, stored: Mapping[str, Any]) -> None:
        super().__init__(stored)
        self._is_coarse = stored["format_1"]["input_rules"] == 1
        self._tolerance = math.inf if self._is_coarse else TOLERATED_SHARE

    def table(self, table: Table) -> Table:
        return super().table(replace(table, class_names={}) if self._is_coarse else table)

    def columns(self, table: Table, label: str, attributes: Sequence[str], real: Sequence[str]) -> list[Column]:
        if self._is_coarse and "values" not in self.facts:  # +1 and 1 were two values
            spelt = {name: table.categories(name, folded).values for name in (label, *attributes) if name not in real}
            self.facts["values"] = {
                name: values
                for name, values in spelt.items()
                if values != table.categories(name).values and (name == label or len(values) <= MOST_JOINT_VALUES)
            }
        return super().columns(table, label, attributes, real)

    def word_pattern(self) -> str:
        return self._fact("word_pattern", lambda: ATTRIBUTE_WORDS_PATTERN)

    def largest_listed_set(self) -> int:
        return self._fact("largest_listed_set", lambda: 2**31) if self._is_coarse else super().largest_listed_set()

    def editor(self, name: str, dataset: Dataset) -> Editor:
        return former_editor(name, dataset.rows.z.values) or super().editor(name, dataset)

    def rows_to_refit_on(self, val: Rows) -> np.ndarray:
        rng = np.random.default_rng(0)
        return stratified_splits(val.group.codes, rng, val.id, ["val", "refit"], self._tolerance) == "refit"

    def pairs(self, table: Table, column: str) -> np.ndarray:
        return self._with_folded_ids(table, [column]).pair_ids(column)

    def new_splits(self, table: Table, rows: Rows, request: SplitRequest) -> np.ndarray:
        copies = _equal_vectors(table, request.features) if request.features else request.copies
        request = replace(request, copies=copies, drops_repeats=False, tolerance=self._tolerance)
        return table_splits(self._with_folded_ids(table, request.together), rows, strata_of(rows), request)

    def new_encoding(self, table: Table, columns: Sequence[str], is_train: np.ndarray) -> FeatureEncoding:
        return FeatureEncoding([_feature(table, name, is_train) for name in columns])

    def _with_folded_ids(self, table: Table, columns: Sequence[str]) -> Table:
        for column in columns if self._is_coarse else ():
            table = table.with_column(column, table.cells[column].str.lower())
        return table


def _equal_vectors(table: Table, columns: Sequence[str]) -> np.ndarray:
    vectors = [values_in(table, _vector(name)) for name in columns if holds_vectors(table, name)]
    if not vectors:
        return np.arange(len(table))
    keys: list[Hashable] = [row if np.isnan(x).any() else x.tobytes() for row, x in enumerate(np.hstack(vectors))]
    return first_alike(keys)


def _vector(name: str) -> dict[str, Any]:
    return {"name": name, "kind": "vector", "dtype": "float32"}


def _feature(table: Table, name: str, is_train: np.ndarray) -> dict[str, Any]:
    """Declared types and dates were unknown, and no part of a vector was scaled up by over ten times the others."""
    column = _vector(name) if holds_vectors(table, name) else {"name": name, "kind": numbers_or_categories(table, name)}
    if column["kind"] == "category":
        return category_column(table, name, is_train)
    values = values_in(table, column)[is_train]
    known = np.ma.masked_invalid(values.astype(np.float64))
    mean, deviation = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
    scale = np.maximum(deviation, 0.1 * deviation.mean()) if deviation.any() else np.ones_like(deviation)
    figures = {"mean": mean.astype(np.float32).tolist(), "scale": scale.astype(np.float32).tolist()}
    return column | figures | {"marks_empty": bool(np.isnan(values).all(axis=1).any())}
