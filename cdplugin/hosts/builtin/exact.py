"""The one epoch of a run with --solver exact."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from cdplugin.algorithms.base import Batch, Outputs
from cdplugin.core.errors import UserError
from cdplugin.core.exact_head import L2_PATH, Fit, fit_path
from cdplugin.core.selection import Selection
from cdplugin.evaluation.summary import Summary, flat
from cdplugin.hosts.builtin.learner import Learner, Seen
from cdplugin.runs.record import L2Trial

log = logging.getLogger(__name__)


def fit_exactly(learner: Learner, validate: Callable[[], Summary]) -> Seen:
    """Fits the head at each L2 strength, and leaves the model with the one that validation prefers.

    `validate` scores the model as it is then. The choice never sees another split.
    """
    run, config, head = learner.run, learner.config, learner.model.last_layer()
    codes = [array[run.subsample.kept] for array in (run.train.id, run.train.y, run.train.z, run.train.group)]
    batch = Batch(*(torch.from_numpy(array).to(run.processes.device) for array in codes))
    features = learner.model.features(learner.inputs.batch(codes[0]).to(run.processes.device)).detach()

    def loss(logits: Tensor) -> Tensor:
        run.algorithm.to(logits.dtype)  # class weights, for one, must have the type of the logits
        try:
            return learner.step.loss(Outputs(logits), batch)
        except RuntimeError as error:
            if "double" not in str(error).lower():
                raise
            raise UserError(
                f"--solver exact gives {config.algorithm} logits in double precision, and its loss mixes them "
                "with another type. Add .to(logits) to the tensors that it uses, or use --solver sgd."
            ) from None

    tried: list[tuple[Fit, float, float]] = []
    strengths = L2_PATH if config.weight_decay is None else [config.weight_decay]
    for fit in fit_path(features, loss, head.out_features, strengths):
        head.load_state_dict({"weight": fit.weight, "bias": fit.bias})
        row = flat(validate())
        tried.append((fit, row[config.val_metric], row["acc_avg"]))
    best, _, _ = Selection(config.val_metric_decreasing).best(tried, lambda one: one[1:])
    if len(tried) > 1 and len({one[1:] for one in tried}) == 1:
        log.info("Every L2 strength scores the same on validation, so the strongest is kept.")
    if not best.is_converged:
        log.warning("The head has not converged at --weight_decay %g. A larger one converges.", best.strength)
    head.load_state_dict({"weight": best.weight, "bias": best.bias})
    path = [
        L2Trial(strength=fit.strength, val_score=score, val_acc_avg=accuracy, converged=fit.is_converged)
        for fit, score, accuracy in tried
    ]
    run.history.l2 = {"chosen": best.strength, "path": path}
    logits = head(features)
    return Seen(batch.id, logits.detach(), loss(logits).detach().expand(len(logits)), batch.y, batch.z)
