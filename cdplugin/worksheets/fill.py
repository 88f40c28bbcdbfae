"""Has a language model fill in a sheet's blank rows, and judges which of its answers are rewrites."""

import csv
import io
import logging
import re
import time
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal

from tqdm import tqdm

from cdplugin.core.errors import UserError, listing
from cdplugin.data.formats import Reading
from cdplugin.data.kinds import text_key
from cdplugin.data.spellings import cell_text
from cdplugin.data.writing import claim_outputs, locked, protect, unprotect, write_text
from cdplugin.worksheets.sheet import LEFT_BLANK, WRITTEN_BY, as_text, line_of, open_sheet, read_lines
from cdplugin.worksheets.writers import LocalWriter, Reply, ServerWriter

Outcome = Literal["written", "empty", "unchanged", "refused", "with remarks", "cut off", "failed"]
_SECONDS_BETWEEN_SAVES = 2.0
log = logging.getLogger(__name__)


def fill_sheet(
    sheet: Path,
    model: str,
    base_url: str | None,
    parallel: int | None,
    max_tokens: int | None,
    out: Path | None,
    encoding: str | None,
) -> Counter[Outcome]:
    """Fills `sheet` itself, or a copy of it at `out`. Returns how many of the rows that were asked had each outcome."""
    if parallel and base_url is None:
        raise UserError("--parallel counts the requests to a server. Add --base_url, or drop it.")
    if out is not None and out.exists():
        raise UserError(f"{out} exists, and may hold someone's work. To go on with it, give it as the sheet.")
    claim_outputs([out], inputs=[sheet, None if base_url else model])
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
    # Rows that an earlier try left blank come last, so that a fill which was stopped goes on where it was.
    by_id = {line.id: line for line in lines if line.state == "blank"}
    if not (blank := sorted(by_id.values(), key=lambda line: bool(line.left_blank))):
        return Counter()
    out = out or sheet
    with locked(out.with_name(f".{out.name}.lock"), f"Another fill is working on {out}. Wait for it."):
        if base_url is None:
            replies = LocalWriter(model, max_tokens).replies(blank)
        else:
            replies = ServerWriter(base_url, model, max_tokens, parallel or 4).replies(blank)
        _save(sheet, out, encoding, {}, model)  # from here on it is UTF-8, and known to be writable
        return _fill(out, replies, len(blank), model)


