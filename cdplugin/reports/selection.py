"""Sorts runs into comparable sets, and chooses epochs and options by validation scores alone."""

import json
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cdplugin.core.grouping import grouped
from cdplugin.core.options import METRIC_OF_RULE
from cdplugin.data.stored import RESULTS
from cdplugin.models.base import preprocessing_of
from cdplugin.reports.boards import Board, Method, Pick
from cdplugin.reports.collecting import Finished
from cdplugin.runs.comparing import PATH_OPTIONS, flattened, result_settings
from cdplugin.runs.flags import CHECKOUT_ONLY

Candidates = dict[str, dict[int, Pick]]  # by settings as JSON, and then by seed


def boards_of(runs: Iterable[Finished], rule: str) -> list[Board]:
    boards = []
    for members in (part for alike in grouped(runs, _comparable).values() for part in _by_images(alike)):
        first, notes = members[0], list[str]()
        methods = list(_methods(members, rule, notes))
        model = first.config.model_name
        if first.harness:
            model = f"{first.harness}, {model}"
        data_key = _data_and_model(first) + first.results["data"].get("images", "")
        boards.append(Board(_data_name(first), model, _facts(first), methods, notes, rule, data_key))
    return sorted(boards, key=lambda board: (board.title, board.subtitle))


def pick(run: Finished, rule: str) -> Pick:
    """Reads nothing but validation scores. Average accuracy breaks a tie, and then the earlier epoch wins."""
    config, history = run.config, run.results["history"]
    metric = METRIC_OF_RULE.get(rule)
    sign = -1 if config.val_metric_decreasing and not metric else 1

    def score(entry: dict[str, Any]) -> tuple[float, float]:
        value = entry["splits"]["val"][metric] if metric else entry["val_score"]
        return -np.inf if value is None else sign * value, entry["splits"]["val"]["acc_avg"]

    entry = history[-1] if rule == "last_epoch" else max(history, key=score)
    if rule == "val_metric":  # of tied epochs, the figures must be those of the model that the run kept
        tied = (one for one in history if score(one)[0] == score(entry)[0])
        entry = next((one for one in tied if one["epoch"] == run.results["best_epoch"]), entry)
    return Pick(run.folder, run.results, entry=entry, val_score=score(entry))


def mean_score(picks: dict[int, Pick]) -> list[float]:
    """Rounded, so that equal sums tie."""
    return np.mean([pick.val_score for pick in picks.values()], axis=0).round(12).tolist()


def _data_name(run: Finished) -> str:
    if domains := run.results.get("held_out_domains"):
        return f"{run.config.dataset} without domain {', '.join(map(str, domains))}"
    return run.config.data_name


def _facts(run: Finished) -> list[str]:
    config, data = run.config, run.results["data"]
    facts = [
        f"{key}={Path(value).name if key in (*PATH_OPTIONS, 'masks') else value}"
        for key, value in config.given_options("dataset_kwargs").items()
    ]
    if "split" in data:
        facts.append(f"{data['split']} split")
    if config.frac != 1:
        facts.append(f"frac={config.frac}")
    if "rows" in data:
        facts.append(f"{data['rows']['test']:,} test rows")
    facts.append(f"validation metric {config.val_metric}")
    if not run.harness:
        facts.append(f"data {data.get('images', data['fingerprint'])[:8]}")
    return facts + _facts_of_the_model(run)


def _facts_of_the_model(run: Finished) -> list[str]:
    """What sets apart boards of one model's name."""
    model = run.results.get("model") or {}
    facts = [f"{name}={value}" for name, value in preprocessing_of(model).items()]
    if model.get("identity"):
        facts.append(f"encoder {model['identity'][:8]}")
    return facts + [f"{part} code {digest}" for part, digest in _shared_code(run).items()]


def _shared_code(run: Finished) -> dict[str, str]:
    return {part: digest for part, digest in run.config.code.items() if part in ("dataset", "model", "editor")}


def _data_and_model(run: Finished) -> str:
    config, model = run.config, run.results.get("model") or {}
    data = config.dataset, config.frac, run.results["data"]["fingerprint"], config.dataset_kwargs.get("min_group_size")
    encoder = config.model, config.freeze_featurizer, model.get("identity"), preprocessing_of(model)
    return json.dumps([*data, run.has_classes_alone, *encoder, _shared_code(run)], sort_keys=True)


def _comparable(run: Finished) -> str:
    metric = run.config.val_metric, run.config.val_metric_decreasing, run.config.code.get("val_metric")
    return json.dumps([_data_and_model(run), *metric])


def _by_images(runs: list[Finished]) -> list[list[Finished]]:
    """Apart from `_comparable`, because a run that did not record its images fits with any one set of them."""
    by_images = grouped(runs, lambda run: run.results["data"].get("images", ""))
    return list(by_images.values()) if len(by_images.keys() - {""}) > 1 else [runs]


def _words(run: Finished) -> dict[str, Any]:
    """Numbers are tuned, but the solver and any other option make a method of their own."""
    options = {name: value for name, value in run.config.algorithm_kwargs.items() if isinstance(value, str | bool)}
    return dict(sorted(options.items())) | {"solver": run.config.solver, "infer_attribute": run.config.infer_attribute}


