"""Hugging Face checkpoints: the network with its weights, for text and for images."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from safetensors import SafetensorError

from cdplugin.core.errors import UserError, first_line, listing, unknown
from cdplugin.models.base import Classifier, ModelSpec
from cdplugin.models.heads import match_head
from cdplugin.models.huggingface_images import image_classifier
from cdplugin.models.huggingface_text import text_classifier

_WRAPPERS = r"^(_orig_mod\.|module\.)+"  # what torch.compile and DistributedDataParallel put before every name
log = logging.getLogger(__name__)


class _Family(NamedTuple):
    """What loads a network and its preprocessing for one kind of input."""

    network: str  # the name of a class in transformers
    processor: str
    classifier: Callable[..., Classifier]


_FAMILIES = {
    "text": _Family("AutoModelForSequenceClassification", "AutoTokenizer", text_classifier),
    "text_pair": _Family("AutoModelForSequenceClassification", "AutoTokenizer", text_classifier),
    "image": _Family("AutoModelForImageClassification", "AutoImageProcessor", image_classifier),
}


@contextmanager
def quietly() -> Iterator[None]:
    """What transformers would warn of while it loads a model is checked here."""
    verbosity, has_bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if has_bars:
            transformers.logging.enable_progress_bar()


@quietly()
def load(spec: ModelSpec, folder: Path, pretrained: bool, packed: bool, settings: dict[str, Any]) -> Classifier:
    """`settings` override the model's configuration, such as dropout=0."""
    family = _FAMILIES[spec.modality]
    auto = getattr(transformers, family.network)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for name, value in settings.items():
            if not hasattr(config, name):
                raise unknown(f"{spec.name} option", name, ["pretrained", "packed", "revision", *config.to_dict()])
            setattr(config, name, value)
        their_classes = [str(name) for _, name in sorted(config.id2label.items())]
        config.num_labels, config.dtype = spec.n_classes, "float32"
        if pretrained:
            lenient = {"ignore_mismatched_sizes": True, "output_loading_info": True, "key_mapping": {_WRAPPERS: ""}}
            network, report = auto.from_pretrained(folder, config=config, dtype="float32", **lenient)
        else:
            network = auto.from_config(config)
        processor = getattr(transformers, family.processor).from_pretrained(folder, trust_remote_code=False)
    except UserError:
        raise
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        cause = first_line(error)
        raise UserError(f"The model {spec.name} cannot classify {spec.modality}: {cause}") from None
    model = family.classifier(spec, network, processor, packed)
    if pretrained:
        absent = set(report["missing_keys"])
        _check_body(spec, network, absent | {key for key, *_ in report["mismatched_keys"]})
        head = model.find_head()
        if head is not None and f"{head}.weight" not in absent:
            match_head(network.get_submodule(head), their_classes, spec)
    return model


def _check_body(spec: ModelSpec, network: Any, not_loaded: set[str]) -> None:
    """Only the layers on top of the encoder may start at random."""
    body, _ = max(network.named_children(), key=lambda child: sum(1 for _ in child[1].parameters()))
    random = sorted(key for key in not_loaded if key.startswith(f"{body}.") and ".pooler." not in key)
    if not random:
        return
    examples = listing(random, 2)
    problem = f"{len(random)} weights of {spec.name} are absent from its files or have another shape there ({examples})"
    if spec.input_rules > 1:
        raise UserError(
            f"{problem}, and would be random. Correct the checkpoint, drop the --model_kwargs that resize it, or add "
            "pretrained=false to train from scratch."
        )
    log.warning("%s, so they began at random.", problem)
