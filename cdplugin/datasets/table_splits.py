"""Which split each row of a user's table is in."""

import logging
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import Rows
from cdplugin.datasets.splitting import linked_units, plant_shortcut, stratified_splits
from cdplugin.files.layouts import SPLIT_WORDS
from cdplugin.files.tables import Table, code_of

_SPLIT_SPELLINGS = {**SPLIT_WORDS, "0": "train", "1": "val", "2": "test"}
_TITLES = {"train": "training", "val": "validation", "test": "test"}
_A_FIFTH = ["train", "test", *["train"] * 3]
_AN_EIGHTH = ["train", "val", *["train"] * 6]

log = logging.getLogger(__name__)


def table_splits(
    table: Table,
    column: str | None,
    rows: Rows,
    pairs: np.ndarray,
    copies: np.ndarray,
    together: Sequence[str],
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """A split for each row, and a number for each set of rows that belong in one split.

    `pairs` and `copies` point each row to the first of its kind. Rows that share a value of `together` stay together.
    """
    strata = rows.y * len(rows.z.values) + rows.z.codes
    if rows.is_known is not None:  # so that each split gets its share of the labels
        strata = 2 * strata + rows.is_known
    firsts = {name: table.pair_ids(name) for name in together}
    units = linked_units(pairs, copies, *firsts.values())
    splits = given_splits(table, column)
    if splits is None:
        splits = stratified_splits(strata, rng, units, input_rules=table.input_rules)
        if together and len(set(splits.tolist())) < len(_TITLES):
            raise UserError(
                f"keep_together={','.join(together)} joins the rows into {len(np.unique(units))} set(s), too few to "
                "fill the training, validation and test splits. Choose a column with more values."
            )
        return splits, units
    if len(torn := np.flatnonzero(splits != splits[pairs])):
        raise UserError(f"{table.where(torn[0])}: this row and its pair are in different splits.")
    for name, first in firsts.items():
        if len(torn := np.flatnonzero(splits != splits[first])):
            raise UserError(
                f"{table.where(torn[0])}: keep_together={name} cannot hold, since the given splits put "
                f"{table.texts(name)[torn[0]][:60]!r} in {splits[first[torn[0]]]} and in {splits[torn[0]]}. "
                "Move those rows, or drop keep_together or the given splits."
            )
    _warn_of_leaks(splits, units)
    if "test" not in splits and not column:
        _take_from_training(splits, strata, units, _A_FIFTH, rng, table.input_rules)
        log.warning("No file holds test rows, so a fifth of the training rows serve as those.")
    if "val" not in splits:
        _take_from_training(splits, strata, units, _AN_EIGHTH, rng, table.input_rules)
        log.warning("No row is marked as validation, so an eighth of the training rows serve as it.")
    return splits, units


def given_splits(table: Table, column: str | None) -> np.ndarray | None:
    """Those that the column or the files' names state, if any do."""
    return _marked_splits(table, column) if column else _splits_of_files(table)


def hold_out(splits: np.ndarray, rows: Rows, units: np.ndarray, value: str) -> None:
    """Makes one attribute value the test split. A row that is left out gets the split ""."""
    if len(rows.attributes) > 1:
        raise UserError("holdout needs a single attribute column: the domain.")
    is_new = rows.z.codes == code_of(value, rows.z.values, "holdout value")
    leaks = np.isin(units, units[is_new]) & ~is_new
    if leaks.any():
        log.warning("Left out %d rows that repeat or belong with a row of the held-out domain.", leaks.sum())
    splits[splits == "test"] = "id_test"
    splits[is_new], splits[leaks] = "test", ""


def plant(splits: np.ndarray, rows: Rows, correlation: float, rng: np.random.Generator) -> None:
    train = np.flatnonzero(splits == "train")
    kept = train[plant_shortcut(rows.y[train], rows.z.codes[train], rows.classes, correlation, rng)]
    splits[np.setdiff1d(train, kept)] = ""
    log.info("correlation=%g keeps %d of %d training rows.", correlation, len(kept), len(train))


def _splits_of_files(table: Table) -> np.ndarray | None:
    """None unless the files are of several splits."""
    splits = np.array([origin.split or "train" for origin in table.origins], "U7")[table.origin_of_row]
    if len(set(splits.tolist())) == 1:
        return None
    if "train" not in splits:
        raise UserError("The data has files for validation and test, but none for training. Give one as path.")
    return splits


def _take_from_training(
    splits: np.ndarray, strata: np.ndarray, units: np.ndarray, pattern: list[str], rng: np.random.Generator, rules: int
) -> None:
    train = np.flatnonzero(splits == "train")
    splits[train] = stratified_splits(strata[train], rng, units[train], pattern, rules)


def _warn_of_leaks(splits: np.ndarray, units: np.ndarray) -> None:
    for earlier, later in combinations(_TITLES, 2):
        if n_leaks := np.isin(units[splits == later], units[splits == earlier]).sum():
            log.warning(
                "The %s and %s splits share rows: %d %s rows repeat a %s row, which flatters the scores.",
                *(_TITLES[earlier], _TITLES[later], n_leaks, _TITLES[later], _TITLES[earlier]),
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
