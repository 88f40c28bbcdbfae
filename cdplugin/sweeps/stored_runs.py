"""Fits a sweep's jobs to the runs that its folder already holds, by what those runs stored."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

from cdplugin.core import registry
from cdplugin.core.errors import UserError
from cdplugin.core.grouping import grouped
from cdplugin.data.stored import MANIFEST, RESULTS, is_cut_short, is_our_json, read_versioned_json
from cdplugin.data.writing import as_json_data
from cdplugin.datasets.identity import DataIdentity
from cdplugin.datasets.interface import Dataset
from cdplugin.datasets.loading import load_dataset
from cdplugin.datasets.preparation import Preparation
from cdplugin.models.building import pinned
from cdplugin.models.spec import preprocessing_of
from cdplugin.runs.comparing import PATH_OPTIONS, edited_parts, settings_beside, with_defaults_of
from cdplugin.runs.config import RunConfig
from cdplugin.runs.record import RunStart
from cdplugin.runs.upgrade import preparation_from
from cdplugin.runs.upgrade.sweeps import Manifest, upgrade_manifest
from cdplugin.sweeps.jobs import Flags, Job, config_of
from cdplugin.sweeps.kept_defaults import our_defaults
from cdplugin.training.requirements import model_spec

_OF_A_BOARD = ("dataset", "dataset_kwargs", "version", "split_scheme", "model", "freeze_featurizer")
log = logging.getLogger(__name__)


class _Run(NamedTuple):
    """A run that has begun. Its `config` is the one to compare with a job's."""

    folder: Path
    start: RunStart
    config: RunConfig

    def is_like(self, config: RunConfig, names: Iterable[str] | None = None) -> bool:
        before, now = settings_beside(self.config, config)
        return all(before.get(name) == now.get(name) for name in names or before | now)


def read_manifest(folder: Path) -> Manifest:
    """What the folder's sweep.json knows. A new folder has nothing in it."""
    path = folder / MANIFEST
    if is_our_json(path):
        return upgrade_manifest(read_versioned_json(path), folder)
    if path.exists() and not is_cut_short(path):
        raise UserError(f"{path} is not a sweep's, and would be replaced. Move it, or choose another --out.")
    return upgrade_manifest(None, folder)


def data_key(config: RunConfig, start: RunStart | None) -> str:
    """The same for two runs that load the same dataset."""
    location = config.root_dir, config.version, config.split_scheme
    return repr([config.dataset, config.dataset_kwargs, *location, start and start.preparation])


