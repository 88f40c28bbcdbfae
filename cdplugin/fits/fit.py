"""Training from Python, with the code of run_expt.py."""

import os
import shutil
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cdplugin.core import registry
from cdplugin.core.errors import RunStopped, UserError, unknown
from cdplugin.core.global_state import restored_import_path
from cdplugin.core.options import options_of
from cdplugin.data.spec import IN_MEMORY, TABLE_OPTIONS, TableSpec
from cdplugin.data.stored import CHECKPOINT, SETTINGS
from cdplugin.datasets.loading import with_counterfactuals
from cdplugin.hosts.builtin.runner import run
from cdplugin.predictors.base_scores import scorer_of
from cdplugin.predictors.kinds import load_run
from cdplugin.predictors.run import Run
from cdplugin.runs.comparing import PATH_OPTIONS
from cdplugin.runs.flags import FLAGS
from cdplugin.runs.settings import resolve

_RUNS = "cdplugin_runs"
_NOT_IN_FIT = {
    "dataset": "fit trains on its data. Use run_expt.py -d NAME for a built-in dataset",
    "wilds_dir": "a WILDS checkout needs a process of its own. Use run_expt.py",
    "path": "the data is its first argument",
}


def fit(
    data: Any = None,
    *,
    text: Any = None,
    label: Any,
    attribute: Any = None,
    algorithm: str | type = "PriorCorrectedERM",
    base: Any = None,
    log_dir: str | os.PathLike[str] | None = None,
    **flags: Any,
) -> Run:
    """Trains a classifier that ignores `attribute`, and returns the finished run, as `load_run` would.

    Args:
        data: A DataFrame, the path of a file or folder, or an array of inputs as scikit-learn takes it.
        text: The column of texts, or two for pairs. For other inputs, give `image` or `features` instead.
        label: The column of classes. Like any other column, it may also be given as an array.
        attribute: The column, or columns, that predictions should ignore. Without one, only the classes are balanced.
        algorithm: A name or a subclass of `Algorithm`.
        base: A model of yours to repair from its scores, in place of training one. It is any that `audit` takes.
        log_dir: The run's folder. By default it is a new one in cdplugin_runs, under the working directory.
        flags: Flags of run_expt.py, options of the dataset `table`, and options of the algorithm, all by name.

    Example:
        fit(reviews, text="body", label="rating", attribute="topic", model="bag_of_words").predict(["A fine lid."])
    """
    if label is None:
        raise UserError("fit needs a label.")
    name = algorithm if isinstance(algorithm, str) else f"{algorithm.__module__}:{algorithm.__qualname__}"
    settings = _settings(name, {"text": text, "label": label, "attribute": attribute, **flags})
    if base is not None:  # a run cannot store an object
        given = base.log_dir if isinstance(base, Run) else base
        settings["base"] = os.fspath(given) if isinstance(given, str | os.PathLike) else _name_for(given)
    for flag in ("resume", "eval_only"):
        if settings.get(flag) and log_dir is None:
            raise UserError(f"{flag} needs the log_dir of an earlier run.")
    if settings.get("save_best") is False:
        raise UserError("fit returns the selected model, so it needs save_best.")

    options = settings["dataset_kwargs"]
    options |= TableSpec.of(data, **{name: options[name] for name in TABLE_OPTIONS if name in options}).options()
    in_memory = _replaced_by_names(options)
    folder = _new_folder() if log_dir is None else Path(log_dir)
    try:
        config = resolve({**settings, "log_dir": folder})
        run(config, in_memory=in_memory, base=scorer_of(config, base))
    except RunStopped as error:
        error.add_note(f"The run is in {folder}. To continue it, pass that as log_dir, with resume=True.")
        raise
    except UserError as error:
        if "--" in str(error):
            error.add_note("In fit, a flag is an argument: write --overwrite as overwrite=True, for example.")
        raise
    finally:
        if log_dir is None and not (folder / SETTINGS).exists():  # it never began
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):  # it holds other runs
                folder.parent.rmdir()
    if log_dir is None:
        (folder / CHECKPOINT).unlink(missing_ok=True)
    return load_run(folder, "cpu" if config.device == ("cpu",) else None, base=base)


def _new_folder() -> Path:
    return Path(_RUNS, f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}").absolute()


@restored_import_path()
def _settings(algorithm: str, arguments: Mapping[str, object]) -> dict[str, Any]:
    """Each argument as a flag, an option of the dataset or one of the algorithm: the first that has its name."""
    of_dataset = [*TABLE_OPTIONS, *options_of(with_counterfactuals)]
    of_algorithm = options_of(registry.algorithms.load(algorithm))
    given: dict[str, Any] = {name: value for name, value in arguments.items() if value is not None}
    settings: dict[str, Any] = {"dataset": "table", "algorithm": algorithm, "progress_bar": True}
    settings |= {name: dict(given.pop(name, {})) for name in ("dataset_kwargs", "algorithm_kwargs")}
    for name, value in given.items():
        if name in _NOT_IN_FIT:
            raise UserError(f"fit takes no {name}: {_NOT_IN_FIT[name]}.")
        if name in FLAGS:
            settings[name] = value
        elif name in of_dataset or name in of_algorithm:
            settings["dataset_kwargs" if name in of_dataset else "algorithm_kwargs"][name] = value
        else:
            raise unknown("argument of fit,", name, [*of_dataset, *of_algorithm, *FLAGS])
    return settings


def _replaced_by_names(options: dict[str, object]) -> dict[str, object]:
    """Takes out the frames and the function, which a run cannot store, and leaves a name for each."""
    names = {name: IN_MEMORY for name in PATH_OPTIONS if not isinstance(options.get(name, ""), str | os.PathLike)}
    if callable(editor := options.get("editor")):
        names["editor"] = _name_for(editor)
    in_memory = {name: options[name] for name in names}
    options |= names
    return in_memory


def _name_for(code: object) -> str:
    return f"<{getattr(code, '__name__', type(code).__name__)}>"
