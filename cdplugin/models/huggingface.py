"""Hugging Face checkpoints: the network with its weights, for text and for images."""

import logging
from pathlib import Path
from typing import Any

from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.models.base import Classifier, ModelSpec
from cdplugin.models.heads import match_head

_WRAPPERS = r"^(_orig_mod\.|module\.)+"  # what torch.compile and DistributedDataParallel put before every name
log = logging.getLogger(__name__)


def load(spec: ModelSpec, folder: Path, pretrained: bool, packed: bool, settings: dict[str, Any]) -> Classifier:
    """`settings` override the model's configuration, such as dropout=0."""
    import transformers
    from safetensors import SafetensorError

    transformers.logging.set_verbosity_error()  # what it would warn of is checked here
    transformers.logging.disable_progress_bar()
    is_text = spec.modality == "text"
    auto = transformers.AutoModelForSequenceClassification if is_text else transformers.AutoModelForImageClassification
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
        loader = transformers.AutoTokenizer if is_text else transformers.AutoImageProcessor
        processor = loader.from_pretrained(folder, trust_remote_code=False)
    except UserError:
        raise
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise UserError(f"The model {spec.name} cannot classify {spec.modality}: {cause}") from None
    model: Classifier
    if is_text:
        from cdplugin.models.huggingface_text import text_classifier

        model = text_classifier(spec, network, processor, packed)
    else:
        from cdplugin.models.huggingface_images import image_classifier

        model = image_classifier(spec, network, processor)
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
