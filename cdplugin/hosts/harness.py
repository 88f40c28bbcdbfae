"""Runs a script of DomainBed or of SubpopBench, which grew out of it, unmodified and with our algorithms registered."""

import json
import logging
import runpy
import shlex
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from cdplugin.algorithms.base import TrainingSummary
from cdplugin.core import registry
from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.core.global_state import write_no_bytecode
from cdplugin.core.options import options_of
from cdplugin.core.rows import Column, Rows
from cdplugin.hosts.guest import Guest, GuestLoss, name_in_harness
from cdplugin.runs.flags import Parser
from cdplugin.runs.run_log import RunLog

log = logging.getLogger(__name__)


class Harness(ABC):
    """A checkout, one of whose scripts is to run with `arguments`. That patches its modules for the whole process."""

    name: ClassVar[str]
    repository: ClassVar[str]
    modules: ClassVar[dict[str, str]]  # its scripts, and algorithms, datasets, hparams, launchers, loaders and misc
    balancing_hparam: ClassVar[str]  # makes its sampler draw the groups equally often
    folder_flag: ClassVar[str]  # keeps one set of runs apart from another
    default_folder: ClassVar[str]  # of --output_dir
    default_launcher: ClassVar[str | None] = None
    input_position: ClassVar[int]  # in a row of its datasets
    TrainingStep: ClassVar[type]  # overrides the step of its ERM, to train on the loss `self.guest`

    def __init__(self, checkout: Path, script: str, arguments: Sequence[str]) -> None:
        self.checkout, self.script, self.arguments = checkout.resolve(), script, arguments
        self.output_folder = self.flag("output_dir", self.default_folder)
        self.datasets: list[Any] = []  # of the training loaders that the script has made
        self._chances: list[np.ndarray] = []  # of each of their rows to be the next that its loader draws
        self._guests: dict[str, Guest] = {}

    @abstractmethod
    def repair(self) -> None:
        """Mends in memory what current libraries break."""

    @abstractmethod
    def pooled_folders(self) -> list[Path]:
        """Those whose runs the harness will take together with the ones that the script makes."""

    @abstractmethod
    def training_columns(self, *arguments: Any) -> tuple[Column, Column]:
        """The label and the attribute of the training rows, given the arguments of its algorithms' constructor."""

    def objection(self, guest: Guest) -> str | None:
        return guest.objection()

    def further_train_flags(self) -> list[str]:
        """For each command of a sweep."""
        return []

    def loader_dataset(self, dataset: Any) -> Any:
        """What the next training loader reads for an algorithm of ours."""
        return dataset

    def module(self, role: str) -> Any:
        return import_module(self.modules[role])

    def flag(self, name: str, default: Any = None, nargs: str | None = None) -> Any:
        parser = Parser(add_help=False, allow_abbrev=True)  # as the script's own does
        parser.add_argument(f"--{name}", default=default, nargs=nargs)
        return getattr(parser.parse_known_args(self.arguments)[0], name)

    def run(self) -> None:
        file = Path(*self.modules[self.script].split(".")).with_suffix(".py")
        if not (self.checkout / file).is_file():
            raise UserError(f"{self.checkout} has no {file}. Give the top folder of a clone of {self.repository}.")
        sys.path.insert(0, str(self.checkout))
        write_no_bytecode()
        logging.getLogger("cdplugin").handlers.clear()  # we print to stdout, which the script copies to out.txt
        with RunLog().listening():
            self.repair()
            self.module("misc").Tee.isatty = lambda _: False  # it replaces stdout, and transformers asks that of it
            asked = [self.flag("algorithm", "ERM")] if self.script == "train" else self.flag("algorithms", [], "+")
            self._register(asked)
            chosen = [guest for guest in self._guests.values() if guest.given in asked]
            hparams, trains = self._given_hparams(chosen), self.script == "train" or "launch" in self.arguments
            new_hparams = {}
            for guest in (chosen if asked else self._guests.values()) if trains else ():
                if kept := guest.options_to_keep(self.pooled_folders(), hparams, self.folder_flag):
                    new_hparams[guest.name] = json.dumps(hparams | kept)
            sys.argv = [str(self.checkout / file), *(_renamed(argument, asked) for argument in self.arguments)]
            if self.script == "train":
                self._guard_training(is_ours=bool(chosen))
                sys.argv += [f"--hparams={text}" for text in new_hparams.values()]  # the last one counts
            if self.script == "sweep":
                self._launch_through_us(new_hparams)
            runpy.run_module(self.modules[self.script], run_name="__main__")
            if trains:
                log.info("To compare the runs: %s", shlex.join(["cdplugin", "report", self.output_folder]))

    def _register(self, asked: Sequence[str]) -> None:
        """Those of our own algorithms that the harness can train, and any others of `asked`."""
        theirs = self.module("algorithms")
        for given in dict.fromkeys([*registry.algorithms.own, *asked]):
            if hasattr(theirs, name_in_harness(given)):
                if given in asked and given in registry.algorithms and given != "ERM":
                    log.info("Both have an algorithm named %s, and %s's own runs.", given, self.name)
                continue
            if given not in registry.algorithms:
                raise unknown("algorithm", given, theirs.ALGORITHMS, registry.OWN_CODE_HINT["algorithm"])
            if reason := self.objection(guest := Guest(given)):
                if given in asked:
                    raise UserError(f"{self.name} cannot train {given}: {reason}. It runs with run_expt.py.")
                continue
            if given in asked and (idle := [flag for flag in guest.type.defaults if flag != "uniform_over_groups"]):
                log.warning("The defaults of %s name %s, which %s does not read.", given, listing(idle), self.name)
            self._guests[guest.name] = guest
            setattr(theirs, guest.name, self._adapted(guest, theirs.ERM))
            theirs.ALGORITHMS.append(guest.name)
        self.module("hparams")._hparams = partial(self._hparams, self.module("hparams")._hparams)

    def _adapted(self, guest: Guest, erm: Any) -> type:
        """The harness's ERM, which keeps the network, the optimiser and the loop."""

        def build(theirs: Any, *arguments: Any, **options: Any) -> None:
            erm.__init__(theirs, *arguments, **options)
            theirs.guest = GuestLoss(guest, self._training_summary(*self.training_columns(*arguments)), theirs)

        return type(guest.name, (self.TrainingStep, erm), {"__init__": build})

    def _training_summary(self, y: Column, z: Column) -> TrainingSummary:
        """A row's id is its position among the rows of all loaders."""
        rows, chance = Rows.build(y, [z]), np.concatenate(self._chances)[: len(y.codes)]
        group, n_groups = y.codes * len(z.values) + z.codes, len(y.values) * len(z.values)
        data: ConcatDataset[Any] = ConcatDataset(self.datasets)
        weight = chance / chance.mean()
        return TrainingSummary(rows, rows.id, group, n_groups, weight, lambda id: data[id][self.input_position])

    def _hparams(self, original: Callable[..., Any], algorithm: str, dataset: str, seed: int) -> dict[str, Any]:
        """The harness keeps its own ranges for the rate, the batch size and so on, as it does for its baselines."""
        hparams = original(algorithm, dataset, seed)
        if guest := self._guests.get(algorithm):
            if taken := [name for name in options_of(guest.type) if name in hparams]:
                raise UserError(f"{self.name} has a hyperparameter {taken[0]} of its own. Rename {algorithm}'s option.")
            hparams.update(guest.hparams(partial(self.module("misc").seed_hash, seed)))
            if guest.type.defaults.get("uniform_over_groups"):
                hparams[self.balancing_hparam] = (True, True)
        return hparams

    def _given_hparams(self, chosen: Sequence[Guest]) -> dict[str, object]:
        """The harness would take a mistyped key in silence. A sweep gives the same keys to every algorithm."""
        try:
            given = json.loads(text := self.flag("hparams") or "{}")
        except ValueError:
            given = None
        if not isinstance(given, dict):
            raise UserError(f"""--hparams must be a JSON object, such as '{{"tau": 1.5}}', not {text!r}.""")
        defaults, datasets = self.module("hparams").default_hparams, self.module("datasets").DATASETS
        known: dict[str, object] = {}
        for guest in chosen:
            guest.options_in(given)
            known |= options_of(guest.type)
        if given.keys() <= known.keys():
            return given
        for algorithm in self.module("algorithms").ALGORITHMS:
            known |= defaults(algorithm, datasets[0])
        for dataset in datasets:
            known |= defaults("ERM", dataset)
        for key in (key for key in given if key not in known):
            if chosen:
                raise unknown("key of --hparams,", key, known)
            # A fork's own algorithm may read keys that it never registered.
            log.warning("No algorithm of %s has a hyperparameter %r, so it may do nothing.", self.name, key)
        return given

    def _guard_training(self, is_ours: bool) -> None:
        """Also notes the training loaders as the script makes them, since it tells an algorithm nothing of its rows."""
        datasets, loaders, tee = self.module("datasets"), self.module("loaders"), self.module("misc").Tee
        if (name := self.flag("dataset")) and not hasattr(datasets, name):
            raise unknown("dataset", name, datasets.DATASETS)
        make_loader, open_copy = loaders.InfiniteDataLoader, tee.__init__

        def noted_loader(dataset: Any, weights: Any, batch_size: int, **options: Any) -> Any:
            if weights is None and len(dataset) < batch_size:
                raise UserError(
                    f"{self.name} would wait for ever for a batch of {batch_size} from {len(dataset)} training rows. "
                    f"""Ask for a smaller one, as in --hparams '{{"batch_size": {len(dataset)}}}'."""
                )
            loader = make_loader(self.loader_dataset(dataset) if is_ours else dataset, weights, batch_size, **options)
            chances = np.ones(len(dataset)) if weights is None else np.array(weights.tolist())
            self.datasets.append(dataset)
            self._chances.append(chances / chances.sum())
            return loader

        def checked_copy(copy: Any, fname: str, *arguments: Any, **options: Any) -> None:
            """The script's first write to a run's folder is the copy of what it prints."""
            if (folder := Path(fname).parent).joinpath("done").exists():
                raise UserError(
                    f"{folder} holds a finished run, which {self.name} would replace. "
                    f"Choose another --{self.folder_flag}, or delete that folder."
                )
            open_copy(copy, fname, *arguments, **options)

        loaders.InfiniteDataLoader, tee.__init__ = noted_loader, checked_copy

    def _launch_through_us(self, new_hparams: Mapping[str, str]) -> None:
        """A sweep starts `python -m ….train`, which would know nothing of our algorithms and repairs.

        `new_hparams` go to an algorithm's runs alone: given to the sweep, they would change the names of its folders.
        """
        wants_gpus = self.flag("command_launcher", self.default_launcher) == "multi_gpu"
        if "launch" in self.arguments and wants_gpus and not torch.cuda.device_count():
            raise UserError("The multi_gpu launcher would wait for ever without a GPU. Add --command_launcher local.")
        ours = [sys.executable, "-m", "cdplugin", "harness", self.name.lower(), str(self.checkout), "train"]
        ours += self.further_train_flags()

        def rewritten(command: str) -> str:
            for name, guest in self._guests.items():
                flag, words = f"--algorithm {shlex.quote(name)} ", ["--algorithm", guest.given]
                if flag in command and name in new_hparams:
                    command = command.replace(f" --hparams {shlex.quote(self.flag('hparams', ''))}", "", 1)
                    words += ["--hparams", new_hparams[name]]
                command = command.replace(flag, f"{shlex.join(words)} ", 1)
            return command.replace(f"python -m {self.modules['train']}", shlex.join(ours), 1)

        launchers = self.module("launchers").REGISTRY
        launchers.update({name: _rewriting(launcher, rewritten) for name, launcher in launchers.items()})


def _renamed(argument: str, asked: Sequence[str]) -> str:
    """One of `asked` gets its name in the harness where it is a whole value, alone or after an equals sign."""
    flag, _, value = argument.partition("=")
    if flag.startswith("--") and value in asked:
        return f"{flag}={name_in_harness(value)}"
    return name_in_harness(argument) if argument in asked else argument


def _rewriting(launcher: Any, rewritten: Callable[[str], str]) -> Callable[..., None]:
    """SubpopBench counts a launcher's parameters to decide what to pass it."""

    def plain(commands: list[str]) -> None:
        launcher(list(map(rewritten, commands)))

    def with_folders(commands: list[str], folders: list[str], **options: Any) -> None:
        launcher(list(map(rewritten, commands)), folders, **options)

    return with_folders if launcher.__code__.co_argcount > 1 else plain
