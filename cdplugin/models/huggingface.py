"""Hugging Face checkpoints: the network with its weights, and how it reads images. Texts have their own file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import isqrt
from typing import Any

import torch
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import functional as F

from cdplugin.core.errors import UserError, first_line, unknown
from cdplugin.models.checkpoints import Checkpoint, merge_adapter
from cdplugin.models.classifier import Classifier
from cdplugin.models.family import Family, Settings, match_head, refuse_random_weights
from cdplugin.models.huggingface_text import text_classifier
from cdplugin.models.pixels import ImagePreprocess, size_refusal, with_pixels
from cdplugin.models.preprocessing import Preprocess
from cdplugin.models.sentence_embedding import SentenceModel, is_sentence_model
from cdplugin.models.spec import DEFAULT_LENGTH, POOLED, ModelSpec

# By model type, the class that gives an image's embedding. The first also read texts, and have a classifier.
IMAGE_TOWERS = {
    "clip": "CLIPVisionModelWithProjection",
    "metaclip_2": "MetaClip2VisionModelWithProjection",
    "siglip": "SiglipVisionModel",
    "siglip2": "Siglip2VisionModel",
}
_IMAGE_ENCODERS = {
    "clip_vision_model": "CLIPVisionModel",
    "siglip_vision_model": "SiglipVisionModel",
    "siglip2_vision_model": "Siglip2VisionModel",
    "dinov3_vit": "DINOv3ViTModel",
    "dinov3_convnext": "DINOv3ConvNextModel",
}
_TEXT_ENCODERS = {"t5": "T5EncoderModel", "mt5": "MT5EncoderModel", "umt5": "UMT5EncoderModel"}
_WRAPPERS = r"^(_orig_mod\.|module\.)+"  # what torch.compile and DistributedDataParallel put before every name


class HuggingFace(Family[Checkpoint]):
    """A plain model is a classifier of transformers. Any other is a linear layer on an encoder's embedding."""

    @staticmethod
    def accepts(source: Checkpoint | str) -> bool:
        return isinstance(source, Checkpoint)

    def published(self, spec: ModelSpec, settings: Settings) -> ModelSpec:
        stated = self.source.config
        kind, saved_as = stated.get("model_type"), (stated.get("architectures") or [""])[0]
        if spec.modality == "image":
            has_embedding = kind in _IMAGE_ENCODERS or (spec.is_frozen and kind in IMAGE_TOWERS)
            is_classifier = saved_as.endswith("ForImageClassification")  # which was trained on what its head reads
            spec = spec.filled(pooling="image_embedding" if has_embedding and not is_classifier else "plain")
            if spec.image_size is not None:
                return spec
            with reading(spec):
                config = self._config(spec, settings)
                return _with_processors_pixels(
                    spec, config, self._processor(), lambda: self._network(spec, config, pretrained=False)[0]
                )
        if spec.is_frozen and spec.pooling in (None, "sentence_embedding") and is_sentence_model(self.source):
            model = SentenceModel(self.source)
            return spec.filled(pooling="sentence_embedding", prompt=model.prompt, longest_text=model.longest_text)
        pooling = "encoder_mean" if saved_as in _TEXT_ENCODERS.values() else "plain"
        return spec.filled(pooling=pooling, prompt="", longest_text=DEFAULT_LENGTH)

    def build(self, spec: ModelSpec, settings: Settings, pretrained: bool, packed: bool) -> Classifier:
        with reading(spec):
            config = self._config(spec, settings)
            their_classes = [str(name) for _, name in sorted(config.id2label.items())]
            config.num_labels = spec.n_classes
            network, absent = self._network(spec, config, pretrained)
            model = self._classifier(spec, config, network, packed)
        head = model.find_head()
        if pretrained and spec.pooling == "plain" and head is not None and f"{head}.weight" not in absent:
            if self.source.base and len(their_classes) != spec.n_classes:  # an adapter's head has no names
                their_classes = [f"LABEL_{number}" for number in range(spec.n_classes)]
            match_head(network.get_submodule(head), their_classes, spec)
        return model

    def as_it_is(self, spec: ModelSpec) -> Classifier | None:
        spec = self.published(spec, {})
        with reading(spec):
            config = self._config(spec, {})
            network, absent = self._network(spec, config, pretrained=True)
            if spec.pooling != "plain" or absent:
                return None
            if spec.modality == "image":
                return ImageClassifier(network, _OwnProcessor(self._processor()))
            return self._classifier(spec, config, network, packed=True)

    def _config(self, spec: ModelSpec, settings: Settings) -> Any:
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(self.source.holder_of("config.json"), trust_remote_code=False)
        for name, value in settings.items():
            if not hasattr(config, name):
                raise unknown(f"{spec.name} option", name, ["pretrained", "packed", "revision", *config.to_dict()])
            setattr(config, name, value)
        config.dtype = "float32"
        return config

    def _processor(self) -> Any:
        from transformers import AutoImageProcessor

        folder = self.source.holder_of("*processor_config.json")
        return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)

    def _network(self, spec: ModelSpec, config: Any, pretrained: bool) -> tuple[Any, set[str]]:
        """With the names of the weights that its files lack."""
        from transformers import AutoModelForImageClassification, AutoModelForSequenceClassification

        from cdplugin.models.pooled import PooledClassifier

        kind = AutoModelForImageClassification if spec.modality == "image" else AutoModelForSequenceClassification
        if spec.pooling != "plain":
            kind, config = encoder_class(config)
        if pretrained:
            network, absent = self._loaded(spec, kind, config)
        else:
            network, absent = getattr(kind, "from_config", kind)(config), set()
        if spec.pooling == "sentence_embedding":
            network = SentenceModel(self.source).around(network, spec.n_classes)
        elif spec.pooling != "plain":
            network = PooledClassifier.around(network, spec.n_classes)
        return network, absent

    def _loaded(self, spec: ModelSpec, kind: Any, config: Any) -> tuple[Any, set[str]]:
        """Only the layers on top of the encoder may start at random."""
        lenient = {"ignore_mismatched_sizes": True, "output_loading_info": True, "key_mapping": {_WRAPPERS: ""}}
        network, report = kind.from_pretrained(self.source.weights, config=config, dtype="float32", **lenient)
        absent, reshaped = set(report["missing_keys"]), {key for key, *_ in report["mismatched_keys"]}
        if self.source.base:
            absent, reshaped = (absent | reshaped) - merge_adapter(network, self.source.folder), set()
        body, _ = max(network.named_children(), key=lambda child: sum(1 for _ in child[1].parameters()))
        prefix = f"{body}." if spec.pooling == "plain" else ""
        spared = {"pooler", "decoder"} if spec.is_frozen and "t5" in config.model_type else {"pooler"}
        random = (key for key in absent | reshaped if key.startswith(prefix) and spared.isdisjoint(key.split(".")))
        refuse_random_weights(spec, sorted(random))
        return network, absent

    def _classifier(self, spec: ModelSpec, config: Any, network: Any, packed: bool) -> Classifier:
        from transformers import AutoTokenizer

        if spec.modality == "image":
            return ImageClassifier(network, ImagePreprocess(spec), bool(spec.blue_first))
        folder = self.source.holder_of("tokenizer*")
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        if spec.pooling == "sentence_embedding":
            SentenceModel(self.source).adjust(tokenizer, network, spec)
        return text_classifier(spec, network, tokenizer, packed)


