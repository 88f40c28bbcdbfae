"""From typed flags to a run's full settings, with everything checked that needs no data."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from cdplugin.core import registry
from cdplugin.core.errors import UserError, unknown
from cdplugin.core.options import checked_options, literal
from cdplugin.evaluation.summary import lower_is_better
from cdplugin.runs.flags import CHECKOUT_FLAGS, FLAGS

Layer = Mapping[str, Any]
# The paper's recipe, with the schedule and clipping that WILDS gives DistilBERT.
TEXT_RECIPE = {
    "optimizer": "AdamW",
    "lr": 1e-5,
    "weight_decay": 0.01,
    "max_grad_norm": 1.0,
    "scheduler": "linear_schedule_with_warmup",
    "batch_size": 16,
    "n_epochs": 5,
}
IMAGE_RECIPE = {**TEXT_RECIPE, "lr": 1e-4, "max_grad_norm": 0.0, "batch_size": 32, "n_epochs": 10}
FROZEN_RECIPE = {**TEXT_RECIPE, "lr": 1e-3, "max_grad_norm": 0.0, "batch_size": 64, "n_epochs": 10}
_LAST_RESORT = {"val_metric": "acc_wg", "groupby_fields": ["group"]}
_SAMPLER = {"train_loader": "standard", "distinct_groups": True, "n_groups_per_batch": 4}


def implied_flags(given: Layer) -> dict[str, Any]:
    """What the preset, the model and the dataset imply, for either host. Typed flags outrank these."""
    dataset = registry.datasets.load(given["dataset"])
    own = getattr(dataset, "defaults", {})
    own = own(given.get("dataset_kwargs", {})) if callable(own) else own
    if hasattr(dataset, "scheme_defaults"):
        own = own | dataset.scheme_defaults(given.get("split_scheme") or "official")
    preset = preset_of(given["dataset"], given.get("preset"))
    model = given.get("model") or preset.get("model") or own.get("model")
    if model is None:
        raise UserError(f"The dataset {given['dataset']} has no default model. Name one with --model.")
    recipe = IMAGE_RECIPE if str(own.get("transform")).startswith("image") else TEXT_RECIPE
    if model in registry.models:
        recipe = {**recipe, "max_grad_norm": 0.0, **getattr(registry.models.load(model), "defaults", {})}
    # A rate that suits a dataset's own model would wreck a model of another kind.
    is_another_kind = model != own.get("model") and (model in registry.models or own.get("model") in registry.models)
    layers = [preset, recipe, own] if is_another_kind else [preset, own, recipe]
    if given.get("freeze_featurizer"):
        layers.insert(0, FROZEN_RECIPE)
    return _merged([given, *layers, _LAST_RESORT])


def preset_of(dataset: str, name: str | None) -> Layer:
    presets = getattr(registry.datasets.load(dataset), "presets", {}) if dataset in registry.datasets else {}
    if name is not None and name not in presets:
        raise unknown(f"{dataset} preset", name, presets)
    return presets.get(name, {})


def _merged(layers: list[Layer]) -> dict[str, Any]:
    """Earlier layers win. An optimiser's or schedule's options come only from layers that chose it."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(value, dict):
                owner = name.removesuffix("_kwargs")
                chose_another = owner in layer and merged.get(owner, layer[owner]) != layer[owner]
                is_skipped = owner in ("optimizer", "scheduler") and chose_another
                merged[name] = ({} if is_skipped else value) | merged.get(name, {})
            elif merged.get(name) is None:
                merged[name] = value
    return merged


def resolve(typed: Layer) -> Namespace:
    """The settings of a run in the built-in runner."""
    from cdplugin.datasets.loading import checked_dataset_options
    from cdplugin.models.building import checked_model_options

    given = {"dataset": FLAGS["dataset"].default, **typed}
    if "algorithm" not in given:
        raise UserError(f"Name an algorithm with --algorithm: {', '.join(registry.algorithms.targets)}.")
    name = given["algorithm"]
    if name in CHECKOUT_FLAGS and name not in registry.algorithms:
        raise UserError(f"{name} is WILDS's own algorithm. Add --wilds_dir PATH_TO_A_WILDS_CHECKOUT.")
    algorithm = registry.algorithms.load(name)
    check_algorithm_flags(name, given)
    options = dict(given.get("algorithm_kwargs", {}))
    if "group_dro_step_size" in given:
        options["step_size"] = given.pop("group_dro_step_size")
    given["algorithm_kwargs"] = checked_options(algorithm, options, name)
    given["dataset_kwargs"] = checked_dataset_options(given["dataset"], given.get("dataset_kwargs", {}))
    fallbacks: Layer = {key: {} if flag.kind is dict else flag.default for key, flag in FLAGS.items()}
    config = Namespace(**_merged([implied_flags(_merged([given, algorithm.defaults])), _SAMPLER, fallbacks]))
    own, common = checked_model_options(config.model, config.model_kwargs)
    config.model_kwargs = own | common
    for key in ("loader_kwargs", "optimizer_kwargs", "scheduler_kwargs", "wandb_kwargs"):
        setattr(config, key, {option: literal(value) for option, value in getattr(config, key).items()})
    if config.uniform_over_groups is None:
        config.uniform_over_groups = config.train_loader == "group"
    settle_selection(config)
    check_folder_flags(config)
    _check_combinations(config, given)
    return config


