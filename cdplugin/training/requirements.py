"""What a run asks of its algorithm and its model, checked before training."""

import logging
from pathlib import Path

from cdplugin.algorithms.base import Algorithm, TrainingSummary
from cdplugin.core import registry
from cdplugin.core.errors import UserError, unknown
from cdplugin.data.kinds import FEATURES
from cdplugin.data.stored import CHECKPOINT
from cdplugin.datasets.interface import Dataset, input_kind
from cdplugin.editors.names import editor_choices
from cdplugin.models.spec import ModelSpec, TrainedSpec
from cdplugin.runs.config import Options, RunConfig
from cdplugin.runs.flags import CHECKOUT_ONLY, FLAGS
from cdplugin.runs.label_use import COSTS
from cdplugin.training.hooks import HOOKS, AttributeUse, own_hook

log = logging.getLogger(__name__)


def build_algorithm(train: TrainingSummary, config: RunConfig) -> Algorithm:
    name, algorithm_class = config.algorithm, registry.algorithms.load(config.algorithm)
    algorithm = checked_algorithm(algorithm_class, name, train, config.algorithm_kwargs)
    for key in algorithm.defaults:
        if key not in FLAGS and key not in CHECKOUT_ONLY:
            log.warning("The defaults of %s name %r, which is no flag of run_expt.py and does nothing.", name, key)
    has_hooks = any(getattr(algorithm_class, hook) is not getattr(Algorithm, hook) for hook in HOOKS)
    if algorithm_class is not Algorithm and not has_hooks and not algorithm.defaults:
        log.warning("%s overrides none of the hooks (%s), so it trains as ERM.", name, ", ".join(HOOKS))
    if config.freeze_featurizer and "features" in algorithm.requires and own_hook(algorithm, "objective"):
        log.warning("--freeze_featurizer fixes the features, so a penalty of %s on them alone changes nothing.", name)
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


def _check(algorithm: Algorithm | type[Algorithm], name: str, train: TrainingSummary) -> None:
    if isinstance(algorithm.requires, str):
        raise UserError(f"The requires of {name} must be a set, such as {{{algorithm.requires!r}}}.")
    for requirement in algorithm.requires:
        if requirement not in COSTS:
            raise unknown(f"requirement of {name},", str(requirement), COSTS)
    if "editor" in algorithm.requires and train.editor is None:
        raise UserError(
            f"{name} needs an editor, and this dataset has none. Supply one with --dataset_kwargs editor=NAME, as one "
            f"of {', '.join(editor_choices())}. Images get one from masks=FOLDER, and a table from pair=COLUMN."
        )


def model_spec(dataset: Dataset, config: RunConfig) -> ModelSpec:
    kind = input_kind(dataset)
    if config.transform is not None and not config.transform.startswith(kind.transform_prefixes):
        raise UserError(f"--transform {config.transform} does not fit this dataset, which holds {kind.name}.")
    goes_on = config.resume and not config.overwrite and Path(config.log_dir, CHECKPOINT).is_file()
    has_own_weights = (goes_on or config.eval_only) and not config.freeze_featurizer
    return (TrainedSpec if has_own_weights else ModelSpec)(
        config.model,
        dataset.n_classes,
        kind.name,
        config.max_token_length,
        config.transform,
        config.target_resolution,
        dataset.original_resolution and tuple(dataset.original_resolution),
        config.resize_scale,
        config.additional_train_transform == "weak",
        dataset.rows.classes if hasattr(dataset, "rows") else None,  # a checkout's regression dataset has none
        n_features=len(dataset.get_input(0)) if kind is FEATURES else None,
        is_frozen=config.freeze_featurizer,
    )
