"""The base of our datasets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from wilds.datasets.wilds_dataset import WILDSDataset, WILDSSubset

from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.core.rows import Column, Rows
from cdplugin.data.images import StoredImages
from cdplugin.datasets.interface import split_rows
from cdplugin.editors.base import ContextModel, EditorLike, as_editor
from cdplugin.evaluation.predictions import Predictions
from cdplugin.evaluation.readable import readable
from cdplugin.evaluation.summary import flat, summarise

SPLIT_NAMES = {"train": "Train", "val": "Validation", "test": "Test", "id_test": "Test (training domains)"}
FLIPPED = "_flipped"
KNOWN_FIELD = "attribute_known"  # in the metadata of a dataset in which some rows have no attribute label
_OWN_FIELDS = ("y", "z", "group", "from_source_domain")


class AttributeDataset(WILDSDataset):
    """A WILDS dataset whose rows have a label and one or more attributes.

    Args:
        inputs: For each row a text, a tuple of two texts, a PIL image or a NumPy vector. Override `get_input` to load
            them lazily.
        labels: A name or an integer code for each row.
        attributes: By name, the columns that predictions should ignore. They hold names, codes or real numbers.
        splits: "train", "val" or "test" for each row.
        editor: Rewrites an input into another context, which gives augmentation and a flip rate.
        context_model: Gives the probability of each context for an `Example`.
        strata: By name, columns that divide the evaluation groups without being part of z.
        pairs: An id for each row. Rows that share one are counterfactuals of one another.
        min_group_size: Smaller groups are left out of the worst group.

    Example:
        AttributeDataset(texts, labels, {"topic": topics}, splits)
    """

    defaults: ClassVar[Any] = {}  # run_expt.py flags, or a function of the dataset's options that returns them
    stored_images: StoredImages | None = None
    input_digest: bytes | None = None  # of all inputs, where the dataset has had to read them anyway
    input_matrix: np.ndarray | None = None  # all inputs, where they are the rows of one array in single precision
    _version = "1.0"

    def __init__(
        self,
        inputs: Sequence[Any],
        labels: Any,
        attributes: Mapping[str, Any],
        splits: Sequence[str] | np.ndarray,
        *,
        editor: EditorLike | None = None,
        context_model: ContextModel | None = None,
        strata: Mapping[str, Any] | None = None,
        pairs: np.ndarray | None = None,
        min_group_size: int | None = None,
    ) -> None:
        def columns(named: Mapping[str, Any]) -> list[Column]:
            return [data if isinstance(data, Column) else Column.of(name, data) for name, data in named.items()]

        label, names = columns({"y": labels})[0], np.asarray(splits)
        if not len(inputs) == len(label.codes) == len(names):
            raise UserError(f"There are {len(inputs)} inputs, {len(label.codes)} labels and {len(names)} splits.")
        is_in = {name: names == name for name in SPLIT_NAMES}
        present = [name for name, mask in is_in.items() if mask.any()]
        if len(odd := np.unique(names[~np.logical_or.reduce(list(is_in.values()))])):
            raise unknown("split", odd.tolist()[0], SPLIT_NAMES)
        if lacking := [name for name in ("train", "val", "test") if name not in present]:
            raise UserError(
                f"No row is in the {lacking[0]} split: {len(names):,} rows are too few, or unevenly marked."
            )
        self.inputs, self.context_model = inputs, context_model
        self.editor = None if editor is None else as_editor(editor)
        self.notes: dict[str, object] = {}
        rows = Rows.build(label, columns(attributes), columns(strata or {}), pairs, min_group_size, is_in["train"])
        if absent := sorted(set(rows.classes) - {rows.classes[y] for y in np.unique(rows.y[is_in["train"]])}):
            raise UserError(f"No training row has the label {listing(absent)}. Correct or remove those rows.")
        self._split_names = {name: title for name, title in SPLIT_NAMES.items() if name in present}
        self._split_dict = {name: i for i, name in enumerate(self._split_names)}
        self._split_array = np.select([is_in[name] for name in self._split_dict], list(self._split_dict.values()))
        self._dataset_name, self._data_dir, self._split_scheme = type(self).__name__, ".", "official"
        self._adopt(rows, {})
        super().__init__(".", False, "official")

    def _adopt(self, rows: Rows, other_fields: dict[str, Column]) -> None:
        self.rows = rows
        fields = other_fields | {metadata_field(column): column for column in (*rows.attributes, *rows.strata)}
        fields |= {"z": rows.z, "y": rows.label, "group": rows.group}
        if rows.is_known is not None:
            fields[KNOWN_FIELD] = Column(KNOWN_FIELD, ("no", "yes"), rows.is_known.astype(np.int64))
        self._metadata_fields = list(fields)
        self._metadata_map: dict[str, list[Any]] = {field: list(column.values) for field, column in fields.items()}
        self._metadata_array = torch.from_numpy(np.column_stack([column.codes for column in fields.values()]))
        self._y_array, self._y_size, self._n_classes = torch.from_numpy(rows.y), 1, len(rows.classes)

    def _add_coarse_domain_metadata(self) -> None:
        """As WILDS's own, which goes through the rows one by one."""
        self._metadata_map["from_source_domain"] = [False, True]
        self._metadata_fields.append("from_source_domain")
        is_source = torch.from_numpy(np.isin(self.split_array, self.source_domain_splits))
        self._metadata_array = torch.column_stack([self._metadata_array, is_source.long()])

    def _stand_in_for(self, other: WILDSDataset) -> None:
        """Takes over all that a wrapper shares with the dataset within it."""
        self.editor, self.context_model, self.notes = other.editor, other.context_model, dict(other.notes)
        self.stored_images = other.stored_images
        self._split_dict, self._split_names = dict(other.split_dict), dict(other.split_names)
        for name in ("_dataset_name", "_data_dir", "_split_scheme", "_original_resolution", "_source_domain_splits"):
            if hasattr(other, name):
                setattr(self, name, getattr(other, name))

    def get_input(self, idx: int) -> Any:
        return self.inputs[idx]

    def get_subset(self, split: str, frac: float = 1.0, transform: Any = None) -> WILDSSubset:
        """`frac` keeps or drops an id as a whole, alike in a split and its flipped twin."""
        indices = super().get_subset(split).indices
        if frac < 1:
            ids = np.unique(self.rows.id[split_rows(self, split.removesuffix(FLIPPED))])
            kept = np.random.default_rng(0).permutation(ids)[: round(frac * len(ids))]
            indices = indices[np.isin(self.rows.id[indices], kept)]
        return WILDSSubset(self, indices, transform)

    def eval(
        self, y_pred: torch.Tensor, y_true: torch.Tensor, metadata: torch.Tensor, prediction_fn: Any = None
    ) -> tuple[dict[str, float], str]:
        """WILDS's interface: predicted labels of one split. Hosts add what needs logits or pairs."""

        def coded(column: Column, field: str | None = None) -> Column:
            codes = metadata[:, self.metadata_fields.index(field or metadata_field(column))].numpy()
            known = None if column.known is None else metadata[:, self.metadata_fields.index(KNOWN_FIELD)].numpy() > 0
            return replace(column, codes=codes, numbers=None, known=known)

        rows = replace(
            self.rows,
            id=np.arange(len(y_true)),
            label=replace(self.rows.label, codes=y_true.numpy()),
            attributes=tuple(map(coded, self.rows.attributes)),
            strata=tuple(map(coded, self.rows.strata)),
            z=coded(self.rows.z, "z"),
            group=coded(self.rows.group, "group"),
        )
        pred = y_pred if prediction_fn is None else prediction_fn(y_pred)
        summary = summarise(Predictions(rows, None, pred.numpy()))
        return flat(summary), readable({"": summary}) + "\n"


def metadata_field(column: Column) -> str:
    return f"attribute_{column.name}" if column.name in _OWN_FIELDS else column.name
