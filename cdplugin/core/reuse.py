"""Lets a sweep's worker keep what one run loaded for the next. In any other process nothing is kept."""

import logging
import random
import sys
from collections.abc import Callable
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

Loaded = TypeVar("Loaded")


class _Kept(NamedTuple):
    """A loaded thing, with what was logged while it loaded."""

    key: object
    value: Any
    records: list[logging.LogRecord]


_kept: dict[str, _Kept] | None = None


def start_reusing() -> None:
    global _kept
    _kept = {}


def reused(kind: str, key: object, load: Callable[[], Loaded]) -> Loaded:
    """`load()`, or the latest of this kind if its key is the same. Either way the run logs and draws the same."""
    if _kept is None:
        return load()
    logger = logging.getLogger("cdplugin")
    if kind in _kept and _kept[kind].key == key:
        for record in _kept[kind].records:
            logger.handle(record)
        return _kept[kind].value
    _kept.pop(kind, None)  # first, so that two are never in memory together
    listener, before = BufferingHandler(sys.maxsize), _shared_state()
    logger.addHandler(listener)
    try:
        value = load()
    finally:
        logger.removeHandler(listener)
    if _shared_state() == before:  # or else it depends on the run's seed, or on a path that ends with the run
        _kept[kind] = _Kept(key, value, listener.buffer)
    return value


def _shared_state() -> tuple[object, ...]:
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position, torch.get_rng_state().tolist(), [*sys.path]
