"""Tables as plain text, Markdown and LaTeX. Users' text is escaped for each."""

import re

from cdplugin.core.errors import printable
from cdplugin.files.writing import aligned
from cdplugin.reports.cells import ReportTable

_LATEX = {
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
}


def _lines(table: ReportTable) -> list[list[str]]:
    return [table.header, *([cell.text for cell in row] for row in table.rows)]


def as_text(table: ReportTable) -> str:
    is_words = all(cell.value is None for row in table.rows for cell in row)
    body = aligned(_lines(table), left=len(table.header) if is_words else 1)
    below = map(printable, [*table.notes, *table.warnings])
    return "\n".join([printable(table.title), printable(table.subtitle), body, *below])


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", printable(text))


def as_markdown(table: ReportTable) -> str:
    lines = [f"| {' | '.join(map(markdown_text, row))} |" for row in _lines(table)]
    lines.insert(1, "|" + "---|" * len(table.header))
    parts = [
        f"## {markdown_text(table.title)}",
        markdown_text(table.subtitle),
        "\n".join(lines),
        *map(markdown_text, [*table.notes, *table.warnings]),
    ]
    return "\n\n".join(parts)


def latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in printable(text))


def as_latex(table: ReportTable) -> str:
    """Needs the booktabs and graphicx packages."""
    header, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in _lines(table))
    caption = latex_text(" ".join([f"{table.title}: {table.subtitle.rstrip('.')}.", *table.notes]))
    opening = [r"\begin{table}", rf"\caption{{{caption}}}", r"\centering\resizebox{\linewidth}{!}{%"]
    tabular = [
        rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
    ]
    return "\n".join([*opening, *tabular, r"\end{tabular}}", r"\end{table}"])
