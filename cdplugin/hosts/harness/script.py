"""Runs one of a harness's scripts, unmodified, with our algorithms registered and finished runs spared."""

import json
import logging
import runpy
import shlex
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from cdplugin.algorithms.base import Algorithm
from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.core.global_state import write_no_bytecode
from cdplugin.core.options import with_defaults
from cdplugin.core.patches import patch_tee
from cdplugin.hosts.harness.base import Harness, check_given, given_hparams, options_in, ranges_of
from cdplugin.hosts.harness.guest import name_in_harness, register
from cdplugin.runs.flags import Parser
from cdplugin.runs.run_log import RunLog
from cdplugin.runs.upgrade.settings import harness_record


def peek_at(arguments: Sequence[str], flag: str, default: Any = None, nargs: str | None = None) -> Any:
    parser = Parser(add_help=False, allow_abbrev=True)  # as the script's own does
    parser.add_argument(f"--{flag}", default=default, nargs=nargs)
    return getattr(parser.parse_known_args(arguments)[0], flag)


def with_replaced(arguments: Sequence[str], names: dict[str, str]) -> list[str]:
    """Each of `names` is replaced where it is a whole value, after a space or after an equals sign."""
    replaced = []
    for argument in arguments:
        flag, _, value = argument.partition("=")
        if flag.startswith("--") and value in names:
            replaced.append(f"{flag}={names[value]}")
        else:
            replaced.append(names.get(argument, argument))
    return replaced


log = logging.getLogger(__name__)


def spare_finished_runs(harness: Harness) -> None:
    """The script would replace the model. Its first write to a run's folder is the copy of what it prints."""
    tee = harness.module("misc").Tee
    open_copy = tee.__init__

    def checked(self: Any, fname: str, *arguments: Any, **options: Any) -> None:
        if (folder := Path(fname).parent).joinpath("done").exists():
            raise UserError(
                f"{folder} holds a finished run, which {harness.name} would replace. "
                f"Choose another --{harness.folder_flag}, or delete that folder."
            )
        open_copy(self, fname, *arguments, **options)

    tee.__init__ = checked


