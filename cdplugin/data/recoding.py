"""Labels as they come: shares of raters, and ratings that are to be merged."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from cdplugin.core.errors import UserError, listing
from cdplugin.data.spellings import cell_text, value_key
from cdplugin.data.tables import Table

_RANGE = re.compile(r"(-?\d+(?:\.\d+)?) ?[-–] ?(-?\d+(?:\.\d+)?)")

log = logging.getLogger(__name__)


def is_at_least(shares: np.ndarray, threshold: float) -> np.ndarray:
    """A share of 0.7 that was once held in single precision is 0.69999999, and counts too."""
    return shares >= min(threshold, float(np.float32(threshold)))


def cut_shares(table: Table, columns: Sequence[str], threshold: float) -> tuple[Table, list[str]]:
    """A share from `threshold` up becomes 1, and the rest 0. Also returns which of the columns held shares."""
    cut = []
    for name in columns:
        shares, is_empty = table.numbers_or_nan(name), table.is_missing(name)
        given = shares[~is_empty]
        if ((given >= 0) & (given <= 1)).all() and not np.isin(given, [0, 1]).all():
            table = table.with_column(name, np.select([is_empty, is_at_least(shares, threshold)], ["", "1"], "0"))
            cut.append(name)
    return table, cut


class LabelMap:
    """From a mapping, its JSON, or a list such as 1-2:bad,4:good,5:good."""

    def __init__(self, given: str | Mapping[Any, Any]) -> None:
        pairs = _pairs_in(given) if isinstance(given, str) else given.items()
        self._pairs = [(cell_text(key), cell_text(name)) for key, name in pairs]
        if not self._pairs or not all(key and name for key, name in self._pairs):
            raise UserError(f"label_map must list values with their classes, as in 1-2:bad,4-5:good, not {given!r}.")
        self.classes = list(dict.fromkeys(name for _, name in self._pairs))

    def mapped(self, table: Table, column: str) -> Table:
        """Without the rows whose label is not listed."""
        table.check_spellings(column)
        labels = table.categories(column)
        keys = list(map(table.key_of, labels.values))
        classes = list(map(self.class_of, keys))
        if not any(classes):
            raise UserError(
                f"label_map lists none of the values of {column!r}: {listing(labels.values)}. "
                "Each entry is a value of the file, a colon, and its new class."
            )
        unlisted = [code for code, name in enumerate(classes) if not name]
        if idle := [key for key, _ in self._pairs if not any(_covers(key, value) for value in keys)]:
            _refuse_typos(idle, [keys[code] for code in unlisted])
            log.warning("label_map lists %s, which no row has as its %s.", listing(idle), column)
        names, sizes = np.array(classes, object)[labels.codes], np.bincount(labels.codes)
        if unlisted:
            left_out = [f"{labels.values[code]} ({sizes[code]:,})" for code in unlisted]
            log.warning(
                "Dropped %d of %d rows, whose %s label_map does not list: %s.",
                *(sizes[unlisted].sum(), len(table), column, listing(left_out)),
            )
        return table.with_column(column, names).only(names != "")

    def class_of(self, value: str) -> str:
        """Empty for a value that is not listed."""
        found = list(dict.fromkeys(name for key, name in self._pairs if _covers(key, value_key(value))))
        if len(found) > 1:
            raise UserError(f"label_map gives {value} more than one class: {listing(found)}.")
        return found[0] if found else ""


def _refuse_typos(idle: list[str], unlisted: list[str]) -> None:
    """A slip in one key would drop a whole class, and an audit's gate could pass on the rest."""
    for key in idle:
        if not _RANGE.fullmatch(key) and (near := get_close_matches(value_key(key), unlisted, n=1, cutoff=0.7)):
            raise UserError(
                f"label_map lists {key!r}, which no row has, and not {near[0]!r}, whose rows would be dropped. "
                "Correct that entry, or remove it."
            )


def _pairs_in(text: str) -> list[tuple[Any, Any]]:
    if text.lstrip().startswith("{"):
        try:
            return list(json.loads(text).items())
        except ValueError as error:
            raise UserError(f"label_map is not valid JSON ({error}). It may also be like 1-2:bad,4-5:good.") from None
    entries = (entry.rpartition(":" if ":" in entry else "=") for entry in text.split(",") if entry.strip())
    return [(key, name) for key, _, name in entries]


def _covers(key: str, value: str) -> bool:
    """`value` is a `value_key`."""
    if value_key(key) == value:
        return True
    bounds = _RANGE.fullmatch(key)
    if bounds is None or not re.fullmatch(r"-?\d+(\.\d+)?", value):
        return False
    return float(bounds[1]) <= float(value) <= float(bounds[2])
