"""What reads attribute labels, and what that costs a user."""

from collections.abc import Collection, Mapping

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


def in_words(used: Mapping[str, int]) -> str:
    """Empty if none was used."""
    parts = [f"{used[split]:,} {name}" for split, name in (("train", "training"), ("val", "validation")) if used[split]]
    return f"attribute labels ({', '.join(parts)})" if parts else ""
