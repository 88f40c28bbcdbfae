"""Which files in a folder are a run's: those that follow from its record. Without a record, none is."""

import glob
import re
from contextlib import suppress
from pathlib import Path

from cdplugin.core.errors import UserError
from cdplugin.data import stored
from cdplugin.data.stored import EpochFile, epoch_files, is_our_json, start_of
from cdplugin.runs.config import RunConfig
from cdplugin.runs.record import RunRecord, RunStart

_SPLIT = r"((id|ood)_)?(train|val|test)(_flipped)?"
_JSON = rb'\{\s*"format": \d+,\s*'
# People use some of these names too, so one that does not begin as a run would have begun it is left to them.
_BEGINNINGS = {
    r"log\.txt|[^/]+_(model|pred)\.pth": rb"",
    rf"{_SPLIT}_(eval|algo)\.csv": rb"epoch,",
    r"[^/]+_pred\.csv": rb"[\s\d.,eE+-]*$",
    rf"predictions/{_SPLIT}\.csv": rb"id,y,z,group,pred,logit_0,",
    r"predictions/(schema|mistakes|flipped_pairs)\.json": _JSON + rb'"(classes|group|pairs)"',
    r"groups\.pt": rb"(?s)PK.*format.{1,16}keys",
    r"results\.json": _JSON + rb'"dataset"',
    r"run\.json": _JSON + rb'"config"',
}


def run_files(folder: Path) -> list[Path]:
    """run.json comes last, since it vouches for the others. Where it is absent or damaged, results.json does."""
    start = RunStart.read(folder) if is_our_json(folder / stored.SETTINGS) else None
    if not start and not is_our_json(folder / stored.RESULTS):
        return []
    config = (start or RunRecord.read(folder)).config
    epochs = [file for file in own_epoch_files(folder, config) if is_saved(file, config) or _is_scored(file, config)]
    files = wilds_files(folder, epochs) + _as_written(folder, f"{stored.PREDICTIONS}/*", stored.GROUPS, stored.RESULTS)
    if start or _as_written(folder, stored.SETTINGS):
        files += [folder / stored.ATTRIBUTES] if start and start.infers_attributes else []
        files += [folder / name for name in (stored.CHECKPOINT, stored.FAILURE, stored.SETTINGS)]
    return [path for path in files if path.is_file()]


def wilds_files(folder: Path, epochs: list[EpochFile]) -> list[Path]:
    """Those of a run that WILDS's own script writes too."""
    names = [glob.escape(file.path.name) for file in epochs]
    return _as_written(folder, *names, "*_eval.csv", "*_algo.csv", stored.LOG)


def own_epoch_files(folder: Path, config: RunConfig) -> list[EpochFile]:
    return [file for file in epoch_files(folder) if file.is_of(config.dataset_name, config.seed)]


def is_saved(file: EpochFile, config: RunConfig) -> bool:
    """People keep a model by copying it to the name of an epoch, which the run may never save."""
    if not file.epoch.isdigit():
        return True
    epoch, step = int(file.epoch), config.save_step
    return step is not None and epoch < config.n_epochs and (epoch + 1) % step == 0


def _is_scored(file: EpochFile, config: RunConfig) -> bool:
    """--eval_only writes the predictions of any epoch that was trained."""
    return file.split is not None and int(file.epoch) < config.n_epochs


def _as_written(folder: Path, *patterns: str) -> list[Path]:
    def is_as_written(path: Path) -> bool:
        name, start = path.relative_to(folder).as_posix(), start_of(path).rstrip(b"\0")  # a crash may leave only zeros
        return any(re.fullmatch(own, name) and (not start or re.match(how, start)) for own, how in _BEGINNINGS.items())

    return [path for pattern in patterns for path in sorted(folder.glob(pattern)) if is_as_written(path)]


def is_stage(folder: Path) -> bool:
    """Whether the folder holds an earlier stage of the run two folders up, and not a run of the user's."""
    with suppress(UserError):
        return folder.parent.name == stored.STAGES and RunStart.read(folder).config.is_stage
    return False


def stage_folders(folder: Path) -> list[Path]:
    """A run's stages, each after any stages of its own."""
    stages = filter(is_stage, sorted((folder / stored.STAGES).glob("*")))
    return [found for stage in stages for found in (*stage_folders(stage), stage)]
