"""A checkout's datasets with our attribute, and our models inside a checkout."""

import logging
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms import Normalize

from cdplugin.core import registry
from cdplugin.core.errors import UserError
from cdplugin.core.options import literal
from cdplugin.core.patches import old_pandas
from cdplugin.data.kinds import FEATURES
from cdplugin.datasets.benchmarks import NOT_CLASSES, with_attribute
from cdplugin.datasets.interface import Dataset, find_input_kind
from cdplugin.datasets.loading import with_counterfactuals
from cdplugin.datasets.preparation import Preparation
from cdplugin.hosts.wilds.repairs import repair_for
from cdplugin.hosts.wilds.settings import config_of, is_our_model
from cdplugin.models.building import as_begun, build_model, pinned
from cdplugin.models.classifier import Classifier
from cdplugin.models.hub import commit_of, model_folder
from cdplugin.models.pixels import ImagePreprocess, fitted_scale
from cdplugin.models.spec import ModelSpec
from cdplugin.runs.config import RunConfig
from cdplugin.runs.weights import load_tensors, model_weights, restore_model
from cdplugin.training.requirements import model_spec

_OUR_OPTIONS = ("attribute", "min_group_size", "editor", "val_flipped")
log = logging.getLogger(__name__)


def their_dataset(load: Callable[..., Any], name: str, version: Any, unlabeled: bool, options: dict[str, Any]) -> Any:
    theirs = {key: literal(value) for key, value in options.items() if key not in _OUR_OPTIONS}
    repair_for(name, options, unlabeled)
    try:
        with old_pandas():
            return load(name, version, unlabeled, **theirs)
    except (FileNotFoundError, TypeError) as error:
        raise UserError(str(error)) from None


def with_our_rows(
    dataset: Any, options: dict[str, Any], config: Namespace, is_required: bool, preparation: Preparation
) -> Dataset | None:
    """None for a dataset that our metrics do not fit, which must still run as it does without us."""
    try:
        if config.process_outputs_function != "multiclass_logits_to_pred":
            raise UserError(NOT_CLASSES.format(config.dataset))
        attribute = options.get("attribute") or _domain_fields(config)
        with_attribute(dataset, attribute, literal(options.get("min_group_size")))
    except UserError as error:
        if is_required or options.keys() & _OUR_OPTIONS:
            raise
        log.warning("This run gets WILDS's metrics only. %s", error)
        return None
    val_flipped = literal(options.get("val_flipped", False))
    return with_counterfactuals(dataset, preparation, editor=options.get("editor"), val_flipped=val_flipped)


def _domain_fields(config: Namespace) -> str:
    """The benchmark's own, whatever --groupby_fields says."""
    tables = import_module("configs.datasets")
    by_scheme = tables.split_defaults.get(config.dataset, {}).get(config.split_scheme, {})
    own = by_scheme | tables.dataset_defaults[config.dataset]
    return ",".join(field for field in own.get("groupby_fields") or [] if field != "y")


