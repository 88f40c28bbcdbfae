"""A board, its methods and their runs. It keeps methods apart by the attribute labels that they really used."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from cdplugin.core.labels import words_by_key
from cdplugin.core.options import METRIC_OF_RULE
from cdplugin.core.rows import Column
from cdplugin.data.stored import PREDICTIONS, SCHEMA, read_versioned_json
from cdplugin.reports.collecting import Finished


class Budget(NamedTuple):
    """The larger of two budgets sorts first."""

    rank: tuple[int, int]
    words: str

    @property
    def heading(self) -> str:
        return f"With {self.words}"


FOR_TRAINING = Budget((0, 0), "attribute labels for training")
FOR_VALIDATION = Budget((1, 0), "attribute labels for validation only")
NO_LABELS = Budget((3, 0), "no attribute labels")
DOMAINS = Budget((4, 0), "domain labels")
NOT_STATED = Budget((5, 0), "labels that the source does not state")


def budget_of(used: Mapping[str, int], n_rows: Mapping[str, int]) -> Budget:
    """Both are by split."""
    total = used["train"] + used["val"]
    if not total:
        return NO_LABELS
    if used["train"] >= n_rows["train"]:
        return FOR_TRAINING
    if not used["train"] and used["val"] >= n_rows["val"]:
        return FOR_VALIDATION
    return Budget((2, -total), f"{total:,} attribute labels")


_METRIC_WORDS = {
    "acc_wg": "worst-group accuracy",
    "acc_avg": "average accuracy",
    "acc_wc": "worst-class accuracy",
    "flip_rate": "flip rate",
    "ece": "calibration error",
    "log_loss": "log loss",
    "auroc": "AUROC",
}


@dataclass(frozen=True, kw_only=True)
class Pick(Finished):
    """One run at its chosen epoch."""

    entry: dict[str, Any]
    val_score: tuple[float, float]  # higher is better; the second is the average accuracy, which breaks ties

    @property
    def is_saved_epoch(self) -> bool:
        return self.entry["epoch"] == self.results["best_epoch"]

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
    family: str = ""  # its name at any budget of labels

    @property
    def first(self) -> Pick:
        return next(iter(self.picks.values()))

    @property
    def best(self) -> Pick:
        """The seed with the best validation score."""
        return max(self.picks.values(), key=lambda pick: pick.val_score)

    @property
    def is_erm(self) -> bool:
        return self.first.results["algorithm"] == "ERM"

    @property
    def is_constant(self) -> bool:
        return any(pick.split("test")["is_constant"] for pick in self.picks.values())

    def best_run(self, relative_to: Path) -> str:
        return os.path.relpath(self.best.folder, relative_to.resolve())


@dataclass
class Board:
    """Runs that share data, groups, model and validation metric."""

    data_name: str
    model: str
    facts: list[str]  # of its data
    methods: list[Method]
    notes: list[str]
    rule: str
    data_key: str  # the same for boards that differ only in their validation metric
    is_outdated: bool = field(default=False, init=False)

    @property
    def title(self) -> str:
        own_metric = self.first.config.val_metric
        if own_metric == "acc_wg" or self.is_by_domain:
            return self.titled(self.data_name)
        return f"{self.titled(self.data_name)} · by {_METRIC_WORDS.get(own_metric, own_metric)}"

    @property
    def subtitle(self) -> str:
        return ", ".join(self.facts)

    def titled(self, data_name: str) -> str:
        inferred = " · inferred groups" if self.has_inferred_groups else ""
        if self.first.has_classes_alone:
            inferred = " · no attribute"
        return f"{data_name} · {self.model}{inferred}{' (earlier)' if self.is_outdated else ''}"

    @property
    def first(self) -> Pick:
        return self.methods[0].first

    @property
    def metric(self) -> str:
        """The validation metric that ranks the methods."""
        return METRIC_OF_RULE.get(self.rule) or self.first.config.val_metric

    @property
    def metric_words(self) -> str:
        is_by_class = self.metric == "acc_wg" and self.first.has_classes_alone
        return _METRIC_WORDS.get("acc_wc" if is_by_class else self.metric, self.metric)

    @property
    def is_by_domain(self) -> bool:
        """Whether the test groups are held-out domains."""
        return "held_out_domains" in self.first.results

    @property
    def headline(self) -> str:
        """What `acc_wg` on the test split is called."""
        if "headline" in self.first.results:
            return self.first.results["headline"]
        if not self.is_by_domain:
            return "Worst class" if self.first.has_classes_alone else "Worst group"
        return "Held-out domain" if len(self.first.results["held_out_domains"]) == 1 else "Worst held-out domain"

    @property
    def has_inferred_groups(self) -> bool:
        is_inferred = any(method.first.split("test").get("n_inferred") for method in self.methods)
        return is_inferred and not self.first.has_classes_alone

    @property
    def has_unchecked_groups(self) -> bool:
        """Whether the test groups come from a model's errors, with no attribute label at all."""
        methods = (method.first.results.get("inference", {}).get("method") for method in self.methods)
        return self.has_inferred_groups and "twins" in methods

    @cached_property
    def group_names(self) -> dict[str, str]:
        """Of the test groups, by key."""
        names: dict[str, str] = {}
        for method in self.methods:
            names |= method.first.results["splits"]["test"].get("group_names") or _names_from_schema(method.first)
        return names

    def group_name(self, key: str) -> str:
        return self.group_names.get(key, key)


def _names_from_schema(run: Pick) -> dict[str, str]:
    """For a run that stored no names."""
    path = run.folder / PREDICTIONS / SCHEMA
    if not path.is_file():
        return {}
    schema = read_versioned_json(path)
    label = Column.without_rows(str(run.config.dataset_kwargs.get("label", "y")), schema["classes"])
    columns = [Column.without_rows(one["name"], one["values"]) for one in (*schema["attributes"], *schema["strata"])]
    return words_by_key(label, columns)
