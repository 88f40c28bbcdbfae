"""Runs what a sweep has left to do, and reports on it."""

import shlex
import sys
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from cdplugin.core import registry
from cdplugin.core.errors import RunStopped, UserError, for_terminal, printable
from cdplugin.core.grouping import grouped
from cdplugin.core.options import Keep
from cdplugin.data.stored import FORMAT, MANIFEST, OUTPUT, SETTINGS
from cdplugin.data.writing import exclusive, write_json
from cdplugin.datasets.interface import input_kind, splits_of
from cdplugin.datasets.preparation import Preparation
from cdplugin.reports.collection import Run
from cdplugin.reports.report import claim_report, report
from cdplugin.runs.flags import FLAGS
from cdplugin.runs.record import RunRecord
from cdplugin.runs.settings import check_idle_flags
from cdplugin.runs.upgrade import preparation_from
from cdplugin.sweeps.jobs import Job
from cdplugin.sweeps.launchers import SECONDS_TO_SAVE, LocalPool, Slurm, arguments_for
from cdplugin.sweeps.plan import Plan
from cdplugin.sweeps.stored_runs import StoredRuns, data_key
from cdplugin.training.training_set import describe


def sweep(
    file: str,
    flags: Mapping[str, object],
    *,
    out: Path | None,
    seeds: list[int] | None,
    algorithms: list[str] | None,
    search: int | None,
    launcher: str,
    parallel: int | None,
    slurm: Mapping[str, object],
    keep: Keep | None,
    dry_run: bool,
) -> int:
    """Returns the number of runs that failed. `flags` apply to every run, and the rest are the command's options."""
    if slurm and launcher != "slurm":
        raise UserError("--slurm applies only with --launcher slurm.")
    plan = Plan(file, flags, seeds, algorithms, search, out)
    for note in plan.notes:
        print(for_terminal(note))
    stored = StoredRuns(plan.folder, plan.manifest, may_download=not dry_run)
    if dry_run:
        _print_plan(plan, stored)
        return 0
    claim_report(plan.folder, [plan.folder])
    try:
        where = Slurm(plan.folder, {**plan.file.slurm, **slurm}) if launcher == "slurm" else LocalPool(parallel)
        failures = _carry_out(plan, stored, where, keep or plan.file.keep)
    except KeyboardInterrupt:
        raise RunStopped("Interrupted. The same command continues the sweep.", 130) from None
    for failure in failures:
        print(for_terminal(failure), file=sys.stderr)
    print("\n" + report([plan.folder], plan.folder, current_only=True))
    return len(failures)


def _print_plan(plan: Plan, stored: StoredRuns) -> None:
    for job in stored.fitted(plan.jobs).values():
        command = printable(shlex.join(["run_expt.py", *arguments_for(job.folder, job.flags)]))
        print("finished" if job.is_finished else "to run  ", command)
    print(f"{len(plan.jobs)} runs; their settings are valid. Nothing was started.")
    if stored.joining:
        print(f"Start the {len(stored.joining)} new one(s) with this sweep, which hands them the stored runs' splits.")
    if n_more := sum(len(draws[0]) - 1 for draws in plan.searches):
        print(f"Not listed are {n_more} run(s) in all, in which each method's best draw runs on the other seeds.")


def _carry_out(plan: Plan, stored: StoredRuns, launcher: LocalPool | Slurm, keep: Keep) -> list[str]:
    """Returns a message for each run that failed."""
    fitted = stored.fitted(plan.jobs)
    jobs = list(fitted.values())
    if isinstance(launcher, LocalPool):  # a cluster's login node is no place to load data without need
        _check_data([job for job in jobs if not job.is_finished], stored)
    with exclusive(plan.folder, "sweep", "--out"), closing(launcher):
        _write_manifest(plan, stored, jobs, lost=[])
        failures = _complete(jobs, stored, launcher, keep)
        repeats, lost = _after_the_draws(plan, fitted, stored)
        _write_manifest(plan, stored, jobs + repeats, lost)
        if repeats:
            print("The best draw of each method now runs on the other seeds.")
            failures += _complete(repeats, stored, launcher, keep)
    return failures


