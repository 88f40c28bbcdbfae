"""Runs what a sweep has left to do."""

import logging
import shlex
import sys
import tempfile
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cdplugin.core import registry
from cdplugin.core.errors import for_terminal, printable
from cdplugin.core.grouping import grouped
from cdplugin.data.stored import (
    CHECKPOINT,
    FAILURE,
    FORMAT,
    MANIFEST,
    OUTPUT,
    RESULTS,
    SET_ASIDE,
    epoch_files,
    is_damaged_json,
)
from cdplugin.data.writing import exclusive, write_json, write_text
from cdplugin.datasets.interface import input_kind, splits_of
from cdplugin.datasets.preparation import Preparation
from cdplugin.runs.ownership import files_of_stage, stage_folders
from cdplugin.runs.settings import check_idle_flags
from cdplugin.runs.upgrade import preparation_of
from cdplugin.sweeps.job_checks import config_of
from cdplugin.sweeps.jobs import Job
from cdplugin.sweeps.local_pool import LocalPool, Runner
from cdplugin.sweeps.planning import Sweep
from cdplugin.sweeps.search import winner_of
from cdplugin.sweeps.slurm import executor_for, run_on_slurm
from cdplugin.sweeps.stored_runs import StoredRuns, data_key, dataset_of
from cdplugin.training.training_set import describe

Ended = Generator[tuple[Job, int | None], None, None]  # each job as it ends, with its exit status if that is known
Launch = Callable[[list[Job]], Ended]
_SECONDS_FOR_A_STOPPING_RUN = 120
log = logging.getLogger(__name__)


def print_plan(sweep: Sweep) -> None:
    folder = sweep.folder
    stored = StoredRuns(folder, sweep.manifest, may_download=False)
    jobs = stored.fitted(sweep.jobs)
    for job in jobs:
        state = "finished" if _is_finished(folder, job) else "to run  "
        print(state, printable(shlex.join(["run_expt.py", *job.arguments(folder)])))
    print(f"{len(jobs)} runs; their settings are valid. Nothing was started.")
    if stored.joining:
        print(f"Start the {len(stored.joining)} new one(s) with this sweep, which hands them the stored runs' splits.")
    if n_more := sum(len(search[0]) - 1 for search in sweep.searches):
        print(f"Not listed are {n_more} run(s) in all, in which each method's best draw runs on the other seeds.")


def run_sweep(
    sweep: Sweep, runner: Runner, launcher: str, n_parallel: int | None, keep: str, slurm: dict[str, Any]
) -> int:
    """Returns the number of runs that failed. `slurm` holds settings that outrank the file's."""
    folder = sweep.folder
    stored = StoredRuns(folder, sweep.manifest, may_download=True)
    jobs = stored.fitted(sweep.jobs)
    if launcher == "local":  # a cluster's login node is no place to load data, unless stored runs must be checked
        _check_data([job for job in jobs if not _is_finished(folder, job)], stored)
    executor = executor_for(folder, sweep.file.slurm | slurm) if launcher == "slurm" else None
    with exclusive(folder, "sweep", "--out"), ExitStack() as stack:
        if executor is not None:
            launch: Launch = partial(run_on_slurm, folder=folder, module=runner.__module__, executor=executor)
        else:
            launch = stack.enter_context(closing(LocalPool(folder, runner, n_parallel))).run
        write_json(folder / MANIFEST, _manifest(sweep, stored, jobs, lost=[]))
        failed = _complete(jobs, stored, launch, keep, is_local=launcher == "local")
        if sweep.searches:
            repeats, lost = _after_the_draws(sweep, jobs, stored)
            write_json(folder / MANIFEST, _manifest(sweep, stored, jobs + repeats, lost))
            if repeats:
                print("The best draw of each method now runs on the other seeds.")
                failed += _complete(repeats, stored, launch, keep, is_local=launcher == "local")
    for job in failed:
        reason = (folder / job.name / FAILURE).read_text().strip()
        print(for_terminal(f"Failed: {job.name}: {reason}\n  Log: {folder / job.name / OUTPUT}"), file=sys.stderr)
    return len(failed)


def _complete(jobs: list[Job], stored: StoredRuns, launch: Launch, keep: str, is_local: bool) -> list[Job]:
    """Runs the jobs that are not finished, and returns those that failed."""
    folder = stored.folder
    if is_local:
        _await_stopping_runs(jobs, folder)
    left = [job for job in jobs if not _is_finished(folder, job)]
    print(f"{len(jobs)} runs in {folder}: {len(jobs) - len(left)} finished, {len(left)} to go.", flush=True)
    for job in left:
        _recover(folder, job)
        stored.hand_down(job)
        (folder / job.name / FAILURE).unlink(missing_ok=True)
    failed = _follow(launch(left), len(left), folder, keep)
    for job in jobs:  # also those that ended while no sweep was watching
        _prune(folder, job, keep)
    return failed


