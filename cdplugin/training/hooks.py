"""Which of its hooks an algorithm overrides. A run pays only for those."""

import inspect
import logging
from collections.abc import Callable
from types import MethodType
from typing import Any

from cdplugin.algorithms.base import Algorithm

HOOKS = ("build", "rows_to_train_on", "prepare", "augment", "views", "loss", "objective", "refit")
log = logging.getLogger(__name__)


def own_hook(algorithm: Algorithm, name: str) -> Callable[..., Any] | None:
    function = own_function(type(algorithm), name)
    return None if function is None else MethodType(function, algorithm)


def own_function(algorithm_class: type[Algorithm], name: str) -> Callable[..., Any] | None:
    """The class's version of a hook, or None if it keeps the base class's.

    An algorithm that is older than a hook may use that name for an option or a helper, and must keep working.
    """
    own, base = inspect.getattr_static(algorithm_class, name), getattr(Algorithm, name)
    if own is base or not inspect.isfunction(own):
        return None
    parameters = list(inspect.signature(base).parameters)
    try:
        inspect.signature(own).bind(*parameters)
    except TypeError:
        wanted = ", ".join(parameters)
        log.warning("%s.%s does not take (%s), so it is not used as that hook.", algorithm_class.__name__, name, wanted)
        return None
    return own


def edits_inputs(algorithm: Algorithm) -> bool:
    return type(algorithm).augment is not Algorithm.augment or own_hook(algorithm, "views") is not None
