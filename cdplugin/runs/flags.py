"""The flags of run_expt.py. This module imports nothing heavy, so --help answers at once."""

import argparse
import json
import os
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

from cdplugin.core import registry
from cdplugin.core.choices import INPUT_RULES
from cdplugin.core.errors import UserError
from cdplugin.core.options import Count, Index, NonNegative, Positive, Share, convert


class Flag(NamedTuple):
    kind: Any
    help: str
    default: Any = None  # None leaves it to the dataset, the model or the algorithm
    shapes_result: bool = True


Optimizer = Literal["SGD", "Adam", "AdamW"]
Scheduler = Literal[
    "none", "linear_schedule_with_warmup", "cosine_schedule_with_warmup", "ReduceLROnPlateau", "StepLR", "MultiStepLR"
]
Transform = Literal["bert", "image_base", "image_resize", "image_resize_and_center_crop"]
SECTIONS: dict[str, dict[str, Flag]] = {
    "what to run (see `cdplugin list`)": {
        "dataset": Flag(str, "one of {datasets}", "colored_digits"),
        "dataset_kwargs": Flag(dict, "the dataset's options"),
        "algorithm": Flag(str, "required: one of {algorithms}"),
        "algorithm_kwargs": Flag(dict, "the algorithm's options"),
        "model": Flag(str, "{models}, or a Hugging Face, timm or torchvision name or folder"),
        "model_kwargs": Flag(dict, "the model's options"),
        "preset": Flag(str, "a named recipe, such as `paper` for waterbirds"),
        "freeze_featurizer": Flag(bool, "train a linear head on cached features", False),
        "wilds_dir": Flag(str, "run inside this WILDS checkout, with all its flags and algorithms"),
        "seed": Flag(Index, "for weights, batches and augmentation", 0),
    },
    "data": {
        "root_dir": Flag(str, "where datasets and cached features are kept", "data", False),
        "download": Flag(bool, "fetch the dataset if it is missing", False, False),
        "version": Flag(str, "of a WILDS dataset"),
        "split_scheme": Flag(str, "of a WILDS dataset", "official"),
        "frac": Flag(Share, "use this share of every split", 1.0),
        "transform": Flag(Transform, "preprocessing"),
        "additional_train_transform": Flag(Literal["weak"], "random flips and crops"),
        "target_resolution": Flag(list[Count], "image height and width"),
        "resize_scale": Flag(Positive, "for the image_resize transforms"),
        "max_token_length": Flag(Count, "cut texts to this many tokens"),
        "input_rules": Flag(Literal[1, 2], "1 splits and preprocesses as runs without this setting did", INPUT_RULES),
    },
    "batches": {
        "batch_size": Flag(Count, "rows a batch, over all processes"),
        "gradient_accumulation_steps": Flag(Count, "batches a step; their gradients add up, as in WILDS", 1),
        "groupby_fields": Flag(list[str], "metadata that defines the training groups (never z)"),
        "train_loader": Flag(Literal["standard", "group"], "how batches are drawn"),
        "uniform_over_groups": Flag(bool, "sample the training groups equally often"),
        "distinct_groups": Flag(bool, "for the group loader"),
        "n_groups_per_batch": Flag(Count, "for the group loader"),
        "loader_kwargs": Flag(dict, "for DataLoader, such as num_workers=4", None, False),
    },
    "optimisation": {
        "n_epochs": Flag(Count, "passes over the training split"),
        "optimizer": Flag(Optimizer, "as in WILDS"),
        "optimizer_kwargs": Flag(dict, "such as momentum=0.9"),
        "lr": Flag(Positive, "learning rate"),
        "weight_decay": Flag(NonNegative, "as in WILDS"),
        "max_grad_norm": Flag(NonNegative, "clip gradients to this norm; 0 does not clip"),
        "scheduler": Flag(Scheduler, "learning-rate schedule"),
        "scheduler_kwargs": Flag(dict, "such as num_warmup_steps=100"),
        "scheduler_metric_name": Flag(str, "for ReduceLROnPlateau"),
        "scheduler_metric_split": Flag(Literal["train", "val"], "for ReduceLROnPlateau", "val"),
        "group_dro_step_size": Flag(NonNegative, "WILDS's spelling of groupDRO's step_size"),
        "precision": Flag(Literal["fp32", "bf16", "fp16"], "of the forward pass", "fp32"),
        "device": Flag(
            list[Literal["cpu"] | Index], "a GPU's number, or cpu; for several GPUs, use torchrun", None, False
        ),
    },
    "evaluation": {
        "val_metric": Flag(str, "selects the epoch: any column of val_eval.csv (usually acc_wg)"),
        "val_metric_decreasing": Flag(bool, "lower is better; known for our metrics"),
        "evaluate_all_splits": Flag(bool, "or only --eval_splits", True, False),
        "eval_splits": Flag(list[str], "with --evaluate_all_splits false", None, False),
        "eval_only": Flag(bool, "evaluate the run in --log_dir", False, False),
        "eval_epoch": Flag(Index, "with --eval_only: an epoch kept by --save_step", None, False),
    },
    "output": {
        "log_dir": Flag(str, "the run's folder", "logs", False),
        "resume": Flag(bool, "continue the run in --log_dir", False, False),
        "overwrite": Flag(bool, "replace the run in --log_dir", False, False),
        "checkpoint_every": Flag(Count, "also save after this many steps", None, False),
        "save_step": Flag(Count, "keep the model of every Nth epoch", None, False),
        "save_best": Flag(bool, "keep the selected model", True, False),
        "save_last": Flag(bool, "keep the last model", True, False),
        "save_pred": Flag(bool, "write WILDS's prediction files", True, False),
        "log_every": Flag(Count, "steps between log lines", 50, False),
        "no_group_logging": Flag(bool, "leave groups out of the algo CSVs", None, False),
        "progress_bar": Flag(bool, "by default, shown on a terminal", None, False),
        "use_wandb": Flag(bool, "log to Weights & Biases", False, False),
        "wandb_api_key_path": Flag(str, "a file that holds the key", None, False),
        "wandb_kwargs": Flag(dict, "for wandb.init", None, False),
    },
    "WILDS flags with one value here": {
        "loss_function": Flag(Literal["cross_entropy"], "", None, False),
        "eval_loader": Flag(Literal["standard"], "", None, False),
        "algo_log_metric": Flag(Literal["accuracy"], "", None, False),
        "process_outputs_function": Flag(Literal["multiclass_logits_to_pred"], "", None, False),
    },
}
FLAGS = {name: flag for section in SECTIONS.values() for name, flag in section.items()}
# WILDS's other flags, by the algorithm that they belong to, if any.
CHECKOUT_FLAGS = {
    "IRM": "irm_lambda irm_penalty_anneal_iters",
    "deepCORAL": "coral_penalty_weight",
    "DANN": "dann_penalty_weight dann_classifier_lr dann_featurizer_lr dann_discriminator_lr",
    "AFN": "afn_penalty_weight safn_delta_r hafn_r use_hafn",
    "NoisyStudent": "noisystudent_add_dropout noisystudent_dropout_rate teacher_model_path soft_pseudolabels",
    "PseudoLabel": "pseudolabel_T2",
    "FixMatch": "",
    "": "unlabeled_split unlabeled_version use_unlabeled_y unlabeled_loader_kwargs unlabeled_n_groups_per_batch "
    "unlabeled_batch_size pretrained_model_path load_featurizer_only randaugment_n loss_kwargs "
    "self_training_lambda self_training_threshold process_pseudolabels_function",
}
CHECKOUT_ONLY = {name: algorithm for algorithm, names in CHECKOUT_FLAGS.items() for name in names.split()}
OUR_FLAGS = (
    "algorithm_kwargs",
    "wilds_dir",
    "overwrite",
    "checkpoint_every",
    "freeze_featurizer",
    "precision",
    "preset",
    "input_rules",
)


