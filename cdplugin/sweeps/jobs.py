"""One run of a sweep: its checked settings, the name of its folder, and the care of that folder."""

import ast
import hashlib
import json
import logging
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from cdplugin.core import registry
from cdplugin.core.errors import UserError, unknown
from cdplugin.core.global_state import restored_import_path
from cdplugin.core.options import Keep, checked_options
from cdplugin.data.layouts import is_several_files, parts_of
from cdplugin.data.stored import CHECKPOINT, FAILURE, GROUPS, OUTPUT, RESULTS, SET_ASIDE, epoch_files, is_damaged_json
from cdplugin.data.text_files import existing_file, file_digest
from cdplugin.data.writing import write_text
from cdplugin.datasets.benchmarks import NOT_CLASSES
from cdplugin.datasets.loading import checked_dataset_options
from cdplugin.editors.names import editor_file
from cdplugin.models.building import encoder_identity
from cdplugin.runs.comparing import PATH_OPTIONS, result_settings, with_its_code
from cdplugin.runs.config import RunConfig
from cdplugin.runs.flags import FLAGS, arguments_of, examples_folder, peek
from cdplugin.runs.ownership import run_files, stage_folders
from cdplugin.runs.settings import check_checkout_flags, resolve, with_every_option
from cdplugin.runs.upgrade.sweeps import Content

Flags = Mapping[str, Any]  # Python's values, by the names of run_expt.py's flags
_WIDER_IN_A_CHECKOUT = ("scheduler", "transform", "additional_train_transform", "loss_function")
_WITHOUT_OUR_RESULTS = ("poverty", "py150", "globalwheat", "ogb-molpcba")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """`flags` are those that the sweep sets, and `config` is what they come to."""

    folder: Path
    flags: Flags
    config: RunConfig
    content: Content
    apart: tuple[str, ...] = ()  # the options that the file fixes, whose values a report shows and never tunes

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def is_finished(self) -> bool:
        return (self.folder / RESULTS).exists() and not is_damaged_json(self.folder / RESULTS)

    def recover(self) -> None:
        """A run writes damaged results again from its checkpoint. Without one it starts anew, and nothing is lost."""
        (self.folder / FAILURE).unlink(missing_ok=True)
        if not is_damaged_json(results := self.folder / RESULTS):
            return
        if (self.folder / CHECKPOINT).exists():
            return log.warning("%s is damaged, and is written again from the run's checkpoint.", results)
        self.folder.with_name(SET_ASIDE).mkdir(exist_ok=True)
        aside = Path(tempfile.mkdtemp(prefix=f"{self.name}.", dir=self.folder.with_name(SET_ASIDE)))
        log.warning("%s is damaged, so the run is made again. All that its folder held is now in %s.", results, aside)
        for path in list(self.folder.iterdir()):
            path.rename(aside / (f"{RESULTS}.damaged" if path == results else path.name))

    def failure(self, status: int | None) -> str:
        """Why the run has ended without results. If it could not note that itself, this does, for the report."""
        if not (self.folder / FAILURE).exists():
            output = self.folder / OUTPUT
            lines = output.read_text(errors="replace").splitlines()[-10:] if output.exists() else []
            messages = [line for line in lines if line.startswith(("Error: ", "Stopped: "))] or lines
            if status is not None and status < 0:
                messages = [f"Killed by signal {-status}{', perhaps for lack of memory' if status == -9 else ''}"]
            write_text(self.folder / FAILURE, f"{messages[-1] if messages else 'It ended without any output.'}\n")
        return (self.folder / FAILURE).read_text(errors="replace").strip()

    def prune(self, keep: Keep) -> None:
        """A finished DistilBERT run holds 1.3 GB, of which the selected model is a fifth."""
        if keep == "all" or not self.is_finished:
            return
        for run in (*stage_folders(self.folder), self.folder):  # a stage's model has served, and its tables stay
            keeps_best = keep == "best" and run == self.folder
            models = [file for file in epoch_files(run) if file.ending == "model.pth"]
            unwanted = {run / CHECKPOINT, *(file.path for file in models if file.epoch == "last" or not keeps_best)}
            unwanted |= set() if keeps_best else {run / GROUPS}
            for path in unwanted.intersection(run_files(run)):
                path.unlink()


