"""The table of a report, a scan or an audit, and its plain text, Markdown and LaTeX."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cdplugin.core.errors import printable
from cdplugin.data.writing import aligned

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # at the start of a row they would extend \\
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "·": r"$\cdot$",
    "†": r"$^\dagger$",
}


class Cell(NamedTuple):
    """A table's cell as it is shown."""

    text: str
    value: float | None = None  # what the page sorts by
    is_bold: bool = False


class Verdict(NamedTuple):
    """What opens a board: up to three sentences, and the commands that follow from them."""

    sentences: list[str]
    lead: str  # says what the commands are for, or why there are none
    commands: list[str]


class ReportTable(NamedTuple):
    """A table that can be set as text, Markdown or LaTeX here, and on a page by table.html."""

    title: str
    subtitle: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str]
    warnings: Sequence[str] = ()
    headings: Mapping[int, str] = {}  # of sections, by the number of each one's first row
    verdict: Verdict | None = None


def as_text(table: ReportTable) -> str:
    is_words = all(cell.value is None for row in table.rows for cell in row)
    cells = [table.header, *([cell.text for cell in row] for row in table.rows)]
    header, *rows = aligned(cells, left=len(table.header) if is_words else 1).split("\n")
    lines = [table.title, table.subtitle]
    if verdict := table.verdict:
        lines += ["", *verdict.sentences, verdict.lead, *(f"  {command}" for command in verdict.commands), ""]
    lines.append(header)
    for number, row in enumerate(rows):
        if number in table.headings:
            lines.append(f"-- {table.headings[number]}")
        lines.append(row)
    return "\n".join(map(printable, [*lines, *table.notes, *table.warnings]))


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", printable(text))


def as_markdown(table: ReportTable) -> str:
    rows = [list(map(markdown_text, table.header)), ["---"] * len(table.header)]
    for number, row in enumerate(table.rows):
        if number in table.headings:
            rows.append([f"*{markdown_text(table.headings[number])}*", *[""] * (len(row) - 1)])
        rows.append(list(map(_markdown_cell, row)))
    parts = [f"## {markdown_text(table.title)}", markdown_text(table.subtitle)]
    if verdict := table.verdict:
        parts += [markdown_text(" ".join(verdict.sentences)), markdown_text(verdict.lead)]
        parts.append("\n".join(f"    {command}" for command in verdict.commands))  # no text can close such a block
    parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(filter(None, [*parts, *map(markdown_text, [*table.notes, *table.warnings])]))


def _markdown_cell(cell: Cell) -> str:
    return f"**{markdown_text(cell.text)}**" if cell.is_bold else markdown_text(cell.text)


def as_latex(table: ReportTable) -> str:
    """For the booktabs package. The title and the notes are its caption."""
    n_columns, caption = len(table.header), _latex_text(" ".join([f"{table.title}.", *table.notes]))
    lines = [r"\begin{table*}", rf"\caption{{{caption}}}", r"\smallskip\centering\small"]
    lines += [rf"\begin{{tabular}}{{l{'c' * (n_columns - 1)}}}", r"\toprule", _latex_row(map(Cell, table.header))]
    for number, row in enumerate(table.rows):
        if heading := table.headings.get(number):
            lines += [r"\midrule", rf"\multicolumn{{{n_columns}}}{{l}}{{\emph{{{_latex_text(heading)}}}}} \\"]
        lines.append(_latex_row(row))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table*}"])


def _latex_row(cells: Iterable[Cell]) -> str:
    texts = (rf"\textbf{{{_latex_text(cell.text)}}}" if cell.is_bold else _latex_text(cell.text) for cell in cells)
    return " & ".join(texts) + r" \\"


def _latex_text(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in printable(text))