def options_to_keep(
    harness: Harness, script: str, algorithms: Mapping[str, type[Algorithm]], given: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """For each algorithm, the defaults that the folder's runs were begun with, where ours have changed since.

    The harness's tables tell methods apart by name alone. So an option that makes a method of its own, as `prior`
    does, must have one value in a folder.
    """
    folders = harness.pooled_folders(script)
    lines, where = list(_first_lines(folders)), " and ".join(map(str, folders))
    kept: dict[str, dict[str, Any]] = {}
    for name, algorithm_class in algorithms.items():
        used, untyped = defaultdict(set), {}
        for line in lines:
            if line["args"]["algorithm"] == name and (record := harness_record(line)):
                typed = json.loads(line["args"].get("hparams") or "{}")
                for option, value in record["options"].items():
                    if isinstance(value, str | bool) and option not in ranges_of(algorithm_class, name):
                        used[option].add(value)
                        if option not in typed:
                            untyped[option] = value
        for option, value in with_defaults(algorithm_class, options_in(given, algorithm_class, name)).items():
            if option not in given and untyped.get(option, value) != value:
                kept.setdefault(name, {})[option] = untyped[option]
                log.warning("%s goes on with %s=%s, as its runs in %s were made.", name, option, untyped[option], where)
            elif option in used and value not in used[option]:
                raise UserError(
                    f"The runs of {name} in {where} have {option}={listing(sorted(map(str, used[option])))}, and "
                    f"{harness.name} would count runs with {option}={value} among them. Choose another "
                    f"--{harness.folder_flag}, or give their {option} in --hparams."
                )
    return kept


def _first_lines(folders: Sequence[Path]) -> Iterator[dict[str, Any]]:
    for path in sorted(path for folder in folders for path in folder.glob("*/results.json*")):
        try:
            with path.open("rb") as file:
                line = json.loads(file.readline())
        except (OSError, ValueError):  # it is being written, or is another program's
            continue
        if isinstance(line, dict) and {"args", "hparams"} <= line.keys():
            yield line


def run_script(harness: Harness, checkout: Path, script: str) -> None:
    """It patches the checkout's modules for good, so it needs a process of its own."""
    file = Path(*harness.modules[script].split(".")).with_suffix(".py")
    if not (checkout / file).is_file():
        raise UserError(f"{checkout} has no {file}. Give the top folder of a clone of {harness.repository}.")
    checkout = checkout.resolve()
    sys.path.insert(0, str(checkout))
    write_no_bytecode()
    logging.getLogger("cdplugin").handlers.clear()  # what we say goes to stdout, which the script copies to out.txt
    with RunLog().listening():
        harness.repair()
        patch_tee(harness.module("misc").Tee)
        asked = []
        if script == "train":
            asked = [peek_at(harness.arguments, "algorithm", "ERM")]
        elif script == "sweep":
            asked = peek_at(harness.arguments, "algorithms", [], nargs="+")
        names, served = {given: name_in_harness(given) for given in asked}, register(harness, asked)
        chosen = {name: served[name] for name in names.values() if name in served}
        hparams = given_hparams(peek_at(harness.arguments, "hparams"))
        check_given(harness, hparams, chosen)
        kept = {}
        if script == "train" or "launch" in harness.arguments:
            kept = options_to_keep(harness, script, chosen if asked else served, hparams)
        new_hparams = {name: json.dumps(hparams | options) for name, options in kept.items()}
        arguments = with_replaced(harness.arguments, names)
        if script == "train":
            datasets, dataset = harness.module("datasets"), peek_at(harness.arguments, "dataset")
            if dataset is not None and not hasattr(datasets, dataset):
                raise unknown("dataset", dataset, datasets.DATASETS)
            harness.watch_training_data(is_for_ours=bool(chosen))
            spare_finished_runs(harness)
            arguments += [f"--hparams={text}" for text in new_hparams.values()]  # the last one counts
        if script == "sweep":
            _launch_through_us(harness, checkout, asked, new_hparams)
        sys.argv = [str(checkout / file), *arguments]
        runpy.run_module(harness.modules[script], run_name="__main__")
        if script == "train" or "launch" in harness.arguments:
            log.info("To compare the runs: %s", shlex.join(["cdplugin", "report", harness.output_folder()]))


def _launch_through_us(harness: Harness, checkout: Path, asked: Sequence[str], new_hparams: Mapping[str, str]) -> None:
    """A sweep starts `python -m ….train`, which would know nothing of our algorithms and repairs.

    `new_hparams` go to an algorithm's runs alone: given to the sweep, they would change the names of its folders.
    """
    wants_gpus = peek_at(harness.arguments, "command_launcher", harness.default_launcher) == "multi_gpu"
    if "launch" in harness.arguments and wants_gpus and not torch.cuda.device_count():
        raise UserError("The multi_gpu launcher would wait for ever without a GPU. Add --command_launcher local.")
    theirs = f"python -m {harness.modules['train']} "
    ours = [sys.executable, "-m", "cdplugin", "harness", harness.name.lower(), str(checkout), "train"]

    def rewritten(command: str) -> str:
        for name, text in new_hparams.items():
            if (flag := f"--algorithm {shlex.quote(name)} ") in command:
                command = command.replace(f" --hparams {shlex.quote(peek_at(harness.arguments, 'hparams', ''))}", "", 1)
                command = command.replace(flag, f"{flag}--hparams {shlex.quote(text)} ", 1)
        for given in asked:
            name = name_in_harness(given)
            command = command.replace(f"--algorithm {shlex.quote(name)} ", f"--algorithm {shlex.quote(given)} ", 1)
        return command.replace(theirs, f"{shlex.join([*ours, *harness.further_train_flags()])} ", 1)

    launchers = harness.module("launchers").REGISTRY
    for name, launcher in launchers.items():
        launchers[name] = _rewriting(launcher, rewritten)


def _rewriting(launcher: Any, rewritten: Callable[[str], str]) -> Callable[..., None]:
    """SubpopBench counts a launcher's parameters to decide what to pass it."""

    def plain(commands: list[str]) -> None:
        launcher(list(map(rewritten, commands)))

    def with_folders(commands: list[str], folders: list[str], **options: Any) -> None:
        launcher(list(map(rewritten, commands)), folders, **options)

    return with_folders if launcher.__code__.co_argcount > 1 else plain
