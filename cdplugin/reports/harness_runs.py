"""A run of DomainBed or SubpopBench, read from its JSON lines into the shape of our results.json."""

import json
import os
import re
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from cdplugin.core.errors import UserError
from cdplugin.core.labels import words_by_key
from cdplugin.core.patches import HIDES_ATTRIBUTE
from cdplugin.core.rows import Column, group_key
from cdplugin.data.stored import HARNESS_RECORD, start_of
from cdplugin.runs.upgrade.settings import harness_record

DOMAINBED, SUBPOPBENCH = "DomainBed", "SubpopBench"
Record = dict[str, Any]  # one line of the file, which the script adds at each checkpoint

_RECORD_FILES = ("results.jsonl", "results.json")
_DOMAINBED_DATA = ("holdout_fraction", "task", "uda_holdout_fraction")
_DOMAINBED_SMALL_IMAGES = ("Debug28", "ColoredMNIST", "RotatedMNIST")  # on which the next switches do nothing
_MODEL_SWITCHES = ("resnet18", "resnet50_augmix", "vit", "dinov2")
_SUBPOPBENCH_TEXTS = ("CivilComments", "CivilCommentsFine", "MultiNLI")
# Where its collect_results departs from the worst group, on the splits "va" and "te".
_SUBPOPBENCH_TEST_SPLITS = {"ImagenetBG": "mixed_rand", "Living17": "zs"}
_TESTED_ON_ALL_ROWS = ("Living17",)
_SELECTED_BY_AUROC = ("MIMICNotes", "CXRMultisite")
# Any other algorithm of SubpopBench's is taken to read the attribute of its training rows.
_WITHOUT_ATTRIBUTE = ("ERM", "CVaRDRO", "JTT", "LfF", "Mixup", "Focal", "LDAM", "BSoftmax", "VanillaCRT")


def is_harness_run(folder: Path, files: Collection[str]) -> bool:
    if "err.txt" in files and start_of(folder / "out.txt").startswith(b"Environment:"):
        return True
    return any(name in files and _begins_with_a_record(folder / name) for name in _RECORD_FILES)


