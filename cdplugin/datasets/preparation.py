"""What a run decides about its data, kept as facts: a stored run is given them again, and decides nothing anew."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cdplugin.core.errors import UserError
from cdplugin.core.rows import Column, Rows
from cdplugin.data.attributes import attribute_column
from cdplugin.data.features import FeatureEncoding
from cdplugin.data.recoding import with_class_names
from cdplugin.data.splits import first_alike, stratified_splits
from cdplugin.data.tables import DATA_HAS_CHANGED, Table
from cdplugin.data.words import CUE_PATTERN
from cdplugin.datasets.interface import Dataset
from cdplugin.datasets.table_splits import SplitRequest, strata_of, table_splits, what_is_asked
from cdplugin.editors.base import Editor
from cdplugin.editors.names import editor_named
from cdplugin.editors.pairs import LARGEST_LISTED_SET

_LETTERS = {"train": "t", "val": "v", "test": "e", "id_test": "i", "": "-"}


class Preparation:
    """`facts` is the `preparation` of run.json (docs/formats.md). Whatever it lacks is decided, and added to it."""

    tries_every_edit = True  # in a flipped split, where an editor lists several for one context

    def __init__(self, stored: Mapping[str, Any] | None = None) -> None:
        self.facts = dict(stored or {})
        self._is_stored = stored is not None

    def table(self, table: Table) -> Table:
        """With its classes' names. A stored run's digest vouches for its cells, so they are not questioned again."""
        names = self._fact("class_names", lambda: dict(table.class_names))
        if not names.keys() <= set(table.cells):
            raise UserError(DATA_HAS_CHANGED)
        return with_class_names(replace(table, is_questioned=not self._is_stored), names)

    def columns(self, table: Table, label: str, attributes: Sequence[str], real: Sequence[str]) -> list[Column]:
        """The label's and then each attribute's."""
        stored = self.facts.get("values", {})
        table = replace(table, stored_values={name: values for name, values in stored.items() if values})
        continuous = {*real, *(name for name, values in stored.items() if not values)}
        columns = [table.labels(label), *(attribute_column(table, name, name in continuous) for name in attributes)]
        self.facts["values"] = {c.name: list(c.values) if c.numbers is None else None for c in columns}
        return columns

    def word_pattern(self) -> str:
        return self._fact("word_pattern", lambda: CUE_PATTERN)

    def pairs(self, table: Table, column: str) -> np.ndarray:
        """For each row, the first row of its pair."""
        return table.pair_ids(column)

    def largest_listed_set(self) -> int:
        return self._fact("largest_listed_set", lambda: LARGEST_LISTED_SET)

    def splits(self, table: Table, rows: Rows, request: SplitRequest) -> np.ndarray:
        """Each row's, or "" for one that is left out."""

        def letters() -> str:
            return "".join(map(_LETTERS.__getitem__, self.new_splits(table, rows, request).tolist()))

        asked, names = what_is_asked(table, request), {letter: name for name, letter in _LETTERS.items()}
        if self._fact("splits_asked", lambda: asked) != asked or len(self._fact("splits", letters)) != len(table):
            raise UserError(DATA_HAS_CHANGED)
        return np.array([names[letter] for letter in self.facts["splits"]], "U7")

    def encoding(self, table: Table, columns: Sequence[str], is_train: np.ndarray) -> FeatureEncoding:
        encoding = FeatureEncoding(self._fact("features", lambda: self.new_encoding(table, columns, is_train).columns))
        if encoding.names != list(columns):
            raise UserError(DATA_HAS_CHANGED)
        return encoding

    def editor(self, name: str, dataset: Dataset) -> Editor:
        return editor_named(name, dataset)

    def rows_to_refit_on(self, val: Rows) -> np.ndarray:
        """Marks half of validation."""
        return stratified_splits(val.group.codes, np.random.default_rng(0), val.id, ["val", "refit"]) == "refit"

    def new_splits(self, table: Table, rows: Rows, request: SplitRequest) -> np.ndarray:
        # Strata are dealt in the order in which they first occur, so what the classes are called moves no row.
        return table_splits(table, rows, first_alike(strata_of(rows).tolist()), request)

    def new_encoding(self, table: Table, columns: Sequence[str], is_train: np.ndarray) -> FeatureEncoding:
        return FeatureEncoding.fit(table, columns, is_train)

    def _fact(self, name: str, decide: Callable[[], Any]) -> Any:
        if name not in self.facts:
            self.facts[name] = decide()
        return self.facts[name]
