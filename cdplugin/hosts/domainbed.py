"""Our algorithms in DomainBed, where the attribute is the domain."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset
from torchvision.datasets import ImageFolder

from cdplugin.core.patches import patch_wilds
from cdplugin.core.rows import Column
from cdplugin.hosts.harness import Harness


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
    default_folder = "train_output"
    input_position = 0

    class TrainingStep:
        """That of its ERM, with another loss."""

        def update(self: Any, minibatches: list[tuple[Tensor, Tensor]], unlabeled: Any = None) -> dict[str, float]:
            inputs, targets = zip(*minibatches, strict=True)
            y, id = torch.cat(targets).T.contiguous()
            domain = torch.cat([torch.full_like(own[:, 0], number) for number, own in enumerate(targets)])

            def step(loss: Tensor) -> dict[str, float]:
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                return {"loss": loss.item()}

            return self.guest(torch.cat(inputs), id, y, domain, step)

    def repair(self) -> None:
        patch_wilds()  # its datasets import wilds

    def pooled_folders(self) -> list[Path]:
        return [Path(self.output_folder)] if self.script == "sweep" else []

    def loader_dataset(self, dataset: Any) -> Any:
        return _Numbered(dataset, first_id=sum(map(len, self.datasets)))

    def training_columns(self, *arguments: Any) -> tuple[Column, Column]:
        """Any further loaders hold unlabelled rows of the held-out domains, which must not enter a prior."""
        _, n_classes, n_domains, _ = arguments
        labels = [_labels(domain) for domain in self.datasets[:n_domains]]
        domains = np.repeat(np.arange(n_domains), [len(own) for own in labels])
        return Column.of("y", np.concatenate(labels), range(n_classes)), Column.of("domain", domains)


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
