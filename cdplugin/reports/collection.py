"""The finished and unfinished runs under some folders."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cdplugin.core.errors import UserError
from cdplugin.core.options import METRIC_OF_RULE
from cdplugin.core.selection import Scores, Selection
from cdplugin.data.stored import (
    FAILURE,
    MANIFEST,
    PREDICTIONS,
    RESULTS,
    SET_ASIDE,
    SETTINGS,
    is_cut_short,
    is_damaged_json,
    is_our_json,
    read_versioned_json,
)
from cdplugin.evaluation.predictions import Predictions, read_predictions
from cdplugin.evaluation.summary import Summary, single_value
from cdplugin.reports.harness_runs import NOT_FINISHED, is_harness_run, read_harness_run
from cdplugin.runs.comparing import flattened
from cdplugin.runs.config import RunConfig
from cdplugin.runs.ownership import is_stage
from cdplugin.runs.record import Epoch, RunRecord, RunStart


@dataclass(frozen=True)
class Run:
    """A finished run, at the epoch that `rule` chooses on validation alone."""

    folder: Path
    record: RunRecord
    rule: str = "val_metric"
    has_lost_a_search: bool = False
    is_superseded: bool = False  # it lies in the folder of a sweep that no longer asks for it
    apart: Sequence[str] = ()  # settings such as algorithm_kwargs.tau, whose values are to be shown and not tuned
    is_bundled: bool = False

    @property
    def config(self) -> RunConfig:
        return self.record.config

    @cached_property
    def settings(self) -> dict[str, object]:
        return flattened(self.config.as_stored())

    @property
    def time(self) -> float:
        """When it finished."""
        return (self.folder / ("done" if self.record.harness else RESULTS)).stat().st_mtime

    @property
    def selection(self) -> Selection:
        return Selection(bool(self.config.val_metric_decreasing) and self.rule not in METRIC_OF_RULE)

    @property
    def metric(self) -> str:
        """The validation metric that the rule goes by."""
        return METRIC_OF_RULE.get(self.rule, self.config.val_metric)

    @cached_property
    def epoch(self) -> Epoch:
        if self.record.dial:  # only the saved epoch has one
            score = self.record.dial["val_score"]
            return {"epoch": self.record.best_epoch, "val_score": score, "splits": self.record.splits}
        if self.rule in METRIC_OF_RULE:
            return self.selection.best(self.record.history, self._scores_at)
        return self.record.history[-1] if self.rule == "last_epoch" else self.record.best

    @property
    def scores(self) -> Scores:
        return self._scores_at(self.epoch)

    @property
    def is_at_its_saved_epoch(self) -> bool:
        return self.epoch["epoch"] == self.record.best_epoch

    def split(self, name: str) -> Summary:
        """With intervals and calibration details where this is the epoch that the run saved."""
        return (self.record.splits if self.is_at_its_saved_epoch else self.epoch["splits"]).get(name, {})

    def test_predictions(self) -> Predictions | None:
        """None unless the run has kept those of this epoch, and they give its scores."""
        if self.is_at_its_saved_epoch and not self.record.harness:
            with suppress(UserError):
                test = read_predictions(self.folder / PREDICTIONS / "test.csv")
                found, stored = test.rows.by_group(test.group_accuracies), self.split("test")["acc_by_group"]
                ours, theirs = (np.array(list(one.values()), float) for one in (found, stored))
                return test if list(found) == list(stored) and np.allclose(ours, theirs, equal_nan=True) else None
        return None

    def _scores_at(self, epoch: Epoch) -> Scores:
        validation = epoch["splits"]["val"]
        score = single_value(validation, self.metric) if self.rule in METRIC_OF_RULE else epoch["val_score"]
        return score, validation["acc_avg"]


class Unfinished(NamedTuple):
    """A run that failed, is still going, or never began."""

    description: str
    reason: str
    folder: Path


@dataclass
class Collection:
    """The runs under some folders, and the sweep.json of each sweep among them."""

    finished: list[Run] = field(default_factory=list)
    unfinished: list[Unfinished] = field(default_factory=list)
    sweeps: dict[Path, dict[str, Any]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # a sentence on each kind of thing that does not count
    passed_over: list[Path] = field(default_factory=list)  # the folders of those runs

    def is_superseded(self, folder: Path) -> bool:
        return folder.parent in self.sweeps and folder.name not in self.sweeps[folder.parent]["runs"]

    def leave_out(self, runs: list[Run], what: str) -> None:
        if folders := {run.folder for run in runs}:
            self.finished = [run for run in self.finished if run.folder not in folders]
            self.passed_over += sorted(folders)
            self.left_out.append(f"Left out: {len(runs)} {what}")


def collect(roots: Sequence[Path], rule: str, current_only: bool) -> Collection:
    found, flags_of, of_harnesses = Collection(), dict[Path, Mapping[str, object]](), set[Path]()
    for root in roots:
        if not root.is_dir():
            raise UserError(
                f"{root} is not a folder. Give a run's --log_dir, a folder that holds several, or a bundle."
            )
        for name, subfolders, files in os.walk(root):
            folder = Path(name).resolve()
            subfolders[:] = [subfolder for subfolder in subfolders if subfolder != SET_ASIDE]
            if is_stage(folder) and folder != root.resolve():  # a part of its run, not a method of its own
                continue
            if is_our_json(folder / MANIFEST):
                found.sweeps[folder] = read_versioned_json(folder / MANIFEST)
                flags_of |= {folder / run: flags for run, flags in found.sweeps[folder]["runs"].items()}
            elif is_damaged_json(folder / MANIFEST):
                found.left_out.append(f"Left out: a damaged {MANIFEST}, so any earlier runs beside it count too.")
            if any(is_our_json(folder / name) or is_cut_short(folder / name) for name in (RESULTS, SETTINGS)):
                flags_of.setdefault(folder, {})
            elif is_harness_run(folder, files):
                of_harnesses.add(folder)
    if not flags_of and not of_harnesses:
        raise UserError(f"There is no run under {', '.join(map(str, roots))}.")
    # Of two runs with the same settings and seed the first counts.
    for folder in sorted({*flags_of, *of_harnesses}, key=lambda folder: (found.is_superseded(folder), folder)):
        sweep, is_superseded = found.sweeps.get(folder.parent, {}), found.is_superseded(folder)
        try:
            record = _record(folder, sweep) if folder in flags_of else read_harness_run(folder)
            has_lost, apart = folder.name in sweep.get("lost_draws", ()), sweep.get("apart", {}).get(folder.name, ())
            found.finished.append(Run(folder, record, rule, has_lost, is_superseded, apart))
        except UserError as error:
            if not (current_only and is_superseded):
                found.unfinished.append(Unfinished(_described(folder, flags_of.get(folder)), str(error), folder))
    _leave_out_those_that_do_not_count(found, current_only)
    return found


def _record(folder: Path, sweep: Mapping[str, Any]) -> RunRecord:
    """Raises a UserError that says why, if the run has none to report."""
    if not (folder / RESULTS).exists():
        if (folder / FAILURE).exists():
            raise UserError((folder / FAILURE).read_text(errors="replace").strip())
        if is_our_json(folder / SETTINGS) and not RunStart.read(folder).fingerprint:
            raise UserError("Our metrics do not fit its dataset. WILDS's own scores are in its eval CSVs.")
        raise UserError(NOT_FINISHED if (folder / SETTINGS).exists() else "Not started.")
    record = RunRecord.read(folder)
    if "test" not in record.splits:
        raise UserError("It has no test scores. Add them with --eval_only.")
    noted = sweep.get("contents", {}).get(folder.name)
    if noted and not record.config.code:  # for a run that stored no digest itself
        return replace(record, config=replace(record.config, code=noted["code"]))
    return record


def _described(folder: Path, flags: Mapping[str, object] | None) -> str:
    try:
        config = RunStart.read(folder).config
    except UserError:
        if not flags:
            return folder.name
        config = RunConfig.from_stored(flags)
    return f"{config.method_name} on {config.data_name}, seed {config.seed}"


def _leave_out_those_that_do_not_count(found: Collection, current_only: bool) -> None:
    # A sweep of DomainBed also holds out each pair of domains, for a rule of selection that we do not use.
    with_one = {run.config.dataset for run in found.finished if len(run.record.held_out_domains) == 1}
    found.leave_out(
        [run for run in found.finished if len(run.record.held_out_domains) > 1 and run.config.dataset in with_one],
        "run(s) of DomainBed that hold out several domains at once, beside runs that hold out one. "
        "A report on their folders alone includes them.",
    )
    # A sweep that has run a method's edited file knows which version is the current one.
    current: dict[tuple[Path, str], set[str]] = {}
    for run in found.finished:
        if not run.is_superseded:
            current.setdefault((run.folder.parent, run.config.algorithm_name), set()).add(run.config.algorithm_version)

    def is_replaced(run: Run) -> bool:
        versions = current.get((run.folder.parent, run.config.algorithm_name))
        return versions is not None and run.config.algorithm_version not in versions

    found.leave_out(
        list(filter(is_replaced, found.finished)),
        "run(s) of a method's file as it was before an edit. A report on their own folders includes them.",
    )
    found.leave_out(
        [run for run in found.finished if run.is_superseded and current_only],
        "earlier run(s) in this folder with other data, methods, settings or seeds. "
        "cdplugin report on the folder includes them.",
    )
