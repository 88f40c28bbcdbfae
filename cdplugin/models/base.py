"""What a host needs of a model: a network, and the preprocessing that feeds it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from cdplugin.core.errors import UserError, unknown
from cdplugin.core.options import Modality

BatchNorm = nn.modules.batchnorm._BatchNorm


def tolerate_single_rows(model: nn.Module) -> None:
    """Such a batch is normalised by the running statistics instead, so its row is still trained on."""
    for module in model.modules():
        if isinstance(module, BatchNorm) and _pause not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_pause)
            module.register_forward_hook(_go_on)


def _pause(module: nn.Module, inputs: Any) -> None:
    if module.training and inputs[0].numel() == inputs[0].shape[1]:
        vars(module).update(training=False, is_paused=True)


def _go_on(module: nn.Module, inputs: Any, output: Any) -> None:
    if vars(module).pop("is_paused", False):
        module.training = True


DEFAULT_LENGTH = 512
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

    def require(self, *modalities: Modality) -> None:
        if self.modality not in modalities:
            raise UserError(f"The model {self.name} reads {modalities[0]}, but this dataset holds {self.modality}.")


class TrainedSpec(ModelSpec):
    """That of a fine-tuned run whose saved weights will replace all that is built."""

    has_own_weights = True


def preprocessing_of(model: Mapping[str, Any]) -> dict[str, Any]:
    """What sets two runs apart that have one model and the same flags. `model` is that of a run's record."""
    facts = {"pooling": model.get("pooling") != "plain" and model.get("pooling"), "prompt": model.get("prompt")}
    if model.get("modality") == "image":
        facts["image_size_from"] = model.get("image_size_from") == "config" and "config"
        facts["pads_crop"] = model.get("transform") == "image_resize_and_center_crop" and model.get("pads_crop")
    elif not model.get("max_token_length") and model.get("longest_text") != DEFAULT_LENGTH:
        facts["longest_text"] = model.get("longest_text")
    return {name: value for name, value in facts.items() if value}


class Preprocess:
    """Turns one raw input into a tensor, and tensors into a batch."""

    varies_in_length = False  # if so, inputs are hashable, and evaluation sorts the distinct ones by length
    n_gpu_workers = 4  # the loader workers that keep a GPU busy
    runs_in_workers = True

    def __call__(self, x: Any) -> Tensor:
        raise NotImplementedError

    def for_training(self, x: Any) -> Tensor:
        return self(x)

    def collate(self, items: list[Tensor]) -> Any:
        return torch.stack(items)

    def prime(self, inputs: Iterable[Any]) -> None:
        """A chance to do the work for many inputs at once."""

    def once(self, inputs: Sequence[Any]) -> list[Tensor]:
        """For inputs that will not come again, so that nothing is kept of them."""
        return [self(x) for x in inputs]

    def padded(self, x: Any) -> Tensor:
        """At one shape for all inputs, for loaders that can only stack."""
        return self(x)


class _Function(Preprocess):
    """A user's plain function of one input."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __call__(self, x: Any) -> Tensor:
        return self.function(x)


class Classifier(nn.Module):
    """A network that maps a batch to logits, with the function that makes one input a tensor.

    It shares the network's own parameter names, so its weights load into the plain network.

    Args:
        network: Any module from a batch of tensors to logits.
        preprocess: A function from one input to a tensor of fixed shape.
        head: The name of the linear layer that gives the logits, whose inputs are the features. By default it is
            the last one registered.

    Example:
        Classifier(nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), to_tensor)
    """

    network: Any
    without_decay: tuple[str, ...] = ()  # AdamW spares the parameters whose names hold one of these

    def __init__(self, network: nn.Module, preprocess: Any, head: str | None = None) -> None:
        super().__init__()
        vars(self).update(
            network=network, _modules=network._modules, _parameters=network._parameters, _buffers=network._buffers
        )
        self._non_persistent_buffers_set = network._non_persistent_buffers_set
        self.preprocess: Preprocess = preprocess if isinstance(preprocess, Preprocess) else _Function(preprocess)
        self.freeze_batchnorm = False
        self._head_name = head
        if head is not None and head not in self._linear_layers():
            raise unknown("linear layer", head, self._linear_layers(), "A Classifier's head must name one.")
        tolerate_single_rows(network)

    def forward(self, batch: Any) -> Tensor:
        return self.network(batch)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.network.train(mode)
        if self.freeze_batchnorm:
            for module in self.modules():
                if isinstance(module, BatchNorm):
                    module.eval()
        return self

    def find_head(self) -> str | None:
        return self._head_name or next(reversed(self._linear_layers()), None)

    def last_layer_name(self) -> str:
        if (name := self.find_head()) is None:
            raise UserError("This model does not end in a linear layer, so it has no features to reuse.")
        return name

    def last_layer(self) -> Any:
        return self.network.get_submodule(self.last_layer_name())

    def features(self, batch: Any) -> Tensor:
        """The input of the last layer."""
        return self.with_features(lambda: self(batch))[1]

    def with_features(self, forward: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        """The logits and the features of one pass. `forward` runs this model, perhaps through a host's wrapper."""
        seen: list[tuple[Tensor, Tensor]] = []
        with self.last_layer().register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output))):
            logits = forward()
        if not seen or seen[-1][1].shape != logits.shape:
            raise UserError(
                f"The layer {self.last_layer_name()!r} does not give this model's logits, so its inputs are not the "
                'features. Name the layer that does: Classifier(network, preprocess, head="NAME").'
            )
        return logits, seen[-1][0]

    def _linear_layers(self) -> list[str]:
        return [name for name, module in self.network.named_modules() if isinstance(module, nn.Linear)]

    def pretrained_features(self, batch: Any) -> Tensor:
        """Features that no freshly initialised layer has touched."""
        return self.features(batch)
