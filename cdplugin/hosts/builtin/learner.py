"""A model with its algorithm and optimiser: one training step, and prediction."""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdplugin.algorithms.base import Algorithm, Batch, TrainingSummary
from cdplugin.core import registry
from cdplugin.core.devices import sent
from cdplugin.core.global_state import seed_torch
from cdplugin.data.stored import FEATURE_CACHE
from cdplugin.datasets.edited_rows import EditedGroups
from cdplugin.datasets.interface import Dataset, Splits
from cdplugin.editors.base import outcomes_of
from cdplugin.hosts.builtin.batches import (
    EvaluationBatches,
    FeatureInputs,
    Inputs,
    Loader,
    TrainingBatch,
    TrainingBatches,
    epoch_batches,
)
from cdplugin.hosts.builtin.optimizing import Optimization
from cdplugin.hosts.builtin.processes import Processes
from cdplugin.models.base import Classifier, ModelSpec
from cdplugin.models.building import build_model
from cdplugin.models.frozen import FrozenFeatures, linear_head
from cdplugin.models.tokens import to_device
from cdplugin.runs.config import RunConfig
from cdplugin.training.hooks import edits_inputs, own_hook
from cdplugin.training.stages import Stages
from cdplugin.training.step import Step, Visitor
from cdplugin.training.training_set import Subsample

log = logging.getLogger(__name__)


class Seen(NamedTuple):
    """One training batch as it was trained on. It stays on the device until the epoch ends."""

    id: Tensor
    logits: Tensor
    objective: Tensor  # repeated for each row
    y: Tensor
    z: Tensor


