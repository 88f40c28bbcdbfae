"""From the flags that were given to a run's full settings, with everything checked that needs no data."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from cdplugin.algorithms.base import Algorithm
from cdplugin.core import registry
from cdplugin.core.devices import has_bf16, has_onednn, is_launched
from cdplugin.core.errors import UserError, unknown
from cdplugin.core.global_state import restored_import_path
from cdplugin.core.options import checked_options, literal, with_defaults
from cdplugin.data.kinds import IMAGE, KINDS, InputKind, kind_for_transform
from cdplugin.datasets.loading import DatasetEntry, checked_dataset_options
from cdplugin.evaluation.metrics import marks_of
from cdplugin.models.building import checked_model_options
from cdplugin.runs.comparing import with_its_code
from cdplugin.runs.config import RunConfig, options_in
from cdplugin.runs.flags import CHECKOUT_FLAGS, FLAGS, SGD_FLAGS, checked_flags

Layer = Mapping[str, Any]  # some flags, by name
_FROZEN_RECIPE = {
    "optimizer": "AdamW",
    "lr": 1e-3,
    "weight_decay": 0.01,
    "max_grad_norm": 0.0,
    "scheduler": "linear_schedule_with_warmup",
    "batch_size": 64,
    "n_epochs": 10,
}
_LAST_RESORT = {"val_metric": "acc_wg", "groupby_fields": ["group"]}
_SAMPLER = {"train_loader": "standard", "distinct_groups": True, "n_groups_per_batch": 4}
_DECLARED: Layer = {name: {} if flag.kind is dict else flag.default for name, flag in FLAGS.items()}
_IN_A_CHECKOUT: Layer = {  # the values that a checkout can serve
    "base": (),
    "checkpoint_every": (),
    "solver": ("sgd",),
    "freeze_featurizer": (False,),
    "precision": ("auto", "fp32"),
}
_SMALL_BATCHES, _FEWEST_BATCHES = (8, 16, 32), 24


@restored_import_path()
def resolve(values: Mapping[str, object]) -> RunConfig:
    """The settings of a run in the built-in runner, from Python's values or typed words by the names of their flags."""
    typed = _with_what_a_repair_implies(checked_flags(values))
    algorithm = _algorithm_of(typed)
    given = _with_checked_options(typed, algorithm)
    settings = _merged([implied_flags(given, algorithm.defaults), _SAMPLER, _DECLARED])
    own, common = checked_model_options(settings["model"], settings["model_kwargs"])
    settings["model_kwargs"] = own | common
    for name in ("loader_kwargs", "optimizer_kwargs", "scheduler_kwargs", "wandb_kwargs"):
        settings[name] = {option: literal(value) for option, value in settings[name].items()}
    if settings["uniform_over_groups"] is None:
        settings["uniform_over_groups"] = settings["train_loader"] == "group"
    settings |= solver_flags(algorithm, settings, typed) | selection_flags(settings)
    config = RunConfig.from_stored(settings, typed)
    check_folder_flags(config)
    _check_combinations(config)
    return with_its_code(with_every_option(config))


def _with_what_a_repair_implies(typed: dict[str, Any]) -> dict[str, Any]:
    """Its model is never trained, and only gives the features from which a head reads the attribute."""
    options = options_in(typed, "dataset_kwargs")
    if "base" not in typed and "base_score" not in options:
        return typed
    if "base" in typed and "base_score" in options:
        raise UserError("--base and base_score both give the model to repair. Drop one.")
    typed = {"algorithm": "PriorCorrectedERM"} | typed
    steering = [*SGD_FLAGS, "algorithm_kwargs", "solver", "weight_decay", "preset", "save_step", "eval_epoch"]
    idle = ["algorithm"] * (typed["algorithm"] != "PriorCorrectedERM") + [name for name in steering if name in typed]
    if idle:
        raise UserError(f"A repair trains no model for the label, so --{idle[0]} does nothing. Drop it.")
    implied: dict[str, Any] = implied_flags({"dataset": _DECLARED["dataset"]} | typed, {})
    model = implied["model"] if "model" in typed or implied.get("transform") != "bert" else "bag_of_words"
    if model in ("mlp", "small_cnn"):
        raise UserError(f"A repair would leave {model} untrained. Name a pretrained --model, or linear for features.")
    return typed | {"model": model} | ({} if model in ("linear", "bag_of_words") else {"freeze_featurizer": True})


