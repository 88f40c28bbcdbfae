"""Our algorithms in DomainBed, where the attribute is the domain."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, TensorDataset
from torchvision.datasets import ImageFolder

from cdplugin.algorithms.base import Algorithm, TrainingSummary
from cdplugin.core.patches import patch_wilds
from cdplugin.core.rows import Column
from cdplugin.hosts.harness.base import Harness
from cdplugin.hosts.harness.guest import Guest, training_split
from cdplugin.hosts.harness.script import peek_at


class DomainBed(Harness):
    """Its batches hold equally many rows of each training domain, and no row numbers."""

    name = "DomainBed"
    repository = "facebookresearch/DomainBed"
    modules = {
        "train": "domainbed.scripts.train",
        "sweep": "domainbed.scripts.sweep",
        "collect_results": "domainbed.scripts.collect_results",
        "algorithms": "domainbed.algorithms",
        "datasets": "domainbed.datasets",
        "hparams": "domainbed.hparams_registry",
        "launchers": "domainbed.command_launchers",
        "loaders": "domainbed.lib.fast_data_loader",
        "misc": "domainbed.lib.misc",
    }
    balancing_hparam = "class_balanced"  # within each domain, and the domains are equal already
    folder_flag = "output_dir"

    def repair(self) -> None:
        patch_wilds()  # its datasets import wilds

    def output_folder(self) -> str:
        return peek_at(self.arguments, "output_dir", "train_output")

    def pooled_folders(self, script: str) -> list[Path]:
        return [Path(self.output_folder())] if script == "sweep" else []

    def loader_dataset(self, dataset: "Dataset[Any]") -> "Dataset[Any]":
        return _Numbered(dataset, first_id=sum(len(loader.dataset) for loader in self.loaders))

    def adapt(self, algorithm_class: type[Algorithm]) -> type:
        summary = self._summary
        erm: Any = self.module("algorithms").ERM

        class Adapted(erm):
            """DomainBed's ERM with another loss."""

            def __init__(self, input_shape: Any, num_classes: int, num_domains: int, hparams: dict[str, Any]) -> None:
                super().__init__(input_shape, num_classes, num_domains, hparams)
                self.guest = Guest(algorithm_class, type(self).__name__, summary(num_classes, num_domains), self)

            def update(self, minibatches: list[tuple[Tensor, Tensor]], unlabeled: Any = None) -> dict[str, float]:
                inputs, targets = zip(*minibatches, strict=True)
                y, id = torch.cat(targets).T.contiguous()
                domain = torch.cat([torch.full_like(own[:, 0], number) for number, own in enumerate(targets)])
                loss = self.guest.loss(torch.cat(inputs), id, y, domain)
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                return {"loss": loss.item()}

        return Adapted

    def _summary(self, n_classes: int, n_domains: int) -> TrainingSummary:
        """Any further loaders hold unlabelled rows of the held-out domains, which must not enter a prior."""
        domains = self.loaders[:n_domains]
        labels = [_labels(domain.dataset) for domain in domains]
        y = Column.of("y", np.concatenate(labels), range(n_classes))
        z = Column.of("domain", np.repeat(np.arange(n_domains), [len(own) for own in labels]))
        rows: ConcatDataset[Any] = ConcatDataset([domain.dataset for domain in domains])
        return training_split(y, z, np.concatenate([domain.chances() for domain in domains]), lambda id: rows[id][0])


class _Numbered(Dataset[tuple[Tensor, Tensor]]):
    """Gives each row's id along with its label, since the script passes on only pairs."""

    def __init__(self, rows: Any, first_id: int) -> None:
        self._rows, self._first_id = rows, first_id

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        x, y = self._rows[index]
        return x, torch.tensor([int(y), self._first_id + index])


def _labels(rows: Any) -> np.ndarray:
    """Without reading the images, for the kinds of domain that keep their labels apart."""
    if hasattr(rows, "underlying_dataset"):  # a split of a domain
        return _labels(rows.underlying_dataset)[rows.keys]
    if isinstance(rows, ImageFolder):
        return np.array(rows.targets)
    if isinstance(rows, TensorDataset):
        return rows.tensors[1].numpy()
    if type(rows).__name__ == "WILDSEnvironment":
        return rows.dataset.y_array[rows.indices].numpy()
    with torch.random.fork_rng(devices=[]):  # random transforms must not shift the run's stream
        return np.array([int(rows[index][1]) for index in range(len(rows))])