def settle_selection(config: Namespace) -> None:
    metric = config.val_metric.partition(":")[0]
    if config.val_metric_decreasing is None:
        config.val_metric_decreasing = lower_is_better(metric)
    wanted = config.eval_splits or []
    on_pairs = metric in registry.metrics and getattr(registry.metrics.load(metric), "on_pairs", False)
    if on_pairs or "val_flipped" in wanted:
        config.dataset_kwargs = {**config.dataset_kwargs, "val_flipped": True}


def check_algorithm_flags(algorithm: str, given: Layer) -> None:
    owners = {**CHECKOUT_FLAGS, "groupDRO": "group_dro_step_size"}
    for owner, names in owners.items():
        for name in names.split():
            if owner not in ("", algorithm) and given.get(name) not in (None, False):
                raise UserError(f"--{name} is an option of {owner}, not of {algorithm}. Drop it.")


def check_checkout_flags(given: Layer, their_algorithms: list[str]) -> None:
    name = given["algorithm"]
    check_algorithm_flags(name, given)
    for flag in ("checkpoint_every", "freeze_featurizer", "precision"):
        if given.get(flag, FLAGS[flag].default) != FLAGS[flag].default:
            raise UserError(f"--{flag} belongs to the built-in runner. Drop it, or drop --wilds_dir.")
    if name in their_algorithms and given.get("algorithm_kwargs"):
        raise UserError(f"Under --wilds_dir, {name} is WILDS's own and takes WILDS's flags, not --algorithm_kwargs.")
    if name not in their_algorithms and registry.algorithms.load(name).fits_on_validation:
        raise UserError(f"{name} refits on validation data, which only the built-in runner does. Drop --wilds_dir.")


def check_folder_flags(config: Namespace) -> None:
    if config.overwrite and (config.resume or config.eval_only):
        raise UserError("--overwrite would delete the run that --resume or --eval_only needs. Choose one.")
    if config.eval_epoch is not None and not config.eval_only:
        raise UserError("--eval_epoch applies only with --eval_only.")


def _check_combinations(config: Namespace, given: Layer) -> None:
    for name in ("n_groups_per_batch", "distinct_groups"):
        if name in given and config.train_loader == "standard":
            raise UserError(f"--{name} applies only with --train_loader group.")
    if config.target_resolution is not None and len(config.target_resolution) != 2:
        raise UserError("--target_resolution takes a height and a width, such as 224 224.")
    if config.device is not None and len(config.device) > 1:
        raise UserError("For several GPUs, start the run with torchrun or accelerate launch, and drop --device.")
    if (config.scheduler == "ReduceLROnPlateau") != (config.scheduler_metric_name is not None):
        raise UserError("--scheduler ReduceLROnPlateau and --scheduler_metric_name go together.")
    if config.freeze_featurizer:
        if config.model in registry.models.own or config.model_kwargs.get("pretrained") is False:
            raise UserError(f"--freeze_featurizer needs pretrained weights, and {config.model} has none here.")
        if config.additional_train_transform:
            raise UserError("--freeze_featurizer computes features once, so it cannot use random transforms.")


def editor_file(dataset_options: Layer) -> tuple[str, str] | None:
    """The kind and the path of an editor that is read from a file."""
    kind, _, path = str(dataset_options.get("editor")).partition(":")
    return (kind, path) if kind in ("words", "rewrites") else None


def result_settings(config: Layer) -> dict[str, Any]:
    """The settings that shape a result. Where a file or the checkout lies does not: its content does."""
    settings = {key: value for key, value in config.items() if key not in FLAGS or FLAGS[key].shapes_result}
    settings["dataset_kwargs"] = {k: v for k, v in config.get("dataset_kwargs", {}).items() if k != "path"}
    if file_editor := editor_file(settings["dataset_kwargs"]):
        settings["dataset_kwargs"]["editor"] = file_editor[0]
    settings["wilds_dir"] = bool(config.get("wilds_dir"))
    settings.pop("input_rules", None)  # they show in the data's fingerprint where they matter
    if config.get("train_loader") == "standard":
        settings.pop("n_groups_per_batch", None)
    return settings


def input_rules_of(config: Layer) -> int:
    """Of a stored run, which may be older than this setting."""
    return config.get("input_rules", 1)
