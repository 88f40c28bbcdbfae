"""Fills a checkout's settings for our datasets, models and algorithms, and checks them."""

import copy
import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Annotated, Any, get_origin

import torch

from cdplugin.core import registry
from cdplugin.core.errors import UserError, import_extra
from cdplugin.core.options import checked_options
from cdplugin.data.spellings import split_names
from cdplugin.datasets.loading import DatasetEntry, checked_dataset_options
from cdplugin.models.building import checked_model_options
from cdplugin.runs.comparing import with_its_code
from cdplugin.runs.config import RunConfig
from cdplugin.runs.flags import FLAGS, OUR_FLAGS, checked_flags
from cdplugin.runs.settings import (
    check_checkout_flags,
    check_folder_flags,
    implied_flags,
    preset_of,
    selection_flags,
    with_every_option,
)

_ALIGNING_ALGORITHMS = ("deepCORAL", "IRM", "DANN")
_MOST_DOMAINS_A_BATCH = 4  # WILDS's default
_CLASSIFICATION = {
    "split_scheme": "official",
    "loss_function": "cross_entropy",
    "algo_log_metric": "accuracy",
    "process_outputs_function": "multiclass_logits_to_pred",
    "process_pseudolabels_function": "pseudolabel_multiclass_logits",
}
# The checkout knows these for each split scheme.
_LEFT_TO_A_BENCHMARK = ("val_metric", "groupby_fields", "no_group_logging", "n_groups_per_batch")
log = logging.getLogger(__name__)


def config_of(settings: Namespace) -> RunConfig:
    """The script's settings as they are now. It goes on changing them."""
    return RunConfig.from_stored(vars(settings))


def their_algorithms() -> list[str]:
    return import_module("configs.supported").algorithms.theirs


def is_our_model(config: Namespace) -> bool:
    has_our_options = config.model_kwargs.keys() & {"freeze_batchnorm", "packed", "revision"}
    return config.model not in import_module("configs.supported").models.theirs or bool(has_our_options)


def configure(populate_defaults: Callable[..., Namespace], config: Namespace, our_flags: dict[str, Any]) -> RunConfig:
    """Completes the script's settings in place, and returns what the run stores of them."""
    typed = {name: value for name, value in vars(config).items() if value is not None} | our_flags
    if not any(word.partition("=")[0] == "--device" for word in sys.argv):  # it alone has a default already
        typed.pop("device", None)
    defaults = {name: FLAGS[name].default for name in OUR_FLAGS}
    defaults |= {"algorithm_kwargs": {}, "solver": "sgd", "precision": "fp32"}
    vars(config).update(defaults | our_flags)
    _check(config)
    _fill(populate_defaults, config)
    _choose_domains(config, typed)
    stored = with_its_code(RunConfig.from_stored(copy.deepcopy(vars(config)), typed))
    return with_every_option(stored, has_our_algorithm=config.algorithm not in their_algorithms())


def _fill(populate_defaults: Callable[..., Namespace], config: Namespace) -> None:
    """Adds our parts to the checkout's tables of defaults, and lets it apply them."""
    by_algorithm = import_module("configs.algorithm").algorithm_defaults
    algorithm_defaults, is_schedule_typed = {}, config.scheduler is not None
    if config.algorithm not in their_algorithms():
        algorithm = registry.algorithms.load(config.algorithm)
        config.algorithm_kwargs = checked_options(algorithm, config.algorithm_kwargs, config.algorithm)
        algorithm_defaults = algorithm.defaults
        by_algorithm[config.algorithm] = by_algorithm["ERM"] | algorithm_defaults
    implied: dict[str, Any] = {}
    if config.dataset in registry.datasets:
        implied = _fill_for_dataset(config, algorithm_defaults)
    else:
        preset_of(config.dataset, config.preset)
        unset = {name: value for name, value in algorithm_defaults.items() if getattr(config, name, None) is None}
        vars(config).update(unset)  # or WILDS would let the dataset's defaults win
    typed_direction, model_kwargs = config.val_metric_decreasing, dict(config.model_kwargs)
    if config.model is not None:
        import_module("configs.model").model_defaults.setdefault(config.model, {})
    has_no_schedule = algorithm_defaults.get("scheduler") == "none" and not is_schedule_typed
    if has_no_schedule:  # WILDS has no word for that, and takes None for "not chosen"
        config.scheduler = by_algorithm[config.algorithm]["scheduler"] = None
    try:
        vars(config).update(vars(populate_defaults(config)))
    except (AssertionError, ValueError) as error:
        raise UserError(f"WILDS refuses these settings: {error}") from None
    if has_no_schedule:
        config.scheduler, config.scheduler_kwargs = None, {}
    if implied:  # WILDS would hand its own optimiser's options to any other
        config.optimizer_kwargs = implied.get("optimizer_kwargs", {})
    if config.val_metric.partition(":")[0] in registry.metrics:
        config.val_metric_decreasing = typed_direction
        vars(config).update(selection_flags(vars(config)))
    if is_our_model(config):
        checked_model_options(config.model, model_kwargs)
        config.model_kwargs = model_kwargs


