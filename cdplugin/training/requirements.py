"""What a run asks of its algorithm and its model, checked before training."""

import logging
from collections.abc import Sequence
from pathlib import Path

from cdplugin.algorithms.base import Algorithm, TrainingSummary
from cdplugin.core import registry
from cdplugin.core.errors import UserError, unknown
from cdplugin.data.kinds import FEATURES
from cdplugin.data.stored import CHECKPOINT
from cdplugin.datasets.interface import Dataset, input_kind
from cdplugin.models.base import ModelSpec, TrainedSpec
from cdplugin.runs.config import Options, RunConfig
from cdplugin.runs.flags import CHECKOUT_ONLY, FLAGS
from cdplugin.runs.label_use import COSTS, costs_of
from cdplugin.training.hooks import HOOKS, AttributeUse, own_hook

log = logging.getLogger(__name__)


def build_algorithm(train: TrainingSummary, config: RunConfig) -> Algorithm:
    algorithm_class = registry.algorithms.load(config.algorithm)
    algorithm = checked_algorithm(algorithm_class, config.algorithm, train, config.algorithm_kwargs)
    _warn_of_likely_mistakes(algorithm, config)
    return algorithm


def checked_algorithm(
    algorithm_class: type[Algorithm], name: str, train: TrainingSummary, options: Options
) -> Algorithm:
    _check(algorithm_class, name, train)
    use = None if registry.algorithms.is_ours(name) else AttributeUse(train)
    algorithm = algorithm_class(use.record(train) if use else train, **options)
    vars(algorithm)["_attribute_use"] = use
    if "_modules" not in vars(algorithm):
        raise UserError(f"The __init__ of {name} must begin with super().__init__(train).")
    _check(algorithm, name, train)  # its options may have changed what it requires
    return algorithm


def needs_of(algorithm: Algorithm) -> list[str]:
    return list(dict.fromkeys([*costs_of(algorithm.requires), *algorithm.needs]))


def _check(algorithm: Algorithm | type[Algorithm], name: str, train: TrainingSummary) -> None:
    if isinstance(algorithm.requires, str):
        raise UserError(f"The requires of {name} must be a set, such as {{{algorithm.requires!r}}}.")
    for requirement in algorithm.requires:
        if requirement not in COSTS:
            raise unknown(f"requirement of {name},", str(requirement), COSTS)
    if "editor" in algorithm.requires and train.editor is None:
        raise UserError(
            f"{name} needs an editor, and this dataset has none. Supply one with --dataset_kwargs editor=gender, "
            "editor=names, editor=identity, editor=words:FILE, editor=rewrites:FILE or editor=module:function. Images "
            "get one from masks=FOLDER, and a table can also mark its pairs with pair=COLUMN."
        )


def _warn_of_likely_mistakes(algorithm: Algorithm, config: RunConfig) -> None:
    name = config.algorithm
    for key in algorithm.defaults:
        if key not in FLAGS and key not in CHECKOUT_ONLY:
            log.warning("The defaults of %s name %r, which is no flag of run_expt.py and does nothing.", name, key)
    overrides_a_hook = any(getattr(type(algorithm), hook) is not getattr(Algorithm, hook) for hook in HOOKS)
    if type(algorithm) is not Algorithm and not overrides_a_hook and not algorithm.defaults:
        log.warning("%s overrides none of the hooks (%s), so it trains as ERM.", name, ", ".join(HOOKS))
    if config.freeze_featurizer and "features" in algorithm.requires and own_hook(algorithm, "objective"):
        log.warning("--freeze_featurizer fixes the features, so a penalty of %s on them alone changes nothing.", name)


def model_spec(dataset: Dataset, config: RunConfig) -> ModelSpec:
    def pair(resolution: Sequence[int] | None) -> tuple[int, ...] | None:
        return None if resolution is None else tuple(resolution)

    kind = input_kind(dataset)
    if config.transform is not None and not config.transform.startswith(kind.transform_prefixes):
        raise UserError(f"--transform {config.transform} does not fit this dataset, which holds {kind.name}.")
    return (TrainedSpec if _has_own_weights(config) else ModelSpec)(
        config.model,
        dataset.n_classes,
        kind.name,
        config.max_token_length,
        config.transform,
        pair(config.target_resolution),
        pair(dataset.original_resolution),
        config.resize_scale,
        config.additional_train_transform == "weak",
        dataset.rows.classes if hasattr(dataset, "rows") else None,  # a checkout's regression dataset has none
        n_features=len(dataset.get_input(0)) if kind is FEATURES else None,
        is_frozen=config.freeze_featurizer,
    )


def _has_own_weights(config: RunConfig) -> bool:
    goes_on = config.resume and not config.overwrite and Path(config.log_dir, CHECKPOINT).is_file()
    return (goes_on or config.eval_only) and not config.freeze_featurizer
