"""A run's settings. Each flag of run_expt.py is declared here, once. Nothing heavy is imported, for --help's sake."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import PurePath
from types import MappingProxyType
from typing import Any, Literal

from cdplugin.core import registry
from cdplugin.core.options import Count, Index, NonNegative, Positive, Probability, Share
from cdplugin.core.user_code import bare_name

Options = Mapping[str, object]
Optimizer = Literal["SGD", "Adam", "AdamW"]
Scheduler = Literal[
    "none", "linear_schedule_with_warmup", "cosine_schedule_with_warmup", "ReduceLROnPlateau", "StepLR", "MultiStepLR"
]
Transform = Literal["bert", "image_base", "image_resize", "image_resize_and_center_crop"]


def _flag(section: str, help: str, default: Any = None, shapes_result: bool = True) -> Any:
    """Without a default, the value is left to the dataset, the model or the algorithm."""
    return field(default=default, metadata={"section": section, "help": help, "shapes_result": shapes_result})


_what = partial(_flag, "what to run (see `cdplugin list`)")
_data = partial(_flag, "data")
_batches = partial(_flag, "batches")
_optimisation = partial(_flag, "optimisation")
_evaluation = partial(_flag, "evaluation")
_output = partial(_flag, "output", shapes_result=False)
_fixed = partial(_flag, "WILDS flags with one value here", shapes_result=False)


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """All that decides a run, apart from its data. `settings.resolve` and `from_stored` build one.

    Under --wilds_dir the checkout fills and checks the values, and it knows more choices than these types list.
    """

    dataset: str = _what("one of {datasets}, or file.py:Class", default="colored_digits")
    dataset_kwargs: Options = _what("the dataset's options")
    algorithm: str = _what("required: one of {algorithms}, or module:Class")
    algorithm_kwargs: Options = _what("the algorithm's options")
    model: str = _what("{models}, a Hugging Face, timm or torchvision name or folder, or file.py:function")
    model_kwargs: Options = _what("the model's options")
    preset: str | None = _what("a named recipe, such as `paper` for waterbirds")
    freeze_featurizer: bool = _what("train a linear head on cached features", default=False)
    base: str | None = _what("repair this model from its scores, and train none: any that `cdplugin audit` takes")
    wilds_dir: str | None = _what("run inside this WILDS checkout, with all its flags and algorithms")
    seed: Index = _what("for weights, batches and augmentation", default=0)

    root_dir: str = _data("where datasets and cached features are kept", default="data", shapes_result=False)
    download: bool = _data("fetch the dataset if it is missing", default=False, shapes_result=False)
    version: str | None = _data("of a WILDS dataset")
    split_scheme: str = _data("of a WILDS dataset", default="official")
    frac: Share = _data("use this share of every split", default=1.0)
    attribute_labels: Literal["all", "val", "none"] | Count = _data(
        "the attribute labels that training and selection may see: all, val, none, or N validation rows; "
        "the others are inferred, and test scores use the true ones",
        default="all",
    )
    infer_attribute: bool = _data(
        "for data without an attribute: infer one, which helps only where a shortcut is easier than the label",
        default=False,
    )
    transform: Transform | None = _data("preprocessing")
    additional_train_transform: Literal["weak"] | None = _data("random flips and crops")
    target_resolution: tuple[Count, ...] | None = _data("image height and width")
    resize_scale: Positive | None = _data("for the image_resize transforms")
    max_token_length: Count | None = _data("cut texts to this many tokens")

    batch_size: Count = _batches("rows a batch, over all processes")
    gradient_accumulation_steps: Count = _batches("batches a step; their gradients add up, as in WILDS", default=1)
    groupby_fields: tuple[str, ...] = _batches("metadata that defines the training groups (never z)")
    train_loader: Literal["standard", "group"] = _batches("how batches are drawn")
    uniform_over_groups: bool = _batches("sample the training groups equally often")
    distinct_groups: bool = _batches("for the group loader")
    n_groups_per_batch: Count = _batches("for the group loader")
    loader_kwargs: Options = _batches("for DataLoader, such as num_workers=4", shapes_result=False)

    solver: Literal["sgd", "exact"] = _optimisation(
        "exact fits a linear head to convergence, and validation chooses its L2 strength; "
        "it is the default wherever the algorithm allows and no flag steers steps"
    )
    n_epochs: Count = _optimisation("passes over the training split")
    optimizer: Optimizer = _optimisation("as in WILDS")
    optimizer_kwargs: Options = _optimisation("such as momentum=0.9")
    lr: Positive = _optimisation("learning rate")
    weight_decay: NonNegative | None = _optimisation("as in WILDS; with --solver exact, the one L2 strength to fit")
    max_grad_norm: NonNegative = _optimisation("clip gradients to this norm; 0 does not clip")
    scheduler: Scheduler = _optimisation("learning-rate schedule")
    scheduler_kwargs: Options = _optimisation("such as num_warmup_steps=100")
    scheduler_metric_name: str | None = _optimisation("for ReduceLROnPlateau")
    scheduler_metric_split: Literal["train", "val"] = _optimisation("for ReduceLROnPlateau", default="val")
    group_dro_step_size: NonNegative | None = _optimisation("WILDS's spelling of groupDRO's step_size")
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = _optimisation(
        "of all layers but the last; auto is bf16 for a Hugging Face, timm or torchvision model on a processor that "
        "has it, except a frozen image encoder, and otherwise fp32; int8 is for a frozen transformer",
        default="auto",
    )
    device: tuple[Literal["cpu"] | Index, ...] | None = _optimisation(
        "a GPU's number, or cpu; for several GPUs, use torchrun", shapes_result=False
    )

    val_metric: str = _evaluation("selects the epoch: any column of val_eval.csv (usually acc_wg)")
    val_metric_decreasing: bool = _evaluation("lower is better; known for our metrics")
    max_cost: Probability | None = _evaluation(
        "predict with the best worst group that costs at most this much average accuracy, such as 0.01"
    )
    evaluate_all_splits: bool = _evaluation("or only --eval_splits", default=True, shapes_result=False)
    eval_splits: tuple[str, ...] | None = _evaluation("with --evaluate_all_splits false", shapes_result=False)
    eval_only: bool = _evaluation("evaluate the run in --log_dir", default=False, shapes_result=False)
    eval_epoch: Index | None = _evaluation("with --eval_only: an epoch kept by --save_step", shapes_result=False)

    log_dir: str = _output("the run's folder", default="logs")
    resume: bool = _output("continue the run in --log_dir", default=False)
    overwrite: bool = _output("replace the run in --log_dir", default=False)
    checkpoint_every: Count | None = _output("also save after this many steps")
    save_step: Count | None = _output("keep the model of every Nth epoch")
    save_best: bool = _output("keep the selected model", default=True)
    save_last: bool = _output("keep the last model", default=True)
    save_pred: bool = _output("write WILDS's prediction files", default=True)
    log_every: Count = _output("steps between log lines", default=50)
    no_group_logging: bool | None = _output("leave groups out of the algo CSVs")
    progress_bar: bool | None = _output("by default, shown on a terminal")
    use_wandb: bool = _output("log to Weights & Biases", default=False)
    wandb_api_key_path: str | None = _output("a file that holds the key")
    wandb_kwargs: Options = _output("for wandb.init")

    loss_function: Literal["cross_entropy"] | None = _fixed("")
    eval_loader: Literal["standard"] | None = _fixed("")
    algo_log_metric: Literal["accuracy"] | None = _fixed("")
    process_outputs_function: Literal["multiclass_logits_to_pred"] | None = _fixed("")

    checkout_flags: Options = field(default_factory=dict)  # those that only a WILDS checkout has
    is_stage: bool = False  # whether another run's algorithm trains this one as an earlier stage
    algorithm_code: str | None = None  # a digest of the algorithm's file, if that is a loose one
    code: Options = field(default_factory=dict)  # a digest of the user's other code, by the part that it plays
    defaulted: tuple[str, ...] = field(default=(), compare=False)  # what a default chose, as lr or model_kwargs.width
    typed: Options = field(default_factory=dict, compare=False)  # the flags that were given; never stored

    def __post_init__(self) -> None:
        for name, kind in _TYPES.items():
            value = getattr(self, name)
            if kind is Options:
                object.__setattr__(self, name, MappingProxyType(dict(value or {})))
            elif isinstance(value, list):
                object.__setattr__(self, name, tuple(value))

    @property
    def dataset_name(self) -> str:
        """What files call the dataset: of a user's class its name, however its file was spelt."""
        return bare_name(self.dataset)

    @property
    def data_name(self) -> str:
        """What a reader calls the dataset."""
        path = self.dataset_kwargs.get("path", "") if self.dataset == "table" else ""
        return PurePath(str(path)).name or self.dataset_name

    @property
    def repaired(self) -> str | None:
        """What a reader calls the model that the run repairs, if it does."""
        scores = self.dataset_kwargs.get("base_score") if self.dataset == "table" else None
        return self.base or (str(scores) if scores else None)

    @property
    def prompts(self) -> str | None:
        """The phrases that stand in for attribute labels, if any do."""
        phrases = self.dataset_kwargs.get("attribute_prompts") if self.dataset == "table" else None
        return None if phrases is None else str(phrases)

    @property
    def prompts_name(self) -> str | None:
        """What a reader calls them, with any model that was named to score them."""
        model = self.dataset_kwargs.get("prompt_model")
        return f"{self.prompts} by {model}" if self.prompts and model else self.prompts

    @property
    def is_dialled(self) -> bool:
        """Whether the run predicts through its group model."""
        return self.max_cost is not None or self.repaired is not None

    @property
    def predicts_as(self) -> str:
        """Its algorithm, unless a dial has changed what that learned."""
        return f"{self.algorithm} with a dial" if self.is_dialled else self.algorithm

    @property
    def algorithm_name(self) -> str:
        """What a reader calls the algorithm: of a user's class its name, however its file was spelt."""
        return bare_name(self.algorithm)

    @property
    def algorithm_version(self) -> str:
        """What tells one user's class from another of its name, or from itself before an edit."""
        return str(self.code.get("algorithm") or self.algorithm_code or self.algorithm)

    @property
    def method_name(self) -> str:
        """The same with its prior, if it has one: the two priors are two methods."""
        if self.repaired:
            return f"Repair of {self.repaired}"
        prior = self.algorithm_kwargs.get("prior")
        return f"{self.algorithm_name} (prior={prior})" if prior else self.algorithm_name

    @property
    def bare_model(self) -> str:
        """Of a user's function its name, however its file was spelt."""
        return bare_name(self.model) if registry.models.is_loose(self.model or "") else self.model

    @property
    def model_name(self) -> str:
        """What a reader calls the model."""
        return f"frozen {self.bare_model}" if self.freeze_featurizer else self.bare_model

    def is_typed(self, flag: str, option: str) -> bool:
        return option in options_in(self.typed, flag)

    def given_options(self, flag: str) -> dict[str, object]:
        """Those of a flag such as dataset_kwargs that no default chose."""
        return {name: value for name, value in getattr(self, flag).items() if f"{flag}.{name}" not in self.defaulted}

    @classmethod
    def from_stored(cls, stored: Options, typed: Options | None = None) -> "RunConfig":
        """From run.json's `config`, or a checkout's settings."""
        known: dict[str, Any] = {name: value for name, value in stored.items() if name in _TYPES}
        others = {name: value for name, value in stored.items() if name not in _TYPES}
        return cls(**known, checkout_flags=others, typed=typed or {})

    def as_stored(self) -> dict[str, object]:
        """Plain values for JSON, with the checkout's flags among ours."""
        stored = {name: _plain(getattr(self, name)) for name in _TYPES if name not in ("checkout_flags", "typed")}
        for name in ("is_stage", "algorithm_code", "code"):
            if not stored[name]:
                del stored[name]
        return stored | dict(self.checkout_flags)


_TYPES = {one.name: one.type for one in fields(RunConfig)}


def options_in(flags: Options, flag: str) -> Options:
    """Those of a flag such as dataset_kwargs, which may be absent."""
    options = flags.get(flag)
    return options if isinstance(options, Mapping) else {}


def _plain(value: Any) -> Any:
    if isinstance(value, MappingProxyType):
        return dict(value)
    return list(value) if isinstance(value, tuple) else value
