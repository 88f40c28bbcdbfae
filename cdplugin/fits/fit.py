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
from cdplugin.data.arguments import COLUMN_OPTIONS, table_options
from cdplugin.data.examples import IN_MEMORY
from cdplugin.data.recoding import label_map_text
from cdplugin.data.stored import CHECKPOINT, SETTINGS
from cdplugin.datasets.loading import with_counterfactuals
from cdplugin.datasets.table import TableDataset
from cdplugin.hosts.builtin.runner import run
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
        log_dir: The run's folder. By default it is a new one in cdplugin_runs, under the working directory.
        flags: Flags of run_expt.py, options of the dataset `table`, and options of the algorithm, all by name.

    Example:
        fit(reviews, text="body", label="rating", attribute="topic", model="bag_of_words").predict(["A fine lid."])
    """
    name = algorithm if isinstance(algorithm, str) else f"{algorithm.__module__}:{algorithm.__qualname__}"
    given = {"text": text, "label": label, "attribute": attribute, **flags}
    own_flags, dataset_options, algorithm_options = _sorted_flags(name, given)
    if label is None:
        raise UserError("fit needs a label.")
    columns = {option: dataset_options.pop(option) for option in COLUMN_OPTIONS if option in dataset_options}
    stored, in_memory = _as_stored(dataset_options | table_options(data, columns))
    for flag in ("resume", "eval_only"):
        if own_flags.get(flag) and log_dir is None:
            raise UserError(f"{flag} needs the log_dir of an earlier run.")
    if own_flags.get("save_best") is False:
        raise UserError("fit returns the selected model, so it needs save_best.")

    settings = {"dataset": "table", "dataset_kwargs": stored, "algorithm": name, "algorithm_kwargs": algorithm_options}
    folder = _new_folder() if log_dir is None else Path(log_dir)
    try:
        config = resolve({"progress_bar": True, **settings, **own_flags, "log_dir": folder})
        run(config, in_memory=in_memory)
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
        (folder / CHECKPOINT).unlink()
    return Run(folder, "cpu" if config.device == ("cpu",) else None)


def _new_folder() -> Path:
    return Path(_RUNS, f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}").absolute()


@restored_import_path()
def _sorted_flags(algorithm: str, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The flags of the run, of the dataset and of the algorithm. A name that several have goes to the first."""
    of_dataset = [*options_of(TableDataset), *options_of(with_counterfactuals)]
    of_algorithm = list(options_of(registry.algorithms.load(algorithm)))
    flags = {name: value for name, value in given.items() if value is not None}
    for name in flags:
        if name in _NOT_IN_FIT:
            raise UserError(f"fit takes no {name}: {_NOT_IN_FIT[name]}.")
        if name not in (*FLAGS, *of_dataset, *of_algorithm):
            raise unknown("argument of fit,", name, [*of_dataset, *of_algorithm, *FLAGS])
    dataset_options, algorithm_options = dict(flags.pop("dataset_kwargs", {})), dict(flags.pop("algorithm_kwargs", {}))
    for name in [name for name in flags if name not in FLAGS]:
        options = dataset_options if name in of_dataset else algorithm_options
        options[name] = flags.pop(name)
    return flags, dataset_options, algorithm_options


def _as_stored(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options as the run records them, and those for which that record is only a name."""
    stored, in_memory = dict(options), {}
    for name, value in options.items():
        if name in PATH_OPTIONS and not isinstance(value, str | os.PathLike):
            stored[name], in_memory[name] = IN_MEMORY, value
        elif name == "editor" and callable(value):
            stored[name], in_memory[name] = f"<{getattr(value, '__name__', type(value).__name__)}>", value
        elif name == "attribute_words" and not isinstance(value, str):
            stored[name] = ",".join(map(str, value))
        elif name == "label_map":
            stored[name] = label_map_text(value)
    return stored, in_memory