def _after_the_draws(sweep: Sweep, fitted: list[Job], stored: StoredRuns) -> tuple[list[Job], list[str]]:
    """The winners' jobs on the other seeds, and the names of the draws that lost. `fitted` parallels `sweep.jobs`."""
    as_run, folder = dict(zip((job.name for job in sweep.jobs), fitted, strict=True)), stored.folder
    repeats, winners = dict[str, Job](), set[str]()
    for search in sweep.searches:
        if finished := [on_seeds for on_seeds in search if _is_finished(folder, as_run[on_seeds[0].name])]:
            first, *others = finished[winner_of([as_run[on_seeds[0].name] for on_seeds in finished], folder)]
            winners.add(as_run[first.name].name)
            repeats |= {job.name: job for job in others if job.name not in as_run}
    drawn = dict.fromkeys(as_run[on_seeds[0].name].name for search in sweep.searches for on_seeds in search)
    return stored.fitted(repeats.values()), [name for name in drawn if name not in winners]


def _manifest(sweep: Sweep, stored: StoredRuns, jobs: list[Job], lost: list[str]) -> dict[str, Any]:
    published = sweep.file.published
    return {
        "format": FORMAT,
        "title": sweep.name if sweep.file.title is None else sweep.file.title,
        "changes": sweep.changes,
        "published": None if published is None else published.model_dump(exclude_none=True),
        **stored.for_manifest(jobs),
        "lost_draws": lost,
        "defaults": sweep.manifest["defaults"],
    }


def _check_data(jobs: list[Job], stored: StoredRuns) -> None:
    """Loads each dataset once, so that a mistyped column or a thin group is one message, before any training."""
    runs = [(config_of(job.flags), stored.record_of(job)) for job in jobs if job.flags["dataset"] in registry.datasets]
    for alike in grouped(runs, lambda run: data_key(*run)).values():
        config, record = alike[0]
        dataset = dataset_of(config, preparation_of(record) if record else Preparation())
        describe(dataset, splits_of(dataset))
        for config, record in alike:
            if not config.wilds_dir:  # each run sees to its GPU
                check_idle_flags(config, input_kind(dataset), has_gpu=True, has_begun=record is not None)


def _follow(ended: Ended, n_jobs: int, folder: Path, keep: str) -> list[Job]:
    failed = []
    try:
        with tqdm(total=n_jobs, unit="run", disable=None, leave=False, smoothing=0) as bar:
            for number, (job, status) in enumerate(ended, 1):
                if not _is_finished(folder, job):
                    failed.append(job)
                    _note_failure(folder / job.name, status)
                _prune(folder, job, keep)
                bar.update()
                if bar.disable:
                    print(f"[{number}/{n_jobs}] {job.name}{' FAILED' if job in failed else ''}", flush=True)
    finally:
        ended.close()
    return failed


def _is_finished(folder: Path, job: Job) -> bool:
    results = folder / job.name / RESULTS
    return results.exists() and not is_damaged_json(results)


def _recover(folder: Path, job: Job) -> None:
    """A run writes damaged results again from its checkpoint. Without one it starts anew, and nothing is deleted."""
    run = folder / job.name
    if not is_damaged_json(run / RESULTS):
        return
    if (run / CHECKPOINT).exists():
        return log.warning("%s is damaged, and is written again from the run's checkpoint.", run / RESULTS)
    (folder / SET_ASIDE).mkdir(exist_ok=True)
    aside = Path(tempfile.mkdtemp(prefix=f"{job.name}.", dir=folder / SET_ASIDE))
    log.warning("%s is damaged, so the run is made again. All that its folder held is now in %s.", run / RESULTS, aside)
    for path in list(run.iterdir()):
        path.rename(aside / (f"{RESULTS}.damaged" if path.name == RESULTS else path.name))


def _await_stopping_runs(jobs: list[Job], folder: Path) -> None:
    """A killed sweep's runs take a moment to save and let go of their folders."""
    for run in (folder / job.name for job in jobs):
        if run.exists():
            with exclusive(run, "run", "--out", patience=_SECONDS_FOR_A_STOPPING_RUN):
                continue


def _note_failure(run: Path, status: int | None) -> None:
    if (run / FAILURE).exists():
        return
    lines = (run / OUTPUT).read_text(errors="replace").splitlines() if (run / OUTPUT).exists() else []
    message = next((line for line in reversed(lines[-10:]) if line.startswith(("Error: ", "Stopped: "))), None)
    if status is not None and status < 0:
        message = f"Killed by signal {-status}"
        if status == -9:
            message += ", perhaps for lack of memory"
    write_text(run / FAILURE, (message or (lines[-1] if lines else "It ended without any output.")) + "\n")


def _prune(folder: Path, job: Job, keep: str) -> None:
    """A finished DistilBERT run holds 1.3 GB, of which the selected model is a fifth."""
    if keep != "all" and _is_finished(folder, job):
        (folder / job.name / CHECKPOINT).unlink(missing_ok=True)
        for file in epoch_files(folder / job.name):
            is_model = file.ending == "model.pth" and file.is_of(job.flags["dataset"], job.flags["seed"])
            if is_model and (keep == "none" or file.epoch == "last"):
                file.path.unlink()
        for stage in stage_folders(folder / job.name):  # their predictions have served, and their tables stay
            for path in files_of_stage(stage):
                if path.name == CHECKPOINT or path.suffix == ".pth":
                    path.unlink()
