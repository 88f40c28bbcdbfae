"""Fits a sweep's jobs to the runs that its folder already holds, by what those runs stored."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from cdplugin.core import registry
from cdplugin.core.errors import UserError
from cdplugin.core.grouping import grouped
from cdplugin.data.stored import FORMAT, MANIFEST, RESULTS, SETTINGS, is_damaged_json, is_our_json, read_versioned_json
from cdplugin.data.writing import strict_json, write_json
from cdplugin.datasets.identity import DataIdentity
from cdplugin.datasets.interface import Dataset
from cdplugin.datasets.loading import load_dataset
from cdplugin.datasets.preparation import Preparation
from cdplugin.models.base import preprocessing_of
from cdplugin.models.building import pinned
from cdplugin.runs.comparing import PATH_OPTIONS, edited_parts, settings_beside, with_defaults_of
from cdplugin.runs.config import RunConfig
from cdplugin.runs.upgrade import preparation_of, read_record
from cdplugin.runs.upgrade.sweeps import upgrade_manifest
from cdplugin.sweeps.job_checks import config_of
from cdplugin.sweeps.jobs import Job
from cdplugin.training.requirements import model_spec

Record = Mapping[str, Any]  # a run.json
_OF_A_BOARD = ("dataset", "dataset_kwargs", "version", "split_scheme", "model", "freeze_featurizer")
log = logging.getLogger(__name__)


class _Run(NamedTuple):
    """A run that has begun."""

    name: str
    record: Record
    config: RunConfig


def read_manifest(folder: Path) -> dict[str, Any]:
    """What the folder's sweep.json knows. A new folder has nothing in it."""
    path = folder / MANIFEST
    if path.exists() and not is_our_json(path):
        raise UserError(f"{path} is not from a sweep, and would be replaced. Move it, or choose another --out.")
    return upgrade_manifest(read_versioned_json(path) if path.exists() and not is_damaged_json(path) else None, folder)


def data_key(config: RunConfig, record: Record | None) -> str:
    """The same for two runs if `dataset_of` gives them the same."""
    names = ("dataset", "dataset_kwargs", "root_dir", "version", "split_scheme")
    return repr([*(getattr(config, name) for name in names), record and record["preparation"]])


def dataset_of(config: RunConfig, preparation: Preparation, may_download: bool = True) -> Dataset:
    location = config.root_dir, config.download and may_download, config.version, config.split_scheme
    return load_dataset(config.dataset, config.dataset_kwargs, *location, preparation=preparation)