def _fill_for_dataset(config: Namespace, algorithm_defaults: dict[str, Any]) -> dict[str, Any]:
    """Sets, and returns, what the built-in runner would choose."""
    config.dataset_kwargs = checked_dataset_options(config.dataset, config.dataset_kwargs)
    given = {key: value for key, value in vars(config).items() if value is not None}
    implied = implied_flags(given, algorithm_defaults)
    is_benchmark = DatasetEntry.named(config.dataset).is_wilds_benchmark
    for key, value in implied.items():
        is_left = is_benchmark and key in _LEFT_TO_A_BENCHMARK and key not in algorithm_defaults
        is_theirs = is_left or (key, config.algorithm) == ("lr", "DANN")
        if not is_theirs and value != "none":
            setattr(config, key, dict(value) if isinstance(value, dict) else value)
    if not is_benchmark:
        vars(config).update(selection_flags(vars(config)))
        has_gpu = torch.cuda.is_available()
        own = {"loader_kwargs": {"num_workers": 4 if has_gpu else 0, "pin_memory": has_gpu}, "dann_penalty_weight": 1.0}
        own |= dict.fromkeys(("lr", "dann_classifier_lr", "dann_featurizer_lr", "dann_discriminator_lr"), implied["lr"])
        import_module("configs.datasets").dataset_defaults[config.dataset] = _CLASSIFICATION | own
    return implied


def _check(config: Namespace) -> None:
    with_limits = [name for name, flag in FLAGS.items() if get_origin(flag.kind) is Annotated and not flag.is_list]
    checked_flags({name: getattr(config, name, None) for name in with_limits})
    check_checkout_flags(vars(config), their_algorithms())
    check_folder_flags(config_of(config))
    if getattr(config, "use_wandb", False):
        import_extra("wandb", "wandb", "--use_wandb")
    if config.algorithm in ("groupDRO", "IRM", "deepCORAL") and config.uniform_over_groups is False:
        raise UserError(f"WILDS's {config.algorithm} needs --uniform_over_groups true.")
    if config.resume and not config.save_last:
        raise UserError("WILDS resumes from its last model, so --resume needs --save_last true.")


def _choose_domains(config: Namespace, typed: Collection[str]) -> None:
    """The attribute, unless the user or a benchmark has chosen groups without the label."""
    fields = config.groupby_fields or []
    if config.algorithm not in _ALIGNING_ALGORITHMS or "groupby_fields" in typed or not {"y", "group"} & set(fields):
        return
    if config.dataset in registry.datasets and not DatasetEntry.named(config.dataset).is_wilds_benchmark:
        config.groupby_fields = ["z"]
    else:
        named = split_names(config.dataset_kwargs.get("attribute"))
        config.groupby_fields = named or [field for field in fields if field != "y"] or fields


def aligns_labelled_domains(config: Namespace) -> bool:
    """With unlabelled data, one labelled domain a batch is enough."""
    has_unlabelled = getattr(config, "unlabeled_split", None) or "from_source_domain" in config.groupby_fields
    return config.algorithm in _ALIGNING_ALGORITHMS and not has_unlabelled


def domains_a_batch(config: Namespace, n_domains: int) -> int:
    """Two or more, so that there is something to compare, with equally many rows and at least two of each."""
    candidates = [config.n_groups_per_batch, *range(_MOST_DOMAINS_A_BATCH, 1, -1), *range(5, n_domains + 1)]
    for n in candidates:
        if 2 <= n <= n_domains and config.batch_size % n == 0 and config.batch_size >= 2 * n:
            fields = " × ".join(config.groupby_fields)
            log.info("%s has %d domains (%s), %d in each batch.", config.algorithm, n_domains, fields, n)
            return n
    raise UserError(
        f"{config.algorithm} compares two or more domains in each batch, with equally many rows of each. Training has "
        f"{n_domains} and --batch_size is {config.batch_size}. Choose an even size of 4 or more, or other "
        "--groupby_fields."
    )
