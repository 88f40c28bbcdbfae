"""The fields of `RunConfig` as flags: their checks, and the words that a checkout's own script needs.

This module imports nothing heavy, so --help answers at once.
"""

import argparse
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, fields
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

import regex

from cdplugin.core.errors import UserError
from cdplugin.core.options import as_word, convert, storable
from cdplugin.runs.config import Options, RunConfig


class Flag(NamedTuple):
    """A field of `RunConfig` that a user may set."""

    name: str
    kind: Any  # the type of one value; dict for options
    is_list: bool
    default: Any
    section: str
    help: str
    shapes_result: bool

    @classmethod
    def of(cls, field: Field[Any]) -> "Flag":
        kind: Any = get_args(field.type)[0] if NoneType in get_args(field.type) else field.type
        if is_list := get_origin(kind) is tuple:
            kind = get_args(kind)[0]
        return cls(field.name, dict if kind is Options else kind, is_list, field.default, **field.metadata)

    def checked(self, value: object) -> Any:
        """Options are checked later, by whatever they belong to."""
        if self.kind is dict:
            if not isinstance(value, Mapping):
                raise ValueError(f"must be a table of options, not {value!r}")
            return {option: storable(option, item) for option, item in value.items()}
        if not isinstance(value, list | tuple):
            return [self.converted(value)] if self.is_list else self.converted(value)
        if not (value and self.is_list):
            raise ValueError(f"takes one value{' or more' if self.is_list else ''}, not {value!r}")
        return list(map(self.converted, value))

    def converted(self, value: object) -> Any:
        try:
            return convert(value, self.kind)
        except ValueError as error:
            has_more = get_origin(self.kind) is Literal and self.name not in OUR_FLAGS
            raise ValueError(f"{error}. WILDS's other choices need --wilds_dir" if has_more else error) from None


FLAGS = {field.name: Flag.of(field) for field in fields(RunConfig) if field.metadata}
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
# A checkout's script does not know these.
OUR_FLAGS = (
    *("wilds_dir", "algorithm_kwargs", "preset", "freeze_featurizer", "solver", "precision"),
    *("attribute_labels", "infer_attribute", "overwrite", "checkpoint_every", "base", "max_cost"),
)
# These mean nothing to --solver exact.
SGD_FLAGS = (
    *("n_epochs", "batch_size", "gradient_accumulation_steps", "optimizer", "optimizer_kwargs", "lr", "max_grad_norm"),
    *("scheduler", "scheduler_kwargs", "scheduler_metric_name", "scheduler_metric_split", "checkpoint_every"),
)


def checked_flags(values: Mapping[str, object]) -> dict[str, object]:
    """Python's values or typed words, as the fields of `RunConfig` want them. None or {} leaves the default."""
    checked = {}
    for name, value in values.items():
        if name not in FLAGS:
            raise unknown_flag(name)
        try:
            if value is not None and (given := FLAGS[name].checked(value)) != {}:
                checked[name] = given
        except ValueError as error:
            raise UserError(f"--{name} {error}.") from None
    return checked


def unknown_flag(name: str) -> UserError:
    if name in CHECKOUT_ONLY:
        return UserError(f"--{name} belongs to WILDS's own script. Add --wilds_dir PATH_TO_A_WILDS_CHECKOUT.")
    nearest = get_close_matches(name, [*FLAGS, *CHECKOUT_ONLY], n=1)
    return UserError(f"Unknown flag --{name}. " + (f"Did you mean --{nearest[0]}?" if nearest else "See --help."))


def examples_folder(checkout: str | os.PathLike[str]) -> Path:
    root = Path(checkout).expanduser().resolve()
    for folder in (root / "examples", root):
        if (folder / "configs" / "supported.py").is_file():
            return folder
    raise UserError(f"{checkout} is not a WILDS checkout. Clone github.com/p-lambda/wilds and give its path.")


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, and reports a mistake as one message."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"allow_abbrev": False, **options})

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


class KeyValues(argparse.Action):
    """Values stay text until the option's type is known. They may hold `=`, and the flag may repeat."""

    def __call__(self, parser: Any, namespace: object, values: Any, option_string: Any = None) -> None:
        merged = dict(getattr(namespace, self.dest, None) or {})
        for item in values:
            key, equals, value = item.partition("=")
            if not key or not equals:
                raise UserError(f"{option_string} takes key=value pairs, not {item!r}. Quote a value that has spaces.")
            merged[key] = value
        setattr(namespace, self.dest, merged)


def typed_as(kind: Any) -> Callable[[str], Any]:
    """For argparse's `type`."""
    return partial(_parsed, partial(convert, annotation=kind))


def _parsed(converted: Callable[[str], Any], word: str) -> Any:
    try:
        return converted(word)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_flag(parser: Any, name: str, help: str = "") -> None:
    """Flags that were not typed are absent from the namespace."""
    flag = FLAGS[name]
    options: dict[str, Any] = {"type": partial(_parsed, flag.converted), "metavar": name.split("_")[-1].upper()}
    if flag.kind is dict:
        options = {"nargs": "*", "action": KeyValues, "metavar": "KEY=VALUE"}
    elif flag.kind is bool:
        options |= {"nargs": "?", "const": True, "metavar": "BOOL"}
    elif get_origin(flag.kind) is Literal:
        options["metavar"] = "|".join(map(str, get_args(flag.kind)))
    elif get_args(flag.kind):  # a number with limits
        options["metavar"] = "N"
    if flag.is_list:
        options["nargs"] = "+"
    if flag.default is not None and flag.default is not False:
        help += f" (default: {flag.default})"
    spellings = ["-d", "--dataset"] if name == "dataset" else [f"--{name}"]
    parser.add_argument(*spellings, default=argparse.SUPPRESS, help=help, **options)


def peek(arguments: Sequence[str], *names: str) -> tuple[dict[str, object], list[str]]:
    """The named flags, and the arguments without them."""
    parser = Parser(add_help=False)
    for name in dict.fromkeys(names):
        add_flag(parser, name)
    given, rest = parser.parse_known_args(arguments)
    return vars(given), rest


def arguments_of(flags: Mapping[str, object]) -> list[str]:
    """Flags with Python values, as they would be typed."""
    arguments = []
    for name, value in flags.items():
        if isinstance(value, Mapping):
            if value:
                arguments += [f"--{name}", *(f"{key}={as_word(item)}" for key, item in value.items())]
        elif isinstance(value, list | tuple):
            arguments += [f"--{name}", *map(as_word, value)]
        else:
            arguments.append(f"--{name}={as_word(value)}")
    return arguments


def training_command(cue: str, options: Mapping[str, object], flags: Mapping[str, object]) -> str:
    """`options` are those of `table`, and `flags` choose the algorithm and the model. Its folder is a new one."""
    folder = base = "logs/without_" + (regex.sub(r"\W+", "_", cue).strip("_")[:40] or "cue")
    number = 1
    while os.path.lexists(folder):
        number += 1
        folder = f"{base}_{number}"
    run = {**flags, "dataset": "table", "dataset_kwargs": options, "log_dir": folder}
    return shlex.join(["run_expt.py", *arguments_of(run)])
