"""The table of a report, a scan or an audit, and its plain text, Markdown and LaTeX."""

import re
import shlex
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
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


def as_text(table: ReportTable, width: int | None = None) -> str:
    """To fit a `width`, sentences and long cells are wrapped, and further columns follow below the first ones."""
    lines = wrapped([table.title, table.subtitle], width)
    if verdict := table.verdict:
        lines += ["", *wrapped([*verdict.sentences, verdict.lead], width)]
        lines += [*(line for command in verdict.commands for line in _continued(command, width)), ""]
    for number, columns in enumerate(_blocks(table, width)):
        lines += [""] * (number > 0) + _block(table, columns, width, {} if number else table.headings)
    return "\n".join([*lines, *wrapped([*table.notes, *table.warnings], width)])


def wrapped(sentences: Iterable[str], width: int | None) -> list[str]:
    texts = list(map(printable, sentences))
    return (
        [line for text in texts for line in textwrap.wrap(text, width, break_on_hyphens=False) or [""]]
        if width
        else texts
    )


def _continued(command: str, width: int | None) -> list[str]:
    """As a shell reads it."""
    lines = [" "]
    for word in map(shlex.quote, shlex.split(printable(command))):
        if width and len(lines[-1]) + len(word) + 3 > width and lines[-1].strip():
            lines[-1:] = [f"{lines[-1]} \\", "   "]
        lines[-1] += f" {word}"
    return lines


def _blocks(table: ReportTable, width: int | None) -> list[list[int]]:
    """The numbers of each block's columns. All begin with the first."""
    texts = zip(table.header, *([cell.text for cell in row] for row in table.rows), strict=True)
    sizes, blocks = [max(map(len, wrapped(column, width and width // 2 - 1))) + 2 for column in texts], [[0]]
    for number, size in enumerate(sizes[1:], 1):
        if width and sum(sizes[column] for column in blocks[-1]) + size - 2 > width:
            blocks.append([0])
        blocks[-1].append(number)
    return blocks


def _block(table: ReportTable, columns: list[int], width: int | None, headings: Mapping[int, str]) -> list[str]:
    rows, above = list[Sequence[str]](), dict[int, str]()
    for number, row in enumerate([table.header, *([cell.text for cell in row] for row in table.rows)], -1):
        above |= {len(rows): f"-- {headings[number]}"} if number in headings else {}
        rows += zip_longest(*(wrapped([row[column]], width and width // 2 - 1) for column in columns), fillvalue="")
    is_words = all(row[column].value is None for row in table.rows for column in columns)
    lines = aligned(rows, left=len(columns) if is_words else 1).split("\n")
    return [one for i, line in enumerate(lines) for one in (*wrapped([above[i]] if i in above else [], width), line)]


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
    n_columns, caption = len(table.header), latex_text(" ".join([f"{table.title}.", *table.notes]))
    lines = [r"\begin{table*}", rf"\caption{{{caption}}}", r"\smallskip\centering\small"]
    lines += [rf"\begin{{tabular}}{{l{'c' * (n_columns - 1)}}}", r"\toprule", _latex_row(map(Cell, table.header))]
    for number, row in enumerate(table.rows):
        if heading := table.headings.get(number):
            lines += [r"\midrule", rf"\multicolumn{{{n_columns}}}{{l}}{{\emph{{{latex_text(heading)}}}}} \\"]
        lines.append(_latex_row(row))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table*}"])


def _latex_row(cells: Iterable[Cell]) -> str:
    texts = (rf"\textbf{{{latex_text(cell.text)}}}" if cell.is_bold else latex_text(cell.text) for cell in cells)
    return " & ".join(texts) + r" \\"


def latex_text(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in printable(text))
