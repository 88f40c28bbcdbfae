"""How many attribute labels a run really used, in training and in selection."""

from collections.abc import Collection, Mapping
from typing import Any

from cdplugin.runs.config import RunConfig

# Any other metric is taken to read the attribute.
_WITHOUT_ATTRIBUTE = ("acc_avg", "acc_wc", "ece", "log_loss", "auroc", "F1-macro_all", "recall-macro_all")
# Each requirement of an algorithm, with what it costs a user. Features cost nothing; `Step` checks the model for them.
COSTS = {
    "features": (),
    "train_attribute": ("attribute labels",),
    "val_attribute": ("attribute labels", "validation data"),
    "editor": ("an editor",),
}


def costs_of(requires: Collection[str]) -> list[str]:
    return [word for name, costs in COSTS.items() if name in requires for word in costs]


def reads_attribute(metric: str | None) -> bool:
    return metric is not None and metric not in _WITHOUT_ATTRIBUTE


def labels_used(results: Mapping[str, Any], selects_by_attribute: bool | None = None) -> dict[str, int]:
    """For the training and the validation split. A report may select otherwise than the run did."""
    config, splits = RunConfig.from_stored(results["config"]), _splits_that_training_reads(results)
    if selects_by_attribute is None:
        selects_by_attribute = reads_attribute(config.val_metric)
    if selects_by_attribute:
        splits.add("val")
    if reads_attribute(config.scheduler_metric_name):
        splits.add(config.scheduler_metric_split)
    sizes, inference = results["data"]["rows"], results.get("inference")
    labels = inference["labels"] if inference else sizes
    if any(labels[split] < sizes[split] for split in splits):  # a probe filled it in, and learned from every label
        splits = {"train", "val"}
    return {split: labels[split] if split in splits else 0 for split in ("train", "val")}


def in_words(used: Mapping[str, int]) -> str:
    """Empty if none was used."""
    parts = [f"{used[split]:,} {name}" for split, name in (("train", "training"), ("val", "validation")) if used[split]]
    return f"attribute labels ({', '.join(parts)})" if parts else ""


def _splits_that_training_reads(results: Mapping[str, Any]) -> set[str]:
    config, requires = RunConfig.from_stored(results["config"]), results.get("requires", ())
    splits = {split for split in ("train", "val") if f"{split}_attribute" in requires}
    if not splits and "attribute labels" in results["needs"]:  # a method may say so in words
        splits.add("val" if results.get("fits_on_validation") else "train")
    is_drawn_by_group = config.uniform_over_groups or config.train_loader == "group"
    if is_drawn_by_group and set(config.groupby_fields or ()) != {"y"}:
        splits.add("train")
    return splits
