"""Turns a filled sheet into a table of rewrites."""

import logging
from collections import defaultdict
from pathlib import Path

from cdplugin.api.worksheets.sheet import WRITTEN_BY, Line
from cdplugin.core.errors import UserError, listing
from cdplugin.files.writing import csv_text, write_text

_CAUSES = {"blank": "have no rewrite", "unchanged": "repeat the text", "unknown": "do not match their id"}
_MOST_TEXTS_WITH_ONE_REWRITE = 3
log = logging.getLogger(__name__)


def import_lines(lines: list[Line], sheet: Path, path: Path) -> dict[str, list[int]]:
    """Writes a table for editor=rewrites:FILE. Returns the sheet's row numbers by what became of them."""
    outcome: dict[str, list[int]] = defaultdict(list)
    rewritten = []
    for line in lines:
        state: str = line.state
        outcome[state].append(line.number)
        if state == "rewritten":
            rewritten.append(line)
    for state, cause in _CAUSES.items():
        if outcome[state]:
            log.warning("%d %s row(s) %s: %s.", len(outcome[state]), state, cause, listing(outcome[state]))
    if not rewritten:
        raise UserError(f"{sheet} has no usable rewrite. Fill in the rewrite column, and leave the others as they are.")
    _warn_of_a_stock_answer(rewritten)
    entries = [entry for line in rewritten for entry in _entries_of(line)]
    header = ["text", "assumed", "target", "rewrite"]
    if any(writer for *_, writer in entries):
        header.append(WRITTEN_BY)
    write_text(path, csv_text(header, dict.fromkeys(entry[: len(header)] for entry in entries)), "utf-8-sig")
    return dict(outcome)


def _warn_of_a_stock_answer(rewritten: list[Line]) -> None:
    texts_by_rewrite = defaultdict(set)
    for line in rewritten:
        texts_by_rewrite[line.rewrite].add(line.text)
    rewrite, texts = max(texts_by_rewrite.items(), key=lambda item: len(item[1]))
    if len(texts) > _MOST_TEXTS_WITH_ONE_REWRITE:
        log.warning(
            '%d different texts have the same rewrite, "%s". If that is a refusal or a comment, clear those cells.',
            *(len(texts), listing([rewrite])),
        )


def _entries_of(line: Line) -> list[tuple[str, ...]]:
    if line.id[0] == "s":  # a sampled context was drawn once for all, so its rewrites serve whatever training assumes
        return [
            (line.text, "", line.target, line.rewrite, line.written_by),
            (line.text, "", line.assumed, line.text, ""),
        ]
    return [(line.text, line.assumed, line.target, line.rewrite, line.written_by)]
