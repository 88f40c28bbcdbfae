"""What a run asks of its algorithm and its model: the hooks that it overrides, and the labels that it reads."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map_only

from cdplugin.algorithms.base import Algorithm, Batch, HeldOut, TrainingSummary
from cdplugin.core import registry
from cdplugin.core.errors import UserError, unknown
from cdplugin.data.kinds import FEATURES
from cdplugin.data.stored import CHECKPOINT
from cdplugin.datasets.interface import Dataset, input_kind
from cdplugin.editors.base import Example
from cdplugin.editors.names import editor_choices
from cdplugin.evaluation.predictions import Predictions
from cdplugin.models.spec import ModelSpec, TrainedSpec
from cdplugin.runs.config import Options, RunConfig
from cdplugin.runs.flags import CHECKOUT_ONLY, FLAGS
from cdplugin.runs.record import COSTS

HOOKS = (
    *("build", "rows_to_train_on", "prepare", "choose_batches", "augment", "views", "mix_batch"),
    *("loss", "objective", "around_step", "test_logits", "refit"),
)
TRAIN, VAL = "train_attribute", "val_attribute"
Record = TypeVar("Record", TrainingSummary, HeldOut, Predictions)


def overrides(algorithm_class: type[Algorithm], hook: str) -> bool:
    own, base = inspect.getattr_static(algorithm_class, hook), getattr(Algorithm, hook)
    parameters = list(inspect.signature(base).parameters)
    try:
        inspect.signature(getattr(algorithm_class, hook)).bind(*parameters[0 if inspect.isfunction(own) else 1 :])
    except TypeError:
        raise UserError(
            f"{algorithm_class.__name__}.{hook} has the name of a hook, which takes ({', '.join(parameters)}). "
            "Give it those parameters, or another name."
        ) from None
    return own is not base


def own_hook(algorithm: Algorithm, name: str) -> Callable[..., Any] | None:
    """None if the algorithm keeps the base class's. One of its attributes may have the same name."""
    own = inspect.getattr_static(type(algorithm), name)
    return own.__get__(algorithm) if overrides(type(algorithm), name) else None


def edits_inputs(algorithm: Algorithm) -> bool:
    return overrides(type(algorithm), "augment") or overrides(type(algorithm), "views")


class AttributeUse:
    """Hands an algorithm its arguments, and keeps in `requires` which splits' attribute it has read from them."""

    def __init__(self, train: TrainingSummary) -> None:
        self.requires: set[str] = set()
        are_groups_classes = len(np.unique(np.c_[train.y, train.group], axis=0)) == len(np.unique(train.y))
        self._telling = ("z",) if are_groups_classes else ("z", "group")

    def record(self, given: Record, split: str = TRAIN) -> Record:
        """A copy that tells when its fields of the attribute are read."""
        use, telling = self, self._telling if isinstance(given, TrainingSummary) else ("z", "group")
        plain: Any = type(given)

        class Watched(plain):
            def __getattribute__(self, name: str) -> Any:
                if name in telling:
                    use.requires.add(split)
                return super().__getattribute__(name)

            def examples(self, step: int = 1) -> Iterator[Example]:
                return map(use.example, super().examples(step))

            def __reduce__(self) -> Any:  # a spawned worker gets the plain one
                return partial(plain, **_fields_of(self)), ()

        return Watched(**_fields_of(given))

    def batch(self, given: Batch) -> Batch:
        if TRAIN in self.requires or isinstance(given.z, _WatchedTensor):
            return given
        watched = {name: getattr(given, name).as_subclass(_WatchedTensor) for name in self._telling}
        for tensor in watched.values():
            tensor.use = self
        return given._replace(**watched)

    def example(self, given: Example) -> Example:
        watched = _WatchedExample(*given)
        watched.use = self
        return watched


def use_of(algorithm: Algorithm) -> AttributeUse | None:
    """None for one of ours, which declares all that it reads."""
    return vars(algorithm).get("_attribute_use")


def requires_of(algorithm: Algorithm) -> set[str]:
    """What it declares, and what it has been seen to read."""
    use = use_of(algorithm)
    return {*algorithm.requires, *(use.requires if use else ())}


def _fields_of(record: Any) -> dict[str, object]:
    return {field.name: vars(record)[field.name] for field in fields(record)}