def _method_name(run: Finished, also: Collection[str] = (), with_labels: bool = True) -> str:
    """With its prior, the words that are not at their default, and those that `also` tell it from a namesake."""
    named = {"prior", *also, *run.config.given_options("algorithm_kwargs")}
    variant = [f"{k}={str(v).lower() if isinstance(v, bool) else v}" for k, v in _words(run).items() if k in named]
    if run.only_balances_classes and run.config.algorithm != "ERM":
        variant.append("classes only")
    if with_labels and run.config.attribute_labels != "all":
        variant.append(f"labels={run.config.attribute_labels}")
    if run.config.wilds_dir:
        variant.append("in WILDS")
    name = run.config.algorithm_name
    return f"{name} ({', '.join(variant)})" if variant else name


def _methods(runs: list[Finished], rule: str, notes: list[str]) -> Iterator[Method]:
    for namesakes in grouped(runs, _method_name).values():
        values = grouped((item for run in namesakes for item in _words(run).items()), lambda item: item[0])
        also = [name for name, items in values.items() if len(set(items)) > 1]
        for variant, alike in grouped(namesakes, partial(_method_name, also=also)).items():
            for name, own in _by_version(variant, alike, notes).items():
                yield _method(name, _method_name(own[0], also, with_labels=False), own, rule, notes)


def _by_version(name: str, runs: list[Finished], notes: list[str]) -> dict[str, list[Finished]]:
    """Versions of a user's class must not compete as settings do, or a bug that helped would outlive its fix."""
    versions = grouped(runs, lambda run: run.version)
    if len(versions) == 1:
        return {name: runs}
    latest = max(runs, key=lambda run: (run.folder / RESULTS).stat().st_mtime)
    notes.append(f"{name} has a row for each of its {len(versions)} versions. The latest run has {latest.version}.")
    return {f"{name} [{version}]": own for version, own in versions.items()}


def _settings(run: Finished) -> dict[str, Any]:
    settings = {
        name: value
        for name, value in flattened(result_settings(run.config.as_stored())).items()
        if name not in ("seed", "algorithm") and CHECKOUT_ONLY.get(name, "") in ("", run.config.algorithm)
    }
    if run.harness:  # every hparam counts, even one that shares its name with a flag of WILDS
        return settings | dict(run.config.checkout_flags)
    return settings


def _method(name: str, family: str, runs: list[Finished], rule: str, notes: list[str]) -> Method:
    own = {run.folder: _settings(run) for run in runs}
    # An option that is newer than a run was at its default there.
    defaults = {key: value for run in runs for key, value in own[run.folder].items() if key in run.config.defaulted}
    candidates: Candidates = {}
    for key, members in grouped(runs, lambda run: json.dumps(defaults | own[run.folder], sort_keys=True)).items():
        picks: dict[int, Pick] = {}
        for run in members:
            if picks.setdefault(run.results["seed"], pick(run, rule)).folder != run.folder:
                notes.append(f"{run.folder.name} repeats the settings and seed of another run, and is left out.")
        candidates[key] = dict(sorted(picks.items()))
    lost = {run.folder for run in runs if run.has_lost_a_search}
    if runs[0].chooses_by_seed:
        best, picks, n_candidates = _best_of_each_seed(candidates)
    else:
        best = _best_over_seeds(name, candidates, lost, notes)
        picks, n_candidates = candidates[best], len(candidates)
    tried, settings = [json.loads(key) for key in candidates], json.loads(best)
    varied = sorted({key for one in tried for key in one if any(other.get(key) != one[key] for other in tried)})
    chosen = {key.replace("_kwargs.", ".", 1): settings.get(key, "unset") for key in varied}
    method = Method(name, picks, chosen, n_candidates, bool(lost), family)
    if "weight_decay" in varied and "l2" in method.first.results:
        chosen["weight_decay"] = (method.best if runs[0].chooses_by_seed else method.first).results["l2"]["chosen"]
    return method


def _best_over_seeds(name: str, candidates: Candidates, lost: set[Path], notes: list[str]) -> str:
    # A search's other draws never get the further seeds. The winner stands, whatever the rule.
    standing = {key: picks for key, picks in candidates.items() if not lost & {p.folder for p in picks.values()}}
    standing = standing or candidates
    # A setting that lost seeds to failures must not win on its luckiest ones.
    most_seeds = max(map(len, standing.values()))
    complete = [key for key, picks in standing.items() if len(picks) == most_seeds]
    if len(complete) < len(standing):
        notes.append(f"{name}: {len(standing) - len(complete)} setting(s) with fewer seeds could not be chosen.")
    return max(complete, key=lambda key: mean_score(candidates[key]))


def _best_of_each_seed(candidates: Candidates) -> tuple[str, dict[int, Pick], int]:
    """Returns the best seed's settings, each seed's run, and the most settings that one has tried."""
    seeds = sorted({seed for picks in candidates.values() for seed in picks})
    tried = {seed: [key for key, picks in candidates.items() if seed in picks] for seed in seeds}
    keys = {seed: max((candidates[key][seed].val_score, key) for key in tried[seed])[1] for seed in seeds}
    picks = {seed: candidates[key][seed] for seed, key in keys.items()}
    return keys[max(seeds, key=lambda seed: picks[seed].val_score)], picks, max(map(len, tried.values()))
