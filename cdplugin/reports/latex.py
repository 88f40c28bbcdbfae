"""A paper's table in LaTeX. It needs only the booktabs package, and is never scaled."""

import re
from collections import Counter

from cdplugin.core.errors import printable
from cdplugin.reports.paper import DAGGER, Figure, PaperRow, PaperTable

_ESCAPES = {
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
    DAGGER: r"$^\dagger$",
}
# Shares of the text's width, and how many letters of 8 points surely fit across the narrowest usual page.
_FIGURES_SHARE, _WIDEST_FIGURE, _WIDEST_NAME, _LETTERS_A_LINE = 0.7, 0.17, 0.45, 72
_LONGEST_WORD_IN_A_CAPTION = 15


def latex_text(text: str, longest_word: int = _LONGEST_WORD_IN_A_CAPTION) -> str:
    """A longer word, such as a file's name, may break after its punctuation, and failing that anywhere."""
    words = []
    for word in printable(text).split(" "):
        pieces = [word]
        if len(word) > longest_word:
            parts = re.findall(r".+?(?:[_./:=]+|$)", word)
            pieces = [piece for part in parts for piece in (part if len(part) > longest_word else [part])]
        escaped = ("".join(_ESCAPES.get(character, character) for character in piece) for piece in pieces)
        words.append(r"\allowbreak{}".join(escaped))
    return " ".join(words)


def as_latex(table: PaperTable) -> str:
    n_columns = len(table.columns)
    width = min(_WIDEST_FIGURE, _FIGURES_SHARE / n_columns)
    name_width = min(_WIDEST_NAME, 0.99 - n_columns * width)
    lines = [
        r"\begin{table*}",
        rf"\caption{{{latex_text(table.caption)}}}",
        r"\smallskip\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"\begin{{tabular}}{{l{'c' * n_columns}}}",
        r"\toprule",
        *_header(table, width),
    ]
    for heading, rows in table.sections():
        lines += [r"\midrule", rf"\multicolumn{{{n_columns + 1}}}{{l}}{{\emph{{{latex_text(heading)}}}}} \\"]
        lines += [_row(row, name_width) for row in rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table*}"])


def _header(table: PaperTable, width: float) -> list[str]:
    if not table.has_several_metrics:
        return [_line(["Method", *(_box(column.data, width, "b", r"\centering") for column in table.columns)])]
    spans, rules, first = [], [], 2
    for data, n in Counter(column.data for column in table.columns).items():
        box = _box(data, n * width, "b", r"\centering")
        spans.append(rf"\multicolumn{{{n}}}{{c}}{{{box}}}")
        rules.append(rf"\cmidrule(lr){{{first}-{first + n - 1}}}")
        first += n
    metrics = (_box(column.metric, width, "b", r"\centering") for column in table.columns)
    return [_line(["", *spans]), "".join(rules), _line(["Method", *metrics])]


def _row(row: PaperRow, name_width: float) -> str:
    return _line([_box(row.name, name_width, "t", r"\raggedright"), *map(_figure, row.figures)])


def _figure(figure: Figure | None) -> str:
    if figure is None:
        return "--"
    mean = rf"\textbf{{{figure.mean_text}}}" if figure.is_best else figure.mean_text
    return rf"{mean}\,{{\scriptsize$\pm${figure.error_text}}}" if figure.error_text else mean


def _box(text: str, width: float, position: str, alignment: str) -> str:
    """`width` includes the space between columns."""
    content = latex_text(text, int(width * _LETTERS_A_LINE) - 1)
    return rf"\parbox[{position}]{{\dimexpr{width:.3f}\textwidth-2\tabcolsep\relax}}{{{alignment} {content}\strut}}"


def _line(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
