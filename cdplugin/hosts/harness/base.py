"""What the shared code must know of a harness, and an algorithm's options as its hyperparameters."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Sized
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
from torch.utils.data import Dataset

from cdplugin.algorithms.base import Algorithm
from cdplugin.core.errors import UserError, unknown
from cdplugin.core.options import Range, checked_options, declared_ranges, is_whole, options_of


class Loader(NamedTuple):
    """What the script asked of one of its training loaders."""

    dataset: Any
    weights: Any  # of its sampler, or None for equal ones

    def chances(self) -> np.ndarray:
        """Of each row to be the next that this loader draws."""
        weights = np.ones(len(self.dataset)) if self.weights is None else np.array(self.weights.tolist())
        return weights / weights.sum()


class Harness(ABC):
    """A checkout, one of whose scripts is about to run with `arguments`. Its folder must be on sys.path."""

    name: ClassVar[str]
    repository: ClassVar[str]
    modules: ClassVar[dict[str, str]]  # its scripts, and algorithms, datasets, hparams, launchers, loaders and misc
    balancing_hparam: ClassVar[str]  # makes its sampler draw the groups equally often
    folder_flag: ClassVar[str]  # keeps one set of runs apart from another
    default_launcher: ClassVar[str | None] = None

    def __init__(self, arguments: Sequence[str]) -> None:
        self.arguments = arguments
        self.loaders: list[Loader] = []

    def module(self, role: str) -> Any:
        return import_module(self.modules[role])

    @abstractmethod
    def repair(self) -> None:
        """Mends in memory what current libraries break."""

    @abstractmethod
    def adapt(self, algorithm_class: type[Algorithm]) -> type:
        """A subclass of the harness's ERM that trains with the algorithm's loss."""

    @abstractmethod
    def output_folder(self) -> str:
        """The folder under which the script writes."""

    @abstractmethod
    def pooled_folders(self, script: str) -> list[Path]:
        """Those whose runs the harness will take together with the ones that the script makes."""

    def objection(self, name: str, algorithm_class: type[Algorithm]) -> str | None:
        """Why this harness in particular cannot train the algorithm."""
        return None

    def further_train_flags(self) -> list[str]:
        """For each command of a sweep."""
        return []

    def loader_dataset(self, dataset: "Dataset[Any]") -> "Dataset[Any]":
        """What the next training loader reads in place of `dataset`."""
        return dataset

    def watch_training_data(self, is_for_ours: bool) -> None:
        """Fills `loaders` as the script makes them. It tells an algorithm nothing of its training rows."""
        module = self.module("loaders")
        make_loader = module.InfiniteDataLoader

        def watched(dataset: "Dataset[Any]", weights: Any, batch_size: int, **options: Any) -> Any:
            n_rows = len(cast(Sized, dataset))
            if weights is None and n_rows < batch_size:
                raise UserError(
                    f"{self.name} would wait for ever for a batch of {batch_size} from {n_rows} training rows. "
                    f"""Ask for a smaller one, as in --hparams '{{"batch_size": {n_rows}}}'."""
                )
            loader = make_loader(
                self.loader_dataset(dataset) if is_for_ours else dataset, weights, batch_size, **options
            )
            self.loaders.append(Loader(dataset, weights))
            return loader

        module.InfiniteDataLoader = watched


log = logging.getLogger(__name__)


def options_in(hparams: Mapping[str, Any], algorithm_class: type[Algorithm], name: str) -> dict[str, Any]:
    """Those of `hparams` that are the algorithm's options, and not at their defaults."""
    own = {option: hparams[option] for option in options_of(algorithm_class) if option in hparams}
    return checked_options(algorithm_class, own, name)


def ranges_of(algorithm_class: type[Algorithm], name: str) -> dict[str, Range]:
    return declared_ranges(algorithm_class.search_space, name, {"algorithm": name, "solver": "sgd"})


def add_to_registry(harness: Harness, algorithms: Mapping[str, type[Algorithm]]) -> None:
    """The harness keeps its own ranges for the rate, the batch size and so on, as it does for its baselines."""
    registry, seed_hash = harness.module("hparams"), harness.module("misc").seed_hash
    theirs = registry._hparams

    def with_ours(algorithm: str, dataset: str, random_seed: int) -> dict[str, tuple[Any, Any]]:
        hparams = theirs(algorithm, dataset, random_seed)
        if algorithm not in algorithms:
            return hparams
        algorithm_class = algorithms[algorithm]
        ranges = ranges_of(algorithm_class, algorithm)
        for name, option in options_of(algorithm_class).items():
            if name in hparams:
                raise UserError(f"{harness.name} has a hyperparameter {name} of its own. Rename {algorithm}'s option.")
            if isinstance(option.default, str | int | float | None):  # they are stored as JSON
                share = np.random.RandomState(seed_hash(random_seed, name)).uniform()
                drawn = ranges[name].at(share, is_whole(option.annotation)) if name in ranges else option.default
                hparams[name] = (option.default, drawn)
        if algorithm_class.defaults.get("uniform_over_groups"):
            hparams[harness.balancing_hparam] = (True, True)
        return hparams

    registry._hparams = with_ours


def given_hparams(text: str | None) -> dict[str, Any]:
    try:
        given = json.loads(text or "{}")
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise UserError(f"""--hparams must be a JSON object, such as '{{"tau": 1.5}}', not {text!r}.""")
    return given


def check_given(harness: Harness, given: Mapping[str, Any], chosen: Mapping[str, type[Algorithm]]) -> None:
    """The harness would take a mistyped key of --hparams in silence. A sweep gives the same keys to every algorithm."""
    defaults, datasets = harness.module("hparams").default_hparams, harness.module("datasets").DATASETS
    known: dict[str, Any] = {}
    for name, algorithm_class in chosen.items():
        options_in(given, algorithm_class, name)
        known |= options_of(algorithm_class) | defaults(name, datasets[0])
    if given.keys() <= known.keys():
        return
    for algorithm in harness.module("algorithms").ALGORITHMS:
        known |= defaults(algorithm, datasets[0])
    for dataset in datasets:
        known |= defaults("ERM", dataset)
    for key in given:
        if key not in known and chosen:
            raise unknown("key of --hparams,", key, known)
        if key not in known:  # a fork's own algorithm may read keys that it never registered
            log.warning("No algorithm of %s has a hyperparameter %r, so it may do nothing.", harness.name, key)
