"""Sorts runs into comparable sets, and chooses epochs and options by validation scores alone."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cdplugin.core import registry
from cdplugin.core.grouping import grouped
from cdplugin.reports.collecting import Finished
from cdplugin.runs.comparing import PATH_OPTIONS, result_settings
from cdplugin.runs.config import RunConfig
from cdplugin.runs.flags import CHECKOUT_ONLY


class Pick(NamedTuple):
    """One run at its chosen epoch."""

    folder: Path
    results: dict[str, Any]
    entry: dict[str, Any]
    val_score: tuple[float, float]  # higher is better; the second is the average accuracy, which breaks ties

    @property
    def is_saved_epoch(self) -> bool:
        return self.entry["epoch"] == self.results["best_epoch"]

    @property
    def config(self) -> RunConfig:
        return RunConfig.from_stored(self.results["config"])

    def split(self, name: str) -> dict[str, Any]:
        """With intervals and calibration details where this is the epoch that the run saved."""
        return (self.results if self.is_saved_epoch else self.entry)["splits"].get(name, {})


@dataclass
class Method:
    """An algorithm at the settings that validation chose for it."""

    name: str
    picks: dict[int, Pick]  # by seed
    chosen: dict[str, Any]  # the settings that varied, at their chosen values
    n_candidates: int
    is_searched: bool = False

    @property
    def first(self) -> Pick:
        return next(iter(self.picks.values()))

    @property
    def is_constant(self) -> bool:
        return any(pick.split("test")["is_constant"] for pick in self.picks.values())

    def best_run(self, relative_to: Path) -> str:
        """The folder of the seed with the best validation score."""
        return os.path.relpath(max(self.picks.values(), key=lambda pick: pick.val_score).folder, relative_to.resolve())


@dataclass
class Board:
    """Runs that share data, groups, model and validation metric."""

    title: str
    subtitle: str
    methods: list[Method]
    notes: list[str]
    rule: str = "val_metric"

    @property
    def has_inferred_groups(self) -> bool:
        return any(method.first.split("test").get("n_inferred") for method in self.methods)

    @property
    def has_unchecked_groups(self) -> bool:
        """Whether the test groups come from a model's errors, with no attribute label at all."""
        methods = (method.first.results.get("inference", {}).get("method") for method in self.methods)
        return self.has_inferred_groups and "twins" in methods


def boards_of(runs: Iterable[Finished], rule: str) -> list[Board]:
    boards = []
    for members in (part for alike in grouped(runs, _comparable).values() for part in _by_images(alike)):
        results, config, notes = members[0].results, members[0].config, list[str]()
        methods = [_method(name, own, rule, notes) for name, own in grouped(members, _method_name).items()]
        facts = [
            f"{key}={Path(value).name if key in (*PATH_OPTIONS, 'masks') else value}"
            for key, value in config.dataset_kwargs.items()
        ]
        if "split" in results["data"]:
            facts.append(f"{results['data']['split']} split")
        if config.frac != 1:
            facts.append(f"frac={config.frac}")
        facts += [f"{results['data']['rows']['test']:,} test rows", f"validation metric {config.val_metric}"]
        model = f"frozen {config.model}" if config.freeze_featurizer else config.model
        title = f"{results['dataset']} · {model}"
        digest = results["data"].get("images", results["data"]["fingerprint"])
        boards.append(Board(title, ", ".join([*facts, f"data {digest[:8]}"]), methods, notes, rule))
        if boards[-1].has_inferred_groups:
            boards[-1].title += " · inferred groups"
    return sorted(boards, key=lambda board: (board.title, board.subtitle))


def pick(run: Finished, rule: str) -> Pick:
    """Reads nothing but validation scores. Average accuracy breaks a tie, and then the earlier epoch wins."""
    config, history = run.config, run.results["history"]
    metric = {"worst_group": "acc_wg", "average": "acc_avg"}.get(rule)
    sign = -1 if config.val_metric_decreasing and not metric else 1

    def score(entry: dict[str, Any]) -> tuple[float, float]:
        value = entry["splits"]["val"][metric] if metric else entry["val_score"]
        return -np.inf if value is None else sign * value, entry["splits"]["val"]["acc_avg"]

    entry = history[-1] if rule == "last_epoch" else max(history, key=score)
    if rule == "val_metric" and config.input_rules == 1:
        # Such a run may have left a tie to the earlier epoch, and the figures must be those of the model it kept.
        entry = next(entry for entry in history if entry["epoch"] == run.results["best_epoch"])
    return Pick(run.folder, run.results, entry, score(entry))


