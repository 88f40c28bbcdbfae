"""Checks the flags of a sweep's run, and names its folder."""

import ast
import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from cdplugin.core import registry
from cdplugin.core.errors import UserError, unknown
from cdplugin.core.global_state import restored_import_path
from cdplugin.core.options import checked_options
from cdplugin.data.layouts import is_several_files, parts_of
from cdplugin.data.text_files import existing_file, file_digest
from cdplugin.datasets.loading import checked_dataset_options
from cdplugin.models.building import encoder_identity
from cdplugin.runs.comparing import PATH_OPTIONS, editor_file, result_settings, with_its_code
from cdplugin.runs.config import RunConfig
from cdplugin.runs.flags import FLAGS, arguments_of, examples_folder, parse_flags
from cdplugin.runs.settings import check_checkout_flags, config_from, with_every_option
from cdplugin.sweeps.jobs import Job


class JobMaker:
    """Reads each file and encoder once, however many runs name it."""

    def __init__(self) -> None:
        self._file_digest, self._encoder = cache(_file_digest), cache(_local_encoder)

    def job(self, flags: dict[str, Any]) -> Job:
        """Its name hashes all that shapes its result, so two jobs have one name only if they are one run."""
        config = config_of(flags)
        options = config.dataset_kwargs
        paths = {option: options[option] for option in PATH_OPTIONS if options.get(option)}
        if file_editor := editor_file(options):
            paths["editor"] = file_editor[1]
        content = {
            "files": {option: self._file_digest(path) for option, path in paths.items()},
            "code": dict(config.code),
            "encoder": self._encoder(config.model, config.model_kwargs.get("revision")),
        }
        places = [self._file_digest(path) or path for path in paths.values()], options.get("masks")
        settings = [result_settings(config.as_stored()), places, options.get("encoding"), code_of(config), content]
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()[:8]
        name = f"{config.dataset}_{config.algorithm_name}_seed{config.seed}_{digest}"
        return Job(re.sub(r"[^\w-]", "_", name), flags, content)


@restored_import_path()
def config_of(flags: Mapping[str, Any]) -> RunConfig:
    """Checks a run's flags. In a checkout, those that are not given stay open, since it has its own defaults."""
    if "wilds_dir" not in flags:
        return config_from(**flags)
    typed = _checked_for_checkout(flags)
    return with_its_code(with_every_option(RunConfig.from_stored(typed, typed), not is_of_the_checkout(flags)))


def code_of(config: RunConfig) -> dict[str, str]:
    return {**config.code, **({"algorithm_code": config.algorithm_code} if config.algorithm_code else {})}


def _file_digest(path: str) -> str:
    """Empty for a folder that holds no tables, which is known only by what is read from it."""
    if not is_several_files(path):
        return file_digest(existing_file(path))[:16]
    with suppress(UserError):
        if digests := [file_digest(part.content) for part in parts_of(path) if isinstance(part.content, Path)]:
            return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]
    return ""


def _local_encoder(model: str | None, revision: str | None) -> str | None:
    """A run keeps the revision of a hub's model, which therefore cannot change under it."""
    is_local = model is not None and Path(model).expanduser().is_dir()
    return encoder_identity(str(model), {"revision": revision}) if is_local else None


def is_of_the_checkout(flags: Mapping[str, Any]) -> bool:
    """Whether the run's algorithm is WILDS's own."""
    return "wilds_dir" in flags and flags["algorithm"] in _checkout_algorithms(examples_folder(flags["wilds_dir"]))


def _checked_for_checkout(flags: Mapping[str, Any]) -> dict[str, Any]:
    theirs = _checkout_algorithms(examples_folder(flags["wilds_dir"]))
    if flags["algorithm"] not in theirs and flags["algorithm"] not in registry.algorithms:
        raise unknown("algorithm", flags["algorithm"], [*theirs, *registry.algorithms.targets])
    check_checkout_flags(flags, theirs)
    with_more_choices = ("scheduler", "transform", "additional_train_transform", "loss_function")
    shared = {key: value for key, value in flags.items() if key in FLAGS and key not in with_more_choices}
    typed = {**flags, **parse_flags(arguments_of(shared))}
    if flags["algorithm"] not in theirs:
        typed["algorithm_kwargs"] = checked_options(
            registry.algorithms.load(flags["algorithm"]), typed.get("algorithm_kwargs", {}), flags["algorithm"]
        )
    if flags["dataset"] in registry.datasets:
        typed["dataset_kwargs"] = checked_dataset_options(flags["dataset"], typed.get("dataset_kwargs", {}))
    else:
        import wilds

        if flags["dataset"] not in wilds.supported_datasets:
            raise unknown("dataset", flags["dataset"], [*registry.datasets.targets, *wilds.supported_datasets])
    return typed


@cache
def _checkout_algorithms(examples: Path) -> list[str]:
    """Read without importing, which would tie this process to one checkout."""
    for node in ast.parse((examples / "configs" / "supported.py").read_bytes()).body:
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == "algorithms":
            return [
                item.value
                for item in ast.walk(node.value)
                if isinstance(item, ast.Constant) and isinstance(item.value, str)
            ]
    raise UserError(f"{examples}/configs/supported.py does not list the checkout's algorithms.")
