"""One of our algorithms inside a harness's ERM, which keeps the network, the optimiser and the loop."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor, nn

from cdplugin.algorithms.base import Algorithm, Batch, TrainingSummary
from cdplugin.core import registry
from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.core.options import with_defaults
from cdplugin.core.rows import Column, Rows
from cdplugin.data.stored import FORMAT, HARNESS_RECORD
from cdplugin.hosts.harness.base import Harness, add_to_registry, options_in
from cdplugin.models.base import Classifier
from cdplugin.runs.run_log import recorded_warnings
from cdplugin.training.hooks import own_function, requires_of
from cdplugin.training.requirements import checked_algorithm
from cdplugin.training.step import Step


def training_split(y: Column, z: Column, chance: np.ndarray, get_input: Callable[[int], Any]) -> TrainingSummary:
    """`chance` is in proportion to how often the sampler draws each row. A row's id is its position."""
    rows = Rows.build(y, [z])
    group = _group_of(y.codes, z.codes, len(z.values))
    return TrainingSummary(rows, rows.id, group, len(y.values) * len(z.values), chance / chance.mean(), get_input)


class Guest(nn.Module):
    """A submodule of `theirs`, so that it moves and is saved with it. Without state, it adds no checkpoint key."""

    def __init__(self, algorithm_class: type[Algorithm], name: str, train: TrainingSummary, theirs: Any) -> None:
        super().__init__()
        given = options_in(theirs.hparams, algorithm_class, name)
        options = with_defaults(algorithm_class, given)
        with recorded_warnings() as warnings:  # for reports, since nobody reads each out.txt of a sweep
            self.algorithm = checked_algorithm(algorithm_class, name, train, options)
        if "train_attribute" in self.algorithm.requires and len(np.unique(train.z)) < 2:
            raise UserError(f"{name} needs at least two values of the {train.rows.z.name} in the training data.")
        model = Classifier(theirs.network, None)
        self._n_values = len(train.rows.z.values)
        self._step = Step(self.algorithm, model, lambda: model.last_layer().in_features)
        self._predict = theirs.predict
        # A new group would be unknown to a schedule that exists already.
        theirs.optimizer.param_groups[-1]["params"] += self._step.own_parameters
        self._record = theirs.hparams[HARNESS_RECORD] = {
            "format": FORMAT,
            "options": options,
            "defaulted": [option for option in options if option not in given],
            "requires": sorted(requires_of(self.algorithm)),
            "warnings": warnings,
        }

    def loss(self, x: Tensor, id: Tensor, y: Tensor, z: Tensor) -> Tensor:
        out = self._step.outputs(partial(self._predict, x), n_views=1)
        loss = self._step.loss(out, Batch(id.to(y.device), y, z, _group_of(y, z, self._n_values)))
        self._record["requires"] = sorted(requires_of(self.algorithm))  # it may read z without declaring it
        return loss


def _group_of(y: Any, z: Any, n_values: int) -> Any:
    """For arrays or tensors."""
    return y * n_values + z


_UNSERVED_REQUIREMENTS = {
    "editor": "it needs an editor of the inputs, and the datasets there have none",
    "val_attribute": "it fits on validation rows, which an algorithm there is never given",
}
_UNSERVED_HOOKS = {
    "refit": "it refits the last layer on held-out rows, which an algorithm there is never given",
    "prepare": "it trains an earlier stage, and the script there trains one model",
    "rows_to_train_on": "it chooses its training rows, and the loaders there are made before the algorithm",
    "views": "it needs several versions of each input, and the loaders there give one tensor",
    "augment": "it edits raw inputs, and the loaders there give finished tensors",
}
log = logging.getLogger(__name__)


def name_in_harness(given: str) -> str:
    """folder/file.py:Class becomes file.Class, since the name goes into the names of folders."""
    module, colon, class_name = given.rpartition(":")
    return f"{PurePath(module).name.removesuffix('.py')}.{class_name}" if colon else given


def register(harness: Harness, asked: Sequence[str]) -> dict[str, type[Algorithm]]:
    """Registers our own algorithms and any others of `asked`. Returns all that it has registered, by name."""
    theirs = harness.module("algorithms")
    served = {}
    for given in dict.fromkeys([*asked, *registry.algorithms.own]):
        name = name_in_harness(given)
        if hasattr(theirs, name):
            if given in asked and given in registry.algorithms and given != "ERM":
                log.info("Both have an algorithm named %s, and %s's own runs.", name, harness.name)
            continue
        if given not in registry.algorithms:
            ours = [name for name in registry.algorithms.own if not _objection(registry.algorithms.load(name))]
            hint = "A class of your own is given as module:Class or file.py:Class."
            raise unknown("algorithm", given, [*ours, *theirs.ALGORITHMS], hint)
        algorithm_class = registry.algorithms.load(given)
        reason = _objection(algorithm_class) or harness.objection(name, algorithm_class)
        if reason is None:
            served[name] = algorithm_class
        if given in asked:
            if reason is not None:
                raise UserError(f"{harness.name} cannot train {given}: {reason}. It runs with run_expt.py.")
            if idle := [flag for flag in algorithm_class.defaults if flag != "uniform_over_groups"]:
                log.warning("The defaults of %s name %s, which %s does not read.", given, listing(idle), harness.name)
    for name, algorithm_class in served.items():
        setattr(theirs, name, type(name, (harness.adapt(algorithm_class),), {}))
        theirs.ALGORITHMS.append(name)
    add_to_registry(harness, served)
    return served


def _objection(algorithm_class: type[Algorithm]) -> str | None:
    for requirement, reason in _UNSERVED_REQUIREMENTS.items():
        if requirement in algorithm_class.requires:
            return reason
    for hook, reason in _UNSERVED_HOOKS.items():
        if own_function(algorithm_class, hook):
            return reason
    return None
