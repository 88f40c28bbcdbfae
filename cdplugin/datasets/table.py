"""The user's own file as a dataset."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from cdplugin.causal.contexts import ColumnContexts
from cdplugin.core.choices import INPUT_RULES, Missing
from cdplugin.core.errors import UserError, listing
from cdplugin.core.options import Count, Index, Probability
from cdplugin.core.rows import Rows
from cdplugin.datasets.base import AttributeDataset
from cdplugin.datasets.pairs import pair_editor
from cdplugin.datasets.splitting import first_alike, linked_units, plant_shortcut, stratified_splits
from cdplugin.files.images import load_image
from cdplugin.files.records import folded
from cdplugin.files.suspicions import are_vectors
from cdplugin.files.tables import Table, code_of, split_names
from cdplugin.inputs.image import IMAGE
from cdplugin.inputs.stored_images import StoredImages
from cdplugin.inputs.text import TEXT, text_key

_SPLIT_SPELLINGS = {
    **dict.fromkeys(["train", "training", "0"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "1"], "val"),
    **dict.fromkeys(["test", "testing", "2"], "test"),
}
log = logging.getLogger(__name__)


class TableDataset(AttributeDataset):
    """Your own CSV, TSV, JSON, JSON lines, Parquet or xlsx file, of texts or image paths."""

    @staticmethod
    def defaults(options: Mapping[str, Any]) -> dict[str, Any]:
        return dict((IMAGE if "image" in options else TEXT).defaults)

    def __init__(
        self,
        input_rules: int = INPUT_RULES,
        root_dir: str = "data",
        *,
        path: str,
        label: str,
        attribute: str,
        text: str | None = None,
        image: str | None = None,
        continuous: str | None = None,
        split: str | None = None,
        pair: str | None = None,
        contexts: str | None = None,
        holdout: str | None = None,
        correlation: Probability | None = None,
        missing: Missing = "error",
        encoding: str | None = None,
        min_group_size: Count | None = None,
        data_seed: Index = 0,
    ) -> None:
        source = text or image
        if source is None or (text and image):
            raise UserError("table needs one of text=COLUMN and image=COLUMN.")
        extras = [name for name in (split, pair, *split_names(contexts)) if name]
        self._kind = IMAGE if image else TEXT
        table = Table.read(path, [source, label, *split_names(attribute), *extras], encoding=encoding)
        table = replace(table, input_rules=input_rules)
        names, real = table.expand(split_names(attribute)), [folded(name) for name in split_names(continuous)]
        if len({folded(name) for name in (source, label, *names)}) < 2 + len(names):
            raise UserError("The input, the label and each attribute must be different columns.")
        if not set(real) <= set(map(folded, names)):
            raise UserError(f"continuous={continuous} must name columns that attribute= lists too.")
        remedy = None if missing == "drop" else ", or add missing=drop to leave such rows out"
        every_row = table.cells.index
        categories = [label, *names]
        if split:
            categories.append(split)
        table = table.complete(categories, [source], remedy)
        rows = Rows.build(table.labels(label), [table.attribute(name, folded(name) in real) for name in names])

        if text and input_rules > 1 and are_vectors(table.cells[text]):
            raise UserError(f"text={text} names a column of vectors, not of texts. Name the column of texts.")
        file = Path(path).expanduser()
        inputs = [self._kind.located(cell, file) for cell in table.texts(source)]
        images = StoredImages(inputs, load_image, root_dir) if image else None
        keys: list[Any] = _image_keys(images, table) if images else [text_key(cell).casefold() for cell in inputs]
        pairs = _pairs(table, pair, rows) if pair else np.arange(len(table))
        rng = np.random.default_rng(data_seed)
        splits = _splits(table, split, rows, pairs, linked_units(pairs, first_alike(keys)), holdout, rng)
        if correlation is not None:
            _plant(splits, rows, correlation, rng)
        kept = np.flatnonzero(splits != "")
        used = rows.take(kept)
        if images:
            self.input_digest = hashlib.sha256(b"".join(keys[row] for row in kept)).digest()
            images.paths = [inputs[row] for row in kept]
            self.stored_images = images
        super().__init__(
            [inputs[row] for row in kept],
            used.label,
            {column.name: column for column in used.attributes},
            splits[kept],
            editor=pair_editor(inputs, pairs, rows.z.codes, self._kind, input_rules) if pair else None,
            pairs=every_row.get_indexer(table.cells.index)[pairs[kept]],  # ids are positions in the file
            min_group_size=min_group_size,
        )
        if contexts:
            votes = _votes(table, table.expand(split_names(contexts)), rows.z.values)
            self.context_model = ColumnContexts(votes[kept], rows.take(np.flatnonzero(splits == "train")).counts())

    def get_input(self, idx: int) -> Any:
        return self._kind.load(self.inputs[idx])


def _image_keys(images: StoredImages, table: Table) -> list[bytes]:
    """Reads every new image now, so that a bad one is named before training."""
    keys = []
    for position in range(len(table)):
        try:
            keys.append(images.key(position))
        except UserError as error:
            raise UserError(f"{table.where(position)}: {error}") from None
    images.save()
    return keys


def _pairs(table: Table, column: str, rows: Rows) -> np.ndarray:
    """For each row, the first row of its pair. A row with an empty cell has no pair."""
    pairs = table.pair_ids(column)
    if len(changed := np.flatnonzero(rows.y != rows.y[pairs])):
        raise UserError(
            f"{table.where(changed[0])}: the label changes within the pair {table.texts(column)[changed[0]]!r}. "
            "Pairs must keep their label; empty the pair cell of those that do not."
        )
    if (rows.z.codes == rows.z.codes[pairs]).all():
        raise UserError(f"No two rows that share a value of {column!r} differ in their attribute, so none is a pair.")
    return pairs


def _splits(
    table: Table,
    column: str | None,
    rows: Rows,
    pairs: np.ndarray,
    units: np.ndarray,
    holdout: str | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """A split for each row, or "" for a row that is left out."""
    strata = rows.y * len(rows.z.values) + rows.z.codes
    if column is None:
        splits = stratified_splits(strata, rng, units, input_rules=table.input_rules)
    else:
        splits = _marked_splits(table, column)
        if len(torn := np.flatnonzero(splits != splits[pairs])):
            raise UserError(f"{table.where(torn[0])}: this row and its pair are in different splits.")
        _warn_of_leaks(splits, units)
        if "val" not in splits:
            train = np.flatnonzero(splits == "train")
            an_eighth = ["train", "val", *["train"] * 6]
            splits[train] = stratified_splits(strata[train], rng, units[train], an_eighth, table.input_rules)
            log.warning("No row is marked as validation, so an eighth of the training rows serve as it.")
    if holdout is not None:
        if len(rows.attributes) > 1:
            raise UserError("holdout needs a single attribute column: the domain.")
        is_new = rows.z.codes == code_of(holdout, rows.z.values, "holdout value")
        leaks = np.isin(units, units[is_new]) & ~is_new
        if leaks.any():
            log.warning("Left out %d rows that repeat or pair with a row of the held-out domain.", leaks.sum())
        splits[splits == "test"] = "id_test"
        splits[is_new], splits[leaks] = "test", ""
    return splits


def _warn_of_leaks(splits: np.ndarray, units: np.ndarray) -> None:
    titles = {"train": "training", "val": "validation", "test": "test"}
    for earlier, later in combinations(titles, 2):
        if n_leaks := np.isin(units[splits == later], units[splits == earlier]).sum():
            log.warning(
                "The %s and %s splits share rows: %d %s rows repeat a %s row, which flatters the scores.",
                *(titles[earlier], titles[later], n_leaks, titles[later], titles[earlier]),
            )


def _marked_splits(table: Table, column: str) -> np.ndarray:
    marked = table.categories(column)
    for code, value in enumerate(marked.values):
        if value.casefold() not in _SPLIT_SPELLINGS:
            where = table.where(int((marked.codes == code).argmax()))
            raise UserError(f"{where}: the split is {value!r}, which is none of train, val and test.")
    if any(value.isdigit() for value in marked.values) and marked.values != ("0", "1", "2"):
        raise UserError(f"The splits {listing(marked.values)} are ambiguous. Name them train, val and test.")
    return np.array([_SPLIT_SPELLINGS[value.casefold()] for value in marked.values], "U7")[marked.codes]


def _plant(splits: np.ndarray, rows: Rows, correlation: float, rng: np.random.Generator) -> None:
    train = np.flatnonzero(splits == "train")
    kept = train[plant_shortcut(rows.y[train], rows.z.codes[train], rows.classes, correlation, rng)]
    splits[np.setdiff1d(train, kept)] = ""
    log.info("correlation=%g keeps %d of %d training rows.", correlation, len(kept), len(train))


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
