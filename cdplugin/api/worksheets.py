"""Section 5 of the augmentation paper, for people: a sheet that names the context to assume."""

import hashlib
import logging
import re
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cdplugin.causal.contexts import likely, posteriors
from cdplugin.causal.protocols import Example, draw
from cdplugin.core.choices import Contexts, ContextSource
from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.files.records import cell_text, folded
from cdplugin.files.stored import check_format
from cdplugin.files.tables import Table
from cdplugin.files.writing import csv_text, protect, unprotect, write_text
from cdplugin.inputs.text import TEXT, text_key

if TYPE_CHECKING:  # importing a sheet does without torch
    from cdplugin.datasets.interface import Dataset

COLUMNS = ("id", "text", "assumed", "target", "task", "rewrite")
_FORMAT = 1  # part of every row's id
# A spreadsheet would turn these into numbers, dates or truth values.
_CONVERTIBLE = re.compile(r"'*([\d.($€£]|(true|false)$|[a-z]{3,9}\.?[ /-]\d)", re.IGNORECASE)
log = logging.getLogger(__name__)


def export_sheet(
    dataset: "Dataset",
    path: Path,
    *,
    contexts: Contexts,
    threshold: float,
    context_model: ContextSource,
    splits: list[str],
    seed: int,
) -> int:
    """Returns the number of rewrites asked for. Outside training, the recorded context is assumed."""
    from cdplugin.datasets.interface import input_kind, split_rows

    if input_kind(dataset) is not TEXT or not dataset.rows.has_few_contexts:
        raise UserError("A worksheet needs texts, and an attribute with a few named values.")
    rng, names, lines = np.random.default_rng(seed), dataset.rows.z.values, {}
    for split in splits:
        if split not in dataset.split_dict:
            raise unknown("split", split, dataset.split_dict)
        index = split_rows(dataset, split)
        rows, texts = dataset.rows.take(index), [dataset.get_input(i) for i in index.tolist()]
        examples = map(Example, index.tolist(), texts, rows.y.tolist(), rows.z.codes.tolist())
        source = context_model if split == "train" else "recorded"
        _, posterior = posteriors(
            source, dataset.context_model, dataset.editor, rows, examples, condition_on_label=True
        )
        for text, weights, is_likely in zip(texts, posterior, likely(posterior, threshold), strict=True):
            for assumed in [draw(weights, rng)] if contexts == "sample" else np.flatnonzero(is_likely):
                for target in (name for name in names if name != names[assumed]):
                    task = f"Suppose the author meant {names[assumed]}; rewrite it as if {target}."
                    key = _row_id(contexts[0], text, names[assumed], target)
                    lines[key] = [key, *map(_as_text, (text, names[assumed], target)), task, ""]
    write_text(path, csv_text(COLUMNS, lines.values()), "utf-8-sig")  # Excel needs the mark to read UTF-8
    return len(lines)


def import_sheet(sheet: Path, path: Path, encoding: str | None = None) -> dict[str, list[int]]:
    """Writes a table for editor=rewrites:FILE. Returns the sheet's row numbers by what became of them."""
    columns = [column for column in COLUMNS if column != "task"]
    table, outcome, entries = Table.read(sheet, columns, encoding=encoding), defaultdict(list), []
    for number, key, *cells in zip(table.cells.index.tolist(), *map(table.texts, columns), strict=True):
        text, assumed, target, rewrite = map(_typed_text, cells)
        key = key.lower()
        if version := re.match(r"[ls]([1-9]\d*)-", key):
            check_format(sheet, int(version[1]), _FORMAT)
        if key[:1] not in ("l", "s") or key != _row_id(key[0], text, assumed, target):
            outcome["unknown"].append(number)
        elif not rewrite:
            outcome["blank"].append(number)
        elif text_key(rewrite) == text_key(text):
            outcome["unchanged"].append(number)
        else:
            outcome["rewritten"].append(number)
            # A sampled context was drawn once for all, so its rewrites serve whatever training assumes.
            if key[0] == "s":
                entries += [(text, "", target, rewrite), (text, "", assumed, text)]
            else:
                entries.append((text, assumed, target, rewrite))
    for kind, cause in (
        ("blank", "have no rewrite"),
        ("unchanged", "repeat the text"),
        ("unknown", "do not match their id"),
    ):
        if outcome[kind]:
            log.warning("%d %s row(s) %s: %s.", len(outcome[kind]), kind, cause, listing(outcome[kind]))
    if not entries:
        raise UserError(f"{sheet} has no usable rewrite. Fill in the rewrite column, and leave the others as they are.")
    write_text(path, csv_text(("text", "assumed", "target", "rewrite"), dict.fromkeys(entries)), "utf-8-sig")
    return dict(outcome)


def _row_id(kind: str, text: str, assumed: str, target: str) -> str:
    content = "\n".join([text_key(cell_text(text)), folded(assumed), folded(target)])
    return f"{kind}{_FORMAT}-{hashlib.sha256(content.encode()).hexdigest()[:12]}"


def _as_text(text: str) -> str:
    """Formulas are protected when the file is written; this covers what a spreadsheet would convert."""
    return f"'{text}" if _CONVERTIBLE.match(text) and protect(text) == text else text


def _typed_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _CONVERTIBLE.match(cell) else unprotect(cell)