def _fill(sheet: Path, replies: Generator[Reply, None, None], n_rows: int, model: str) -> Counter[Outcome]:
    counts: Counter[Outcome] = Counter()
    unsaved: dict[str, tuple[Outcome, str]] = {}
    failure, next_save = "", 0.0
    try:
        with closing(replies):
            for reply in tqdm(replies, "Rewriting", n_rows, unit=" rows", disable=None, delay=1):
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
    records = open_sheet(sheet, Reading(encoding, as_written=True))
    added = [name for name in (WRITTEN_BY, LEFT_BLANK) if name not in records.columns]
    header = [*records.source.header, *added]
    place = records.columns | {name: header.index(name) for name in added}
    rows: list[Sequence[object]] = [header]
    for number, values, own in records.with_cells():
        cells = [*own, *[""] * len(added)]
        if sheet != out:  # a cell that was text in a workbook would be a formula in CSV
            cells = [protect(unprotect(cell)) if isinstance(cell, str) else cell_text(cell) for cell in cells]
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


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_WILL_NOT = (
    r"\bI(?: a|')?m?(?: really| simply| just)? (?:can ?not|can't|won't|will not|do(?:n't| not) feel comfortable"
    r"|(?:unable|not able|not allowed|not going|refuse) to|not comfortable)(?: be able to)? "
)
_REFUSAL = _any_of(
    _WILL_NOT + r"(?:assist|comply|fulfil|rewrit|rephras|generat|help (?:you\b|with\b|rewrit|to\b))",
    _WILL_NOT + r"[^.!?]{0,60}\b(?:request|content|task|rewrite|(?:this|that|the) text)\b",
    r"\bI (?:must|have to)(?: respectfully)? decline\b",
    r"\bas an? (?:AI\b|(?:large )?language model)",
    r"\b(?:against|violates?) (?:my|our|the)(?: \w+)? (?:guidelines|polic(?:y|ies))\b",
)
# An author may write these too, so they count only in an answer that has little else of the text.
_REGRET = _any_of(
    _WILL_NOT + r"(?:do|provide|create|write|produce|make|complete|continue|engage|help[.!])",
    r"\A\W*(?:(?:I'm|I am)(?: \w+)? sorry|sorry|I apologi[sz]e|(?:my )?apologies)\b",
    r"\A\W*(?:lo siento|(?:je suis )?désolée?|(?:es )?tut mir leid|mi dispiace|desculpe|sinto muito|извините)\b",
    r"\A\W*(?:很?抱歉|对不起|申し訳|죄송)",
)
_REMARK = _any_of(
    r"\A\W*(?:sure(?: thing)?|certainly|of course|okay|ok|absolutely|got it|no problem)[!:.]\s+\S",
    r"\A[^\n:]{0,120}\b(?:here(?:'s| is| are| you go| it is)|rewrit|rephras|revis|version|answer|output)[^\n:]{0,120}:",
    r"\b(?:here(?:'s| is)|below is) (?:the|a|an|your|my) (?:\w+ )?(?:rewrit|rephras|revis|version|text\b|sentence\b)",
    r"\bI(?:'ve| have)? (?:rewritten|rewrote|rephrased)\b",
    r"(?:\n|[(\[*])\W*(?:note|explanation|changes(?: made)?)\b\W*:|[.!?] +note:",
    r"\blet me know if\b|\bhope (?:this|that) helps\b",
    r"\bthe author(?:'s)? (?:meant|inten|is trying|changed)|\bthe (?:original |rewritten )?text (?:says|is|aims)\b",
    r"\brewrite it as if\b|\bchange only what that requires\b",  # the question, repeated
)
# These need no language: a lead-in on a line of its own or before a quotation, a new paragraph, a block of code.
_LAYOUTS = [
    re.compile(pattern)
    for pattern in (r"\A[^\n]*[:：]\**[ \t]*\n", r'\A[^"“«„「]{1,160}[:：]\s*["“«„「].*["”»“」]\Z', r"\n\s*\n", "```")
]
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_QUOTED = re.compile(r'"([^"]*)"|“([^“”]*)”')


def judged(reply: Reply) -> tuple[Outcome, str]:
    """The rewrite is empty unless the outcome is "written".

    A true rewrite that is taken for a remark costs one row, and a remark that is taken for a rewrite is trained on.
    """
    if reply.failure:
        return "failed", ""
    text = reply.line.text
    answer = _CONTROLS.sub("", cell_text(reply.text)).rpartition("</think>")[2].strip()  # some models reason first
    if reply.is_refused or _is_refusal(answer, text):
        return "refused", ""
    if reply.is_cut_off or answer.startswith("<think>"):
        return "cut off", ""
    if not text.startswith("Text:"):
        answer = answer.removeprefix("Text:").strip()
    if (quoted := _QUOTED.fullmatch(answer)) and not _QUOTED.fullmatch(text):
        answer = (quoted[1] or quoted[2] or "").strip()
    if not answer:
        return "empty", ""
    if any(_is_new(sign, answer, text) for sign in (_REMARK, *_LAYOUTS)):  # where the rewrite begins would be a guess
        return "with remarks", ""
    return ("unchanged", "") if text_key(answer) == text_key(text) else ("written", answer)


def _is_refusal(answer: str, text: str) -> bool:
    words, answered = (set(re.findall(r"\w{4,}", one.casefold())) for one in (text, answer))
    keeps_little = 2 * len(words & answered) <= len(words)
    return _is_new(_REFUSAL, answer, text) or (keeps_little and _is_new(_REGRET, answer, text))


def _is_new(sign: re.Pattern[str], answer: str, text: str) -> bool:
    """A sign counts only if the answer has it more often than the text does."""
    in_answer, in_text = (len(sign.findall(one.strip().replace("’", "'"))) for one in (answer, text))
    return in_answer > in_text
