"""What a run asks of its model, and stores of it. Reports read it too, so it needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Literal, Self

from cdplugin.core.errors import UserError
from cdplugin.core.options import Modality

DEFAULT_LENGTH = 512  # in tokens
NO_LIMIT = 10**9  # a tokenizer that knows of none states a still larger number
POOLED = "pooled_encoder"  # the model type of a Hugging Face network that is not plain
# What the head reads: the embedding that the model's makers define, or the mean hidden state of a T5 with no decoder.
# A plain model is its library's own classifier. Frozen, it gives a text's mean hidden state, or its head's input.
Pooling = Literal["plain", "sentence_embedding", "image_embedding", "encoder_mean"]


@dataclass(frozen=True)
class ModelSpec:
    """What a run asks of a model. A registered model is a function from this to a `Classifier`.

    Attributes:
        name: The value of --model.
        n_classes: How many logits it must give.
        classes: Their names, in that order.
        modality: "text", "text_pair", "image" or "features".
        n_features: For features, how many numbers an input has.
        max_token_length, target_resolution: The flags of those names, or None.

    Example:
        def on_pixels(spec: ModelSpec) -> Classifier:
            return Classifier(nn.Sequential(nn.Linear(192, spec.n_classes)), to_pixels)
    """

    name: str
    n_classes: int
    modality: Modality
    max_token_length: int | None = None
    transform: str | None = None
    target_resolution: Sequence[int] | None = None
    original_resolution: Sequence[int] | None = None
    resize_scale: float | None = None
    weak_augmentation: bool = False
    classes: Sequence[str] | None = None  # their names, in the order of the logits
    revision: str | None = None  # of a model from the Hugging Face hub, or of a LoRA folder's base
    n_features: int | None = None
    is_frozen: bool = False
    # A run keeps the rest as it began. `pinned` fills in what is None and applies to the model.
    folder: str | None = None  # where a local encoder was last found
    identity: str | None = None  # of the encoder's weights and settings
    setup_identity: str | None = None  # of its configuration and tokenizer alone
    pooling: Pooling | None = None
    longest_text: int | None = None  # in tokens, unless max_token_length or the model's own limit says otherwise
    prompt: str | None = None  # goes before each text
    hides_end_marker: bool = True  # from T5 and BART, where one is typed in a text
    image_size: Sequence[int] | None = None  # unless target_resolution says otherwise
    image_size_from: Literal["processor", "config"] = "processor"
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    blue_first: bool | None = None
    pads_crop: bool = False  # with black, where a centre crop is larger than the image. Otherwise that is enlarged.
    augments_on_imagenet_scale: bool = False  # in a checkout's own random transforms, whatever `mean` and `std` say

    has_own_weights: ClassVar[bool] = False

    def filled(self, **facts: Any) -> Self:
        """With those of `facts` that it leaves open."""
        return replace(self, **{name: value for name, value in facts.items() if getattr(self, name) is None})

    def require(self, *modalities: Modality) -> None:
        if self.modality not in modalities:
            raise UserError(f"The model {self.name} reads {modalities[0]}, but this dataset holds {self.modality}.")


class TrainedSpec(ModelSpec):
    """That of a fine-tuned run whose saved weights will replace all that is built."""

    has_own_weights = True


def preprocessing_of(model: ModelSpec | Mapping[str, object]) -> dict[str, object]:
    """What sets two runs apart that have one model and the same flags."""
    model = asdict(model) if isinstance(model, ModelSpec) else model
    facts = {"pooling": model.get("pooling") != "plain" and model.get("pooling"), "prompt": model.get("prompt")}
    if model.get("modality") == "image":
        facts["image_size_from"] = model.get("image_size_from") == "config" and "config"
        facts["pads_crop"] = model.get("transform") == "image_resize_and_center_crop" and model.get("pads_crop")
    elif not model.get("max_token_length") and model.get("longest_text") != DEFAULT_LENGTH:
        facts["longest_text"] = model.get("longest_text")
    return {name: value for name, value in facts.items() if value}
