"""A run of DomainBed or SubpopBench, read from its JSON lines into a `RunRecord`."""

import json
import math
import os
import re
from collections.abc import Collection
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from cdplugin.core.errors import UserError
from cdplugin.core.labels import words_by_key
from cdplugin.core.patches import HIDES_ATTRIBUTE
from cdplugin.core.rows import Column, group_key
from cdplugin.core.selection import Selection
from cdplugin.data.stored import HARNESS_RECORD, start_of
from cdplugin.evaluation.summary import Summary
from cdplugin.runs.config import RunConfig
from cdplugin.runs.record import Epoch, RunRecord
from cdplugin.runs.upgrade import harness_record

Line = dict[str, Any]  # of the file of results, to which the script adds one at each checkpoint
NOT_FINISHED = "Not finished: still running, or cut off."

_FILES = ("results.jsonl", "results.json")
_MOST_ROWS = 10**7
_DOMAINBED_DATA = ("holdout_fraction", "task", "uda_holdout_fraction")
_DOMAINBED_SMALL_IMAGES = ("Debug28", "ColoredMNIST", "RotatedMNIST")  # on which the next switches do nothing
_MODEL_SWITCHES = ("resnet18", "resnet50_augmix", "vit", "dinov2")
_SUBPOPBENCH_TEXTS = ("CivilComments", "CivilCommentsFine", "MultiNLI")
# Where its collect_results departs from the worst group, on the splits "va" and "te".
_SUBPOPBENCH_TEST_SPLITS = {"ImagenetBG": "mixed_rand", "Living17": "zs"}
_TESTED_ON_ALL_ROWS = {"Living17": "Unseen subclasses"}
_SELECTED_BY_AUROC = ("MIMICNotes", "CXRMultisite")
# Any other algorithm of SubpopBench's is taken to read the attribute of its training rows.
_WITHOUT_ATTRIBUTE = ("ERM", "CVaRDRO", "JTT", "LfF", "Mixup", "Focal", "LDAM", "BSoftmax", "VanillaCRT")


def is_harness_run(folder: Path, files: Collection[str]) -> bool:
    if "err.txt" in files and start_of(folder / "out.txt").startswith(b"Environment:"):
        return True
    return any(_begins_with_a_checkpoint(folder / name) for name in _FILES)


