"""Which split each row of a user's table is in."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import Rows
from cdplugin.data.layouts import SPLIT_WORDS
from cdplugin.data.splits import SEVENTY_TEN_TWENTY, TOLERATED_SHARE, linked_units, plant_shortcut, stratified_splits
from cdplugin.data.tables import Table, code_of

_SPLIT_SPELLINGS = {**SPLIT_WORDS, "0": "train", "1": "val", "2": "test"}
_TITLES = {"train": "training", "val": "validation", "test": "test"}
_A_FIFTH = ["train", "test", *["train"] * 3]
_AN_EIGHTH = ["train", "val", *["train"] * 6]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitRequest:
    """The options of `table` that shape its splits. `pairs` and `copies` point each row to the first of its kind."""

    column: str | None
    pairs: np.ndarray
    copies: np.ndarray
    together: Sequence[str]  # rows that share a value of one of these columns stay together
    features: Sequence[str]
    holdout: str | None
    correlation: float | None
    seed: int
    drops_repeats: bool = True
    tolerance: float = TOLERATED_SHARE


def strata_of(rows: Rows) -> np.ndarray:
    strata = rows.y * len(rows.z.values) + rows.z.codes
    return strata if rows.is_known is None else 2 * strata + rows.is_known  # each split gets its share of the labels


def what_is_asked(table: Table, request: SplitRequest) -> str:
    """A digest of what the data itself says of its splits. A stored run's own splits would hide a change in it."""
    given = given_splits(table, request.column)
    columns = [*([] if given is None else [given]), *map(table.pair_ids, request.together)]
    return hashlib.sha256(repr([column.tolist() for column in columns]).encode()).hexdigest()[:16]


def table_splits(table: Table, rows: Rows, strata: np.ndarray, request: SplitRequest) -> np.ndarray:
    """A split for each row. One that is left out gets ""."""
    rng = np.random.default_rng(request.seed)
    firsts = {name: table.pair_ids(name) for name in request.together}
    units = linked_units(request.pairs, request.copies, *firsts.values())

    def deal(among: np.ndarray, pattern: Sequence[str]) -> np.ndarray:
        return stratified_splits(strata[among], rng, units[among], pattern, request.tolerance)

    splits = given_splits(table, request.column)
    if splits is None:
        splits = deal(np.arange(len(table)), SEVENTY_TEN_TWENTY)
        if n_repeats := (request.copies != np.arange(len(table))).sum():
            log.info("%d rows repeat an earlier input, and stay in its split (see allow_repeats).", n_repeats)
        if firsts and len(set(splits.tolist())) < len(_TITLES):
            raise UserError(
                f"keep_together={','.join(firsts)} joins the rows into {len(np.unique(units))} set(s), too few to "
                "fill the training, validation and test splits. Choose a column with more values."
            )
    else:
        _check_whole(table, splits, request.pairs, firsts)
        if request.drops_repeats:
            _drop_repeats(splits, linked_units(request.pairs, request.copies), rows)
        if "test" not in splits and not request.column:
            splits[splits == "train"] = deal(splits == "train", _A_FIFTH)
            log.warning("No file holds test rows, so a fifth of the training rows serve as those.")
        if "val" not in splits:
            splits[splits == "train"] = deal(splits == "train", _AN_EIGHTH)
            log.warning("No row is marked as validation, so an eighth of the training rows serve as it.")
    if request.holdout is not None:
        _hold_out(splits, rows, units, request.holdout)
    if request.correlation is not None:
        _plant(splits, rows, request.correlation, rng)
    return splits


def _check_whole(table: Table, splits: np.ndarray, pairs: np.ndarray, firsts: Mapping[str, np.ndarray]) -> None:
    if len(torn := np.flatnonzero(splits != splits[pairs])):
        raise UserError(f"{table.where(torn[0])}: this row and its pair are in different splits.")
    for name, first in firsts.items():
        if len(torn := np.flatnonzero(splits != splits[first])):
            raise UserError(
                f"{table.where(torn[0])}: keep_together={name} cannot hold, since the given splits put "
                f"{table.texts(name)[torn[0]][:60]!r} in {splits[first[torn[0]]]} and in {splits[torn[0]]}. "
                "Move those rows, or drop keep_together or the given splits."
            )


def given_splits(table: Table, column: str | None) -> np.ndarray | None:
    """Those that the column or the files' names state, if any do."""
    return _marked_splits(table, column) if column else _splits_of_files(table)


def _hold_out(splits: np.ndarray, rows: Rows, units: np.ndarray, value: str) -> None:
    """Makes one attribute value the test split."""
    if len(rows.attributes) > 1:
        raise UserError("holdout needs a single attribute column: the domain.")
    is_new = rows.z.codes == code_of(value, rows.z.values, "holdout value")
    leaks = np.isin(units, units[is_new]) & ~is_new
    if leaks.any():
        log.warning("Left out %d rows that repeat or belong with a row of the held-out domain.", leaks.sum())
    splits[splits == "test"] = "id_test"
    splits[is_new], splits[leaks] = "test", ""


def _plant(splits: np.ndarray, rows: Rows, correlation: float, rng: np.random.Generator) -> None:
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


def _drop_repeats(splits: np.ndarray, units: np.ndarray, rows: Rows) -> None:
    """A model that has met a row is flattered by it. The later split stays whole, since it is what gets reported."""
    for earlier, later in combinations(_TITLES, 2):
        is_own = splits == earlier
        repeats = is_own & np.isin(units, units[splits == later])
        if lost := sorted(set(rows.y[is_own].tolist()) - set(rows.y[is_own & ~repeats].tolist())):
            raise UserError(
                f"Every {_TITLES[earlier]} row with the label {rows.classes[lost[0]]!r} repeats a {_TITLES[later]} "
                "row, so the scores would measure memory. Give splits of different rows. If equal inputs really are "
                "different cases, add allow_repeats=true."
            )
        if repeats.any():
            splits[repeats] = ""
            log.warning(
                "Left out %d %s rows that repeat a %s row, and would flatter the scores.",
                *(repeats.sum(), _TITLES[earlier], _TITLES[later]),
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
