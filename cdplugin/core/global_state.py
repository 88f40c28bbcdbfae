"""What a run changes in its process and puts back, and what a sweep's worker keeps for the next run."""

import atexit
import csv
import gc
import logging
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch


def spare_the_collector() -> None:
    """For a process that exists to do one run, before its slow imports. This is not put back.

    Full collections walk the million objects of torch and transformers, again and again as they load and at exit.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)


def write_no_bytecode() -> None:
    """Keeps __pycache__ out of a user's checkout, in this process and in those that it starts. This is not put back."""
    sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"


@contextmanager
def restored_import_path() -> Iterator[None]:
    """Loading a user's module adds its folder to sys.path."""
    before = list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = before


@contextmanager
def recorded_logs() -> Iterator[list[logging.LogRecord]]:
    logger, listener = logging.getLogger("cdplugin"), BufferingHandler(sys.maxsize)
    logger.addHandler(listener)
    try:
        yield listener.buffer
    finally:
        logger.removeHandler(listener)


@contextmanager
def seeded(seed: int, device: "torch.device") -> Iterator[None]:
    """Seeds Python's, NumPy's and torch's streams for this block. Afterwards they go on where they were."""
    import numpy as np
    import torch

    gpus = [] if device.type == "cpu" else [device]
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"))
        random.seed(seed)
        np.random.seed(seed)
        seed_torch(seed, device)
        yield


def seed_torch(seed: int, device: "torch.device") -> None:
    """torch.manual_seed would also reseed the GPUs that the run does not use."""
    import torch

    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def settings_for_training(device: "torch.device") -> Iterator[None]:
    """Turns gradients on and makes cuDNN deterministic, as WILDS does, for this block alone."""
    import torch

    with ExitStack() as stack:
        stack.enter_context(restored_import_path())
        stack.callback(csv.field_size_limit, csv.field_size_limit())  # reading a table raises it
        stack.enter_context(torch.enable_grad())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            for name, value in (("deterministic", True), ("benchmark", False)):
                stack.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
                setattr(torch.backends.cudnn, name, value)
        yield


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