def examples_folder(checkout: str | os.PathLike[str]) -> Path:
    root = Path(checkout).expanduser().resolve()
    for folder in (root / "examples", root):
        if (folder / "configs" / "supported.py").is_file():
            return folder
    raise UserError(f"{checkout} is not a WILDS checkout. Clone github.com/p-lambda/wilds and give its path.")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**{"allow_abbrev": False, **options})

    def error(self, message: str) -> NoReturn:
        points_to_wilds = "must be one of" in message and self.prog == "run_expt.py"
        raise UserError(
            f"{message}. " + ("WILDS's other choices need --wilds_dir." if points_to_wilds else "See --help.")
        )


class KeyValues(argparse.Action):
    """Values stay text until the option's type is known. They may hold `=`, and the flag may repeat."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        merged = dict(getattr(namespace, self.dest, None) or {})
        for item in values:
            key, equals, value = item.partition("=")
            if not key or not equals:
                raise UserError(f"{option_string} takes key=value pairs, not {item!r}. Quote a value that has spaces.")
            merged[key] = value
        setattr(namespace, self.dest, merged)


def typed_as(kind: Any) -> Callable[[str], Any]:
    def typed(text: str) -> Any:
        try:
            return convert(text, kind)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return typed


def add_flag(parser: Any, name: str, help: str | None = None) -> None:
    """Flags that were not typed are absent from the namespace."""
    flag = FLAGS[name]
    kind = get_args(flag.kind)[0] if get_origin(flag.kind) is list else flag.kind
    options: dict[str, Any] = {
        "type": typed_as(kind),
        "metavar": "N" if get_args(kind) else name.split("_")[-1].upper(),
    }
    if get_origin(kind) is Literal:
        options["metavar"] = "|".join(map(str, get_args(kind)))
    if kind is bool:
        options |= {"nargs": "?", "const": True, "metavar": "BOOL"}
    elif kind is dict:
        options = {"nargs": "*", "action": KeyValues, "metavar": "KEY=VALUE"}
    elif kind is not flag.kind:
        options["nargs"] = "+"
    text = (help or flag.help) + (
        "" if flag.default is None or flag.default is False else f" (default: {flag.default})"
    )
    parser.add_argument(*["-d"] * (name == "dataset"), f"--{name}", default=argparse.SUPPRESS, help=text, **options)


@cache
def run_parser() -> Parser:
    parser = Parser(
        prog="run_expt.py",
        usage="run_expt.py --algorithm NAME [-d DATASET] [flags]",
        description="Train a classifier and measure its reliance on a shortcut. Takes WILDS's flags.",
    )
    names = {kind: ", ".join(getattr(registry, kind).targets) for kind in ("datasets", "algorithms", "models")}
    for title, section in SECTIONS.items():
        group = parser.add_argument_group(title)
        for name, flag in section.items():
            add_flag(group, name, flag.help.format(**names))
    return parser


def parse_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """The flags that were typed, for the built-in runner."""
    given, rest = run_parser().parse_known_args(arguments)
    for word in rest:
        name = word.lstrip("-").partition("=")[0]
        if name in CHECKOUT_ONLY:
            raise UserError(f"--{name} belongs to WILDS's own script. Add --wilds_dir PATH_TO_A_WILDS_CHECKOUT.")
        if word.startswith("-"):
            nearest = get_close_matches(name, [*FLAGS, *CHECKOUT_ONLY], n=1)
            raise UserError(f"Unknown flag {word}. " + (f"Did you mean --{nearest[0]}?" if nearest else "See --help."))
        raise UserError(f"Unexpected {word!r}. Options go after --dataset_kwargs or --algorithm_kwargs.")
    return vars(given)


def peek(arguments: Sequence[str], *names: str) -> tuple[dict[str, Any], list[str]]:
    """The named flags, and the arguments without them."""
    parser = Parser(add_help=False)
    for name in names:
        add_flag(parser, name, " ")
    given, rest = parser.parse_known_args(arguments)
    return vars(given), rest


def arguments_of(flags: Mapping[str, Any]) -> list[str]:
    """Flags with Python values, as they would be typed."""
    arguments = []
    for name, value in flags.items():
        if isinstance(value, Mapping):
            if value:
                arguments += [f"--{name}", *(f"{key}={_word(item)}" for key, item in value.items())]
        elif isinstance(value, list | tuple):
            arguments += [f"--{name}", *map(_word, value)]
        else:
            arguments.append(f"--{name}={_word(value)}")
    return arguments


def _word(value: Any) -> str:
    return json.dumps(value) if isinstance(value, bool | list) else str(value)
