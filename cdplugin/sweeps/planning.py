"""From a sweep file to its list of runs, all checked before any starts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.runs.flags import CHECKOUT_ONLY, FLAGS, SGD_FLAGS
from cdplugin.sweeps.job_checks import JobMaker, config_of
from cdplugin.sweeps.jobs import Job
from cdplugin.sweeps.kept_defaults import KeptDefaults
from cdplugin.sweeps.search import (
    draws,
    is_set_of_values,
    options_without_a_range,
    own_ranges,
    search_space,
    without_ranges,
)
from cdplugin.sweeps.solver_choice import with_fitting_flags
from cdplugin.sweeps.stored_runs import read_manifest
from cdplugin.sweeps.sweep_file import Entry, SweepFile, find_sweep

_SET_BY_THE_SWEEP = ("dataset", "algorithm", "seed", "log_dir", "resume", "overwrite", "eval_only", "eval_epoch")
Search = list[list[Job]]  # for each draw of one method, a job for each seed


@dataclass(frozen=True)
class Sweep:
    """A sweep file, with the runs that it and the command line ask for."""

    name: str
    file: SweepFile
    jobs: list[Job]  # those that are sure to run: of a search, each draw on the first seed
    searches: list[Search]
    changes: dict[str, Any]  # flags typed after the file's name that shape the results
    notes: list[str]
    folder: Path
    manifest: dict[str, Any]  # as the folder holds it, with the defaults of new methods added


def read_sweep(
    source: str,
    overrides: Mapping[str, Any],
    seeds: list[int] | None = None,
    algorithms: list[str] | None = None,
    n_draws: int | None = None,
    out: Path | None = None,
) -> Sweep:
    """`overrides` are flags for every run; `seeds`, `algorithms` and `n_draws` replace the file's."""
    path, maker, notes = find_sweep(source), JobMaker(), list[str]()
    folder = out or Path("runs") / path.stem
    manifest = read_manifest(folder)
    kept, jobs, searches = KeptDefaults(manifest["defaults"]), dict[str, Job](), list[Search]()
    try:
        file = SweepFile.read(path)
        seeds, n_draws = seeds or file.seeds, n_draws or file.search
        for flags in _entries(file, _chosen(file.algorithms, algorithms), overrides):
            for settings in _settings(flags, n_draws, kept, notes):
                method = [[maker.job(_with_seed(one, seed)) for seed in seeds] for one in settings]
                has_a_winner = n_draws is not None and not _has_own_labels(settings[0])
                searches += [method] if has_a_winner else []
                jobs |= {job.name: job for on_seeds in method for job in on_seeds[: 1 if has_a_winner else None]}
        if not jobs:
            raise UserError("No algorithm applies to any dataset, so there is nothing to run.")
    except UserError as error:
        raise UserError(f"In the sweep {source}: {error}") from None
    changes = {key: value for key, value in overrides.items() if FLAGS[key].shapes_result}
    notes = list(dict.fromkeys(notes + kept.notes(folder)))
    return Sweep(path.stem, file, list(jobs.values()), searches, changes, notes, folder, manifest)


def _has_own_labels(flags: Mapping[str, Any]) -> bool:
    """Each seed draws its own few labels. What another seed's labels chose is more than it may know."""
    return str(flags.get("attribute_labels")).isdecimal()


def _with_seed(flags: Mapping[str, Any], seed: Any) -> dict[str, Any]:
    return {"dataset": flags["dataset"], "algorithm": flags["algorithm"], "seed": seed, **flags}


def _chosen(listed: list[Entry], names: list[str] | None) -> list[Entry]:
    """An algorithm that the file lists keeps its settings."""
    if not names:
        return listed
    chosen = []
    for name in names:
        chosen += [entry for entry in listed if entry.name == name] or [Entry(name=name)]
    return chosen


def _entries(file: SweepFile, algorithms: list[Entry], overrides: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The flags of each algorithm on each dataset, still with their lists and ranges."""
    names = [dataset.name for dataset in file.datasets]
    for dataset, algorithm in product(file.datasets, algorithms):
        own = algorithm.flags()
        only_on = own.pop("datasets", names)
        if not isinstance(only_on, list) or not set(map(str, only_on)) <= set(names):
            raise UserError(f"The datasets of {algorithm.name} must be a list of some of {', '.join(names)}.")
        if dataset.name in only_on:
            flags = _stacked([file.flags, dataset.flags(), own, overrides])
            yield {"dataset": dataset.name, "algorithm": algorithm.name, **flags}


def _settings(
    entry: Mapping[str, Any], n_draws: int | None, kept: KeptDefaults, notes: list[str]
) -> Iterator[list[dict[str, Any]]]:
    """For each point of an entry's grid, the settings to try: its own, and in a search the further draws."""
    fixed, ranges = without_ranges(entry, is_search=n_draws is not None)
    notes += [f"The first draw keeps the default {place[-1]}, even if that is outside its range." for place in ranges]
    for point in _grid(fixed):
        asked = with_fitting_flags(point, ranges, notes)
        flags = kept.applied_to(asked)
        if config_of(flags).solver == "exact":  # the ranges depend on it, and a printed command shows it
            flags["solver"] = "exact"
        if n_draws is None:
            yield [flags]
            continue
        space = search_space(flags, asked, kept.ranges_for(asked, own_ranges(flags)), ranges)
        if flags.get("solver") == "exact":
            space = {place: one for place, one in space.items() if place[0] not in SGD_FLAGS}
        if idle := options_without_a_range(flags, space):
            notes.append(f"The search keeps {listing(idle)} of {flags['algorithm']} at the default. See search_space.")
        if _has_own_labels(flags):
            if flags.get("solver") == "exact" and list(space) == [("weight_decay",)] and not ranges:
                notes.append(f"With a number of labels, {flags['algorithm']} has each run choose its own L2 strength.")
                yield [flags]
                continue
            notes.append(f"With a number of labels, each seed of {flags['algorithm']} runs every draw, and chooses.")
        drawn = draws(flags, space, n_draws)
        if len(drawn) < n_draws:
            notes.append(f"{flags['algorithm']} gets {len(drawn)} of {n_draws} draws, since it has no more settings.")
        yield drawn


def _stacked(layers: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Later layers win, option by option."""
    flags: dict[str, Any] = {}
    for name, value in (item for layer in layers for item in layer.items()):
        if name in _SET_BY_THE_SWEEP:
            raise UserError(
                f"{name} is set by the sweep itself. A sweep file names its datasets; see also --algorithms, "
                "--seeds and --out."
            )
        if name in SweepFile.model_fields:
            raise UserError(f"{name} is no flag of a run. Move it to the top of the file, above any [table].")
        if name not in FLAGS and name not in CHECKOUT_ONLY:
            raise unknown("flag", name, [*FLAGS, *CHECKOUT_ONLY])
        if name.endswith("_kwargs") and not isinstance(value, dict):
            raise UserError(f"{name} must be a table of options.")
        flags[name] = {**flags.get(name, {}), **value} if name.endswith("_kwargs") else value
    return flags


def _grid(flags: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Every combination of the values that lists give."""

    def choices(name: str, value: Any) -> list[Any]:
        if value == []:
            raise UserError(f"{name} is an empty list, which would leave no runs.")
        if isinstance(value, dict):
            return list(_grid(value))
        return value if is_set_of_values(name, value) else [value]

    for values in product(*(choices(name, value) for name, value in flags.items())):
        yield dict(zip(flags, values, strict=True))
