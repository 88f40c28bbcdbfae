"""A worksheet: its rows, how they are read, and how one is written for a dataset."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from cdplugin.causal.contexts import likely, posteriors
from cdplugin.core.errors import UserError, unknown
from cdplugin.core.options import Contexts, ContextSource
from cdplugin.data.formats import Reading
from cdplugin.data.kinds import TEXT, text_key
from cdplugin.data.records import Records
from cdplugin.data.spellings import cell_text, folded
from cdplugin.data.stored import check_format
from cdplugin.data.writing import claim_outputs, csv_text, protect, unprotect, write_text
from cdplugin.datasets.interface import Dataset, input_kind, split_rows
from cdplugin.datasets.loading import load_dataset
from cdplugin.editors.base import Example, draw
from cdplugin.runs.flags import FLAGS

COLUMNS = ("id", "text", "assumed", "target", "task", "rewrite")
WRITTEN_BY, LEFT_BLANK = "written_by", "left_blank"  # the columns that a language model's work adds
_FORMAT = 1  # part of every row's id
# A spreadsheet would turn these into numbers, dates or truth values.
_CONVERTIBLE = re.compile(r"'*([\d.($€£]|(true|false)$|[a-z]{3,9}\.?[ /-]\d)", re.IGNORECASE)


class Line(NamedTuple):
    """One row of a sheet, as it was typed. `number` is its place in the file."""

    number: int
    id: str
    text: str
    assumed: str
    target: str
    rewrite: str
    task: str
    written_by: str
    left_blank: str

    @property
    def state(self) -> Literal["rewritten", "blank", "unchanged", "unknown"]:
        if self.id[:1] not in ("l", "s") or self.id != row_id(self.id[0], self.text, self.assumed, self.target):
            return "unknown"
        if not self.rewrite:
            return "blank"
        return "unchanged" if text_key(self.rewrite) == text_key(self.text) else "rewritten"

    @property
    def prompt(self) -> str:
        return (
            f"Text: {self.text}\n\n{self.task or task_of(self.assumed, self.target)} Change only what that requires, "
            "and keep all else that the text says. Answer with the rewritten text and nothing more."
        )


def open_sheet(path: Path, reading: Reading) -> Records:
    required = [column for column in COLUMNS if column != "task"]
    return Records(path, required, ["task", WRITTEN_BY, LEFT_BLANK], reading)


def line_of(records: Records, number: int, cells: list[str]) -> Line:
    by_name = dict(zip(records.names, map(_typed_text, cells), strict=True))
    line = Line(number, *(by_name.get(name, "") for name in Line._fields[1:]))._replace(id=by_name["id"].lower())
    if version := re.match(r"[ls]([1-9]\d*)-", line.id):
        check_format(Path(records.source.name), int(version[1]), _FORMAT)
    return line


def read_lines(path: Path, encoding: str | None) -> list[Line]:
    records = open_sheet(path, Reading(encoding))
    if not (lines := [line_of(records, number, cells) for number, cells in records]):
        raise UserError(f"{path} has a header but no rows.")
    return lines


def row_id(kind: str, text: str, assumed: str, target: str) -> str:
    content = "\n".join([text_key(cell_text(text)), folded(assumed), folded(target)])
    return f"{kind}{_FORMAT}-{hashlib.sha256(content.encode()).hexdigest()[:12]}"


def task_of(assumed: str, target: str) -> str:
    return f"Suppose the author meant {assumed}; rewrite it as if {target}."


def as_text(text: str) -> str:
    """Formulas are protected when the file is written; this covers what a spreadsheet would convert."""
    return f"'{text}" if _CONVERTIBLE.match(text) and protect(text) == text else text


def _typed_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _CONVERTIBLE.match(cell) else unprotect(cell)


def export_sheet(
    sheet: Path,
    dataset: str | None = None,
    dataset_kwargs: Mapping[str, str] | None = None,
    *,
    root_dir: str = FLAGS["root_dir"].default,
    download: bool = FLAGS["download"].default,
    seed: int = FLAGS["seed"].default,
    contexts: Contexts,
    threshold: float,
    context_model: ContextSource,
    splits: Sequence[str],
    overwrite: bool,
) -> int:
    """Asks for each text in the other contexts, and returns the number of rewrites asked for."""
    if dataset is None:
        raise UserError("Name the dataset with -d, and its options with --dataset_kwargs, as for run_expt.py.")
    data = _load_apart_from(sheet, overwrite, dataset, dataset_kwargs or {}, root_dir, download)
    if input_kind(data) is not TEXT or not data.rows.has_few_contexts:
        raise UserError("A worksheet needs texts, and an attribute with a few named values.")
    rng, names, lines = np.random.default_rng(seed), data.rows.z.values, {}
    for split in splits:
        if split not in data.split_dict:
            raise unknown("split", split, data.split_dict)
        index = split_rows(data, split)
        rows, texts = data.rows.take(index), [data.get_input(i) for i in index.tolist()]
        examples = map(Example, index.tolist(), texts, rows.y.tolist(), rows.z.codes.tolist())
        source = context_model if split == "train" else "recorded"
        _, posterior = posteriors(source, data.context_model, data.editor, rows, examples, condition_on_label=True)
        for text, weights, is_likely in zip(texts, posterior, likely(posterior, threshold), strict=True):
            for assumed in [names[draw(weights, rng)]] if contexts == "sample" else compress(names, is_likely):
                for target in (name for name in names if name != assumed):
                    key = row_id(contexts[0], text, assumed, target)
                    lines[key] = [key, *map(as_text, (text, assumed, target)), task_of(assumed, target), ""]
    write_text(sheet, csv_text(COLUMNS, lines.values()), "utf-8-sig")  # Excel needs the mark to read UTF-8
    return len(lines)


def _load_apart_from(
    sheet: Path, overwrite: bool, name: str, options: Mapping[str, str], root_dir: str, download: bool
) -> Dataset:
    """The dataset, unless the sheet would replace one of its files."""
    inputs = [path for value in (name, *options.values()) for path in _paths_in(value)]
    claim_outputs([sheet], inputs=inputs, flag="name", overwrite=overwrite)
    is_among_downloads = Path(root_dir).resolve() in sheet.resolve().parent.parents  # each has a folder there
    dataset = load_dataset(name, options, root_dir, download)
    if sheet.exists() and is_among_downloads and "path" not in options:
        raise UserError(f"{sheet} lies in --root_dir, and may be an input of this command. Choose another name.")
    return dataset


def _paths_in(value: str) -> list[str]:
    """What a dataset's option may name: a path or pattern, or the file in words:FILE or module:function."""
    module = value.rpartition(":")[0]
    return [value, value.partition(":")[2], module, module.replace(".", "/") + ".py"]
