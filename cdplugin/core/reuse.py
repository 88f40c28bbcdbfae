"""Lets a sweep's worker keep what one run loaded for the next. In any other process nothing is kept."""

import logging
import random
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from cdplugin.core.global_state import recorded_logs

Loaded = TypeVar("Loaded")
_kept: dict[str, tuple[object, Any, list[logging.LogRecord]]] | None = None  # by kind: a key, its value and its logs


def start_reusing() -> None:
    """For a sweep's worker. In any other process nothing is kept from one run for the next."""
    global _kept
    _kept = {}


def reused(kind: str, key: object, load: Callable[[], Loaded]) -> Loaded:
    """`load()`, or the latest of this kind if its key is the same. Either way the run logs and draws the same."""
    if _kept is None:
        return load()
    if kind in _kept and _kept[kind][0] == key:
        _, value, records = _kept[kind]
        for record in records:
            logging.getLogger("cdplugin").handle(record)
        return value
    _kept.pop(kind, None)  # first, so that two are never in memory together
    before = _shared_state()
    with recorded_logs() as records:
        value = load()
    if _shared_state() == before:  # or else it depends on the run's seed, or on a path that ends with the run
        _kept[kind] = key, value, records
    return value


def _shared_state() -> tuple[object, ...]:
    import numpy as np
    import torch

    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position, torch.get_rng_state().tolist(), [*sys.path]
