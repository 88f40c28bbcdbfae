"""The user's own data as a dataset."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd

from cdplugin.causal.contexts import ColumnContexts
from cdplugin.core.errors import UserError, listing
from cdplugin.core.options import Count, Index, Missing, Probability, Share
from cdplugin.core.rows import Rows
from cdplugin.data.attributes import continuous_among, no_attribute, with_columns_of, words_column, words_in
from cdplugin.data.examples import column_names, table_inputs
from cdplugin.data.formats.source import Reading
from cdplugin.data.kinds import KINDS, TEXT
from cdplugin.data.layouts import Part, parts_of
from cdplugin.data.masks import MaskedImages, masks_of_table
from cdplugin.data.recoding import recoded
from cdplugin.data.records import folded
from cdplugin.data.tables import Table
from cdplugin.datasets.base import AttributeDataset
from cdplugin.datasets.preparation import Preparation
from cdplugin.datasets.table_splits import SplitRequest
from cdplugin.editors.backgrounds import BackgroundEditor
from cdplugin.editors.pairs import pair_editor


class TableDataset(AttributeDataset):
    """Your own file, folder or DataFrame, of texts, pairs of texts, images or features."""

    @staticmethod
    def defaults(options: Mapping[str, Any]) -> dict[str, Any]:
        return dict(next((kind for kind in KINDS.values() if options.get(kind.option)), TEXT).defaults)

    def __init__(
        self,
        root_dir: str = "data",
        preparation: Preparation | None = None,
        *,
        path: str | pd.DataFrame,
        label: str,
        attribute: str | None = None,
        text: str | None = None,
        image: str | None = None,
        features: str | None = None,
        attribute_words: str | None = None,
        attribute_path: str | None = None,
        continuous: str | None = None,
        label_map: str | dict[Any, Any] | None = None,
        threshold: Share | None = None,
        split: str | None = None,
        val_path: str | pd.DataFrame | None = None,
        test_path: str | pd.DataFrame | None = None,
        keep_together: str | None = None,
        allow_repeats: bool = False,
        pair: str | None = None,
        contexts: str | None = None,
        masks: str | None = None,
        holdout: str | None = None,
        correlation: Probability | None = None,
        missing: Missing = "error",
        missing_attribute: Literal["error", "keep"] = "error",
        encoding: str | None = None,
        header: bool = True,
        min_group_size: Count | None = None,
        data_seed: Index = 0,
    ) -> None:
        parts = _parts(path, val_path, test_path, split)
        reading = Reading(encoding, header, finds_every_key="*" in f"{features}{attribute}")
        inputs = table_inputs(text, image, features, parts[0], reading, root_dir)
        self.preparation = preparation = preparation or Preparation()
        voting, together = (column_names(option, parts[0], reading) for option in (contexts, keep_together))
        own_attributes = [] if attribute_path else column_names(attribute, parts[0], reading)
        others = [name for name in (split, pair, *voting, *together) if name]
        wanted = [*inputs.columns, label, *own_attributes, *others]
        if masks is not None and (pair or not image):
            raise UserError("masks= makes the editor of a table of images. It needs image=COLUMN, and no pair=.")
        optional = [masks] if masks else []  # it may be a folder instead
        table = Table.of_parts(parts, wanted, optional, reading, [*inputs.intact, *optional])
        if attribute_path:
            table, names = with_columns_of(attribute_path, attribute, table, label)
        else:
            names = table.expand(own_attributes)
        table = preparation.table(table)

        real = continuous_among(names, continuous, label)
        filled = inputs.settle_columns(table, label, names, table.expand(others))
        remedy = None if missing == "drop" else ", or add missing=drop to leave such rows out"
        required = [label, *([] if missing_attribute == "keep" else names), *([split] if split else [])]
        advice = dict.fromkeys(names, f"{remedy}, or missing_attribute=keep to have their attribute inferred")
        table = table.complete(required, filled, remedy, advice)
        final, n_unmapped = recoded(table, label, [name for name in names if name not in real], threshold, label_map)
        table = table.only(np.isin(table.positions, final.positions))  # a feature keeps its shares
        labels, *attributes = preparation.columns(final, label, names, real)
        if attribute_words is not None:
            if not text:
                raise UserError("attribute_words looks for words in texts, so it needs text=COLUMN.")
            attributes.append(words_column(table, attribute_words, inputs.columns, preparation.word_pattern()))
        rows = Rows.build(labels, attributes or [no_attribute(len(table))])
        _check_complete(rows, pair=pair, contexts=contexts, holdout=holdout, correlation=correlation)

        alone, copies = np.arange(len(table)), inputs.copies(table)
        pairs = _checked_pairs(preparation.pairs(table, pair), table, pair, rows) if pair else alone
        request = SplitRequest(
            column=split,
            pairs=pairs,
            copies=alone if allow_repeats else copies,
            together=table.expand(together),
            features=inputs.columns if features else (),
            holdout=holdout,
            correlation=correlation,
            seed=data_seed,
        )
        splits = preparation.splits(table, rows, request)
        kept, cells = np.flatnonzero(splits != ""), inputs.cells(table, splits == "train", preparation.encoding)
        used, self._kind = rows.take(kept), inputs.kind
        self.input_digest, self.stored_images = inputs.stored(kept)
        super().__init__(
            [cells[row] for row in kept],
            used.label,
            {column.name: column for column in used.attributes},
            splits[kept],
            editor=pair_editor(cells, pairs, rows.z.codes, self._kind, preparation.largest_listed_set())
            if pair
            else None,
            pairs=table.positions[pairs[kept]],
            min_group_size=min_group_size,
        )
        self.notes |= inputs.notes
        self.notes["label_type"] = final.types.get(label)
        if attribute_words is not None and not names and self._kind is TEXT:
            self.contexts_of = partial(words_in, attribute_words, inputs.columns, preparation.word_pattern())
        if label_map is not None:
            self.notes["dropped_by_label_map"] = n_unmapped
        if masks is not None:
            mask_cells = masks_of_table(table.only(splits != ""), masks, self.inputs)
            images = MaskedImages(self.stored_images or self.inputs, mask_cells, root_dir)
            self.editor = BackgroundEditor(images, self.rows, self.split_array)
        if contexts:
            votes = _votes(table, table.expand(voting), rows.z.values)
            self.context_model = ColumnContexts(votes[kept], rows.take(np.flatnonzero(splits == "train")).counts())

    def get_input(self, idx: int) -> Any:
        return self._kind.load(self.inputs[idx])


def _parts(path: Any, val_path: Any, test_path: Any, split_column: str | None) -> list[Part]:
    parts = parts_of(path)
    for split, data in (("val", val_path), ("test", test_path)):
        if data is None:
            continue
        if split_column:
            raise UserError(f"split={split_column} and {split}_path both say where rows belong. Drop one.")
        own = parts_of(data)
        if any(part.split == split for part in parts) or len({part.split for part in own}) > 1:
            raise UserError(
                f"With {split}_path, it and path must each hold one split. Give their own files or folders."
            )
        parts += [part._replace(split=split) for part in own]
    return parts


def _check_complete(rows: Rows, **options: Any) -> None:
    for name, value in options.items():
        if value is not None and rows.is_known is not None:
            raise UserError(f"{name} needs an attribute on every row. Give one, or drop {name}.")


def _checked_pairs(pairs: np.ndarray, table: Table, column: str, rows: Rows) -> np.ndarray:
    if len(changed := np.flatnonzero(rows.y != rows.y[pairs])):
        raise UserError(
            f"{table.where(changed[0])}: the label changes within the pair {table.texts(column)[changed[0]]!r}. "
            "Pairs must keep their label; empty the pair cell of those that do not."
        )
    if (rows.z.codes == rows.z.codes[pairs]).all():
        raise UserError(f"No two rows that share a value of {column!r} differ in their attribute, so none is a pair.")
    return pairs


def _votes(table: Table, columns: list[str], values: Sequence[str]) -> np.ndarray:
    """Columns are matched to attribute values by the end of their name, never by their order."""
    longest_first = sorted(values, key=len, reverse=True)
    owner = {next((v for v in longest_first if folded(c).endswith(folded(v))), None): c for c in columns}
    if len(columns) != len(values) or set(owner) != set(values):
        raise UserError(f"contexts= needs one column for each of {listing(values)}, with a name that ends in it.")
    votes = np.column_stack([table.numbers(owner[value]) for value in values])
    if len(bad := np.flatnonzero((votes < 0).any(axis=1) | (votes.sum(axis=1) <= 0))):
        raise UserError(f"{table.where(bad[0])}: the contexts' votes must be non-negative and not all zero.")
    return votes
