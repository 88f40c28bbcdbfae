"""An audit for a terminal, as a page, and as JUnit XML."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from cdplugin.audits.limits import Check
from cdplugin.core.errors import printable
from cdplugin.data.writing import write_output
from cdplugin.evaluation.readable import figure_rows, notes_on, readable, shown
from cdplugin.evaluation.summary import Summary
from cdplugin.pages.html import Pieces, highlighted, rendered
from cdplugin.pages.markup import Cell, ReportTable, as_text

_FLIPS_PRINTED, _MARGIN, _WIDEST_LINE = 2, 6, 300
_MAY_CHANGE_LABELS = (
    "A swap can change the true label too, as where a text is about a person, a faith or a country. Read the flips "
    "before you count them as faults."
)


def editors_table(summary: Summary) -> ReportTable:
    rows, notes, warnings = [], [], []
    for name, found in summary["editors"].items():
        rate = shown(found["flip_rate"], found["flip_rate_interval"])
        rows.append(
            [
                Cell(name),
                Cell(f"{found['n_editable']:,} ({found['editable']:.1%})", found["editable"]),
                Cell(f"{found['n_edits']:,}", found["n_edits"]),
                Cell(f"{found['n_flipped']:,}", found["n_flipped"]),
                Cell(rate, found["flip_rate"]),
                Cell(shown(found["mean_change"]), found["mean_change"]),
            ]
        )
        if found["n_declined"]:
            notes.append(f"{name} has no sure rewrite of {found['n_declined']:,} row(s), which are left out.")
        if not found["n_editable"]:
            warnings.append(f"{name} found nothing to edit, so it says nothing about the model.")
    is_by_terms = any(
        found["n_flipped"] for name, found in summary["editors"].items() if name in ("gender", "names", "identity")
    )
    return ReportTable(
        "Flip tests",
        "A row flips if any of its edits changes the prediction. The rate is among editable rows, with a 95% interval.",
        ["Editor", "Editable rows", "Edits", "Rows flipped", "Flip rate", "Mean change in probability"],
        rows,
        [*notes, _MAY_CHANGE_LABELS] if is_by_terms else notes,
        warnings,
    )


def gate_line(checks: list[Check]) -> str:
    n_failed = sum(not check.passes for check in checks)
    return f"{n_failed} of {len(checks)} limit(s) failed." if n_failed else f"All {len(checks)} limit(s) hold."


def prediction_of(member: Mapping[str, Any]) -> str:
    return member["pred"] + ("" if member["probability"] is None else f" ({member['probability']:.2f})")


def for_a_terminal(splits: Mapping[str, Summary]) -> str:
    last = list(splits.values())[-1]
    if "acc_avg" in last:
        parts = [readable(splits)]
    else:
        parts = ["\n".join(map(printable, [f"{last['model']} on {last['n']:,} rows.", *notes_on(splits)]))]
    if last.get("editors"):
        parts.append(as_text(editors_table(last)))
        parts += ["\n".join(_flip_lines(name, found)) for name, found in last["editors"].items() if found["worst"]]
    if last.get("command"):
        parts.append(f"To train against the highest flip rate:\n{printable(last['command'])}")
    return "\n\n".join(parts)


def _flip_lines(name: str, found: Mapping[str, Any]) -> Iterator[str]:
    yield printable(f"The worst flips under {name}:")
    for flip in found["worst"][:_FLIPS_PRINTED]:
        before, after = flip["original"], flip["edited"]
        yield printable(f"  {flip['where']}: {prediction_of(before)} becomes {prediction_of(after)}")
        if "text" in before:
            yield from (f"    {_in_brackets(side)}" for side in highlighted(before["text"], after["text"], _MARGIN))


def _in_brackets(pieces: Pieces) -> str:
    line = printable("".join(f"[{piece}]" if is_edited else piece for piece, is_edited in pieces))
    return line if len(line) <= _WIDEST_LINE else f"{line[:_WIDEST_LINE]}…"


_MARGIN_ON_A_PAGE = 25
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def write_page(splits: Mapping[str, Summary], checks: list[Check], path: Path) -> None:
    last, figures = list(splits.values())[-1], None
    title = f"Audit of {last['model']}" if "model" in last else "Audit of predictions"
    intro = [f"{name}: {summary['n']:,} rows." for name, summary in splits.items()]
    if "acc_avg" in last:
        header, *lines = figure_rows(splits)
        rows = [list(map(Cell, line)) for line in lines]
        figures = ReportTable("Scores", "Brackets are 95% intervals.", ["Figure", *header[1:]], rows, [])
    page = rendered(
        "audit.html",
        title=title,
        intro=[*intro, *notes_on(splits)],
        checks=checks,
        gate=gate_line(checks),
        editors=editors_table(last) if last.get("editors") else None,
        flips={name: list(map(_marked, found["worst"])) for name, found in last.get("editors", {}).items()},
        figures=figures,
        command=last.get("command"),
    )
    write_output(path, page)


def _marked(flip: Mapping[str, Any]) -> dict[str, Any]:
    members = [{**flip[side], "prediction": prediction_of(flip[side])} for side in ("original", "edited")]
    if "text" in members[0]:
        members[0]["pieces"], members[1]["pieces"] = highlighted(
            members[0]["text"], members[1]["text"], _MARGIN_ON_A_PAGE
        )
    return {**flip, "members": members}


def write_junit(path: Path, checks: list[Check], error: str | None = None) -> None:
    """A test case for each check. An audit that could not run has one `error`, so that CI shows no earlier pass."""
    n_failed = sum(not check.passes for check in checks)
    counts = {"tests": str(len(checks) or 1), "failures": str(n_failed), "errors": str(int(error is not None))}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", {"name": "cdplugin audit", **counts, "skipped": "0"})

    def add_case(name: str, outcome: str, message: str) -> None:
        name, message = (_NOT_IN_XML.sub(" ", text) for text in (name, message))
        case = ElementTree.SubElement(suite, "testcase", classname="cdplugin.audit", name=name, time="0")
        ElementTree.SubElement(case, outcome, {} if outcome == "system-out" else {"message": message}).text = message

    for check in checks:
        add_case(f"{check.name} {check.demand}", "system-out" if check.passes else "failure", check.verdict)
    if error is not None:
        add_case("the audit runs", "error", error)
    ElementTree.indent(root)
    write_output(path, ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n")
