"""Every point at which we hook into a checkout. Its own files stay as they are."""

import sys
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from cdplugin.core import registry
from cdplugin.core.errors import UserError, unknown
from cdplugin.core.patches import patch_examples, patch_wilds, patched_loggers
from cdplugin.hosts.wilds.configuring import TypedKeyValues
from cdplugin.hosts.wilds.run import CheckoutRun
from cdplugin.hosts.wilds.saved_files import save_model
from cdplugin.runs.flags import peek


class _AnyModel(list[str]):
    """argparse's choices for --model: any name may turn out to be a folder or a hub model."""

    def __contains__(self, name: object) -> bool:
        return True


def install(examples: Path, our_flags: dict[str, Any]) -> ExitStack:
    """Returns what must be closed when the script ends."""
    patch_wilds()
    try:
        patch_examples()
        for module in ("train", "transforms", "configs.utils", "algorithms.initializer"):
            import_module(module)
    except ImportError as error:
        raise UserError(f"The checkout at {examples.parent} cannot be imported: {error}.") from None
    supported, wilds = (vars(import_module(name)) for name in ("configs.supported", "wilds"))
    stack = ExitStack()
    run = CheckoutRun(our_flags, list(supported["algorithms"]), list(supported["models"]), stack)
    wilds["supported_datasets"] += [n for n in registry.datasets.targets if n not in wilds["supported_datasets"]]
    supported["algorithms"] += [n for n in registry.algorithms.targets if n not in supported["algorithms"]]
    supported["models"] = _AnyModel([*supported["models"], *registry.models.targets])
    named, _ = peek(sys.argv[1:], "dataset", "algorithm")
    for kind, choices in (("dataset", wilds["supported_datasets"]), ("algorithm", supported["algorithms"])):
        if kind in named and named[kind] not in choices:
            raise unknown(kind, named[kind], choices)

    hooks: dict[str, Any] = {
        "configs.utils.populate_defaults": run.populate_defaults,
        "wilds.get_dataset": run.get_dataset,
        "transforms.initialize_transform": run.models.initialize_transform,
        "wilds.common.data_loaders.get_train_loader": run.get_train_loader,
        "models.initializer.initialize_model": run.models.initialize_model,
        "algorithms.initializer.initialize_algorithm": run.initialize_algorithm,
        "train.train": run.train,
        "train.run_epoch": run.run_epoch,
        "train.evaluate": run.evaluate,
    }
    for name in ("get_model_prefix", "get_pred_prefix"):
        if hasattr(import_module("utils"), name):  # a fork may name its files otherwise
            hooks[f"utils.{name}"] = run.file_prefix
    for target, hook in hooks.items():
        module, _, name = target.rpartition(".")
        original = getattr(import_module(module), name)
        _rebind(examples, module, name, partial(hook, original))
    logger, batch_logger = patched_loggers(run.log.add_to_file)
    stand_ins = {"Logger": logger, "BatchLogger": batch_logger, "ParseKwargs": TypedKeyValues, "save_model": save_model}
    for name, stand_in in stand_ins.items():
        _rebind(examples, "utils", name, stand_in)
    return stack


def _rebind(examples: Path, home: str, name: str, replacement: Any) -> None:
    """In its own module, and in every module of the checkout that has already imported it by name."""
    original = getattr(import_module(home), name)
    for module_name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        is_theirs = module_name in (home, "__main__") or str(names.get("__file__")).startswith(str(examples))
        if is_theirs and names.get(name) is original:
            names[name] = replacement
