"""Has a language model fill in a sheet's blank rows."""

import csv
import io
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from cdplugin.core.errors import UserError, listing
from cdplugin.data.records import cell_text
from cdplugin.data.writing import locked, protect, unprotect, write_text
from cdplugin.worksheets.sheet import LEFT_BLANK, WRITTEN_BY, Line, as_text, line_of, open_sheet, read_lines
from cdplugin.worksheets.writers import Outcome, Writer, judged

_SECONDS_BETWEEN_SAVES = 2.0
log = logging.getLogger(__name__)


def fill_sheet(
    sheet: Path, out: Path | None, model: str, start_writer: Callable[[], Writer], encoding: str | None = None
) -> Counter[Outcome]:
    """Fills `sheet` itself, or a copy of it at `out`. Returns how many of the rows that were asked had each outcome."""
    if out is not None and out.suffix.lower() != ".csv":
        raise UserError(f"The filled sheet is CSV, so the name {out.name} must end in .csv.")
    lines = read_lines(sheet, encoding)
    if out is None and (sheet.suffix.lower() != ".csv" or lines[0].number != 2):
        raise UserError(
            f"{sheet} is not plain CSV with its header on the first line, and saving it could lose something. "
            "Name a copy to fill, as in --out filled.csv."
        )
    if unknown := [line.number for line in lines if line.state == "unknown"]:
        log.warning("%d row(s) do not match their id, and are not asked: %s.", len(unknown), listing(unknown))
    if not (blank := _to_ask(lines)):
        return Counter()
    target = out or sheet
    with locked(target.with_name(f".{target.name}.lock"), f"Another fill is working on {target}. Wait for it."):
        writer = start_writer()
        _save(sheet, target, encoding, {}, model)  # from here on it is UTF-8, and known to be writable
        return _fill(target, blank, writer, model)


def _to_ask(lines: list[Line]) -> list[Line]:
    """Rows that an earlier try left blank come last, so that a fill which was stopped goes on where it was."""
    by_id = {line.id: line for line in lines if line.state == "blank"}
    return sorted(by_id.values(), key=lambda line: bool(line.left_blank))


def _fill(sheet: Path, lines: list[Line], writer: Writer, model: str) -> Counter[Outcome]:
    counts: Counter[Outcome] = Counter()
    unsaved: dict[str, tuple[Outcome, str]] = {}
    failure, next_save = "", 0.0
    try:
        with closing(writer.replies(lines)) as replies:
            for reply in tqdm(replies, "Rewriting", len(lines), unit=" rows", disable=None, delay=1):
                outcome, _ = unsaved[reply.line.id] = judged(reply)
                counts[outcome] += 1
                failure = reply.failure or failure
                if (start := time.monotonic()) >= next_save:
                    _save(sheet, sheet, None, unsaved, model)
                    unsaved.clear()
                    # A large sheet is saved less often, so that saving takes a tenth of the time at most.
                    next_save = start + max(_SECONDS_BETWEEN_SAVES, 10 * (time.monotonic() - start))
    except UserError as error:
        kept = f" The {counts['written']:,} rewrite(s) so far are in {sheet}; fill it again to go on."
        raise UserError(f"{error}{kept if counts['written'] else ''}") from None
    finally:
        if unsaved:
            _save(sheet, sheet, None, unsaved, model)
    if failure:
        log.warning("%d row(s) failed, the last because of this: %s.", counts["failed"], failure)
    return counts


def _save(sheet: Path, out: Path, encoding: str | None, answers: Mapping[str, tuple[Outcome, str]], model: str) -> None:
    """The sheet is read anew, so that what a person has saved into it meanwhile is kept."""
    records = open_sheet(sheet, encoding)
    added = [name for name in (WRITTEN_BY, LEFT_BLANK) if name not in records.columns]
    header = [*records.source.header, *added]
    place = records.columns | {name: header.index(name) for name in added}
    rows = [header]
    for number, values, own in records.with_cells(range(len(records.source.header))):
        cells = list(own[: len(records.source.header)])
        if sheet != out:  # a cell that was text in a workbook would be a formula in CSV
            cells = [protect(unprotect(cell)) if isinstance(cell, str) else cell_text(cell) for cell in cells]
        cells += [""] * len(added)
        line = line_of(records, number, values)
        if line.id in answers and line.state == "blank":
            outcome, rewrite = answers[line.id]
            cells[place["rewrite"]] = protect(as_text(rewrite))
            cells[place[WRITTEN_BY]] = f"model: {model}" if rewrite else ""
            cells[place[LEFT_BLANK]] = "" if rewrite else outcome
        rows.append(cells)
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=records.source.separator).writerows(rows)
    write_text(out, buffer.getvalue(), "utf-8-sig")
