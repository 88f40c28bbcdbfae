"""The columns of a table that hold its inputs."""

from collections.abc import Sequence
from typing import Any

from cdplugin.core.errors import UserError
from cdplugin.files.layouts import Part
from cdplugin.files.records import Records, folded
from cdplugin.files.source import Reading
from cdplugin.files.tables import Table, split_names
from cdplugin.inputs.image import IMAGE


def text_columns(text: str, part: Part, reading: Reading) -> list[str]:
    """One column, or the two of a pair. A column's own name may hold a comma."""
    if "," not in text:
        return [text]
    names = split_names(text)
    header = Records(part.content, [(*names, text)], reading=reading).source.header
    if folded(text) in map(folded, header):
        return [text]
    if len(names) != 2:
        raise UserError(f"text={text} names {len(names)} columns. A model reads one text, or a pair.")
    return names


def text_cells(table: Table, columns: Sequence[str]) -> list[Any]:
    """Texts, or with two columns, pairs of them."""
    if len(columns) == 1:
        return table.texts(columns[0])
    return list(zip(*map(table.texts, columns), strict=True))


def image_cells(table: Table, column: str) -> list[str | bytes]:
    cells = []
    for row, given in enumerate(table.values(column)):
        try:
            cells.append(IMAGE.cell_of(given, table.origin(row).folder))
        except UserError as error:
            raise UserError(f"{table.where(row)}: {error}") from None
    return cells
