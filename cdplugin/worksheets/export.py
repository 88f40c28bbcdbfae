"""Writes a sheet that asks for each text in the other contexts."""

from pathlib import Path

import numpy as np

from cdplugin.causal.contexts import likely, posteriors
from cdplugin.core.errors import UserError, unknown
from cdplugin.core.options import Contexts, ContextSource
from cdplugin.data.kinds import TEXT
from cdplugin.data.writing import csv_text, write_text
from cdplugin.datasets.interface import Dataset, input_kind, split_rows
from cdplugin.editors.base import Example, draw
from cdplugin.worksheets.sheet import COLUMNS, as_text, row_id, task_of


def export_sheet(
    dataset: Dataset,
    path: Path,
    *,
    contexts: Contexts,
    threshold: float,
    context_model: ContextSource,
    splits: list[str],
    seed: int,
) -> int:
    """Returns the number of rewrites asked for. Outside training, the recorded context is assumed."""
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
                    task = task_of(names[assumed], target)
                    key = row_id(contexts[0], text, names[assumed], target)
                    lines[key] = [key, *map(as_text, (text, names[assumed], target)), task, ""]
    write_text(path, csv_text(COLUMNS, lines.values()), "utf-8-sig")  # Excel needs the mark to read UTF-8
    return len(lines)
