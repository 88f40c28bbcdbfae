"""The attributes of a user's table: its own columns, those of a file beside it, words, or none at all."""

import logging
from collections.abc import Sequence

import numpy as np

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import NO_ATTRIBUTE, Column
from cdplugin.data.examples import column_names
from cdplugin.data.formats.source import Reading
from cdplugin.data.layouts import parts_of
from cdplugin.data.records import folded, value_key
from cdplugin.data.tables import Table, split_names
from cdplugin.data.words import has_any
from cdplugin.data.writing import unprotect

CHECK = "label_check"  # the column of an attribute_path that repeats each row's label
log = logging.getLogger(__name__)


def continuous_among(attributes: list[str], option: str | None, label: str) -> list[str]:
    if folded(label) in map(folded, attributes) or len(set(map(folded, attributes))) < len(attributes):
        raise UserError("The input, the label and each attribute must be different columns.")
    named = (
        {folded(option)}
        if option and folded(option) in map(folded, attributes)
        else set(map(folded, split_names(option)))
    )
    if not named <= set(map(folded, attributes)):
        raise UserError(f"continuous={option} must name columns that attribute= lists too.")
    return [name for name in attributes if folded(name) in named]


def with_columns_of(path: str, attribute: str | None, table: Table, label: str) -> tuple[Table, list[str]]:
    """The table with the attributes from a file that has one row for each of its own, and their names."""
    if not attribute:
        raise UserError("attribute_path needs attribute=COLUMN, which names a column of that file.")
    wanted = column_names(attribute, parts_of(path)[0], Reading())
    beside = Table.read(path, wanted, [CHECK])
    remedy = "It must have one row for each row of the data, in the same order. If cdplugin scan wrote it, scan again."
    if len(beside) != len(table):
        raise UserError(f"{path} has {len(beside):,} rows, and the data has {len(table):,}. {remedy}")
    if CHECK in beside:
        pairs = zip(beside.texts(CHECK), table.texts(label), strict=True)
        differs = np.array([value_key(unprotect(noted)) != value_key(own) for noted, own in pairs])
        if differs.any():
            raise UserError(f"{beside.where(int(differs.argmax()))}: this row's label is not the data's. {remedy}")
    names = beside.expand(wanted)
    for name in names:
        if name in table:
            raise UserError(f"{name!r} is a column of {path} and also one that the data uses. Rename one.")
        table = table.with_column(name, beside.texts(name))
    return table, names


def attribute_column(table: Table, name: str, is_continuous: bool) -> Column:
    """A row with an empty cell is unknown."""
    known = ~table.is_missing(name)
    if known.all():
        return table.attribute(name, is_continuous)
    if not known.any():
        raise UserError(f"{name!r} is empty in every row. Label some rows, or drop it from attribute=.")
    log.info("%d of %d rows have a value of %s.", known.sum(), len(known), name)
    return table.only(known).attribute(name, is_continuous).spread(known)


def words_column(table: Table, listed: str, text_columns: Sequence[str], pattern: str) -> Column:
    found, absent = has_any(listed, text_columns, [table.texts(column) for column in text_columns], pattern)
    if found.all() or not found.any():
        raise UserError(
            f"{'Every' if found.any() else 'No'} row has one of attribute_words={listed}, so they tell no rows apart. "
            "They are matched as whole words, in any letter case."
        )
    if absent:
        log.warning("attribute_words lists %s, which no row has.", listing(absent))
    log.info("%d of %d rows have one of attribute_words.", found.sum(), len(found))
    return Column("has_words", ("no", "yes"), found.astype(np.int64))


def words_in(listed: str, text_columns: Sequence[str], pattern: str, texts: Sequence[str]) -> np.ndarray:
    """The same codes for other texts, such as edited ones."""
    return has_any(listed, text_columns, [texts], pattern)[0].astype(np.int64)


def no_attribute(n_rows: int) -> Column:
    name, value = NO_ATTRIBUTE
    return Column(name, (value,), np.zeros(n_rows, np.int64), known=np.zeros(n_rows, bool))