class StoredRuns:
    """The runs in a sweep's folder. Only those that a sweep made count, since it deletes some of their files."""

    def __init__(self, folder: Path, manifest: Mapping[str, Any], may_download: bool) -> None:
        self.folder, self._may_download = folder, may_download
        self._flags: dict[str, Any] = manifest["earlier"] | manifest["runs"]
        self._contents: dict[str, Any] = dict(manifest["contents"])
        self._runs = [run for name, flags in self._flags.items() if (run := self._read(name, flags))]
        self._by_seed = grouped(self._runs, lambda run: _method_and_seed(run.config))
        self._identities: dict[str, DataIdentity | None] = {}
        self._are_dated: dict[tuple[str, str], bool] = {}
        self._told: set[str] = set()
        self._records: dict[str, Record] = {run.name: run.record for run in self._runs}
        self.joining: set[str] = set()  # the names of new runs that take over a stored one's preparation

    def fitted(self, jobs: Iterable[Job]) -> list[Job]:
        """Each job under the name of the stored run that it is, or else under a free one."""
        fitted, outdated = [], Counter[str]()
        for job in jobs:
            config = config_of(job.flags)
            own = self._read(job.name, job.flags)  # its printed command may have been run by hand
            with_its_seed = self._by_seed.get(_method_and_seed(config), ())
            alike = [run for run in (own, *with_its_seed) if run and _is_alike(run, config)]
            if run := next((run for run in alike if not self._changed(run, job, config)), None):
                job = replace(job, name=run.name)
            else:
                job = replace(job, name=self._free_name(job))
                self._join(job, config)
                in_place = [run for run in alike if _paths(run.config) == _paths(config)]
                outdated.update(self._changed(run, job, config) or "" for run in in_place[:1])
            self._flags[job.name], self._contents[job.name] = job.flags, job.content
            fitted.append(job)
        for what, n_runs in outdated.items():
            log.warning("%s has changed since %d run(s) here were made, so those no longer count.", what, n_runs)
        return fitted

    def record_of(self, job: Job) -> Record | None:
        """What the job's run must keep to, if anything."""
        return self._records.get(job.name)

    def hand_down(self, job: Job) -> None:
        """Begins the record of a run that joins others, which then goes on from it as a resumed run does."""
        if job.name in self.joining and not (self.folder / job.name / SETTINGS).exists():
            write_json(self.folder / job.name / SETTINGS, self._records[job.name])

    def for_manifest(self, jobs: list[Job]) -> dict[str, Any]:
        runs = {job.name: job.flags for job in jobs}
        earlier = {name: one for name, one in self._flags.items() if name not in runs and (self.folder / name).is_dir()}
        contents = {name: content for name, content in self._contents.items() if name in runs or name in earlier}
        return {"runs": runs, "earlier": earlier, "contents": contents}

    def _read(self, name: str, flags: Mapping[str, Any]) -> _Run | None:
        with suppress(UserError):  # not begun, or damaged, which the run itself will say
            record = read_record(self.folder / name / SETTINGS)
            config = RunConfig.from_stored(record["config"])
            if config.wilds_dir:  # a plan cannot know what the checkout fills in, so its flags stand for that
                asked = config_of(flags)
                ours = [name for name in asked.defaulted if "." in name or name == "infer_attribute"]
                asked = with_defaults_of(replace(config, defaulted=tuple({*ours} & {*config.defaulted})), asked)
                config = replace(asked, algorithm_code=config.algorithm_code, code=config.code)
            return _Run(name, record, config)
        return None

    def _free_name(self, job: Job) -> str:
        names = (job.name if number == 1 else f"{job.name}_{number}" for number in count(1))
        return next(one for one in names if not (self._read(one, job.flags) or (self.folder / one / RESULTS).exists()))

    def _changed(self, run: _Run, job: Job, config: RunConfig, with_algorithm: bool = True) -> str | None:
        """What the run was made of that is no longer so. If it stored no digest, the sweep's first one stands in."""
        noted, now = self._contents.get(run.name, job.content), job.content
        stored = replace(run.config, code={**noted["code"], **run.config.code})
        if edited := [name for name in edited_parts(stored, config) if with_algorithm or name != config.algorithm]:
            return f"The code of {edited[0]}"
        if now["encoder"] and ((run.record["model"] or {}).get("identity") or noted["encoder"]) != now["encoder"]:
            return f"The encoder in {config.model}"
        if noted["files"] != now["files"] or not self._has_its_data(run, config):
            return f"The data of {config.data_name}"
        return None

    def _has_its_data(self, run: _Run, config: RunConfig) -> bool:
        if config.dataset not in registry.datasets:  # one of WILDS's, which only the checkout loads, has its version
            return True
        is_flipped = run.record["config"]["dataset_kwargs"].get("val_flipped", False)
        config = replace(config, dataset_kwargs={**config.dataset_kwargs, "val_flipped": is_flipped})
        if (key := data_key(config, run.record)) not in self._identities:
            try:
                dataset = dataset_of(config, preparation_of(run.record), self._may_download)
                self._identities[key] = DataIdentity.of(dataset)
            except UserError:
                self._check_readable(config)
                self._identities[key] = None
        identity = self._identities[key]
        return identity is not None and identity.matches(run.record)

    def _check_readable(self, config: RunConfig) -> None:
        try:
            dataset_of(config, Preparation(), self._may_download)
        except UserError as error:
            raise UserError(
                f"The runs in {self.folder} cannot be checked against their data. {error} "
                "To see them as they are, use cdplugin report."
            ) from None

    def _join(self, job: Job, config: RunConfig) -> None:
        """A new run is compared with those of its model and data, so it must be split and fed as they were."""
        others = (run for run in self._runs if _is_alike(run, config, _OF_A_BOARD))
        nearest_first = sorted(others, key=lambda run: not _is_alike(run, replace(config, seed=run.config.seed)))
        run = next((run for run in nearest_first if not self._changed(run, job, config, with_algorithm=False)), None)
        if run is None or config.dataset not in registry.datasets or not self._is_dated(run, config):
            return
        settings, where = config.as_stored(), f"The runs of {config.data_name} in {self.folder}"
        if config.wilds_dir:  # only another seed's record can say what the checkout will fill in
            if not _is_alike(run, replace(config, seed=run.config.seed)) or self._changed(run, job, config):
                return self._tell(
                    f"{where} were prepared in an earlier way, which a new method in a checkout cannot follow, so it "
                    "may stand on a board of its own. For one board, choose another --out."
                )
            settings = run.record["config"] | {"seed": config.seed}
        self._tell(
            f"{where} were prepared in an earlier way, so new runs get the same splits and preprocessing. "
            "For the current ones, choose another --out."
        )
        facts = {key: run.record.get(key) for key in ("fingerprint", "images", "model", "preparation")}
        if not _is_alike(run, config, ["model_kwargs"]):
            facts["model"] = None
        self._records[job.name] = {"format": FORMAT, "config": settings, **facts}
        self.joining.add(job.name)

    def _is_dated(self, run: _Run, config: RunConfig) -> bool:
        """Whether a run that began today would be prepared otherwise."""
        if (key := (data_key(config, run.record), repr(run.record["model"]))) not in self._are_dated:
            self._are_dated[key] = True
            with suppress(UserError):  # today's way refuses what that run took
                dataset = dataset_of(config, preparation := Preparation(), self._may_download)
                if json.loads(strict_json(preparation.facts)) == run.record["preparation"]:
                    self._are_dated[key] = not config.wilds_dir and _is_fed_otherwise(run, dataset)
        return self._are_dated[key]

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            log.warning("%s", message)


def _method_and_seed(config: RunConfig) -> str:
    return f"{config.algorithm_name} {config.seed}"


def _is_alike(run: _Run, config: RunConfig, names: Iterable[str] | None = None) -> bool:
    before, now = settings_beside(run.config, config)
    return all(before.get(name) == now.get(name) for name in names or before | now)


def _is_fed_otherwise(run: _Run, dataset: Dataset) -> bool:
    spec = model_spec(dataset, replace(run.config, resume=False))
    then, now = run.record["model"] or {}, asdict(pinned(spec, run.config.model_kwargs))
    return preprocessing_of(then) != preprocessing_of(now) or then.get("identity") != now["identity"]


def _paths(config: RunConfig) -> list[Any]:
    return [config.dataset_kwargs.get(option) for option in PATH_OPTIONS]