def _algorithm_of(typed: Layer) -> type[Algorithm]:
    if (name := typed.get("algorithm")) is None:
        raise UserError(f"Name an algorithm with --algorithm: {', '.join(registry.algorithms.targets)}.")
    if name in CHECKOUT_FLAGS and name not in registry.algorithms:
        raise UserError(f"{name} is WILDS's own algorithm. Add --wilds_dir PATH_TO_A_WILDS_CHECKOUT.")
    return registry.algorithms.load(name)


def _with_checked_options(typed: Layer, algorithm: type[Algorithm]) -> Layer:
    given = _merged([typed, {name: _DECLARED[name] for name in ("dataset", "dataset_kwargs", "algorithm_kwargs")}])
    check_algorithm_flags(given["algorithm"], given)
    if "group_dro_step_size" in given:
        given["algorithm_kwargs"]["step_size"] = given.pop("group_dro_step_size")
    given["algorithm_kwargs"] = checked_options(algorithm, given["algorithm_kwargs"], given["algorithm"])
    given["dataset_kwargs"] = checked_dataset_options(given["dataset"], given["dataset_kwargs"])
    return given


def with_every_option(config: RunConfig, has_our_algorithm: bool = True) -> RunConfig:
    """Writes the options' defaults out, so that a later change of one cannot change this run."""
    owners = {"algorithm": registry.algorithms, "model": registry.models, "dataset": registry.datasets}
    defaulted, resolved = [], dict[str, Any]()
    if config.precision == "auto":
        config = replace(config, typed={name: value for name, value in config.typed.items() if name != "precision"})
        # Our small models gain nothing from bf16, a user's may not bear it, and a head on images moved too far in it
        # (docs/results.md). Any other waits for its device.
        is_a_head_on_images = config.freeze_featurizer and kind_for_transform(config.transform) is IMAGE
        if config.wilds_dir or config.model in registry.models or is_a_head_on_images:
            resolved["precision"] = "fp32"
    for owner, known in owners.items():
        name, flag = getattr(config, owner), f"{owner}_kwargs"
        if has_our_algorithm if owner == "algorithm" else name in known:
            resolved[flag] = with_defaults(known.load(name), getattr(config, flag))
            defaulted += [f"{flag}.{option}" for option in resolved[flag] if option not in getattr(config, flag)]
    for name, flag_kind in FLAGS.items():
        if name in ("optimizer_kwargs", "scheduler_kwargs"):
            defaulted += [f"{name}.{key}" for key in getattr(config, name) if not config.is_typed(name, key)]
        elif flag_kind.shapes_result and flag_kind.kind is not dict and name not in config.typed:
            defaulted.append(name)
    return replace(config, defaulted=tuple(defaulted), **resolved)


def with_batches_for(n_rows: int, config: RunConfig) -> RunConfig:
    """A bag of words learns too little from a small table in a few large batches, so its default ones shrink."""
    is_a_bag = config.dataset == "table" and config.model == "bag_of_words"
    defaults = registry.algorithms.load(config.algorithm).defaults if config.algorithm in registry.algorithms else {}
    if not is_a_bag or "batch_size" in {**config.typed, **defaults}:
        return config
    size = next((size for size in _SMALL_BATCHES if n_rows < size * _FEWEST_BATCHES), config.batch_size)
    return replace(config, batch_size=size)


def precision_on(device: torch.device, config: RunConfig) -> str:
    """What a run computes in here. One that has moved to a device without its precision goes on in fp32."""
    has_it = {"bf16": has_bf16(device), "fp16": device.type == "cuda", "int8": has_onednn(device)}
    if has_it.get(config.precision, True):
        return config.precision
    if "precision" not in config.typed:
        return "fp32"
    if config.precision == "bf16":  # torch emulates it
        return "bf16"
    needed = "a GPU with CUDA" if config.precision == "fp16" else "an x86 processor with AVX2, and --device cpu"
    raise UserError(f"--precision {config.precision} needs {needed}. Drop it.")