def encoder_class(config: Any) -> tuple[Any, Any]:
    """The class that gives the embedding, or a text's hidden states, and its part of the configuration."""
    import transformers

    kind = config.model_type
    name = (IMAGE_TOWERS | _IMAGE_ENCODERS | _TEXT_ENCODERS).get(kind)
    if (config.architectures or [""])[0].endswith("VisionModelWithProjection"):
        name = config.architectures[0]
    if kind in IMAGE_TOWERS:
        if hasattr(config, "projection_dim"):  # the tower's own is often left at its default
            config.vision_config.projection_dim = config.projection_dim
        config = config.vision_config
    return getattr(transformers, name) if name else transformers.MODEL_MAPPING[type(config)], config


@contextmanager
def quietly() -> Iterator[None]:
    """What transformers would warn of while it loads a model is checked here."""
    from transformers import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


@contextmanager
def reading(spec: ModelSpec) -> Iterator[None]:
    try:
        with quietly():
            yield
    except UserError:
        raise
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        raise UserError(f"The model {spec.name} cannot classify {spec.modality}: {first_line(error)}") from None


class ImageClassifier(Classifier):
    """Gives the network its pixels in the order of colours that it was trained on."""

    def __init__(self, network: Any, preprocess: Any, reads_blue_first: bool = False) -> None:
        super().__init__(network, preprocess)
        config = (network.encoder if network.config.model_type == POOLED else network).config
        self.reads_blue_first, self.is_naflex = reads_blue_first, config.model_type.startswith("siglip2")
        self._vision_config = getattr(config, "vision_config", config)

    def forward(self, batch: Tensor) -> Tensor:
        if self.is_naflex:
            return self.network(**_patches(batch, self._vision_config.patch_size)).logits
        return self.network(pixel_values=batch.flip(1) if self.reads_blue_first else batch).logits


