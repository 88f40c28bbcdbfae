"""A checkpoint's own classifier is reused only where its classes are ours."""

import logging
from collections.abc import Sequence

import torch
from torch import nn

from cdplugin.core.errors import listing
from cdplugin.data.records import class_name, value_key
from cdplugin.models.base import ModelSpec

log = logging.getLogger(__name__)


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
