"""Labels as they come: codes that stand for class names, shares of raters, and ratings that are to be merged."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from cdplugin.core.errors import UserError, listing
from cdplugin.data.records import cell_text, value_key
from cdplugin.data.tables import Table

_RANGE = re.compile(r"(-?\d+(?:\.\d+)?) ?[-–] ?(-?\d+(?:\.\d+)?)")

log = logging.getLogger(__name__)


def with_class_names(table: Table, class_names: Mapping[str, Sequence[str]]) -> Table:
    """In each of these columns, a code becomes its name. Hugging Face writes -1 for a row without a label."""
    for column, names in class_names.items():
        meanings = {"-1": "", **{str(code): name for code, name in enumerate(names)}}
        codes, spellings = pd.factorize(table.cells[column])
        named = np.array([meanings.get(value_key(cell), cell) for cell in spellings.tolist()], object)
        table = table.with_column(column, named[codes], order=names)
    return table


def is_at_least(shares: np.ndarray, threshold: float) -> np.ndarray:
    """A share of 0.7 that was once held in single precision is 0.69999999, and counts too."""
    return shares >= min(threshold, float(np.float32(threshold)))


def cut_shares(table: Table, columns: Sequence[str], threshold: float) -> tuple[Table, list[str]]:
    """A share from `threshold` up becomes 1, and the rest 0. Also returns which of the columns held shares."""
    cut = []
    for name in columns:
        shares, is_empty = table.as_numbers(table.cells[name]), table.is_missing(name)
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

    def applied(self, table: Table, column: str) -> tuple[Table, int]:
        """The table without the rows whose label is not listed, and how many those were."""
        table.check_spellings(column)
        labels = table.categories(column)
        classes = [self.class_of(table.key_of(value)) for value in labels.values]
        if not any(classes):
            raise UserError(
                f"label_map lists none of the values of {column!r}: {listing(labels.values)}. "
                "Each entry is a value of the file, a colon, and its new class."
            )
        keys = [table.key_of(value) for value in labels.values]
        if idle := [key for key, _ in self._pairs if not any(_covers(key, value) for value in keys)]:
            _refuse_typos(idle, [key for key, name in zip(keys, classes, strict=True) if not name])
            log.warning("label_map lists %s, which no row has as its %s.", listing(idle), column)
        names, sizes = np.array(classes, object)[labels.codes], np.bincount(labels.codes)
        n_dropped = int((names == "").sum())
        if n_dropped:
            left_out = [f"{labels.values[i]} ({sizes[i]:,})" for i, name in enumerate(classes) if not name]
            log.warning(
                "Dropped %d of %d rows, whose %s label_map does not list: %s.",
                *(n_dropped, len(table), column, listing(left_out)),
            )
        return table.with_column(column, names).only(names != ""), n_dropped

    def class_of(self, value: str) -> str:
        """Empty for a value that is not listed."""
        found = list(dict.fromkeys(name for key, name in self._pairs if _covers(key, value_key(value))))
        if len(found) > 1:
            raise UserError(f"label_map gives {value} more than one class: {listing(found)}.")
        return found[0] if found else ""


def label_map_text(given: str | Mapping[Any, Any] | None) -> str | None:
    """A label map as a command or a run's record holds it."""
    if isinstance(given, Mapping):
        return json.dumps({cell_text(key): cell_text(name) for key, name in given.items()})
    return given


def recoded(
    table: Table, label: str, attributes: list[str], threshold: float | None, label_map: Any
) -> tuple[Table, int]:
    """The table with its final labels and attributes, and the number of rows that `label_map` dropped."""
    if threshold is not None:
        table, cut = cut_shares(table, [label, *attributes], threshold)
        if not cut:
            raise UserError("threshold cuts shares from 0 to 1, and neither the label nor an attribute holds any.")
        log.info("threshold=%g makes 0 or 1 of %s.", threshold, listing(cut))
    return (table, 0) if label_map is None else LabelMap(label_map).applied(table, label)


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
