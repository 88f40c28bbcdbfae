"""The files that WILDS writes, derived wholly from a checkpoint so that they can be written again."""

from collections.abc import Mapping
from pathlib import Path

import torch

from cdplugin.files.writing import csv_text, write_text
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.history import History
from cdplugin.runs.weights import model_file_content, save_tensors

Row = dict[str, float]


def write_tables(folder: Path, tables: Mapping[str, list[Row]]) -> None:
    for name, rows in tables.items():
        columns = list(dict.fromkeys(column for row in rows for column in row))
        write_text(folder / f"{name}.csv", csv_text(columns, ([row.get(c, "") for c in columns] for row in rows)))


def write_epoch(folder: RunFolder, history: History, weights: dict[str, torch.Tensor]) -> None:
    config, epoch = folder.config, len(history.epochs) - 1
    kept: dict[int | str, bool] = {
        "best": config.save_best and history.best_epoch == epoch,
        "last": config.save_last,
        epoch: config.save_step is not None and (epoch + 1) % config.save_step == 0,
    }
    for name in (name for name, is_kept in kept.items() if is_kept):
        for split in history.last_logits:  # a kill may leave predictions missing, but never another epoch's
            folder.pred_file(split, name).unlink(missing_ok=True)
        save_tensors(folder.model_file(name), model_file_content(weights, epoch, history.best_score))
        folder.write_pred(history.last_logits, name)
