"""A sweep's TOML file, and the flags that it gives to each algorithm on each dataset."""

import tomllib
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from cdplugin.core.errors import UserError, unknown
from cdplugin.core.options import Keep
from cdplugin.data.stored import FORMAT, check_format
from cdplugin.data.text_files import TextFile, existing_file
from cdplugin.runs.comparing import flattened
from cdplugin.runs.flags import CHECKOUT_ONLY, FLAGS

INSTALLED = {file.stem: file for file in sorted((Path(__file__).parent / "installed").glob("*.toml"))}
_SET_BY_THE_SWEEP = ("dataset", "algorithm", "seed", "log_dir", "resume", "overwrite", "eval_only", "eval_epoch")


class Entry(BaseModel, strict=True, extra="allow"):
    """A dataset or an algorithm. Every further key is a flag of its own."""

    name: str

    @model_validator(mode="before")
    @classmethod
    def _from_a_bare_name(cls, value: object) -> object:
        return value if isinstance(value, dict) else {"name": value}


class PublishedRow(BaseModel, strict=True, extra="allow"):
    """One figure of a paper, whose `metric` is a column of the eval files, or flip_rate_of_all_rows.

    Every further key is a method's name, with its value. PriorCorrectedERM means the paper's prior if that ran.
    """

    __pydantic_extra__: dict[str, float]
    title: str
    split: str
    metric: str


class OtherResult(BaseModel, strict=True):
    """A published worst-group accuracy, with how it was reached."""

    method: str
    acc_wg: float
    model: str
    validation: str  # what that split was used for
    source: str
    labels: Literal["train", "val", "none"] | None = None  # the attribute labels that it used


class Published(BaseModel, strict=True, extra="forbid"):
    """Only the report reads this table, and by then the runs have been paid for, so it is checked at the start."""

    source: str
    note: str | None = None
    methods: list[str] | None = None
    rows: list[PublishedRow] | None = None
    others: list[OtherResult] | None = None

    @model_validator(mode="after")
    def _has_figures(self) -> Self:
        if self.rows is None and self.others is None:
            raise ValueError("it needs rows, others or both")
        return self


class SweepFile(BaseModel, strict=True, extra="forbid"):
    """Seeds and flags are checked later, run by run, as run_expt.py checks them."""

    format: int = FORMAT
    title: Any
    seeds: list[Any] = Field([0], min_length=1)
    search: int | None = Field(None, ge=1)
    datasets: list[Entry] = Field(min_length=1)
    algorithms: list[Entry] = Field(min_length=1)
    flags: dict[str, Any] = {}
    keep: Keep = "best"
    slurm: dict[str, Any] = {}
    published: Published | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = tomllib.loads("".join(TextFile(path).lines()))
            check_format("It", content.get("format", FORMAT))
            return cls.model_validate({"title": path.stem} | content)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise UserError(f"It is not valid TOML: {error}.") from None
        except ValidationError as error:  # a misspelt key comes first, since it explains a missing one
            problem = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
        *within, key = map(str, problem["loc"])
        if problem["type"] != "extra_forbidden":
            raise UserError(f"{'.'.join([*within, key])}: {problem['msg']}. See “Sweeps” in docs/formats.md.")
        if within:
            raise unknown("[published] key", key, Published.model_fields)
        raise unknown("key", key, cls.model_fields, "Flags of run_expt.py go under [flags].")

    def entries(self, names: list[str] | None, overrides: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Flat settings, still with their lists and ranges. Of the algorithms `names`, a listed one keeps its own."""
        algorithms = [] if names else self.algorithms
        for name in names or ():
            algorithms += [entry for entry in self.algorithms if entry.name == name] or [Entry(name=name)]
        datasets = [dataset.name for dataset in self.datasets]
        for dataset, algorithm in product(self.datasets, algorithms):
            own = dict(algorithm.model_extra or {})
            only_on = own.pop("datasets", datasets)
            if not isinstance(only_on, list) or not set(map(str, only_on)) <= set(datasets):
                raise UserError(f"The datasets of {algorithm.name} must be a list of some of {', '.join(datasets)}.")
            if dataset.name in only_on:
                settings = _stacked([self.flags, dataset.model_extra or {}, own, overrides])
                entry = {"dataset": dataset.name, "algorithm": algorithm.name, **settings}
                yield entry
                # A dial corrects ERM too, so one for every method would leave nothing to measure a gain against.
                if algorithm.name == "ERM" and "max_cost" in entry.keys() - own.keys() and "base" not in entry:
                    yield {name: value for name, value in entry.items() if name != "max_cost"}


def _stacked(layers: list[Mapping[str, object]]) -> dict[str, object]:
    """Later layers win, option by option. Each option becomes a setting of its own, such as model_kwargs.width."""
    by_flag: dict[str, dict[str, object]] = {}  # a search's draws depend on this order
    for flag, value in (item for layer in layers for item in layer.items()):
        if flag in _SET_BY_THE_SWEEP:
            raise UserError(f"{flag} is set by the sweep. See its file's datasets, --algorithms, --seeds and --out.")
        if flag in SweepFile.model_fields:
            raise UserError(f"{flag} is no flag of a run. Move it to the top of the file, above any [table].")
        if flag not in FLAGS and flag not in CHECKOUT_ONLY:
            raise unknown("flag", flag, [*FLAGS, *CHECKOUT_ONLY])
        if flag.endswith("_kwargs") and not isinstance(value, dict):
            raise UserError(f"{flag} must be a table of options.")
        by_flag.setdefault(flag, {}).update(flattened({flag: value}) if flag.endswith("_kwargs") else {flag: value})
    return {name: value for settings in by_flag.values() for name, value in settings.items()}


def find_sweep(source: str) -> Path:
    """A file's path, or an installed sweep's name."""
    if Path(source).is_file() or Path(source).suffix:
        return existing_file(source)
    if source not in INSTALLED:
        raise unknown("sweep", source, INSTALLED, "Or give the path of a TOML file.")
    return INSTALLED[source]
