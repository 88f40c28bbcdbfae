"""Which hooks an algorithm overrides, and whether it reads the attribute without declaring it."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map_only

from cdplugin.algorithms.base import Algorithm, Batch, HeldOut, TrainingSummary
from cdplugin.core.errors import UserError
from cdplugin.editors.base import Example
from cdplugin.evaluation.predictions import Predictions

HOOKS = ("build", "rows_to_train_on", "prepare", "augment", "views", "loss", "objective", "refit")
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
        if TRAIN in self.requires:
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
