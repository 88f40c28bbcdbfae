"""A dataset as a run sees it when attribute labels are missing or hidden."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from wilds.datasets.wilds_dataset import WILDSDataset, WILDSSubset

from cdplugin.causal.contexts import ColumnContexts
from cdplugin.core.rows import Column, Rows
from cdplugin.datasets.base import KNOWN_FIELD, AttributeDataset
from cdplugin.datasets.interface import Dataset, Splits


class InferredDataset(AttributeDataset):
    """`given` with other attributes, each known on some rows and inferred on the rest.

    No hidden label, stratum or other metadata comes along, so training and selection cannot read one.
    `record` is what results.json says of the inference.
    """

    def __init__(
        self, given: Dataset, splits: Splits, attributes: Sequence[Column], record: Mapping[str, object]
    ) -> None:
        self.given, self.record, self._splits = given, record, splits
        self._stand_in_for(given)
        self.input_matrix = getattr(given, "input_matrix", None)
        self._split_array = np.asarray(given.split_array, np.int64)
        is_train = np.isin(np.arange(len(given)), splits["train"])
        least: int | None = given.rows.min_group_size
        if record["method"] in ("twins", "classes", "prompts") and (least == 1 or not given.rows.has_few_contexts):
            least = None  # that was a default, and for other groups
        self._adopt(Rows.build(given.rows.label, attributes, (), given.rows.id, least, is_train), {})
        inferred = self._metadata_map.keys() - {"y", KNOWN_FIELD} if record["method"] != "classes" else ()
        for field in inferred:  # WILDS's log names its groups from these
            self._metadata_map[field] = [f"{value} (inferred)" for value in self._metadata_map[field]]
        if record["hides_labels"] and isinstance(given.context_model, ColumnContexts):
            self.context_model = None  # votes on the context are attribute labels too
        WILDSDataset.__init__(self, ".", False, self._split_scheme)

    def get_input(self, idx: int) -> Any:
        return self.given.get_input(idx)

    def get_subset(self, split: str, frac: float = 1.0, transform: Any = None) -> WILDSSubset:
        """--frac chose the rows before the attribute was inferred."""
        return WILDSSubset(self, self._splits[split], transform)


def as_given(dataset: Dataset) -> Dataset:
    return dataset.given if isinstance(dataset, InferredDataset) else dataset


def is_test(split: str) -> bool:
    return "test" in split.split("_")


def has_labelled_test(dataset: Dataset, splits: Splits) -> bool:
    """Whether every test row has its true attribute."""
    known = dataset.rows.is_known
    return known is None or all(known[rows].all() for split, rows in splits.items() if is_test(split))


def tested_dataset(dataset: Dataset, splits: Splits) -> Dataset:
    """Test rows are scored by their true attribute, if they all have one."""
    return as_given(dataset) if has_labelled_test(as_given(dataset), splits) else dataset
