"""Finds the finished and unfinished runs under some folders."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from cdplugin.core.errors import UserError
from cdplugin.data.stored import FAILURE, MANIFEST, RESULTS, SET_ASIDE, SETTINGS, is_our_json, read_versioned_json
from cdplugin.reports.harness_runs import harness_results, is_harness_run
from cdplugin.runs.config import RunConfig
from cdplugin.runs.ownership import is_stage
from cdplugin.runs.upgrade import read_record

_RESULT_KEYS = (
    *("dataset", "algorithm", "seed", "best_epoch", "config"),
    *("splits", "history", "data", "needs", "warnings"),
)


@dataclass(frozen=True)
class Finished:
    """A run with its results.json, or with what another harness stores in place of that."""

    folder: Path
    results: dict[str, Any]
    has_lost_a_search: bool = False

    @cached_property
    def config(self) -> RunConfig:
        return RunConfig.from_stored(self.results["config"])

    @property
    def harness(self) -> str | None:
        """DomainBed or SubpopBench, for a run of theirs."""
        return self.results.get("harness")

    @property
    def version(self) -> str:
        """What tells one user's class from another of its name, or from itself before an edit."""
        return self.config.code.get("algorithm") or self.config.algorithm_code or self.config.algorithm

    @property
    def chooses_by_seed(self) -> bool:
        """DomainBed draws other settings in each trial, and a seed with a few labels may know no other seed's."""
        return "held_out_domains" in self.results or isinstance(self.config.attribute_labels, int)

    @property
    def only_balances_classes(self) -> bool:
        """Whether the run had no attribute to train with, and was not asked to infer one."""
        infers = self.config.infer_attribute or self.config.attribute_labels == "none"
        return self.results.get("inference", {}).get("method") == "classes" and not infers

    @property
    def has_classes_alone(self) -> bool:
        """Whether the test groups are the classes, for want of an attribute."""
        if self.results.get("inference", {}).get("method") != "classes":
            return False
        return len(self.results["splits"]["test"]["acc_by_group"]) <= len(self.results["classes"])


class Unfinished(NamedTuple):
    """A run that failed, is still going, or never began."""

    folder: Path
    description: str
    reason: str


@dataclass
class Collection:
    """The runs under some folders, and the sweep.json of each sweep among them."""

    finished: list[Finished] = field(default_factory=list)
    unfinished: list[Unfinished] = field(default_factory=list)
    manifests: dict[Path, dict[str, Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def is_superseded(self, run: Path) -> bool:
        """Whether the run lies in the folder of a sweep that no longer asks for it."""
        return run.parent in self.manifests and run.name not in self.manifests[run.parent]["runs"]

    def without_superseded(self) -> "Collection":
        finished = [run for run in self.finished if not self.is_superseded(run.folder)]
        unfinished = [run for run in self.unfinished if not self.is_superseded(run.folder)]
        return Collection(finished, unfinished, self.manifests, self.notes)


def collect(roots: Sequence[Path]) -> Collection:
    found, expected, of_harnesses = Collection(), dict[Path, dict[str, Any]](), set[Path]()
    for root in roots:
        if not root.is_dir():
            raise UserError(f"{root} is not a folder. Give a run's --log_dir, or a folder that holds several.")
        for name, subfolders, files in os.walk(root):
            folder = Path(name).resolve()
            subfolders[:] = [subfolder for subfolder in subfolders if subfolder != SET_ASIDE]
            if is_stage(folder) and folder != root.resolve():  # a part of its run, not a method of its own
                continue
            if MANIFEST in files and is_our_json(folder / MANIFEST):
                found.manifests[folder] = read_versioned_json(folder / MANIFEST)
                expected |= {folder / run: flags for run, flags in found.manifests[folder]["runs"].items()}
            if any(name in files and is_our_json(folder / name) for name in (RESULTS, SETTINGS)):
                expected.setdefault(folder, {})
            elif is_harness_run(folder, files):
                of_harnesses.add(folder)
    for folder, flags in sorted(expected.items()):
        try:
            if (folder / RESULTS).exists():
                results, manifest = _results(folder / RESULTS), found.manifests.get(folder.parent, {})
                if noted := manifest.get("contents", {}).get(folder.name):  # for a run that stored no digest itself
                    results["config"].setdefault("code", noted["code"])
                found.finished.append(Finished(folder, results, folder.name in manifest.get("lost_draws", ())))
                continue
            if (folder / SETTINGS).exists():
                flags = read_record(folder / SETTINGS)["config"]
            reason = _reason(folder)
        except UserError as error:
            reason = str(error)
        config = RunConfig.from_stored(flags)
        described = f"{config.method_name} on {config.data_name}, seed {config.seed}" if flags else folder.name
        found.unfinished.append(Unfinished(folder, described, reason))
    _add_harness_runs(sorted(of_harnesses), found)
    _leave_out_replaced_code(found)
    # Of two runs with the same settings and seed the first counts.
    found.finished.sort(key=lambda run: found.is_superseded(run.folder))
    if not found.finished and not found.unfinished:
        raise UserError(f"There is no run under {', '.join(map(str, roots))}.")
    return found


def _leave_out_replaced_code(found: Collection) -> None:
    """A sweep that has run a method's edited file knows which version is the current one."""

    def method_of(run: Finished) -> tuple[Path, str]:
        return run.folder.parent, run.config.algorithm_name

    current = {(method_of(run), run.version) for run in found.finished if not found.is_superseded(run.folder)}
    methods = {method for method, _ in current}
    replaced = {
        run.folder
        for run in found.finished
        if method_of(run) in methods and (method_of(run), run.version) not in current
    }
    if replaced:
        found.finished = [run for run in found.finished if run.folder not in replaced]
        found.notes.append(
            f"Left out: {len(replaced)} run(s) of a method's file as it was before an edit. "
            "A report on their own folders includes them."
        )


def _add_harness_runs(folders: list[Path], found: Collection) -> None:
    runs = []
    for folder in folders:
        try:
            runs.append(Finished(folder, harness_results(folder)))
        except UserError as error:
            found.unfinished.append(Unfinished(folder, folder.name, str(error)))
    # A sweep of DomainBed also holds out each pair of domains, for a rule of selection that we do not use.
    with_one = {run.config.dataset for run in runs if len(run.results.get("held_out_domains", ())) == 1}
    kept = [r for r in runs if len(r.results.get("held_out_domains", ())) < 2 or r.config.dataset not in with_one]
    if len(kept) < len(runs):
        found.notes.append(
            f"Left out: {len(runs) - len(kept)} run(s) of DomainBed that hold out several domains at once, beside runs "
            "that hold out one. A report on their folders alone includes them."
        )
    found.finished += kept


def _results(path: Path) -> dict[str, Any]:
    results = read_record(path)
    if lacking := [key for key in _RESULT_KEYS if key not in results]:
        raise UserError(f"{path} lacks {lacking[0]!r}.")
    if "test" not in results["splits"]:
        raise UserError("It has no test scores. Add them with --eval_only.")
    return results


def _reason(folder: Path) -> str:
    if (folder / FAILURE).exists():
        return (folder / FAILURE).read_text(errors="replace").strip()
    return "Not finished: still running, or cut off." if (folder / SETTINGS).exists() else "Not started."