class Models:
    """Builds one run's model and transforms. Each public method wraps the WILDS function of the same name."""

    def __init__(self, stored: Mapping[str, Any] | None) -> None:
        self._stored = stored  # the `model` of a run that has begun
        self._unused: Classifier | None = None
        self._spec: ModelSpec | None = None  # of a model of ours
        self._revision: str | None = None  # of WILDS's BERT

    def spec_of(self, dataset: Dataset, config: RunConfig) -> ModelSpec:
        """What the run stores of its model, once the transforms are built."""
        spec = replace(model_spec(dataset, config), revision=self._revision)
        return as_begun(spec, asdict(self._spec) if self._spec else self._stored)

    def initialize_transform(
        self,
        original: Callable[..., Any],
        transform_name: str | None,
        config: Namespace,
        dataset: Any,
        is_training: bool,
        additional_transform_name: str | None = None,
    ) -> Any:
        arguments = dataset, is_training, additional_transform_name
        if is_our_model(config):
            self._spec = pinned(model_spec(dataset, config_of(config)), config.model_kwargs, self._stored)
            self._unused = self._unused or build_model(self._spec, config.model_kwargs)
            preprocess = self._unused.preprocess
            if not (isinstance(preprocess, ImagePreprocess) and config.additional_train_transform):
                return preprocess.padded
            # Only WILDS has its augmentations, but their size and scale must be our model's.
            sizes = {"target_resolution": preprocess.resolution, "resize_scale": preprocess.resize_scale}
            transform = original(transform_name or "image_base", Namespace(**vars(config) | sizes), *arguments)
            if not self._spec.augments_on_imagenet_scale:
                _set_normalisation(transform, preprocess)
            return transform
        if find_input_kind(dataset) is FEATURES and config.dataset in registry.datasets:
            raise UserError(f"The model {config.model} does not read features, which this dataset holds.")
        if transform_name == "bert":
            if "bert" not in config.model:
                raise UserError(f"The model {config.model} does not read text, which this dataset holds.")
            folder = model_folder(config.model, (self._stored or {}).get("revision"))
            self._revision = commit_of(folder)
            return _bert_transform(folder, config, dataset)
        if transform_name == "image_resize_and_center_crop" and config.target_resolution and config.resize_scale:
            scale = fitted_scale(self.spec_of(dataset, config_of(config)), config.target_resolution)
            config = Namespace(**vars(config) | {"resize_scale": scale})
        return original(transform_name, config, *arguments)

    def initialize_model(
        self, original: Callable[..., Any], config: Namespace, d_out: int, is_featurizer: bool = False
    ) -> Any:
        if not is_our_model(config):
            return original(config, d_out, is_featurizer)
        if config.use_data_parallel or config.load_featurizer_only:
            raise UserError(f"Under --wilds_dir, {config.model} takes one --device, and no --load_featurizer_only.")
        assert self._spec is not None
        model, self._unused = self._unused or build_model(self._spec, config.model_kwargs), None
        if config.pretrained_model_path:
            restore_model(model, model_weights(load_tensors(Path(config.pretrained_model_path))))
        vars(model)["needs_y"] = False
        if not is_featurizer:
            return model
        head = model.last_layer()
        model.network.set_submodule(model.last_layer_name(), nn.Identity())
        vars(model)["d_out"], head.needs_y = head.in_features, False
        return model, head


def _set_normalisation(transform: Any, preprocess: ImagePreprocess) -> None:
    if isinstance(transform, Normalize):
        transform.mean, transform.std = preprocess.mean, preprocess.std
    for step in getattr(transform, "transforms", None) or getattr(transform, "transformations", ()):
        _set_normalisation(step, preprocess)


def _bert_transform(folder: Path, config: Namespace, dataset: Any) -> Callable[[Any], Tensor]:
    """WILDS's own is a closure, which spawned workers cannot unpickle."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    if config.max_token_length is None:  # WILDS pads every text to this, so take the least that cuts nothing
        texts = [dataset.get_input(i) for i in range(len(dataset))]
        if getattr(dataset, "editor", None) is not None:
            texts += list(dataset.editor.every_outcome(texts, len(dataset.rows.z.values)))
        config.max_token_length = max(map(len, tokenizer(list(set(texts)), truncation=True)["input_ids"]))
    fields = ["input_ids", "attention_mask", *(["token_type_ids"] if config.model == "bert-base-uncased" else [])]
    return partial(_padded_tokens, tokenizer, config.max_token_length, fields)


def _padded_tokens(tokenizer: Any, length: int, fields: list[str], x: str | tuple[str, str]) -> Tensor:
    tokens = tokenizer(*([x] if isinstance(x, str) else x), padding="max_length", truncation=True, max_length=length)
    return torch.tensor([tokens[field] for field in fields]).T
