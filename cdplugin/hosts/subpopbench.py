"""Our algorithms in SubpopBench."""

from pathlib import Path
from typing import Any

from torch import Tensor

from cdplugin.algorithms.base import Algorithm, TrainingSummary
from cdplugin.core.errors import import_extra
from cdplugin.core.patches import patch_subpopbench
from cdplugin.core.rows import Column
from cdplugin.hosts.harness.base import Harness
from cdplugin.hosts.harness.guest import Guest, training_split
from cdplugin.hosts.harness.script import peek_at


class SubpopBench(Harness):
    """Its batches hold each row's number, label and attribute."""

    name = "SubpopBench"
    repository = "YyzHarry/SubpopBench"
    modules = {
        "train": "subpopbench.train",
        "sweep": "subpopbench.sweep",
        "collect_results": "subpopbench.scripts.collect_results",
        "algorithms": "subpopbench.learning.algorithms",
        "datasets": "subpopbench.dataset.datasets",
        "hparams": "subpopbench.hparams_registry",
        "launchers": "subpopbench.command_launchers",
        "loaders": "subpopbench.dataset.fast_dataloader",
        "misc": "subpopbench.utils.misc",
    }
    balancing_hparam = "group_balanced"
    folder_flag = "output_folder_name"
    default_launcher = "multi_gpu"

    def repair(self) -> None:
        for module in ("netcal", "tensorboard"):
            import_extra(module, "subpopbench", "SubpopBench")
        patch_subpopbench()

    def output_folder(self) -> str:
        return peek_at(self.arguments, "output_dir", "output")

    def pooled_folders(self, script: str) -> list[Path]:
        ending = "_attrNo" if peek_at(self.arguments, "train_attr") == "no" else "_attrYes"
        names = [peek_at(self.arguments, "output_folder_name", "debug") + ending]
        if script == "sweep" and "--best_hp" in self.arguments:  # it repeats the winners of that search
            names.append(peek_at(self.arguments, "input_folder", "vanilla"))
        return [Path(self.output_folder(), name) for name in names]

    def further_train_flags(self) -> list[str]:
        """Its sweep looks for runs under --output_dir, but does not tell them to write there."""
        return [f"--output_dir={self.output_folder()}"]

    def objection(self, name: str, algorithm_class: type[Algorithm]) -> str | None:
        if "DFR" in name or "CRT" in name:
            return "the script takes any name that holds DFR or CRT for a second stage"
        if "train_attribute" in algorithm_class.requires and peek_at(self.arguments, "train_attr") == "no":
            return "it asks for the attribute of the training rows, which --train_attr no hides"
        return None

    def adapt(self, algorithm_class: type[Algorithm]) -> type:
        summary = self._summary
        erm: Any = self.module("algorithms").ERM

        class Adapted(erm):
            """SubpopBench's ERM with another loss."""

            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options)
                self.guest = Guest(algorithm_class, type(self).__name__, summary(), self)

            def _compute_loss(self, i: Tensor, x: Tensor, y: Tensor, a: Tensor, step: int) -> Tensor:
                return self.guest.loss(x, i, y, a)

        return Adapted

    def _summary(self) -> TrainingSummary:
        (loader,) = self.loaders
        rows = loader.dataset
        y = Column.of("y", rows.y, range(rows.num_labels))
        z = Column.of("attribute", rows.a, range(rows.num_attributes))
        return training_split(y, z, loader.chances(), lambda id: rows[id][1])
