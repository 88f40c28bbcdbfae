"""The files that WILDS writes, derived wholly from a checkpoint so that they can be written again."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from scipy.special import log_softmax

from cdplugin.core.errors import import_extra
from cdplugin.files.writing import csv_text, write_text
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.scoring import History
from cdplugin.runs.weights import model_file_content, save_tensors

Row = dict[str, float]


def algo_row(logits: np.ndarray, y: np.ndarray, group: np.ndarray, n_groups: int, objective: float | None) -> Row:
    """A row of an algo CSV. `n_groups` is 0 to leave groups out; the objective defaults to the loss."""
    losses = -log_softmax(logits.astype(float), axis=1)[np.arange(len(y)), y]
    row: Row = {}
    sizes = np.bincount(group, minlength=n_groups)
    for name, values in (("loss", losses), ("acc", logits.argmax(axis=1) == y)):
        with np.errstate(invalid="ignore"):
            means = np.bincount(group, values, n_groups) / sizes
        row |= {f"{name}_group:{g}": float(means[g]) for g in range(n_groups)} | {f"{name}_avg": float(values.mean())}
    row["objective"] = row["loss_avg"] if objective is None else objective
    return row | {f"count_group:{g}": int(sizes[g]) for g in range(n_groups)} | {"count": len(y)}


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


class Wandb:
    """Logs each CSV row under the keys that WILDS uses."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._wandb = folder, import_extra("wandb", "wandb", "--use_wandb")

    def start(self) -> None:
        config = self._folder.config
        if config.wandb_api_key_path:
            os.environ["WANDB_API_KEY"] = Path(config.wandb_api_key_path).read_text().strip()
        self._run = self._wandb.init(**{"dir": config.log_dir, "config": vars(config), **self._folder.wandb_options()})

    def log(self, table: str, row: Row) -> None:
        self._run.log({f"{table}/{key}": value for key, value in row.items()})

    def finish(self) -> None:
        self._run.finish()
