"""From a sweep file to its list of runs, all checked before any starts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

from cdplugin.core.errors import UserError, unknown
from cdplugin.files.text import file_digest
from cdplugin.runs.flags import CHECKOUT_ONLY, FLAGS
from cdplugin.sweeps.job_checks import checked_job
from cdplugin.sweeps.jobs import Job
from cdplugin.sweeps.sweep_file import Entry, SweepFile, find_sweep

_SET_BY_THE_SWEEP = ("dataset", "algorithm", "seed", "log_dir", "resume", "overwrite", "eval_only", "eval_epoch")


@dataclass(frozen=True)
class Sweep:
    """A sweep file, with the runs that it and the command line ask for."""

    name: str
    file: SweepFile
    jobs: list[Job]
    changes: dict[str, Any]  # flags typed after the file's name that shape the results


def read_sweep(
    source: str, overrides: Mapping[str, Any], seeds: list[int] | None = None, algorithms: list[str] | None = None
) -> Sweep:
    """`overrides` are flags for every run; `seeds` and `algorithms` replace the file's."""
    path = find_sweep(source)
    try:
        file = SweepFile.read(path)
        jobs = _jobs(file, _chosen(file.algorithms, algorithms), overrides, seeds or file.seeds)
    except UserError as error:
        raise UserError(f"In the sweep {source}: {error}") from None
    changes = {key: value for key, value in overrides.items() if FLAGS[key].shapes_result}
    return Sweep(path.stem, file, jobs, changes)


def _chosen(listed: list[Entry], names: list[str] | None) -> list[Entry]:
    """An algorithm that the file lists keeps its settings."""
    if not names:
        return listed
    chosen = []
    for name in names:
        chosen += [entry for entry in listed if entry.name == name] or [Entry(name=name)]
    return chosen


def _jobs(file: SweepFile, algorithms: list[Entry], overrides: Mapping[str, Any], seeds: Sequence[Any]) -> list[Job]:
    jobs, names, digest_of = {}, [dataset.name for dataset in file.datasets], cache(file_digest)
    for dataset, algorithm in product(file.datasets, algorithms):
        own = algorithm.flags()
        only_on = own.pop("datasets", names)
        if not isinstance(only_on, list) or not set(map(str, only_on)) <= set(names):
            raise UserError(f"The datasets of {algorithm.name} must be a list of some of {', '.join(names)}.")
        if dataset.name not in only_on:
            continue
        for flags, seed in product(_grid(_stacked([file.flags, dataset.flags(), own, overrides])), seeds):
            job = checked_job({"dataset": dataset.name, "algorithm": algorithm.name, "seed": seed, **flags}, digest_of)
            jobs[job.name] = job
    if not jobs:
        raise UserError("No algorithm applies to any dataset, so there is nothing to run.")
    return list(jobs.values())


def _stacked(layers: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Later layers win, option by option."""
    flags: dict[str, Any] = {}
    for name, value in (item for layer in layers for item in layer.items()):
        if name in _SET_BY_THE_SWEEP:
            raise UserError(f"{name} is set by the sweep itself. See its datasets, --algorithms, --seeds and --out.")
        if name not in FLAGS and name not in CHECKOUT_ONLY:
            raise unknown("flag", name, [*FLAGS, *CHECKOUT_ONLY])
        if name.endswith("_kwargs") and not isinstance(value, dict):
            raise UserError(f"{name} must be a table of options.")
        if isinstance(value, dict) and not name.endswith("_kwargs"):
            raise UserError(f"{name} must not be a table of options.")
        flags[name] = {**flags.get(name, {}), **value} if isinstance(value, dict) else value
    return flags


def _grid(flags: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A list is a set of values to try. A flag that takes a list is tried with a list of lists."""

    def choices(name: str, value: Any) -> list[Any]:
        if value == []:
            raise UserError(f"{name} is an empty list, which would leave no runs.")
        if isinstance(value, dict):
            return list(_grid(value))
        takes_list = name in FLAGS and FLAGS[name].is_list
        return value if isinstance(value, list) and (not takes_list or isinstance(value[0], list)) else [value]

    for values in product(*(choices(name, value) for name, value in flags.items())):
        yield dict(zip(flags, values, strict=True))
