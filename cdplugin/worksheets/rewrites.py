"""Turns a filled sheet into a table of rewrites, and probes whether they read like their target context."""

import logging
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from cdplugin.causal.attribute_probe import best_probed
from cdplugin.causal.crossfit import N_FOLDS, out_of_sample
from cdplugin.core.errors import UserError, listing, printable
from cdplugin.data.kinds import TEXT, text_key
from cdplugin.data.spellings import folded
from cdplugin.data.writing import claim_outputs, csv_text, write_text
from cdplugin.worksheets.sheet import WRITTEN_BY, Line, read_lines

_CAUSES = {"blank": "have no rewrite", "unchanged": "repeat the text", "unknown": "do not match their id"}
_MOST_TEXTS_WITH_ONE_REWRITE = 3
_FEWEST_TEXTS, _MOST_TEXTS = 10, 1000  # of each context, for the probe
log = logging.getLogger(__name__)


def import_sheet(sheet: Path, out: Path, overwrite: bool, encoding: str | None) -> str:
    """Writes a table for editor=rewrites:FILE, and returns a report of what became of the sheet's rows."""
    claim_outputs([out], inputs=[sheet], overwrite=overwrite)
    lines = read_lines(sheet, encoding)
    by_state: dict[str, list[Line]] = {state: [] for state in ("rewritten", *_CAUSES)}
    for line in lines:
        by_state[line.state].append(line)
    for state, cause in _CAUSES.items():
        if numbers := [line.number for line in by_state[state]]:
            log.warning("%d %s row(s) %s: %s.", len(numbers), state, cause, listing(numbers))
    if not (rewritten := by_state["rewritten"]):
        raise UserError(f"{sheet} has no usable rewrite. Fill in the rewrite column, and leave the others as they are.")
    _warn_of_a_stock_answer(rewritten)
    writers = Counter(line.written_by for line in rewritten if line.written_by)
    header = ["text", "assumed", "target", "rewrite", *([WRITTEN_BY] if writers else [])]
    entries = (entry[: len(header)] for line in rewritten for entry in _entries_of(line))
    write_text(out, csv_text(header, dict.fromkeys(entries)), "utf-8-sig")

    counts = ", ".join(f"{len(own):,} {state}" for state, own in by_state.items())
    report = [
        f"Coverage {len(rewritten) / len(lines):.1%}: {counts}",
        *(f"{n:,} written by {writer}" for writer, n in writers.items()),
        placement(lines),
        f"Train with --dataset_kwargs editor=rewrites:{out}",
    ]
    return "\n".join(map(printable, report))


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


def placement(lines: list[Line]) -> str:
    """How many rewrites a probe places in their target context. It is never fitted on the original that it judges."""
    lines = [line for line in lines if line.state != "unknown"]
    rewritten = [line for line in lines if line.state == "rewritten"]
    contexts = sorted({folded(name) for line in lines for name in (line.assumed, line.target)})
    known = _texts_of_one_context(lines)
    if not rewritten or min(Counter(known.values())[context] for context in contexts) < _FEWEST_TEXTS:
        return f"No probe checked the rewrites: it needs {_FEWEST_TEXTS} texts of each context that assume no other."

    texts = list(dict.fromkeys([*known, *(text_key(line.text) for line in rewritten)]))
    place = {text: i for i, text in enumerate(texts)}
    originals = np.array([place[text_key(line.text)] for line in rewritten])
    z = np.array([contexts.index(context) for context in known.values()])
    features = TEXT.scaled_features([*texts, *(line.rewrite for line in rewritten)], np.arange(len(texts)))

    def predict(fitted_on: np.ndarray, asked: np.ndarray) -> np.ndarray:
        labelled = fitted_on[fitted_on < len(z)]
        return best_probed({"words": features}, labelled, np.zeros_like(labelled), z[labelled])[0][asked]

    placed = out_of_sample(predict, np.r_[np.arange(len(texts)), originals] % N_FOLDS)
    targets = np.array([contexts.index(folded(line.target)) for line in rewritten])
    accuracy = float((np.bincount(z, placed[: len(z)] == z) / np.bincount(z)).mean())
    n_in_target, n_before = (int((codes == targets).sum()) for codes in (placed[len(texts) :], placed[originals]))
    return (
        f"A probe of words places {n_in_target:,} of {len(rewritten):,} rewrites ({n_in_target / len(rewritten):.1%}) "
        f"in their target context, against {n_before:,} of the texts as they were. "
        f"It tells the context of {accuracy:.1%} of original texts."
    )


def _texts_of_one_context(lines: list[Line]) -> dict[str, str]:
    """A sheet tells a text's context only where it assumes a single one."""
    assumed = defaultdict(set)
    for line in sorted(lines, key=lambda line: line.id):  # ids are hashes, so this shuffles any order alike
        assumed[text_key(line.text)].add(folded(line.assumed))
    by_context = defaultdict(list)
    for text, contexts in assumed.items():
        if len(contexts) == 1:
            by_context[contexts.pop()].append(text)
    return {text: context for context, texts in by_context.items() for text in texts[:_MOST_TEXTS]}