class StoredRuns:
    """The runs in a sweep's folder. Only those that a sweep made count, since it deletes some of their files."""

    def __init__(self, folder: Path, manifest: Manifest, may_download: bool) -> None:
        self.folder, self._manifest, self._may_download = folder, manifest, may_download
        self._flags, self._contents = manifest["earlier"] | manifest["runs"], dict(manifest["contents"])
        self._runs = [run for name, flags in self._flags.items() if (run := _read(folder / name, flags))]
        self._by_seed = grouped(self._runs, lambda run: _method_and_seed(run.config))
        self._identities: dict[str, DataIdentity | None] = {}
        self._are_dated: dict[tuple[str, str], bool] = {}
        self._warn_once = cache(log.warning)
        self.starts = {run.folder: run.start for run in self._runs}  # what each run must keep to
        self.joining: dict[Path, RunStart] = {}  # the same for new runs that take over a stored one's preparation

    def fitted(self, jobs: Iterable[Job]) -> dict[str, Job]:
        """By its planned name, each job in the folder of the stored run that it is, or else in a free one."""
        fitted, outdated = {}, Counter[str | None]()
        for planned in jobs:
            own = _read(planned.folder, planned.flags)  # its printed command may have been run by hand
            candidates = own, *self._by_seed.get(_method_and_seed(planned.config), ())
            alike = [run for run in candidates if run and run.is_like(planned.config)]
            same = next((run for run in alike if not self._changed(run, planned)), None)
            fitted[planned.name] = job = replace(planned, folder=same.folder if same else _free_folder(planned))
            if not same:
                self._join(job)
                in_place = [run for run in alike if _paths(run.config) == _paths(job.config)]
                outdated.update(self._changed(run, job) for run in in_place[:1])
            self._flags[job.name], self._contents[job.name] = job.flags, job.content
        for what, n_runs in outdated.items():
            log.warning("%s has changed since %d run(s) here were made, so those no longer count.", what, n_runs)
        return fitted

    def manifest(self, jobs: Sequence[Job]) -> Manifest:
        """For a sweep that now asks for `jobs`."""
        runs = {job.name: job.flags for job in jobs}
        earlier = {name: one for name, one in self._flags.items() if name not in runs and (self.folder / name).is_dir()}
        contents = {name: content for name, content in self._contents.items() if name in runs or name in earlier}
        apart = {name: settings for name, settings in self._manifest.get("apart", {}).items() if name in earlier}
        apart |= {job.name: list(job.apart) for job in jobs if job.apart}
        return Manifest(runs=runs, earlier=earlier, contents=contents, defaults=self._manifest["defaults"], apart=apart)

    def dataset(self, config: RunConfig, preparation: Preparation) -> Dataset:
        location = config.root_dir, config.download and self._may_download, config.version, config.split_scheme
        return load_dataset(config.dataset, config.dataset_kwargs, *location, preparation=preparation)

    def _changed(self, run: _Run, job: Job, with_algorithm: bool = True) -> str | None:
        """What the run was made of that is no longer so. If it stored no digest, the sweep's first one stands in."""
        config, noted, now = job.config, self._contents.get(run.folder.name, job.content), job.content
        stored = replace(run.config, code={**noted["code"], **run.config.code})
        if edited := [name for name in edited_parts(stored, config) if with_algorithm or name != config.algorithm]:
            return f"The code of {edited[0]}"
        if now["encoder"] and ((run.start.model or {}).get("identity") or noted["encoder"]) != now["encoder"]:
            return f"The encoder in {config.model}"
        if noted["files"] != now["files"] or not self._has_its_data(run.start, config):
            return f"The data of {config.data_name}"
        return None

    def _has_its_data(self, start: RunStart, config: RunConfig) -> bool:
        if config.dataset not in registry.datasets:  # one of WILDS's, which only the checkout loads, has its version
            return True
        is_flipped = start.config.dataset_kwargs.get("val_flipped", False)
        config = replace(config, dataset_kwargs={**config.dataset_kwargs, "val_flipped": is_flipped})
        if (key := data_key(config, start)) not in self._identities:
            self._identities[key] = self._identity(config, start)
        identity = self._identities[key]
        return identity is not None and start.has_data(*identity)

    def _identity(self, config: RunConfig, start: RunStart) -> DataIdentity | None:
        """None if the data can be read, but no longer as the run had it."""
        with suppress(UserError):
            return DataIdentity.of(self.dataset(config, preparation_from(start.preparation)))
        try:
            self.dataset(config, Preparation())
        except UserError as error:
            fault = f"The runs in {self.folder} cannot be checked against their data. {error}"
            raise UserError(f"{fault} To see them as they are, use cdplugin report.") from None
        return None

    def _join(self, job: Job) -> None:
        """A new run is compared with those of its model and data, so it must be split and fed as they were."""
        config = job.config

        def differs_beyond_its_seed(run: _Run) -> bool:
            return not run.is_like(replace(config, seed=run.config.seed))

        others = sorted((run for run in self._runs if run.is_like(config, _OF_A_BOARD)), key=differs_beyond_its_seed)
        run = next((run for run in others if not self._changed(run, job, with_algorithm=False)), None)
        if run is None or config.dataset not in registry.datasets or not self._is_dated(run, config):
            return
        earlier = f"The runs of {config.data_name} in {self.folder} were prepared in an earlier way"
        remedy = "For the current way, choose another --out."
        # Only another seed's record can say what a checkout will fill in.
        if config.wilds_dir and (differs_beyond_its_seed(run) or self._changed(run, job)):
            return self._warn_once(f"{earlier}, so a new method in a checkout may stand on its own board. {remedy}")
        self._warn_once(f"{earlier}, so new runs get the same splits and preprocessing. {remedy}")
        self.starts[job.folder] = self.joining[job.folder] = RunStart(
            config=replace(run.start.config, seed=config.seed) if config.wilds_dir else config,
            fingerprint=run.start.fingerprint,
            images=run.start.images,
            model=run.start.model if run.is_like(config, ["model_kwargs"]) else None,
            preparation=run.start.preparation,
        )

    def _is_dated(self, run: _Run, config: RunConfig) -> bool:
        """Whether a run that began today would be prepared or fed otherwise."""
        if (key := (data_key(config, run.start), repr(run.start.model))) not in self._are_dated:
            self._are_dated[key] = True
            with suppress(UserError):  # today's way refuses what that run took
                dataset = self.dataset(config, preparation := Preparation())
                if as_json_data(preparation.facts) == run.start.preparation:
                    self._are_dated[key] = not config.wilds_dir and _is_fed_otherwise(run, dataset)
        return self._are_dated[key]


def _read(folder: Path, flags: Flags) -> _Run | None:
    with suppress(UserError):  # not begun, or damaged, which the run itself will say
        start = RunStart.read(folder)
        if not start.config.wilds_dir:
            return _Run(folder, start, start.config)
        # A plan cannot know what the checkout fills in, so its flags stand for that.
        asked, stored = config_of(flags), start.config
        defaulted = tuple(name for name in our_defaults(asked) if name in stored.defaulted)
        asked = with_defaults_of(replace(stored, defaulted=defaulted), asked)
        return _Run(folder, start, replace(asked, algorithm_code=stored.algorithm_code, code=stored.code))
    return None


def _free_folder(job: Job) -> Path:
    folders = (job.folder.with_name(f"{job.name}_{number}") if number > 1 else job.folder for number in count(1))
    return next(folder for folder in folders if not (_read(folder, job.flags) or (folder / RESULTS).exists()))


def _method_and_seed(config: RunConfig) -> str:
    return f"{config.algorithm_name} {config.seed}"


def _is_fed_otherwise(run: _Run, dataset: Dataset) -> bool:
    spec = model_spec(dataset, replace(run.config, resume=False))
    then, now = run.start.model or {}, pinned(spec, run.config.model_kwargs)
    return preprocessing_of(then) != preprocessing_of(now) or then.get("identity") != now.identity


def _paths(config: RunConfig) -> list[object]:
    return [config.dataset_kwargs.get(option) for option in PATH_OPTIONS]
