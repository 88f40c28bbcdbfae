"""An audit for a terminal, and as a page."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from cdplugin.audits.audit import Audit
from cdplugin.audits.flips import Findings, Flip, Side
from cdplugin.core.errors import printable
from cdplugin.data.prompts import catches_in_words
from cdplugin.data.writing import write_output
from cdplugin.editors.names import EDITORS
from cdplugin.evaluation.readable import figure_rows, notes_on, readable, shown
from cdplugin.pages.html import Pieces, highlighted, rendered
from cdplugin.pages.tables import Cell, ReportTable, as_text

_FLIPS_PRINTED, _WIDEST_LINE = 2, 300
_MARGIN, _MARGIN_ON_A_PAGE = 6, 25  # words beside an edit
_MAY_CHANGE_LABELS = (
    "A swap can change the true label too, as where a text is about a person, a faith or a country. Read the flips "
    "before you count them as faults."
)


def for_a_terminal(splits: Mapping[str, Audit]) -> str:
    last = list(splits.values())[-1]
    if "acc_avg" in last:
        parts = [readable(splits)]
    else:
        parts = ["\n".join(map(printable, [f"{last['model']} on {last['n']:,} rows.", *notes_on(splits)]))]
    if prompts := last.get("prompts"):
        parts.append("\n".join(map(printable, catches_in_words(prompts))))
    if editors := last.get("editors"):
        parts.append(as_text(_editors_table(editors)))
        parts += ["\n".join(_flip_lines(name, found["worst"])) for name, found in editors.items() if found["worst"]]
    if command := last.get("command"):
        parts.append(f"To train against the highest flip rate:\n{printable(command)}")
    return "\n\n".join(parts)


def write_page(splits: Mapping[str, Audit], checks: Sequence[tuple[bool, str]], gate: str, path: Path) -> None:
    """`checks` has each limit's verdict, after whether it holds. `gate` sums them up."""
    last = list(splits.values())[-1]
    caught = catches_in_words(last["prompts"]) if "prompts" in last else []
    page = rendered(
        Path(__file__).with_name("page.html"),
        title=f"Audit of {last.get('model', 'predictions')}",
        intro=[*(f"{name}: {summary['n']:,} rows." for name, summary in splits.items()), *notes_on(splits), *caught],
        checks=checks,
        gate=gate,
        editors=_editors_table(last["editors"]) if last.get("editors") else None,
        flips=last.get("editors", {}),
        figures=figure_rows(splits) if "acc_avg" in last else None,
        command=last.get("command"),
        prediction_of=_prediction_of,
        sides_of=lambda flip: _sides_of(flip, _MARGIN_ON_A_PAGE),
    )
    write_output(path, page)


def _editors_table(editors: Mapping[str, Findings]) -> ReportTable:
    rows, notes, warnings = [], [], []
    for name, found in editors.items():
        rows.append(
            [
                Cell(name),
                Cell(f"{found['n_editable']:,} ({found['editable']:.1%})", found["editable"]),
                Cell(f"{found['n_edits']:,}", found["n_edits"]),
                Cell(f"{found['n_flipped']:,}", found["n_flipped"]),
                Cell(shown(found["flip_rate"], found["flip_rate_interval"]), found["flip_rate"]),
                Cell(shown(found["mean_change"]), found["mean_change"]),
            ]
        )
        if found["n_declined"]:
            notes.append(f"{name} has no sure rewrite of {found['n_declined']:,} row(s), which are left out.")
        if not found["n_editable"]:
            warnings.append(f"{name} found nothing to edit, so it says nothing about the model.")
    if any(editors[name]["n_flipped"] and EDITORS[name].may_change_label for name in editors.keys() & EDITORS):
        notes.append(_MAY_CHANGE_LABELS)
    return ReportTable(
        "Flip tests",
        "A row flips if any of its edits changes the prediction. The rate is among editable rows, with a 95% interval.",
        ["Editor", "Editable rows", "Edits", "Rows flipped", "Flip rate", "Mean change in probability"],
        rows,
        notes,
        warnings,
    )


def _flip_lines(name: str, worst: Sequence[Flip]) -> Iterator[str]:
    yield printable(f"The worst flips under {name}:")
    for flip in worst[:_FLIPS_PRINTED]:
        before, after = _prediction_of(flip["original"]), _prediction_of(flip["edited"])
        yield printable(f"  {flip['where']}: {before} becomes {after}")
        for pieces in _sides_of(flip, _MARGIN) if "text" in flip["original"] else ():
            line = printable("".join(f"[{piece}]" if is_edited else piece for piece, is_edited in pieces))
            yield f"    {line}" if len(line) <= _WIDEST_LINE else f"    {line[:_WIDEST_LINE]}…"


def _sides_of(flip: Flip, margin: int) -> tuple[Pieces, Pieces]:
    return highlighted(flip["original"]["text"], flip["edited"]["text"], margin)


def _prediction_of(side: Side) -> str:
    return side["pred"] + ("" if side["probability"] is None else f" ({side['probability']:.2f})")
