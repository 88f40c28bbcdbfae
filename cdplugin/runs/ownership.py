"""Which files in a folder a run wrote. A name alone never says so, since people name their own files alike."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from cdplugin.core.errors import UserError
from cdplugin.data.stored import (
    ATTRIBUTES,
    CHECKPOINT,
    FAILURE,
    FLIPPED_PAIRS,
    LOG,
    MANIFEST,
    MISTAKES,
    PREDICTIONS,
    RESULTS,
    SCHEMA,
    SETTINGS,
    STAGE_OUTPUTS,
    STAGES,
    EpochFile,
    epoch_files,
    is_our_json,
    read_versioned_json,
    start_of,
)

_SPLIT = r"((id|ood)_)?(train|val|test)(_flipped)?"
_TABLE_HEADER, _PREDICTIONS_HEADER = b"epoch,", b"id,y,z,group,pred,logit_0,"
_JSON_HEADER = b'{\n "format": '
_WILDS_LOG = b"Dataset: "


def files_of_run(folder: Path, dataset: str, seed: int) -> list[Path]:
    """The files of the run in `folder`, with run.json last, since it vouches for the others.

    `dataset` and `seed` say whose models are meant where the folder has no record, as when WILDS alone ran in it.
    """
    config: dict[str, Any] = {}
    for record in (folder / RESULTS, folder / SETTINGS):
        if is_our_json(record):
            with suppress(UserError):
                config = read_versioned_json(record).get("config", config)
    named = (
        file for file in epoch_files(folder) if file.is_of(config.get("dataset", dataset), config.get("seed", seed))
    )
    files = [file.path for file in named if _could_be_from(config, file)]
    has_results = is_our_json(folder / RESULTS)
    has_settings = is_our_json(folder / SETTINGS) or (
        bool(files or has_results) and _begins_as(folder / SETTINGS, _JSON_HEADER)
    )
    has_wilds_log = start_of(folder / LOG).startswith(_WILDS_LOG)
    if not (files or has_results or has_settings or has_wilds_log):
        return []

    for path in sorted(folder.glob("*.csv")):
        if re.fullmatch(rf"{_SPLIT}_(eval|algo)", path.stem) and _begins_as(path, _TABLE_HEADER):
            files.append(path)
    for path in sorted((folder / PREDICTIONS).glob("*.csv")):
        if re.fullmatch(_SPLIT, path.stem) and _begins_as(path, _PREDICTIONS_HEADER):
            files.append(path)
    for path in (*(folder / PREDICTIONS / name for name in (SCHEMA, FLIPPED_PAIRS, MISTAKES)), folder / RESULTS):
        if is_our_json(path) or (has_settings and _begins_as(path, _JSON_HEADER)):
            files.append(path)
    if has_settings or has_results or has_wilds_log:
        files.append(folder / LOG)
    if has_settings and infers_attributes(folder):
        files.append(folder / ATTRIBUTES)
    if has_settings:
        files += [folder / CHECKPOINT, folder / FAILURE, folder / SETTINGS]
    return [path for path in files if path.is_file()]


def infers_attributes(folder: Path) -> bool:
    with suppress(UserError):
        return bool(read_versioned_json(folder / SETTINGS).get("infers_attributes"))
    return False


def is_stage(folder: Path) -> bool:
    """Whether the folder holds an earlier stage of the run two folders up, and not a run of the user's."""
    if folder.parent.name != STAGES or not is_our_json(folder / SETTINGS):
        return False
    with suppress(UserError):
        return bool(read_versioned_json(folder / SETTINGS)["config"].get("is_stage"))
    return False


def stage_folders(folder: Path) -> list[Path]:
    """A run's stages, each after any stages of its own."""
    stages = filter(is_stage, sorted((folder / STAGES).glob("*")))
    return [found for stage in stages for found in (*stage_folders(stage), stage)]


def files_of_stage(stage: Path) -> list[Path]:
    return files_of_run(stage, dataset="", seed=0)  # its own record says whose models are meant


def delete_stages(folder: Path) -> None:
    for stage in stage_folders(folder):
        (stage / STAGE_OUTPUTS).unlink(missing_ok=True)
        for file in files_of_stage(stage):
            file.unlink()


def is_in_a_sweep(folder: Path) -> bool:
    return is_our_json(folder.resolve().parent / MANIFEST)


def _could_be_from(config: dict[str, Any], file: EpochFile) -> bool:
    """People keep a model by copying it to the name of an epoch, which the run may never have saved."""
    if file.ending == "pred.csv" and not re.fullmatch(rb"[\0\s\d.,eE+-]*", start_of(file.path)):
        return False
    if not config or not file.epoch.isdigit():
        return True
    epoch, step = int(file.epoch), config.get("save_step")
    is_saved = bool(step and (epoch + 1) % step == 0)
    return epoch < config["n_epochs"] and (is_saved or file.split is not None)  # --eval_only numbers predictions too


def _begins_as(path: Path, header: bytes) -> bool:
    """Also true of a file that a crash left cut short or zeroed."""
    return path.is_file() and header.startswith(start_of(path)[: len(header)].rstrip(b"\0"))
