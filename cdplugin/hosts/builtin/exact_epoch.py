"""The one epoch of a run with --solver exact."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from cdplugin.algorithms.base import Batch, Outputs
from cdplugin.core.errors import UserError
from cdplugin.core.exact_head import L2_PATH, Fit, fit_path
from cdplugin.evaluation.summary import flat
from cdplugin.hosts.builtin.learner import Learner, Seen
from cdplugin.runs.history import ranked
from cdplugin.runs.scoring import Logits, Scorer

log = logging.getLogger(__name__)


class ExactEpoch:
    """Fits the head at each L2 strength, and leaves the model with the one that validation prefers.

    `validation_logits` runs the model as it is then. The choice never sees another split.
    """

    def __init__(self, learner: Learner, scorer: Scorer, validation_logits: Callable[[], Logits]) -> None:
        self._learner, self._scorer, self._validation_logits = learner, scorer, validation_logits
        self._config, train, device = learner.config, learner.train, learner.processes.device
        codes = [array[learner.subsample.kept] for array in (train.id, train.y, train.z, train.group)]
        self._batch = Batch(*(torch.from_numpy(array).to(device) for array in codes))
        self._features = learner.model.features(learner.inputs.batch(codes[0]).to(device)).detach()

    def run(self) -> tuple[Seen, dict[str, Any]]:
        """The training rows under the chosen head, and the `l2` entry of results.json."""
        given = self._config.weight_decay
        fits = fit_path(self._features, self._loss, self._learner.spec.n_classes, L2_PATH if given is None else [given])
        tried = [(fit, self._scores(fit)) for fit in fits]
        # Of equally good ones the first is kept, which is the strongest.
        best, _ = max(tried, key=lambda one: (ranked(one[1]["val_score"], self._config), one[1]["val_acc_avg"]))
        if len(tried) > 1 and len({(one["val_score"], one["val_acc_avg"]) for _, one in tried}) == 1:
            log.info("Every L2 strength scores the same on validation, so the strongest is kept.")
        if not best.is_converged:
            log.warning("The head has not converged at --weight_decay %g. A larger one converges.", best.strength)
        self._use(best)
        with torch.no_grad():
            logits = self._learner.model.last_layer()(self._features)
            loss = self._learner.algorithm.loss(logits, self._batch).expand(len(logits))
        seen = Seen(self._batch.id, logits, loss, self._batch.y, self._batch.z)
        return seen, {"chosen": best.strength, "path": [scores for _, scores in tried]}

    def _loss(self, logits: torch.Tensor) -> torch.Tensor:
        try:
            with _buffers_as(self._learner.algorithm, logits.dtype):
                return self._learner.step.loss(Outputs(logits), self._batch)
        except RuntimeError as error:
            if "double" not in str(error).lower():
                raise
            raise UserError(
                f"--solver exact gives {self._config.algorithm} logits in double precision, and its loss mixes them "
                "with another type. Add .to(logits) to the tensors that it uses, or use --solver sgd."
            ) from None

    def _scores(self, fit: Fit) -> dict[str, Any]:
        self._use(fit)
        row = flat(self._scorer.summary("val", self._validation_logits()))
        score = row[self._config.val_metric]
        log.debug("L2 strength %g: %d iterations, validation score %.4f", fit.strength, fit.n_iterations, score)
        return {
            "strength": fit.strength,
            "val_score": score,
            "val_acc_avg": row["acc_avg"],
            "converged": fit.is_converged,
        }

    def _use(self, fit: Fit) -> None:
        self._learner.model.last_layer().load_state_dict({"weight": fit.weight, "bias": fit.bias})


@contextmanager
def _buffers_as(algorithm: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Class weights, for one, must have the type of the logits."""
    with ExitStack() as stack:
        for module in algorithm.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                if buffer.is_floating_point():
                    stack.callback(setattr, module, name, buffer)
                    setattr(module, name, buffer.to(dtype))
        yield