class _WatchedExample(Example):
    """Tells when its z is asked for."""

    use: AttributeUse

    @property
    def z(self) -> Any:
        self.use.requires.add(TRAIN)
        return self[3]

    def _replace(self, **changes: Any) -> Any:
        return Example(*self)._replace(**changes)


class _WatchedTensor(Tensor):
    """Tells when it is computed with, so a batch that is merely unpacked does not count."""

    use: AttributeUse

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        def plain(tensor: _WatchedTensor) -> Tensor:
            tensor.use.requires.add(TRAIN)
            return tensor.as_subclass(Tensor)

        args, kwargs = tree_map_only(cls, plain, (args, kwargs or {}))
        return function(*args, **kwargs)


log = logging.getLogger(__name__)


def build_algorithm(train: TrainingSummary, config: RunConfig) -> Algorithm:
    name, algorithm_class = config.algorithm, registry.algorithms.load(config.algorithm)
    algorithm = checked_algorithm(algorithm_class, name, train, config.algorithm_kwargs)
    for key in algorithm.defaults:
        if key not in FLAGS and key not in CHECKOUT_ONLY:
            log.warning("The defaults of %s name %r, which is no flag of run_expt.py and does nothing.", name, key)
    has_hooks = any(getattr(algorithm_class, hook) is not getattr(Algorithm, hook) for hook in HOOKS)
    if algorithm_class is not Algorithm and not has_hooks and not algorithm.defaults:
        log.warning("%s overrides none of the hooks (%s), so it trains as ERM.", name, ", ".join(HOOKS))
    for member in vars(algorithm_class).keys() - vars(Algorithm).keys():
        if not member.startswith("_") and (meant := get_close_matches(member, HOOKS, 1, 0.9)):
            log.warning("%s of %s is no hook, so no host calls it. Did you mean %s?", member, name, meant[0])
    if config.freeze_featurizer and "features" in algorithm.requires and own_hook(algorithm, "objective"):
        log.warning("--freeze_featurizer fixes the features, so a penalty of %s on them alone changes nothing.", name)
    return algorithm


def checked_algorithm(
    algorithm_class: type[Algorithm], name: str, train: TrainingSummary, options: Options
) -> Algorithm:
    _check(algorithm_class, name, train)
    use = None if registry.algorithms.is_ours(name) else AttributeUse(train)
    algorithm = algorithm_class(use.record(train) if use else train, **options)
    vars(algorithm)["_attribute_use"] = use
    if "_modules" not in vars(algorithm):
        raise UserError(f"The __init__ of {name} must begin with super().__init__(train).")
    _check(algorithm, name, train)  # its options may have changed what it requires
    return algorithm


def _check(algorithm: Algorithm | type[Algorithm], name: str, train: TrainingSummary) -> None:
    if isinstance(algorithm.requires, str):
        raise UserError(f"The requires of {name} must be a set, such as {{{algorithm.requires!r}}}.")
    for requirement in algorithm.requires:
        if requirement not in COSTS:
            raise unknown(f"requirement of {name},", str(requirement), COSTS)
    if "editor" in algorithm.requires and train.editor is None:
        raise UserError(
            f"{name} needs an editor, and this dataset has none. Supply one with --dataset_kwargs editor=NAME, as one "
            f"of {', '.join(editor_choices())}. Images get one from masks=FOLDER, and a table from pair=COLUMN."
        )


def model_spec(dataset: Dataset, config: RunConfig) -> ModelSpec:
    kind = input_kind(dataset)
    if config.transform is not None and not config.transform.startswith(kind.transform_prefixes):
        raise UserError(f"--transform {config.transform} does not fit this dataset, which holds {kind.name}.")
    goes_on = config.resume and not config.overwrite and Path(config.log_dir, CHECKPOINT).is_file()
    has_own_weights = (goes_on or config.eval_only) and not config.freeze_featurizer
    return (TrainedSpec if has_own_weights else ModelSpec)(
        config.model,
        dataset.n_classes,
        kind.name,
        config.max_token_length,
        config.transform,
        config.target_resolution,
        dataset.original_resolution and tuple(dataset.original_resolution),
        config.resize_scale,
        config.additional_train_transform == "weak",
        dataset.rows.classes if hasattr(dataset, "rows") else None,  # a checkout's regression dataset has none
        n_features=len(dataset.get_input(0)) if kind is FEATURES else None,
        is_frozen=config.freeze_featurizer,
    )