def _comparable(run: Finished) -> str:
    config = run.config
    model = config.model, config.freeze_featurizer
    data = config.dataset, config.frac, run.results["data"]["fingerprint"], config.dataset_kwargs.get("min_group_size")
    return json.dumps([*data, *model, config.val_metric, config.val_metric_decreasing])


def _by_images(runs: list[Finished]) -> list[list[Finished]]:
    """Apart from `_comparable`, because a run that did not record its images fits with any one set of them."""
    by_images = grouped(runs, lambda run: run.results["data"].get("images", ""))
    return list(by_images.values()) if len(by_images.keys() - {""}) > 1 else [runs]


def _method_name(run: Finished) -> str:
    """Numbers are tuned; any other option, a budget of labels or the host makes a method of its own."""
    options = sorted(run.config.algorithm_kwargs.items())
    variant = [f"{k}={str(v).lower() if isinstance(v, bool) else v}" for k, v in options if isinstance(v, str | bool)]
    if run.config.attribute_labels != "all":
        variant.append(f"labels={run.config.attribute_labels}")
    if run.config.wilds_dir:
        variant.append("in WILDS")
    return f"{run.config.algorithm} ({', '.join(variant)})" if variant else run.config.algorithm


def _settings(run: Finished) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in result_settings(run.config.as_stored()).items():
        if isinstance(value, dict):
            flat |= {f"{key.removesuffix('_kwargs')}.{name}": item for name, item in value.items()}
        elif key != "seed" and CHECKOUT_ONLY.get(key, "") in ("", run.config.algorithm):  # not another method's flag
            flat[key] = value
    spec = run.results.get("model") or {}
    if spec.get("modality") == "image" and (spec["name"] not in registry.models or spec["transform"] != "image_base"):
        flat["input_rules"] = run.config.input_rules  # they may have sized the images differently
    return flat


def _method(name: str, runs: list[Finished], rule: str, notes: list[str]) -> Method:
    candidates = {}
    for key, members in grouped(runs, lambda run: json.dumps(_settings(run), sort_keys=True)).items():
        picks: dict[int, Pick] = {}
        for run in members:
            if picks.setdefault(run.results["seed"], pick(run, rule)).folder != run.folder:
                notes.append(f"{run.folder.name} repeats the settings and seed of another run, and is left out.")
        candidates[key] = dict(sorted(picks.items()))
    # A search's other draws never get the further seeds. The winner stands, whatever the rule.
    lost = {run.folder for run in runs if run.has_lost_a_search}
    standing = {key: picks for key, picks in candidates.items() if not lost & {p.folder for p in picks.values()}}
    standing = standing or candidates
    # A setting that lost seeds to failures must not win on its luckiest ones.
    most_seeds = max(map(len, standing.values()))
    complete = [key for key, picks in standing.items() if len(picks) == most_seeds]
    if len(complete) < len(standing):
        notes.append(f"{name}: {len(standing) - len(complete)} setting(s) with fewer seeds could not be chosen.")

    def mean_score(key: str) -> list[float]:
        return np.mean([p.val_score for p in candidates[key].values()], axis=0).round(12).tolist()  # equal sums tie

    best = max(complete, key=mean_score)
    tried = [json.loads(key) for key in candidates]
    varied = sorted({key for one in tried for key in one if any(other.get(key) != one[key] for other in tried)})
    method = Method(name, candidates[best], {}, len(candidates), is_searched=bool(lost))
    defaults = {f"algorithm.{key}": value for key, value in method.first.results.get("algorithm_defaults", {}).items()}
    method.chosen = {key: (defaults | json.loads(best)).get(key, "default") for key in varied}
    if "weight_decay" in varied and "l2" in method.first.results:
        method.chosen["weight_decay"] = method.first.results["l2"]["chosen"]
    return method