def _check_data(jobs: list[Job], stored: StoredRuns) -> None:
    """Loads each dataset once, so that a mistyped column or a thin group is one message, before any training."""
    runs = [(job.config, stored.starts.get(job.folder)) for job in jobs if job.config.dataset in registry.datasets]
    for alike in grouped(runs, lambda run: data_key(*run)).values():
        config, start = alike[0]
        dataset = stored.dataset(config, preparation_from(start.preparation) if start else Preparation())
        describe(dataset, splits_of(dataset))
        for config, start in alike:
            if not config.wilds_dir:  # each run sees to its GPU
                check_idle_flags(config, input_kind(dataset), has_gpu=True, has_begun=start is not None)


def _write_manifest(plan: Plan, stored: StoredRuns, jobs: list[Job], lost: list[str]) -> None:
    manifest = {
        "format": FORMAT,
        "title": plan.file.title,
        "changes": {name: value for name, value in plan.overrides.items() if FLAGS[name].shapes_result},
        "published": plan.file.published and plan.file.published.model_dump(exclude_none=True),
        **stored.manifest(jobs),
        "lost_draws": lost,
        "source": plan.source,
    }
    write_json(plan.folder / MANIFEST, manifest)


def _complete(jobs: list[Job], stored: StoredRuns, launcher: LocalPool | Slurm, keep: Keep) -> list[str]:
    for job in jobs:
        if isinstance(launcher, LocalPool) and job.folder.exists():
            with exclusive(job.folder, "run", "--out", patience=SECONDS_TO_SAVE):
                pass  # a killed sweep's runs take a moment to save and let go of their folders
    left, failures = {job.folder: job for job in jobs if not job.is_finished}, []
    print(f"{len(jobs)} runs in {stored.folder}: {len(jobs) - len(left)} finished, {len(left)} to go.", flush=True)
    for folder, job in left.items():
        job.recover()
        if folder in stored.joining and not (folder / SETTINGS).exists():  # it goes on from this as a resumed run does
            write_json(folder / SETTINGS, stored.joining[folder].as_stored())
    ended = launcher.run({folder: job.flags for folder, job in left.items()})
    with tqdm(total=len(left), unit="run", disable=None, leave=False, smoothing=0) as bar:
        for number, (folder, status) in enumerate(ended, 1):
            if has_failed := not left[folder].is_finished:
                failures.append(f"Failed: {folder.name}: {left[folder].failure(status)}\n  Log: {folder / OUTPUT}")
            left[folder].prune(keep)
            bar.update()
            if bar.disable:
                print(f"[{number}/{len(left)}] {folder.name}{' FAILED' if has_failed else ''}", flush=True)
    for job in jobs:  # also those that ended while no sweep was watching
        job.prune(keep)
    return failures


def _after_the_draws(plan: Plan, fitted: dict[str, Job], stored: StoredRuns) -> tuple[list[Job], list[str]]:
    """The winners' jobs on the other seeds, and the names of the draws that lost."""
    repeats, drawn, winners = dict[str, Job](), [], []
    for draws in plan.searches:
        firsts = [fitted[on_seeds[0].name] for on_seeds in draws]
        drawn += [job.name for job in firsts]
        runs = {i: Run(job.folder, RunRecord.read(job.folder)) for i, job in enumerate(firsts) if job.is_finished}
        if runs:
            best, _ = runs[min(runs)].selection.best(runs.items(), lambda item: item[1].scores)
            winners.append(firsts[best].name)
            repeats |= {job.name: job for job in draws[best] if job.name not in fitted}
    return list(stored.fitted(repeats.values()).values()), sorted({*drawn} - {*winners})
