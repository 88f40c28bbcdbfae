"""Runs what a sweep has left to do."""

import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cdplugin import registry
from cdplugin.files.locking import exclusive
from cdplugin.files.stored import CHECKPOINT, FAILURE, FORMAT, MANIFEST, OUTPUT, RESULTS
from cdplugin.files.writing import write_json, write_text
from cdplugin.leaderboard.local_pool import Runner, run_locally
from cdplugin.leaderboard.slurm import executor_for, run_on_slurm
from cdplugin.leaderboard.sweep_file import Job, Sweep, arguments_of
from cdplugin.runs.flags import parse_flags

_SECONDS_FOR_A_STOPPING_RUN = 120


def print_plan(sweep: Sweep, folder: Path) -> None:
    for job in sweep.jobs:
        state = "finished" if _is_finished(folder, job) else "to run  "
        print(state, shlex.join(["run_expt.py", *job.arguments(folder)]))
    print(f"{len(sweep.jobs)} runs; their settings are valid. Nothing was started, and no data was loaded.")


def run_sweep(sweep: Sweep, folder: Path, runner: Runner, launcher: str, n_parallel: int | None, keep: str) -> int:
    """Returns the number of runs that failed."""
    if launcher == "local":  # a cluster's login node is no place to load data
        _check_data([job for job in sweep.jobs if not _is_finished(folder, job)])
    executor = executor_for(folder, sweep.content.get("slurm", {})) if launcher == "slurm" else None
    with exclusive(folder, "sweep", "--out"):
        manifest = {"format": FORMAT, "title": sweep.content.get("title", sweep.name), "changes": sweep.changes}
        manifest |= {"published": sweep.content.get("published"), "runs": {j.name: j.flags for j in sweep.jobs}}
        write_json(folder / MANIFEST, manifest)
        if executor is None:
            _await_stopping_runs(sweep.jobs, folder)
        left = [job for job in sweep.jobs if not _is_finished(folder, job)]
        print(
            f"{len(sweep.jobs)} runs in {folder}: {len(sweep.jobs) - len(left)} finished, {len(left)} to go.",
            flush=True,
        )
        for job in left:
            (folder / job.name / FAILURE).unlink(missing_ok=True)
        ended: Iterator[tuple[Job, int | None]]
        ended = (
            run_on_slurm(left, folder, runner.__module__, executor)
            if executor
            else run_locally(left, folder, runner, n_parallel)
        )
        failed = _follow(ended, len(left), folder, keep)
        for job in sweep.jobs:  # also those that ended while no sweep was watching
            _prune(folder, job, keep)
    for job in failed:
        reason = (folder / job.name / FAILURE).read_text().strip()
        print(f"Failed: {job.name}: {reason}\n  Log: {folder / job.name / OUTPUT}", file=sys.stderr)
    return len(failed)


def _check_data(jobs: list[Job]) -> None:
    """Loads each dataset once, so that a mistyped column or a thin group is one message, before any training."""
    from cdplugin.datasets.loading import get_dataset
    from cdplugin.runs.training_set import describe

    keys = ("dataset", "root_dir", "download", "version", "split_scheme", "dataset_kwargs")
    distinct = {tuple(arguments_of({key: job.flags[key] for key in keys if key in job.flags})) for job in jobs}
    for flags in map(parse_flags, sorted(distinct)):
        name, options = flags.pop("dataset"), flags.pop("dataset_kwargs", {})
        if name in registry.datasets:
            dataset = get_dataset(name, **flags, **options)
            describe(dataset, {split: dataset.get_subset(split).indices for split in dataset.split_dict})


def _follow(ended: Any, n_jobs: int, folder: Path, keep: str) -> list[Job]:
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
                    print(f"[{number}/{n_jobs}] {job.name}{' FAILED' * (job in failed)}", flush=True)
    finally:
        ended.close()  # stops the pool's processes
    return failed


def _is_finished(folder: Path, job: Job) -> bool:
    return (folder / job.name / RESULTS).exists()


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
        message = f"Killed by signal {-status}" + ", perhaps for lack of memory" * (status == -9)
    write_text(run / FAILURE, (message or (lines[-1] if lines else "It ended without any output.")) + "\n")


def _prune(folder: Path, job: Job, keep: str) -> None:
    """A finished DistilBERT run holds 1.3 GB, of which the selected model is a fifth."""
    if keep != "all" and _is_finished(folder, job):
        for pattern in (CHECKPOINT, "*_epoch:last_model.pth", *["*_model.pth"] * (keep == "none")):
            for file in (folder / job.name).glob(pattern):
                file.unlink()
