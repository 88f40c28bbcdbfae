"""Fills a checkout's settings for our datasets, models and algorithms, and checks them."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Annotated, Any, get_origin

import torch

from cdplugin.core import registry
from cdplugin.core.errors import UserError, import_extra
from cdplugin.core.options import checked_options, convert, literal
from cdplugin.data.tables import split_names
from cdplugin.datasets.entries import DatasetEntry
from cdplugin.datasets.loading import checked_dataset_options
from cdplugin.models.building import checked_model_options
from cdplugin.runs.config import RunConfig
from cdplugin.runs.flags import FLAGS, OUR_FLAGS, KeyValues
from cdplugin.runs.settings import check_checkout_flags, check_folder_flags, implied_flags, preset_of, selection_flags

_ALIGNING_ALGORITHMS = ("deepCORAL", "IRM", "DANN")
_MOST_DOMAINS_A_BATCH = 4  # WILDS's default
log = logging.getLogger(__name__)


def choose_domains(config: Namespace, typed: Collection[str]) -> None:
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


_CLASSIFICATION = {
    "split_scheme": "official",
    "loss_function": "cross_entropy",
    "algo_log_metric": "accuracy",
    "process_outputs_function": "multiclass_logits_to_pred",
    "process_pseudolabels_function": "pseudolabel_multiclass_logits",
}
# The checkout knows these for each split scheme.
_LEFT_TO_A_BENCHMARK = ("val_metric", "groupby_fields", "no_group_logging", "n_groups_per_batch")


class TypedKeyValues(KeyValues):
    """WILDS's ParseKwargs leaves 1e-3 a string and fails on a value that holds `=`."""

    def __call__(self, parser: Any, namespace: object, values: Any, option_string: Any = None) -> None:
        super().__call__(parser, namespace, values, option_string)
        if self.dest == "dataset_kwargs":  # a dataset's options have types of their own
            return
        options = getattr(namespace, self.dest)
        for key, value in options.items():
            if key != "revision":  # a commit may look like a number
                options[key] = literal(value)


def config_of(settings: Namespace) -> RunConfig:
    """The script's settings as they are now. It goes on changing them."""
    return RunConfig.from_stored(vars(settings))


def is_our_model(config: Namespace, their_models: list[str]) -> bool:
    return config.model not in their_models or bool(
        {"freeze_batchnorm", "packed", "revision"} & set(config.model_kwargs)
    )


def typed_flags(config: Namespace, our_flags: dict[str, Any]) -> dict[str, Any]:
    """From the script's settings before their defaults are filled in. Only --device has one already."""
    typed = {name: value for name, value in vars(config).items() if value is not None} | our_flags
    if not any(word.partition("=")[0] == "--device" for word in sys.argv):
        typed.pop("device", None)
    return typed


