"""Predictions in the layout that WILDS's evaluate.py and leaderboard read."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from cdplugin.core.errors import UserError, listing
from cdplugin.data.stored import EpochFile, allows_colons, epoch_files, without_colons
from cdplugin.data.writing import atomic
from cdplugin.reports.boards import Board
from cdplugin.reports.collection import Run
from cdplugin.reports.methods import Method

# The datasets that evaluate.py knows, and how many seeds it wants of each, counted from 0.
_N_SEEDS = {"camelyon17": 10, "civilcomments": 5} | dict.fromkeys(("amazon", "fmow", "iwildcam", "rxrx1"), 3)


def export_for_wilds(boards: list[Board], folder: Path) -> list[str]:
    """{method}/{dataset}/ holds one file a split and seed, since evaluate.py takes the first that matches.

    Returns lines for the user.
    """
    exports: dict[Path, tuple[Method, list[EpochFile]]] = {}
    for method in (method for board in boards for method in board.methods):
        if harness := method.first.record.harness:
            raise UserError(f"{harness} stores no predictions, so its runs cannot be exported. Leave its folders out.")
        target = folder / re.sub(r"[^\w=-]+", "_", method.name).strip("_") / Path(method.first.config.dataset_name).name
        if target in exports:
            raise UserError(f"Two boards use {target.name}, and WILDS's layout holds one. Export them separately.")
        exports[target] = method, [file for run in method.runs.values() for file in _predictions(run)]
    folder.mkdir(parents=True, exist_ok=True)
    has_colons = allows_colons(folder)
    lines = [f"For WILDS's evaluate.py: {folder}/METHOD/DATASET"]
    if not has_colons:
        lines.append("File names here cannot hold colons, which evaluate.py needs. Export to another disk with --out.")
    for target, (method, files) in exports.items():
        for stale in epoch_files(target):
            if stale.dataset == target.name and stale.ending == "pred.csv":
                stale.path.unlink()
        for file in files:
            with atomic(target / (file.wilds_name if has_colons else without_colons(file.wilds_name))) as copy:
                copy.write(file.path.read_bytes())
        lines += _advice(method, files, target)
    return list(dict.fromkeys(lines))


def _predictions(run: Run) -> list[EpochFile]:
    epoch = str(run.epoch["epoch"])
    if run.is_at_its_saved_epoch:
        epoch = "best"
    elif run.epoch is run.record.history[-1]:
        epoch = "last"
    own = (file for file in epoch_files(run.folder) if file.is_of(run.config.dataset_name, run.config.seed))
    if not (files := [file for file in own if file.epoch == epoch and file.ending == "pred.csv"]):
        raise UserError(f"{run.folder} kept no predictions for epoch {epoch}. Export with --rule val_metric.")
    return files


def _advice(method: Method, files: list[EpochFile], target: Path) -> list[str]:
    dataset = target.name
    if dataset not in _N_SEEDS:
        return [f"evaluate.py will refuse {dataset}: it scores only WILDS's official benchmarks, such as amazon."]
    root_dir = method.first.config.root_dir
    command = ["cdplugin", "wilds_evaluate", "WILDS_DIR", str(target), str(target), "--dataset", dataset]
    lines = [f"evaluate.py will refuse {target}: {reason}." for reason in _objections(method, files, dataset)]
    return [*lines, f"To run evaluate.py on current libraries: {shlex.join([*command, '--root_dir', root_dir])}"]


def _objections(method: Method, files: list[EpochFile], dataset: str) -> Iterator[str]:
    config, seeds = method.first.config, range(_N_SEEDS[dataset])
    if lacking := [seed for seed in seeds if seed not in method.runs]:
        yield f"it needs the seeds 0 to {seeds[-1]}, and there is no run for {listing(lacking)}"
    if confusable := [seed for seed in method.runs if seed >= 10 and int(str(seed)[0]) in seeds]:
        yield f"it goes by the start of a name, and may take seed {confusable[0]} for seed {str(confusable[0])[0]}"
    splits = [split for split in method.first.record.data["rows"] if split != "train" and "flipped" not in split]
    if lacking_splits := [split for split in splits if split not in {file.split for file in files}]:
        yield f"it needs every split, and there are no predictions for {listing(lacking_splits)}"
    if config.frac != 1:
        yield f"it needs every row, and these runs have --frac {config.frac}"
    if config.split_scheme not in ("official", "user"):
        yield f"it knows only the official split, and these runs have --split_scheme {config.split_scheme}"
