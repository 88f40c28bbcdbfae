"""Fits a sweep's jobs to the runs that its folder already holds."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from cdplugin import registry
from cdplugin.choices import INPUT_RULES
from cdplugin.errors import UserError
from cdplugin.files.stored import SETTINGS, read_versioned_json
from cdplugin.leaderboard.selection import grouped
from cdplugin.leaderboard.sweep_file import Job, arguments_of
from cdplugin.runs.flags import parse_flags
from cdplugin.runs.settings import input_rules_of

_DATA_FLAGS = ("dataset", "root_dir", "download", "version", "split_scheme", "dataset_kwargs", "input_rules")
log = logging.getLogger(__name__)


def data_flags(job: Job) -> str:
    return repr(arguments_of({key: job.flags[key] for key in _DATA_FLAGS if key in job.flags}))


def dataset_of(job: Job, **changes: Any) -> Any:
    """`changes` are to the job's flags, except for val_flipped, which is an option of the dataset."""
    from cdplugin.datasets.loading import load_dataset

    flags = parse_flags(arguments_of({key: job.flags[key] for key in _DATA_FLAGS if key in job.flags}))
    name, options = flags.pop("dataset"), flags.pop("dataset_kwargs", {})
    if changes.pop("val_flipped", False):
        options["val_flipped"] = True
    return load_dataset(name, options, **flags | changes)


def as_stored(jobs: list[Job], folder: Path) -> list[Job]:
    """The jobs, renamed where a stored run's data has changed, and with the input rules that their board has."""
    fitted: dict[str, Job] = {}
    for alike in grouped(jobs, data_flags).values():
        identity = cache(lambda rules, val_flipped, job=alike[0]: _identity(job, rules, val_flipped))
        current = [_renamed_if_changed(job, folder, identity) for job in alike]
        if n_changed := sum(job.name != before.name for job, before in zip(current, alike, strict=True)):
            log.warning(
                "The files of %s have changed since %d run(s) here were made, so those no longer count.",
                *(alike[0].flags["dataset"], n_changed),
            )
        fitted |= dict(zip((job.name for job in alike), _with_stored_rules(current, folder), strict=True))
    return [fitted[job.name] for job in jobs]


def _record(folder: Path, job: Job) -> dict[str, Any] | None:
    with suppress(UserError):  # not begun, or damaged, which the run itself will say
        return read_versioned_json(folder / job.name / SETTINGS)
    return None


def _has_unhashed_files(job: Job) -> bool:
    """A job's name holds a hash of its one data file, but not of the images that this lists, nor of a folder."""
    options, name = job.flags.get("dataset_kwargs", {}), job.flags["dataset"]
    if name not in registry.datasets:
        return False
    is_benchmark = getattr(registry.datasets.load(name), "is_wilds_benchmark", False)
    return is_benchmark or "image" in options or ("path" in options and Path(options["path"]).expanduser().is_dir())


def _identity(job: Job, input_rules: int, val_flipped: bool) -> Any:
    from cdplugin.datasets.identity import DataIdentity

    try:
        return DataIdentity.of(dataset_of(job, input_rules=input_rules, val_flipped=val_flipped, download=False))
    except UserError as error:
        log.warning("The stored runs cannot be checked against their data, and are taken as they are. %s", error)
        return None


def _renamed_if_changed(job: Job, folder: Path, identity: Callable[[int, bool], Any]) -> Job:
    record = _record(folder, job) if _has_unhashed_files(job) else None
    if record is None:
        return job
    now = identity(input_rules_of(record["config"]), record["config"]["dataset_kwargs"].get("val_flipped", False))
    if now is None or now.matches(record):
        return job
    return replace(job, name=f"{job.name}_{now.fingerprint[:8]}{(now.images or '')[:8]}")


def _with_stored_rules(jobs: list[Job], folder: Path) -> list[Job]:
    """Runs of one model on one dataset are compared, so new ones must be split and fed as the stored ones were."""

    def model_of(job: Job) -> tuple[Any, ...]:
        return job.flags.get("model"), job.flags.get("preset"), job.flags.get("freeze_featurizer")

    records = {job.name: _record(folder, job) for job in jobs}
    earlier = {
        model_of(job)
        for job in jobs
        if (record := records[job.name]) and input_rules_of(record["config"]) < INPUT_RULES
    }
    fitted = []
    for job in jobs:
        record = records[job.name]
        is_earlier = input_rules_of(record["config"]) < INPUT_RULES if record else model_of(job) in earlier
        fitted.append(replace(job, flags={"input_rules": 1, **job.flags}) if is_earlier else job)
    if any("input_rules" not in job.flags and not records[job.name] and model_of(job) in earlier for job in jobs):
        log.warning(
            "The runs of %s here began under --input_rules 1, so its new runs get the same splits and preprocessing. "
            "For the current rules, start again with another --out.",
            jobs[0].flags["dataset"],
        )
    return fitted