def implied_flags(typed: Layer, algorithm_defaults: Layer) -> dict[str, object]:
    """The typed flags, and below them what the algorithm, the preset, the model and the dataset imply."""
    given = _merged([typed, algorithm_defaults])
    dataset = DatasetEntry.named(given["dataset"])
    own: Layer = dataset.flags(given.get("dataset_kwargs", {}), given.get("split_scheme") or "official")
    preset = preset_of(given["dataset"], given.get("preset"))
    model = given.get("model") or preset.get("model") or own.get("model")
    if model is None:
        raise UserError(f"The dataset {given['dataset']} has no default model. Name one with --model.")
    recipe, usual = kind_for_transform(own.get("transform")).recipe, own.get("model")
    # A rate that suits a dataset's own model would wreck a model of another kind.
    is_another_kind = usual not in (None, model) and (model in registry.models or usual in registry.models)
    if model in registry.models:
        declared = getattr(registry.models.load(model), "defaults", None)
        # A user's model that declares nothing starts from scratch, unless the dataset is made for fine-tuning.
        if declared is None and (usual is None or usual in registry.models):
            like = str(usual) if registry.models.is_ours(usual) else "mlp"
            declared, is_another_kind = getattr(registry.models.load(like), "defaults", None), False
        recipe = {**recipe, "max_grad_norm": 0.0, **(declared or {})}
    layers = [preset, recipe, own] if is_another_kind else [preset, own, recipe]
    if given.get("freeze_featurizer"):
        layers.insert(0, _FROZEN_RECIPE)
    return _merged([given, *layers, _LAST_RESORT])


def preset_of(dataset: str, name: str | None) -> Layer:
    presets = DatasetEntry.named(dataset).presets if dataset in registry.datasets else {}
    if name is None:
        return {}
    if name not in presets:
        raise unknown(f"{dataset} preset", name, presets)
    return presets[name]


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


def selection_flags(settings: Layer) -> dict[str, object]:
    """What follows from --val_metric and --eval_splits: the metric's direction, and a flipped validation split."""
    marks = marks_of(settings["val_metric"].partition(":")[0])
    implied: dict[str, Any] = {}
    if settings["val_metric_decreasing"] is None:
        implied["val_metric_decreasing"] = marks.lower_is_better
    if marks.on_pairs or "val_flipped" in (settings["eval_splits"] or []):
        implied["dataset_kwargs"] = {**settings["dataset_kwargs"], "val_flipped": True}
    return implied


def check_algorithm_flags(algorithm: str, given: Layer) -> None:
    owners = {**CHECKOUT_FLAGS, "groupDRO": "group_dro_step_size"}
    for owner, names in owners.items():
        for name in names.split():
            if owner not in ("", algorithm) and given.get(name) not in (None, False):
                raise UserError(f"--{name} is an option of {owner}, not of {algorithm}. Drop it.")


def check_checkout_flags(given: Layer, their_algorithms: list[str]) -> None:
    name = given["algorithm"]
    check_algorithm_flags(name, given)
    for flag, values in _IN_A_CHECKOUT.items():
        if given.get(flag) not in (None, *values):
            raise UserError(f"--{flag} belongs to the built-in runner. Drop it, or drop --wilds_dir.")
    if "base_score" in options_in(given, "dataset_kwargs"):
        raise UserError("A repair trains no model, so it has no use for a checkout. Drop --wilds_dir.")
    if name in their_algorithms and given.get("algorithm_kwargs"):
        raise UserError(f"Under --wilds_dir, {name} is WILDS's own and takes WILDS's flags, not --algorithm_kwargs.")


def check_folder_flags(config: RunConfig) -> None:
    if config.overwrite and (config.resume or config.eval_only):
        raise UserError("--overwrite would delete the run that --resume or --eval_only needs. Choose one.")
    if config.eval_epoch is not None and not config.eval_only:
        raise UserError("--eval_epoch applies only with --eval_only.")
    if config.is_dialled and not config.save_best:
        raise UserError("--max_cost and a repair build on the selected model. Drop --save_best false.")


def _check_combinations(config: RunConfig) -> None:
    for name in ("n_groups_per_batch", "distinct_groups"):
        if name in config.typed and config.train_loader == "standard":
            raise UserError(f"--{name} applies only with --train_loader group.")
    if config.target_resolution is not None and len(config.target_resolution) != 2:
        raise UserError("--target_resolution takes a height and a width, such as 224 224.")
    if config.device is not None and len(config.device) > 1:
        raise UserError("For several GPUs, start the run with torchrun or accelerate launch, and drop --device.")
    if (config.scheduler == "ReduceLROnPlateau") != (config.scheduler_metric_name is not None):
        raise UserError("--scheduler ReduceLROnPlateau and --scheduler_metric_name go together.")
    if config.precision == "int8" and not config.freeze_featurizer:
        raise UserError("--precision int8 cannot train weights. Add --freeze_featurizer, or drop it.")
    if config.freeze_featurizer:
        if registry.models.is_ours(config.model) or config.model_kwargs.get("pretrained") is False:
            raise UserError(f"--freeze_featurizer needs pretrained weights, and {config.model} has none here.")
        if config.additional_train_transform:
            raise UserError("--freeze_featurizer computes features once, so it cannot use random transforms.")