class Learner:
    """Learns from each of its `batches`. An algorithm that has a `prepare` must be prepared first."""

    def __init__(
        self,
        dataset: Dataset,
        splits: Splits,
        train: TrainingSummary,
        subsample: Subsample,
        algorithm: Algorithm,
        spec: ModelSpec,
        config: RunConfig,
        processes: Processes,
        groups: EditedGroups,
    ) -> None:
        self.spec, self.groups, self.subsample = spec, groups, subsample
        self.train, self.algorithm, self.config, self.processes = train, algorithm, config, processes
        self.n_batches = len(epoch_batches(train, config, 0))
        self.n_steps = ceil(self.n_batches / config.gradient_accumulation_steps)
        self.model, self.inputs = self._model_and_inputs(dataset, np.concatenate(list(splits.values())))
        self.model.to(processes.device)
        self.loader = Loader(config, self.model.preprocess, processes.on_cuda)
        self.step = Step(algorithm, self.model, self._count_features)
        self.optimization = Optimization(
            self.model, config, self.n_steps * config.n_epochs, self.model.without_decay, self.step.own_parameters
        )
        self._parallel = processes.parallel(self.model)
        if not processes.is_main:  # dropout must differ between processes
            seed_torch(config.seed + 2**32 * processes.rank + processes.rank, processes.device)
        if own_hook(algorithm, "prepare") is None:
            self._ready()

    def _model_and_inputs(self, dataset: Dataset, rows: np.ndarray) -> tuple[Classifier, Inputs]:
        config = self.config
        if not config.freeze_featurizer:
            model = build_model(self.spec, config.model_kwargs)
            if config.dataset == "table" and registry.models.is_ours(config.model):
                _order_head_by_first_row(model, dataset.rows.y)
            model.preprocess.prime(chain(map(dataset.get_input, rows.tolist()), self._counterfactuals()))
            return model, Inputs(dataset, model.preprocess)
        cache = Path(config.root_dir) / FEATURE_CACHE
        features = FrozenFeatures(self.spec, config.model_kwargs, self.processes.device, cache)
        inputs = FeatureInputs(dataset, features, rows)
        features.prime(self._counterfactuals())
        return linear_head(features, inputs.batch(self.train.id), self.spec.n_classes), inputs

    def _counterfactuals(self) -> Iterator[Any]:
        """Those that training may meet, where the editor can list them."""
        if edits_inputs(self.algorithm) and self.train.editor is not None:
            originals = (example.x for example in self.train.examples())
            yield from outcomes_of(self.train.editor, originals, len(self.train.rows.z.values))

    def _count_features(self) -> int:
        return self.predict(self.evaluation_batches(self.train.id[:1]), features=True).shape[1]

    def prepare(self, stages: Stages) -> None:
        if stages.prepare(self.algorithm, self.processes.device):
            self._ready()

    def _ready(self) -> None:
        self._visitor = Visitor(self.algorithm, self.train, self.config.seed)
        self.algorithm.to(self.processes.device)

    def batches(self, epoch: int, start: int = 0, positions: list[np.ndarray] | None = None) -> Iterator[TrainingBatch]:
        if positions is None:
            positions = [
                self.subsample.in_place_of(drawn, epoch) for drawn in epoch_batches(self.train, self.config, epoch)
            ]
        self.model.train()
        batches = TrainingBatches(
            self.inputs, self.train, self._visitor, positions, self.config, epoch, self.processes, self.groups
        )
        return self.loader(batches, range(start, len(positions)))

    def learn(self, batch: TrainingBatch, is_last_of_step: bool = True) -> Seen:
        """Every process computes the loss of the whole batch, so any algorithm is right on any number."""
        processes = self.processes
        labels = processes.summed(sent(batch.labels, processes.device))

        def forward() -> Tensor:
            with processes.autocast():
                return self._parallel(to_device(batch.x, processes.device))

        gather = partial(processes.whole_batch, n_rows=labels.shape[1])
        with nullcontext() if is_last_of_step else processes.without_sync(self._parallel):
            out = self.step.outputs(forward, self._visitor.n_views, gather)
            loss = self.step.loss(out, Batch(*labels))
            self.optimization.backward(loss * processes.count if processes.count > 1 else loss)  # DDP averages
        if is_last_of_step:
            processes.agree_on_gradients(self.step.own_parameters)
            self.optimization.step()
        id, y, z = labels[:3].clone()
        logits = out.logits.detach().contiguous()  # a slice would keep the whole epoch's features alive
        return Seen(id, logits, loss.detach().expand(len(logits)), y, z)

    def evaluation_batches(self, rows: np.ndarray) -> EvaluationBatches:
        return EvaluationBatches(self.inputs, rows, self.config.batch_size, self.processes.device.type != "cpu")

    @torch.no_grad()
    def predict(
        self, batches: EvaluationBatches, features: bool = False, after_batch: Callable[[], None] = lambda: None
    ) -> np.ndarray:
        """Logits or last-layer inputs. Processes take whole batches in turn, so each row counts once."""
        processes, compute = self.processes, self.model.features if features else self.model
        self.model.eval()
        processes.share_buffers(self.model)
        parts = []
        for batch in self.loader(batches, range(processes.rank, len(batches.batches), processes.count)):
            with processes.autocast():
                parts.append(compute(to_device(batch, processes.device)).float())
            after_batch()
        shares = processes.gathered([part.cpu().numpy() for part in parts])
        outputs = np.empty((len(batches.rows), shares[0][0].shape[1]), np.float32)
        for index, positions in enumerate(batches.batches):
            outputs[positions] = shares[index % processes.count][index // processes.count]
        return outputs[batches.distinct_of_row]

    def is_finite(self) -> bool:
        return bool(
            torch.stack([parameter.detach().sum() for parameter in self.optimization.parameters]).isfinite().all()
        )

    def state_dict(self) -> dict[str, Any]:
        """All processes must call this together."""
        name, keys, *rest = np.random.get_state()
        random_state = {
            "torch": torch.get_rng_state().tolist(),
            "cuda": torch.cuda.get_rng_state().tolist() if self.processes.on_cuda else None,
            "mps": torch.mps.get_rng_state().tolist() if self.processes.device.type == "mps" else None,
            "numpy": (name, np.asarray(keys).tolist(), *rest),
            "python": random.getstate(),
        }
        return {
            "model": self.model.state_dict(),
            "algorithm": self.algorithm.state_dict(),
            **self.optimization.state_dict(),
            "random": self.processes.gathered(random_state),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.algorithm.load_state_dict(state["algorithm"])
        self.optimization.load_state_dict(state)
        if len(state["random"]) != self.processes.count:
            log.warning("The number of processes has changed. Batches stay the same, but dropout's draws do not.")
            return
        random_state = state["random"][self.processes.rank]
        torch.set_rng_state(torch.tensor(random_state["torch"], dtype=torch.uint8))
        if self.processes.on_cuda and random_state["cuda"]:
            torch.cuda.set_rng_state(torch.tensor(random_state["cuda"], dtype=torch.uint8))
        if self.processes.device.type == "mps" and random_state.get("mps"):
            torch.mps.set_rng_state(torch.tensor(random_state["mps"], dtype=torch.uint8))
        np.random.set_state(random_state["numpy"])
        random.setstate(random_state["python"])


@torch.no_grad()
def _order_head_by_first_row(model: Classifier, y: np.ndarray) -> None:
    """A class gets its random start by where it first occurs, so what it is called changes no prediction."""
    rank = np.unique(y, return_index=True)[1].argsort().argsort()
    for parameter in model.last_layer().parameters():
        parameter.copy_(parameter[rank])
