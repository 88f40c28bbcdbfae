"""What a family of pretrained models must provide. `building.FAMILIES` lists them."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from cdplugin.core.errors import UserError, listing
from cdplugin.data.spellings import class_name, value_key
from cdplugin.models.checkpoints import Checkpoint
from cdplugin.models.classifier import Classifier
from cdplugin.models.spec import ModelSpec

Source = TypeVar("Source", bound=Checkpoint | str)  # a model's files, or the bare name of an image model in a library
Settings = dict[str, Any]  # the model's own --model_kwargs, such as dropout=0
log = logging.getLogger(__name__)


class Family(ABC, Generic[Source]):
    """An instance is one model. A family imports its library late, since a run on cached features needs none."""

    def __init__(self, source: Source) -> None:
        self.source = source

    @staticmethod
    @abstractmethod
    def accepts(source: Checkpoint | str) -> bool:
        """Whether that model is one of this family."""

    def identity(self) -> str:
        """Changes whenever the weights or the settings do. A family with bare names says what they stand for."""
        assert isinstance(self.source, Checkpoint)
        return self.source.identity(with_weights=True)

    def setup_identity(self) -> str | None:
        """The same for the configuration and the tokenizer, which are all that a fine-tuned run reads."""
        return self.source.identity(with_weights=False) if isinstance(self.source, Checkpoint) else None

    @abstractmethod
    def published(self, spec: ModelSpec, settings: Settings) -> ModelSpec:
        """`spec`, with what it leaves open of the pooling and the preprocessing as the model's makers have it."""

    @abstractmethod
    def build(self, spec: ModelSpec, settings: Settings, pretrained: bool, packed: bool) -> Classifier:
        """From a spec that `published` has filled in."""

    def as_it_is(self, spec: ModelSpec) -> Classifier | None:
        """A trained classifier with its makers' own preprocessing, or None unless its files hold a whole one."""
        return None


@torch.no_grad()
def match_head(head: nn.Module, their_classes: Sequence[str], spec: ModelSpec) -> None:
    """Puts the loaded rows of `head` in the order of our classes, or else starts it afresh."""
    if spec.classes is None:
        return
    theirs = [value_key(class_name(name)) for name in their_classes]
    ours = [value_key(name) for name in spec.classes]
    if sorted(theirs) == sorted(ours):
        order = [theirs.index(name) for name in ours]
        for parameter in head.parameters():
            parameter.copy_(parameter[order])
        return log.info("The classes of %s are this dataset's, so its head is reused, matched by name.", spec.name)
    if len(theirs) == len(ours):  # at any other size the loader has already replaced it
        for parameter in head.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)
            else:
                nn.init.zeros_(parameter)
    log.log(
        logging.WARNING if len(theirs) == len(ours) else logging.INFO,
        "The classes of %s (%s) are not this dataset's (%s), so it starts with a fresh head.",
        *(spec.name, listing(their_classes, 3), listing(spec.classes, 3)),
    )


def refuse_random_weights(spec: ModelSpec, names: Sequence[str]) -> None:
    """`names` are those below the head that were not loaded."""
    if names and not spec.has_own_weights:
        raise UserError(
            f"{len(names)} weights of {spec.name} are absent from its files or have another shape there "
            f"({listing(names, 2)}), and would be random. Correct the checkpoint, drop the --model_kwargs that resize "
            "it, or add pretrained=false to train from scratch."
        )