def _patches(batch: Tensor, side: int) -> dict[str, Tensor]:
    """NaFlex takes an image as a row of patches, with their layout."""
    if batch.dim() == 3:  # from its own processor
        patches, shapes = batch[:, 1:], batch[:, 0, :2].long()
    else:
        n_rows, n_columns = batch.shape[2] // side, batch.shape[3] // side
        blocks = batch.reshape(-1, 3, n_rows, side, n_columns, side)
        patches = blocks.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)
        shapes = torch.tensor([[n_rows, n_columns]], device=batch.device).expand(len(batch), 2)
    mask = torch.arange(patches.shape[1], device=batch.device) < shapes.prod(dim=1, keepdim=True)
    return {"pixel_values": patches, "pixel_attention_mask": mask.int(), "spatial_shapes": shapes}


class _OwnProcessor(Preprocess):
    """A checkpoint's image processor, which resizes and crops as it does in a `transformers.pipeline`."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def __call__(self, x: Image.Image) -> Tensor:
        prepared = self._processor(images=x, return_tensors="pt")
        pixels = prepared["pixel_values"][0]
        if "spatial_shapes" not in prepared:
            return pixels
        return torch.cat([F.pad(prepared["spatial_shapes"], (0, pixels.shape[1] - 2)), pixels])  # NaFlex's layout first


def _with_processors_pixels(spec: ModelSpec, config: Any, processor: Any, build: Callable[[], Any]) -> ModelSpec:
    """`build` gives the network, whose weights do not matter."""
    if spec.image_size_from == "config":
        return with_pixels(spec, (getattr(config, "image_size", 224),) * 2, processor.image_mean, processor.image_std)
    if hasattr(processor, "max_num_patches"):  # NaFlex, whose patches make up a square here
        side = processor.patch_size * isqrt(processor.max_num_patches)
        return with_pixels(spec, (side, side), processor.image_mean, processor.image_std)
    stated = getattr(getattr(config, "vision_config", config), "image_size", None) or 224
    stated = (stated, stated) if isinstance(stated, int) else tuple(stated)
    # Processors state their steps in many ways, so see what this one makes of a black and a white image.
    probes = [Image.new("RGB", stated[::-1], color) for color in ("black", "white")]
    black, white = processor(images=probes, return_tensors="pt")["pixel_values"].double()
    height, width = size = tuple(black.shape[-2:])
    black, white = black[:, height // 2, width // 2], white[:, height // 2, width // 2]
    std = 1 / (white - black)
    if size != stated and _needs(stated, size, build):  # saved with another model's processor
        size = stated
    blue_first = bool(getattr(processor, "do_flip_channel_order", False))
    return with_pixels(spec, size, (-black * std).tolist(), std.tolist(), blue_first)


def _needs(size: tuple[int, ...], other: tuple[int, ...], build: Callable[[], Any]) -> bool:
    """Whether the network reads images of that size, but not of the other."""
    with torch.device("meta"):
        network = build()
    blanks = [torch.empty(3, *shape, device="meta") for shape in (other, size)]
    refusals = [size_refusal(ImageClassifier(network, lambda _, blank=blank: blank)) for blank in blanks]
    return refusals[0] is not None and refusals[1] is None