def configure(
    populate_defaults: Callable[[Namespace], Namespace],
    config: Namespace,
    our_flags: dict[str, Any],
    their_algorithms: list[str],
    their_models: list[str],
) -> Namespace:
    vars(config).update(
        {name: FLAGS[name].default for name in OUR_FLAGS} | {"algorithm_kwargs": {}, "solver": "sgd"} | our_flags
    )
    _check(config, their_algorithms)
    tables = {
        kind: getattr(import_module(f"configs.{module}"), f"{kind}_defaults")
        for kind, module in (("dataset", "datasets"), ("algorithm", "algorithm"), ("model", "model"))
    }
    algorithm_defaults, is_schedule_typed = {}, config.scheduler is not None
    if config.algorithm not in their_algorithms:
        algorithm = registry.algorithms.load(config.algorithm)
        config.algorithm_kwargs = checked_options(algorithm, config.algorithm_kwargs, config.algorithm)
        algorithm_defaults = algorithm.defaults
        tables["algorithm"][config.algorithm] = tables["algorithm"]["ERM"] | algorithm_defaults
    implied: dict[str, Any] = {}
    if config.dataset in registry.datasets:
        implied = _fill_for_dataset(config, tables["dataset"], algorithm_defaults)
    else:
        preset_of(config.dataset, config.preset)
        unset = {name: value for name, value in algorithm_defaults.items() if getattr(config, name, None) is None}
        vars(config).update(unset)  # or WILDS would let the dataset's defaults win
    typed_direction, model_kwargs = config.val_metric_decreasing, dict(config.model_kwargs)
    if config.model is not None:
        tables["model"].setdefault(config.model, {})
    has_no_schedule = algorithm_defaults.get("scheduler") == "none" and not is_schedule_typed
    if has_no_schedule:  # WILDS has no word for that, and takes None for "not chosen"
        config.scheduler = tables["algorithm"][config.algorithm]["scheduler"] = None
    try:
        config = populate_defaults(config)
    except (AssertionError, ValueError) as error:
        raise UserError(f"WILDS refuses these settings: {error}") from None
    if has_no_schedule:
        config.scheduler, config.scheduler_kwargs = None, {}
    if implied:  # WILDS would hand its own optimiser's options to any other
        config.optimizer_kwargs = implied.get("optimizer_kwargs", {})
    if config.val_metric.partition(":")[0] in registry.metrics:
        config.val_metric_decreasing = typed_direction
        vars(config).update(selection_flags(vars(config)))
    if is_our_model(config, their_models):
        checked_model_options(config.model, model_kwargs)
        config.model_kwargs = model_kwargs
    return config


def _fill_for_dataset(
    config: Namespace, dataset_defaults: dict[str, Any], algorithm_defaults: dict[str, Any]
) -> dict[str, Any]:
    """Sets, and returns, what the built-in runner would choose."""
    config.dataset_kwargs = checked_dataset_options(config.dataset, config.dataset_kwargs)
    implied = implied_flags(
        {key: value for key, value in vars(config).items() if value is not None}, algorithm_defaults
    )
    is_benchmark = DatasetEntry.named(config.dataset).is_wilds_benchmark
    if not is_benchmark:
        has_gpu = torch.cuda.is_available()
        workers = {"num_workers": 4 if has_gpu else 0, "pin_memory": has_gpu}
        dataset_defaults[config.dataset] = {**_CLASSIFICATION, "loader_kwargs": workers}
    for key, value in implied.items():
        is_left = is_benchmark and key in _LEFT_TO_A_BENCHMARK and key not in algorithm_defaults
        is_theirs = is_left or (key, config.algorithm) == ("lr", "DANN")
        if not is_theirs and value != "none":
            setattr(config, key, dict(value) if isinstance(value, dict) else value)
    if not is_benchmark:
        vars(config).update(selection_flags(vars(config)))
        rates = dict.fromkeys(
            ("lr", "dann_classifier_lr", "dann_featurizer_lr", "dann_discriminator_lr"), implied["lr"]
        )
        dataset_defaults[config.dataset] |= rates | {"dann_penalty_weight": 1.0}
    return implied


def _check(config: Namespace, their_algorithms: list[str]) -> None:
    for name, flag in FLAGS.items():
        if get_origin(flag.kind) is Annotated and not flag.is_list and getattr(config, name, None) is not None:
            try:
                convert(getattr(config, name), flag.kind)
            except ValueError as error:
                raise UserError(f"--{name} {error}.") from None
    check_checkout_flags(vars(config), their_algorithms)
    check_folder_flags(config_of(config))
    if getattr(config, "use_wandb", False):
        import_extra("wandb", "wandb", "--use_wandb")
    if config.algorithm in ("groupDRO", "IRM", "deepCORAL") and config.uniform_over_groups is False:
        raise UserError(f"WILDS's {config.algorithm} needs --uniform_over_groups true.")
    if config.resume and not config.save_last:
        raise UserError("WILDS resumes from its last model, so --resume needs --save_last true.")