def check_idle_flags(config: RunConfig, kind: InputKind | None, has_gpu: bool, has_begun: bool = False) -> None:
    """A run that has begun goes on with the settings that it stored, whatever they do."""
    for flag, reason in _idle_flags(config, kind, has_gpu):
        if flag in config.typed and not (has_begun and FLAGS[flag].shapes_result):
            raise UserError(f"--{flag} does nothing here: {reason}. Drop it.")


def _idle_flags(config: RunConfig, kind: InputKind | None, has_gpu: bool) -> Iterator[tuple[str, str]]:
    if kind is not None:
        for other in KINDS.values():
            reason = f"it is for {other.name} inputs, and {config.dataset} holds {kind.name}"
            yield from ((flag, reason) for flag in other.own_flags if flag not in kind.own_flags)
        if not str(config.transform).startswith("image_resize"):
            yield "resize_scale", "it is for --transform image_resize and image_resize_and_center_crop"
    if config.typed.get("device") != ["cpu"] and not has_gpu:
        yield "device", "it chooses a GPU, and torch finds none"
    if config.precision != "fp32" and config.model == "linear" and registry.models.is_ours("linear"):
        yield "precision", "a last layer stays in single precision, and this model has no other"
    elif config.precision != "fp32" and config.freeze_featurizer and config.model in registry.models:
        yield "precision", "a plugin's frozen encoder stays in fp32, since a run knows it only by its numbers"
    if config.scheduler != "ReduceLROnPlateau" and not config.wilds_dir:
        yield "scheduler_metric_split", "it is for --scheduler ReduceLROnPlateau"


_HOOKS_OF_SGD = {
    "augment": "it draws new inputs at every step",
    "views": "it draws new inputs at every step",
    "choose_batches": "it chooses its batches",
    "mix_batch": "it mixes rows anew at every step",
    "around_step": "it acts around the optimiser's step",
    "build": "it trains parameters of its own",
    "objective": "its objective needs more than the logits",
}


def solver_flags(algorithm: type[Algorithm], settings: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """The solver, which is exact wherever it can be unless another is asked for, and what follows from it."""
    obstacle, for_sgd = obstacle_to_exact(algorithm, settings), [name for name in SGD_FLAGS if name in typed]
    if settings["solver"] == "sgd" or (settings["solver"] is None and (obstacle or for_sgd)):
        return {"solver": "sgd"}
    if obstacle:
        raise UserError(f"--solver exact cannot fit {settings['algorithm']}: {obstacle}. Use --solver sgd.")
    if for_sgd:
        raise UserError(f"--{for_sgd[0]} does nothing with --solver exact, which takes no steps. Drop one of the two.")
    return {"solver": "exact", "n_epochs": 1, "weight_decay": typed.get("weight_decay")}  # None tries the whole path


def has_linear_head(flags: Mapping[str, object]) -> bool:
    """Whether a linear layer is all that the run trains."""
    has_features = flags.get("dataset") == "table" and options_in(flags, "dataset_kwargs").get("features")
    is_linear = flags["model"] == "linear" if flags.get("model") else bool(has_features)
    return bool(flags.get("freeze_featurizer")) or (is_linear and registry.models.is_ours("linear"))


def obstacle_to_exact(algorithm: type[Algorithm], flags: Mapping[str, Any]) -> str | None:
    """Why a run with these flags cannot use --solver exact, or None if it can."""
    if flags.get("wilds_dir"):
        return "a WILDS checkout trains in its own way"
    if is_launched():
        return "it needs one process, and torchrun or accelerate launch has started several"
    if not has_linear_head(flags):
        return "it has no linear head without --freeze_featurizer or --model linear"
    for hook, reason in _HOOKS_OF_SGD.items():
        if getattr(algorithm, hook) is not getattr(Algorithm, hook):
            return reason
    # A subclass that replaces the loss does not inherit what was said of the old one.
    latest = next(own for own in map(vars, algorithm.__mro__) if "loss" in own or "has_convex_loss" in own)
    if not latest.get("has_convex_loss"):
        return "its loss may change from step to step, as it does not declare has_convex_loss"
    sampling = {**algorithm.defaults, **flags}
    if sampling.get("uniform_over_groups") or sampling.get("train_loader") == "group":
        return "it samples its batches by group"
    return None
