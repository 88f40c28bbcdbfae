"""One of our algorithms inside WILDS's ERM, which keeps the model, the optimiser and the loop."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cdplugin.algorithms.base import Algorithm, Batch, TrainingSummary
from cdplugin.core.errors import UserError
from cdplugin.hosts.wilds.scores import Predictor
from cdplugin.hosts.wilds.tagging import CONTEXT, ROW, TaggedSubset
from cdplugin.models.base import Classifier
from cdplugin.runs.config import RunConfig
from cdplugin.training.hooks import own_hook
from cdplugin.training.refitting import Head, head_of, put_head, refitted_head
from cdplugin.training.stages import Stages
from cdplugin.training.step import Step, Visitor

_TRAINED_HEAD = "trained head"  # its key among the algorithm's own state


class OurAlgorithm:
    """Replaces the training step of `theirs`. It is no submodule of it, so that checkpoints load as ERM's."""

    def __init__(
        self,
        algorithm: Algorithm,
        train: TrainingSummary,
        refit_rows: np.ndarray | None,
        theirs: Any,
        predictor: Predictor,
        tagged: TaggedSubset,
        config: RunConfig,
        device: torch.device,
    ) -> None:
        self.algorithm, self.train, self._refit_rows = algorithm, train, refit_rows
        self._theirs, self._predictor, self._tagged, self._config = theirs, predictor, tagged, config
        self._model = theirs.model if isinstance(theirs.model, Classifier) else Classifier(theirs.model, None)
        self._step = Step(algorithm, self._model, self._count_features)
        self._device, self._n_views = device, 1
        self._trained_head: Head = {}
        theirs.process_batch = partial(self._process_batch, theirs.process_batch)
        theirs.objective = partial(self._objective, theirs.objective)
        if self._step.own_parameters:
            self._optimise_too(self._step.own_parameters)
        if own_hook(algorithm, "prepare") is None:
            self._ready()

    def prepare(self, stages: Stages) -> None:
        if stages.prepare(self.algorithm, self._device):
            self._ready()

    def before_training_an_epoch(self) -> None:
        if self._trained_head:
            put_head(self._model, self._trained_head)

    def after_training_an_epoch(self) -> None:
        """A refitted head stays in the model while WILDS scores and saves it."""
        if self._refit_rows is None:
            return
        features = self._predictor.features(self._refit_rows, self._model)
        self._trained_head = head_of(self._model)
        dataset = self._tagged.dataset
        put_head(self._model, refitted_head(self.algorithm, self._model, dataset, self._refit_rows, features))

    def state_dict(self) -> dict[str, Any]:
        state = dict(self.algorithm.state_dict())
        if self._trained_head:
            state[_TRAINED_HEAD] = self._trained_head
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trained_head = state.get(_TRAINED_HEAD, {})
        self.algorithm.load_state_dict({key: value for key, value in state.items() if key != _TRAINED_HEAD})

    def _ready(self) -> None:
        visitor = Visitor(self.algorithm, self.train, self._config.seed)
        if visitor.edits_inputs and not self._config.eval_only:
            self._tagged.visitor, self._n_views = visitor, visitor.n_views
        self.algorithm.to(self._device)

    def _count_features(self) -> int:
        if isinstance(self._theirs.model, nn.DataParallel):
            raise UserError(f"{self._config.algorithm} needs features, so under --wilds_dir it takes one --device.")
        return self._predictor.features(self.train.id[:1], self._model).shape[1]

    def _process_batch(self, original: Any, batch: Any, *unlabelled: Any) -> dict[str, Any]:
        if not self._theirs.training:
            return original(batch, *unlabelled)
        x, y, metadata = batch
        if self._n_views > 1:
            x = x.flatten(0, 1)
        if self._step.has_features:
            unlabelled = ()  # our loss never reads them, and their features would be taken for the batch's
        results = {}

        def forward() -> Tensor:
            results.update(original((x, y, metadata), *unlabelled))
            return results["y_pred"]

        self._outputs = self._step.outputs(forward, self._n_views)
        return results | {"y_pred": self._outputs.logits}

    def _objective(self, original: Any, results: dict[str, Any]) -> Tensor:
        if not self._theirs.training:
            return original(results)
        tags = results["metadata"].to(results["y_pred"].device).long()
        return self._step.loss(self._outputs, Batch(tags[:, ROW], results["y_true"], tags[:, CONTEXT], results["g"]))

    def _optimise_too(self, own: list[nn.Parameter]) -> None:
        """WILDS clips and zeroes the gradients of its model alone."""
        optimizer, most = self._theirs.optimizer, self._config.max_grad_norm
        optimizer.param_groups[0]["params"].extend(own)  # a group of their own would have no place in the schedule
        if most:
            everything = [*self._model.parameters(), *own]
            self._theirs.max_grad_norm = None

            def clip(*_: Any) -> None:
                nn.utils.clip_grad_norm_(everything, most)

            optimizer.register_step_pre_hook(clip)
        optimizer.register_step_post_hook(lambda *_: self.algorithm.zero_grad())