def _begins_with_a_record(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            first = json.loads(file.readline())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(first, dict) and {"args", "hparams", "step"} <= first.keys()


def harness_results(folder: Path) -> dict[str, Any]:
    """Raises a UserError that says why, if the run has none."""
    path = next((folder / name for name in _RECORD_FILES if (folder / name).is_file()), None)
    if path is None or not (folder / "done").exists():
        raise UserError(_why_unfinished(folder))
    try:
        every = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        records = _last_run(every)
        arguments = records[-1]["args"]
        if arguments["steps"] and records[-1]["step"] < arguments["steps"] - 1 and not arguments.get("use_es"):
            raise UserError(_why_unfinished(folder))  # `done` is from an earlier run
        results = _of_domainbed(records) if "test_envs" in arguments else _of_subpopbench(records)
    except UserError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is not a whole file of results ({error!r}).") from None
    if len(records) < len(every):
        results["warnings"].append(f"{folder.name} was used for more than one run, and only the last one counts.")
    return results


def _last_run(records: list[Record]) -> list[Record]:
    """A script that is given a used folder appends to the file."""
    restarts = [i + 1 for i, (before, after) in enumerate(pairwise(records)) if after["step"] <= before["step"]]
    return records[max(restarts, default=0) :]


def _why_unfinished(folder: Path) -> str:
    errors = (folder / "err.txt").read_text(errors="replace") if (folder / "err.txt").is_file() else ""
    named = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", errors, re.MULTILINE)
    return named[-1] if named else "Not finished: still running, or cut off."


def _of_domainbed(records: list[Record]) -> dict[str, Any]:
    """As its "training-domain validation set" has it: no row of a held-out domain takes part in a choice."""
    arguments, hparams = records[-1]["args"], records[-1]["hparams"]
    held_out = sorted(arguments["test_envs"])
    domains = [int(found[1]) for key in records[-1] if (found := re.fullmatch(r"env(\d+)_out_acc", key))]

    def summary(record: Record, own: list[int], part: str) -> dict[str, Any]:
        by_domain = {f"domain {domain}": float(record[f"env{domain}_{part}_acc"]) for domain in own}
        scores = list(by_domain.values())
        figures = {"acc_wg": min(scores), "acc_avg": float(np.mean(scores)), "acc_by_group": by_domain}
        return {**figures, "count_by_group": {}, "is_constant": False}  # it counts no rows

    training = [domain for domain in domains if domain not in held_out]
    splits = [{"val": summary(record, training, "out"), "test": summary(record, held_out, "in")} for record in records]
    model = "small CNN" if arguments["dataset"] in _DOMAINBED_SMALL_IMAGES else _model("default network", hparams)
    config = {"seed": arguments["trial_seed"], "val_metric": "acc_avg", "model": model}
    config["dataset_kwargs"] = {key: arguments[key] for key in _DOMAINBED_DATA if key in arguments}
    config["dataset_kwargs"]["test_envs"] = ",".join(map(str, held_out))
    return _results(DOMAINBED, records, splits, config) | {"needs": ["domain labels"], "held_out_domains": held_out}


def _of_subpopbench(records: list[Record]) -> dict[str, Any]:
    last = records[-1]
    arguments, hparams = last["args"], last["hparams"]
    dataset, algorithm = arguments["dataset"], arguments["algorithm"]
    test = _SUBPOPBENCH_TEST_SPLITS.get(dataset, "te")
    splits = [{"val": _summary(record["va"], dataset), "test": _summary(record[test], dataset)} for record in records]
    warnings, val_metric = [], "auroc" if dataset in _SELECTED_BY_AUROC else "acc_wg"
    for record, own in zip(records, splits, strict=True):
        if dataset in _SELECTED_BY_AUROC:
            # It may be stored as a list of one, and is undefined if validation has one class.
            own["val"]["auroc"] = np.nan_to_num(record["va"]["overall"]["AUROC"]).item()
        if dataset in _TESTED_ON_ALL_ROWS:
            own["test"] = _as_one_group(own["test"], "all rows")
    network = arguments["text_arch" if dataset in _SUBPOPBENCH_TEXTS else "image_arch"]
    has_attribute = arguments["train_attr"] == "yes"
    if dataset == "CMNIST" and not has_attribute and not hparams.get(HIDES_ATTRIBUTE):
        has_attribute = True
        warnings.append("SubpopBench gave CMNIST's attribute to a run with --train_attr no, so it counts as having it.")
    data_keys = [key for key in arguments if key.startswith(f"{dataset.lower()}_")]
    config = {
        "seed": arguments["seed"],
        "val_metric": val_metric,
        "model": "MLP" if "mlp_width" in hparams else _model(network, hparams),
        "attribute_labels": "all" if has_attribute else "val",
        "dataset_kwargs": {key: hparams.get(key, arguments[key]) for key in data_keys},  # the data reads hparams
    }
    results = _results(SUBPOPBENCH, records, splits, config)
    results["warnings"] += warnings
    if dataset in _TESTED_ON_ALL_ROWS:
        results["headline"] = "Unseen subclasses"
    n_train = round(last["step"] / last["epoch"] * hparams["batch_size"]) if last["epoch"] else 1
    results["data"]["rows"] = {"train": n_train, **{name: split["n"] for name, split in splits[-1].items()}}
    if algorithm == "DFR":  # it trains on the validation split
        return results | {"requires": ["val_attribute"], "is_validation_held_out": False}
    if ours := harness_record(last):
        reads_attribute = "train_attribute" in ours["requires"]
    else:
        reads_attribute = algorithm not in _WITHOUT_ATTRIBUTE
    if has_attribute and (reads_attribute or hparams["group_balanced"]):
        results["requires"] = ["train_attribute"]
    return results


def _summary(metrics: dict[str, Any], dataset: str) -> dict[str, Any]:
    """Of one of SubpopBench's splits, whose groups have names such as "y=0,a=1"."""
    classes, name, values = tuple(metrics["per_class"]), "attribute", tuple(metrics["per_attribute"])
    words = {code: code for code in classes}, {code: code for code in values}
    if dataset == "Waterbirds":
        name, words = "background", ({"0": "landbird", "1": "waterbird"}, {"0": "land", "1": "water"})
    groups = {}
    for their_key, figures in metrics["per_group"].items():
        y, z = (part.partition("=")[2] for part in their_key.split(","))
        groups[group_key(words[0][y], [(name, words[1][z])])] = figures
    label, attribute = Column.without_rows("y", words[0].values()), Column.without_rows(name, words[1].values())
    recalls = sorted(figures["recall"] for figures in metrics["per_class"].values())
    return {
        "n": metrics["overall"]["n_samples"],
        "acc_avg": float(metrics["overall"]["accuracy"]),
        "acc_wg": float(metrics["min_group"]["accuracy"]),
        "acc_by_group": {key: figures["accuracy"] for key, figures in groups.items()},
        "count_by_group": {key: figures["n_samples"] for key, figures in groups.items()},
        "group_names": words_by_key(label, [attribute]),
        "is_constant": recalls[-1] == 1 and not any(recalls[:-1]),
    }


def _as_one_group(summary: dict[str, Any], name: str) -> dict[str, Any]:
    """So that the board's figure, with its interval and its gain over ERM, is the accuracy on the whole split."""
    accuracy = summary["acc_avg"]
    groups = {"acc_by_group": {name: accuracy}, "count_by_group": {name: summary["n"]}, "group_names": {name: name}}
    return summary | groups | {"acc_wg": accuracy}


def _model(network: str, hparams: dict[str, Any]) -> str:
    switches = [name for name in _MODEL_SWITCHES if hparams.get(name)]
    if hparams.get("pretrained") is False:
        switches.append("not pretrained")
    return f"{network} ({', '.join(switches)})" if switches else network


def _results(harness: str, records: list[Record], splits: list[Any], config: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's step stands in for the epoch."""
    arguments, hparams = records[-1]["args"], records[-1]["hparams"]
    ours = harness_record(records[-1]) or {"options": {}, "defaulted": [], "warnings": []}
    config = {
        **{
            key: value
            for key, value in hparams.items()
            if key not in (HARNESS_RECORD, HIDES_ATTRIBUTE, *ours["options"])
        },
        **config,
        **{key: arguments[key] for key in ("dataset", "algorithm")},
        "algorithm_kwargs": ours["options"],
        "defaulted": [f"algorithm_kwargs.{option}" for option in ours["defaulted"]],
        "steps": arguments["steps"] or hparams.get("steps") or records[-1]["step"] + 1,
    }
    config["dataset_kwargs"]["data_dir"] = os.path.normpath(arguments["data_dir"] or ".")
    history: list[dict[str, Any]] = [
        {"epoch": record["step"], "val_score": own["val"][config["val_metric"]], "splits": own}
        for record, own in zip(records, splits, strict=True)
    ]
    best = max(history, key=lambda entry: (entry["val_score"], entry["splits"]["val"]["acc_avg"]))
    n_steps = np.diff([-1, *(record["step"] for record in records)])
    return {
        **{key: config[key] for key in ("dataset", "algorithm", "seed")},
        "harness": harness,
        "best_epoch": best["epoch"],
        "config": config,
        "data": {"fingerprint": json.dumps([harness, config["dataset_kwargs"]], sort_keys=True)},
        "train_seconds": float(n_steps @ [record["step_time"] for record in records]),
        "needs": [],
        "warnings": list(ours["warnings"]),
        "splits": best["splits"],
        "history": history,
    }
