"""From a name and options to a dataset, with its flipped splits."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from wilds.datasets.wilds_dataset import WILDSDataset

from cdplugin.core import registry
from cdplugin.core.errors import UserError
from cdplugin.core.options import checked_with_common, options_of
from cdplugin.core.user_code import bare_name
from cdplugin.datasets.flipped import FlippedTest
from cdplugin.datasets.interface import Dataset, input_kind
from cdplugin.datasets.preparation import Preparation
from cdplugin.editors.names import editor_for, is_perturbation

Flags = Mapping[str, object]


@dataclass(frozen=True)
class DatasetEntry:
    """A dataset's class or function, with the optional attributes that it declares."""

    build: Callable[..., Any]
    defaults: Flags | Callable[[Flags], Flags]  # a function is given the dataset's options
    presets: Mapping[str, Flags]
    scheme_defaults: Callable[[str], Flags] | None
    is_wilds_benchmark: bool

    @classmethod
    def named(cls, name: str) -> "DatasetEntry":
        build = registry.datasets.load(name, "WILDS's other datasets run under --wilds_dir.")
        return cls(
            build,
            getattr(build, "defaults", {}),
            getattr(build, "presets", {}),
            getattr(build, "scheme_defaults", None),
            getattr(build, "is_wilds_benchmark", False),
        )

    def flags(self, options: Flags, split_scheme: str) -> Flags:
        """The flags that the dataset trains with unless others are typed."""
        flags = self.defaults(options) if callable(self.defaults) else self.defaults
        return {**flags, **self.scheme_defaults(split_scheme)} if self.scheme_defaults else flags


def with_counterfactuals(
    dataset: Dataset, preparation: Preparation, *, editor: Any = None, val_flipped: bool = False
) -> Dataset:
    """Options that every dataset takes."""
    has_none = dataset.rows.is_known is not None and not dataset.rows.is_known.any()
    if editor is not None and has_none and not is_perturbation(editor):
        if isinstance(editor, str):
            editor_for(editor, input_kind(dataset), None)  # a misspelt name is the likelier fault
        raise UserError(
            "This editor changes a row's attribute, and this data has none in a column. Name one, or drop editor=."
        )
    if isinstance(editor, str):
        editor = preparation.editor(editor, dataset)
    editor = dataset.editor if editor is None else editor
    if editor is None and val_flipped:
        raise UserError("Flip rate on validation needs an editor or pairs. Add editor=... to --dataset_kwargs.")
    if editor is None:
        return dataset
    return FlippedTest(dataset, editor, val_flipped, _tries_all=preparation.tries_every_edit)


def checked_dataset_options(name: str, options: Mapping[str, object]) -> dict[str, object]:
    own, common = checked_with_common(DatasetEntry.named(name).build, with_counterfactuals, options, name)
    return own | common


def get_dataset(
    name: str,
    root_dir: str = "data",
    download: bool = False,
    version: str | None = None,
    split_scheme: str = "official",
    **options: Any,
) -> WILDSDataset:
    """A registered dataset as run_expt.py would build it.

    Args:
        name: One of those that `cdplugin list datasets` shows.
        root_dir: Where downloaded data is kept.
        download: Whether to fetch the data if it is missing.
        version: That of a WILDS benchmark, by default the latest.
        split_scheme: That of a WILDS benchmark.
        options: The dataset's own, as in --dataset_kwargs.

    Example:
        get_dataset("colored_digits", correlation=0.9).get_subset("train")
    """
    if options.get("attribute_prompts") is not None:
        raise UserError("attribute_prompts is scored when a run starts. Give it to fit or run_expt.py instead.")
    return load_dataset(name, options, root_dir, download, version, split_scheme)


def load_dataset(
    name: str,
    options: Mapping[str, object],
    root_dir: str = "data",
    download: bool = False,
    version: str | None = None,
    split_scheme: str = "official",
    preparation: Preparation | None = None,
) -> Dataset:
    """With a stored run's `preparation`, the dataset is as that run had it."""
    preparation = preparation or Preparation()
    options = checked_dataset_options(name, options)
    common: dict[str, Any] = {key: options.pop(key) for key in options_of(with_counterfactuals) if key in options}
    builder = DatasetEntry.named(name).build
    parameters = inspect.signature(builder).parameters
    offered = {"root_dir": root_dir, "download": download, "preparation": preparation}
    options |= {key: value for key, value in offered.items() if key in parameters}
    for key, value, default in (("version", version, None), ("split_scheme", split_scheme, "official")):
        if value != default:
            if key not in parameters:
                raise UserError(f"{name} has one {key} only. Drop --{key} {value}.")
            options[key] = value
    try:
        inspect.signature(builder).bind(**options)
    except TypeError as error:
        raise UserError(f"The dataset {name} cannot be built ({error}). Its options must be keyword-only.") from None
    dataset = builder(**options)
    if not hasattr(dataset, "rows"):
        raise UserError(f"The dataset {name} must be a cdplugin.AttributeDataset.")
    dataset._dataset_name = bare_name(name)
    return with_counterfactuals(dataset, preparation, **common)