def _begins_with_a_checkpoint(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            first = json.loads(file.readline())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(first, dict) and {"args", "hparams", "step"} <= first.keys()


def read_harness_run(folder: Path) -> RunRecord:
    """Raises a UserError that says why, if the run has no results."""
    path = next((folder / name for name in _FILES if (folder / name).is_file()), None)
    if path is None or not (folder / "done").exists():
        raise _unfinished(folder)
    try:
        lines = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        # A script that is given a used folder appends to the file.
        start = max((i for i, (a, b) in enumerate(pairwise(lines), 1) if b["step"] <= a["step"]), default=0)
        arguments = lines[-1]["args"]
        if arguments["steps"] and lines[-1]["step"] < arguments["steps"] - 1 and not arguments.get("use_es"):
            raise _unfinished(folder)  # `done` is from an earlier run
        record = (_of_domainbed if "test_envs" in arguments else _of_subpopbench)(lines[start:])
    except UserError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is not a whole file of results ({error!r}).") from None
    if start:
        record.warnings.append(f"{folder.name} was used for more than one run, and only the last one counts.")
    return record


def _unfinished(folder: Path) -> UserError:
    errors = (folder / "err.txt").read_text(errors="replace") if (folder / "err.txt").is_file() else ""
    named = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", errors, re.MULTILINE)
    return UserError(named[-1] if named else NOT_FINISHED)


def _of_domainbed(lines: list[Line]) -> RunRecord:
    """As its "training-domain validation set" has it: no row of a held-out domain takes part in a choice."""
    arguments, hparams = lines[-1]["args"], lines[-1]["hparams"]
    held_out = sorted(arguments["test_envs"])
    domains = [int(found[1]) for key in lines[-1] if (found := re.fullmatch(r"env(\d+)_out_acc", key))]

    sizes = {key: _rows_behind([line[key] for line in lines]) for key in lines[-1] if re.fullmatch(r"env.*_acc", key)}

    def summary(line: Line, own: list[int], part: str) -> Summary:
        by_domain = {f"domain {domain}": float(line[f"env{domain}_{part}_acc"]) for domain in own}
        worst, mean = min(by_domain.values()), float(np.mean([*by_domain.values()]))
        found = Summary(acc_wg=worst, acc_avg=mean, acc_by_group=by_domain, count_by_group={}, is_constant=False)
        if all((counts := {f"domain {domain}": sizes[f"env{domain}_{part}_acc"] for domain in own}).values()):
            found |= {"count_by_group": counts, "n": min(counts.values()) * len(counts)}  # the domains weigh alike
        return found

    history = []
    for line in lines:
        val, test = summary(line, [d for d in domains if d not in held_out], "out"), summary(line, held_out, "in")
        history.append(Epoch(epoch=line["step"], val_score=val["acc_avg"], splits={"val": val, "test": test}))
    model = "small CNN" if arguments["dataset"] in _DOMAINBED_SMALL_IMAGES else _model("default network", hparams)
    data = {key: arguments[key] for key in _DOMAINBED_DATA if key in arguments}
    data["test_envs"] = ",".join(map(str, held_out))
    record = _record("DomainBed", lines, history, data, seed=arguments["trial_seed"], val_metric="acc_avg", model=model)
    headline = "Held-out domain" if len(held_out) == 1 else "Worst held-out domain"
    return replace(record, needs=["domain labels"], held_out_domains=held_out, headline=headline)


def _rows_behind(accuracies: list[float]) -> int:
    """DomainBed stores no counts, but each accuracy is a fraction of them. This is never too many, and 0 if unknown."""
    fractions = [Fraction(accuracy).limit_denominator(_MOST_ROWS) for accuracy in accuracies]
    n_rows = math.lcm(*(fraction.denominator for fraction in fractions))
    return n_rows if n_rows <= _MOST_ROWS and list(map(float, fractions)) == accuracies else 0


def _of_subpopbench(lines: list[Line]) -> RunRecord:
    last = lines[-1]
    arguments, hparams, dataset = last["args"], last["hparams"], last["args"]["dataset"]
    has_attribute = arguments["train_attr"] == "yes"
    was_shown_it = dataset == "CMNIST" and not has_attribute and not hparams.get(HIDES_ATTRIBUTE)
    network = arguments["text_arch" if dataset in _SUBPOPBENCH_TEXTS else "image_arch"]
    record = _record(
        "SubpopBench",
        lines,
        [_subpopbench_epoch(line, dataset) for line in lines],
        {key: hparams.get(key, value) for key, value in arguments.items() if key.startswith(f"{dataset.lower()}_")},
        seed=arguments["seed"],
        val_metric="auroc" if dataset in _SELECTED_BY_AUROC else "acc_wg",
        model="MLP" if "mlp_width" in hparams else _model(network, hparams),
        attribute_labels="all" if has_attribute or was_shown_it else "val",
    )
    if was_shown_it:
        record.warnings.append("SubpopBench gave CMNIST's attribute to a run with --train_attr no, so it counts.")
    n_train = round(last["step"] / last["epoch"] * hparams["batch_size"]) if last["epoch"] else 1
    record.data["rows"] = {"train": n_train, **{name: split["n"] for name, split in record.splits.items()}}
    record = replace(record, headline=_TESTED_ON_ALL_ROWS.get(dataset))
    if arguments["algorithm"] == "DFR":  # it trains on the validation split
        return replace(record, requires=["val_attribute"], is_validation_held_out=False)
    ours = harness_record(last)
    reads_it = "train_attribute" in ours["requires"] if ours else arguments["algorithm"] not in _WITHOUT_ATTRIBUTE
    if (has_attribute or was_shown_it) and (reads_it or hparams["group_balanced"]):
        return replace(record, requires=["train_attribute"])
    return record


def _subpopbench_epoch(line: Line, dataset: str) -> Epoch:
    val, test = (_summary(line[split], dataset) for split in ("va", _SUBPOPBENCH_TEST_SPLITS.get(dataset, "te")))
    if dataset in _TESTED_ON_ALL_ROWS:  # as one group, so that the interval and the gain are those of the whole split
        test["acc_wg"] = test["acc_avg"]
        test["acc_by_group"], test["count_by_group"] = {"all rows": test["acc_avg"]}, {"all rows": test["n"]}
    # AUROC may be stored as a list of one, and is undefined if validation has one class.
    score = np.nan_to_num(line["va"]["overall"]["AUROC"]).item() if dataset in _SELECTED_BY_AUROC else val["acc_wg"]
    return Epoch(epoch=line["step"], val_score=score, splits={"val": val, "test": test})


def _summary(metrics: Line, dataset: str) -> Summary:
    """Of one of SubpopBench's splits, whose groups have names such as "y=0,a=1"."""
    name, classes, values = "attribute", {y: y for y in metrics["per_class"]}, {z: z for z in metrics["per_attribute"]}
    if dataset == "Waterbirds":
        name, classes, values = "background", {"0": "landbird", "1": "waterbird"}, {"0": "land", "1": "water"}
    groups = {}
    for their_key, figures in metrics["per_group"].items():
        y, z = (part.partition("=")[2] for part in their_key.split(","))
        groups[group_key(classes[y], [(name, values[z])])] = figures
    label, attribute = Column.without_rows("y", classes.values()), Column.without_rows(name, values.values())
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


def _model(network: str, hparams: Line) -> str:
    switches = [name for name in _MODEL_SWITCHES if hparams.get(name)]
    if hparams.get("pretrained") is False:
        switches.append("not pretrained")
    return f"{network} ({', '.join(switches)})" if switches else network


def _record(harness: str, lines: list[Line], history: list[Epoch], data: Line, **flags: object) -> RunRecord:
    """What the two harnesses have in common. A checkpoint's step stands in for the epoch."""
    arguments, hparams = lines[-1]["args"], lines[-1]["hparams"]
    ours = harness_record(lines[-1]) or {"options": {}, "defaulted": [], "warnings": []}
    theirs = {k: v for k, v in hparams.items() if k not in (HARNESS_RECORD, HIDES_ATTRIBUTE, *ours["options"])}
    flags |= {
        "dataset": arguments["dataset"],
        "dataset_kwargs": data | {"data_dir": os.path.normpath(arguments["data_dir"] or ".")},
        "algorithm": arguments["algorithm"],
        "algorithm_kwargs": ours["options"],
        "defaulted": [f"algorithm_kwargs.{option}" for option in ours["defaulted"]],
        "steps": arguments["steps"] or hparams.get("steps") or lines[-1]["step"] + 1,
    }
    best = Selection().best(history, lambda epoch: (epoch["val_score"], epoch["splits"]["val"]["acc_avg"]))
    return RunRecord(
        harness=harness,
        config=RunConfig.from_stored(theirs | flags),
        data={"fingerprint": json.dumps([harness, flags["dataset_kwargs"]], sort_keys=True)},
        history=history,
        best_epoch=best["epoch"],
        splits=best["splits"],
        train_seconds=float(np.diff([-1, *(line["step"] for line in lines)]) @ [line["step_time"] for line in lines]),
        needs=[],
        warnings=ours["warnings"],
    )