class JobMaker:
    """Reads each file and encoder once, however many runs name it."""

    def __init__(self, sweep_folder: Path) -> None:
        self._folder, self._digest, self._encoder = sweep_folder, cache(_digest), cache(_local_encoder)

    def job(self, flags: Flags, apart: tuple[str, ...] = ()) -> Job:
        """Its name hashes all that shapes its result, so two jobs have one name only if they are one run."""
        config = config_of(flags)
        options = config.dataset_kwargs
        paths = {key: options.get(key) for key in PATH_OPTIONS} | {"editor": editor_file(str(options.get("editor")))}
        files = {option: self._digest(path) for option, path in paths.items() if path}
        encoder = self._encoder(config.model, config.model_kwargs.get("revision"))
        content = Content(files=files, code=dict(config.code), encoder=encoder)
        places = [digest or paths[option] for option, digest in files.items()], options.get("masks")
        settings = [result_settings(config.as_stored()), places, options.get("encoding"), code_of(config), content]
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()[:8]
        name = f"{config.dataset_name}_{config.algorithm_name}_seed{config.seed}_{digest}"
        return Job(self._folder / re.sub(r"[^\w-]", "_", name), flags, config, content, apart)


def _digest(path: str) -> str:
    """Empty for a folder that holds no tables, which is known only by what is read from it."""
    if not is_several_files(path):
        return file_digest(existing_file(path))[:16]
    with suppress(UserError):
        if digests := [file_digest(part.content) for part in parts_of(path) if isinstance(part.content, Path)]:
            return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]
    return ""


def _local_encoder(model: str | None, revision: str | None) -> str | None:
    """A run keeps the revision of a hub's model, which therefore cannot change under it."""
    return encoder_identity(model, {"revision": revision}) if model and Path(model).expanduser().is_dir() else None


def code_of(config: RunConfig) -> dict[str, object]:
    return {**config.code, **({"algorithm_code": config.algorithm_code} if config.algorithm_code else {})}


@restored_import_path()
def config_of(flags: Flags) -> RunConfig:
    """Checks a run's flags. In a checkout, those that are not given stay open, since it has its own defaults."""
    if "wilds_dir" not in flags:
        return resolve(flags)
    name, dataset, theirs = flags["algorithm"], flags["dataset"], checkout_algorithms(flags)
    if name not in theirs and name not in registry.algorithms:
        raise unknown("algorithm", name, [*theirs, *registry.algorithms.targets])
    check_checkout_flags(flags, theirs)
    shared = {key: value for key, value in flags.items() if key in FLAGS and key not in _WIDER_IN_A_CHECKOUT}
    typed = {**flags, **peek(arguments_of(shared), *shared)[0]}  # as words, which is how its script will get them
    if name not in theirs:
        options = typed.get("algorithm_kwargs", {})
        typed["algorithm_kwargs"] = checked_options(registry.algorithms.load(name), options, name)
    if dataset in registry.datasets:
        typed["dataset_kwargs"] = checked_dataset_options(dataset, typed.get("dataset_kwargs", {}))
    elif dataset in _WITHOUT_OUR_RESULTS:
        raise UserError(f"{NOT_CLASSES.format(dataset)} A sweep needs ours, so start its runs with run_expt.py.")
    else:
        import wilds

        if dataset not in wilds.supported_datasets:
            raise unknown("dataset", dataset, [*registry.datasets.targets, *wilds.supported_datasets])
    return with_its_code(with_every_option(RunConfig.from_stored(typed, typed), name not in theirs))


def checkout_algorithms(flags: Flags) -> list[str]:
    """Those of the run's checkout, if it has one. To import them would tie this process to one checkout."""
    if "wilds_dir" not in flags:
        return []
    path = examples_folder(flags["wilds_dir"]) / "configs" / "supported.py"
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "algorithms":
            return [str(item.value) for item in ast.walk(node.value) if isinstance(item, ast.Constant)]
    raise UserError(f"{path} does not list the checkout's algorithms.")
