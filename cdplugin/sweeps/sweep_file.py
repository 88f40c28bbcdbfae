"""The layout of a sweep's TOML file."""

import tomllib
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from cdplugin.core.errors import UserError, unknown
from cdplugin.core.options import Keep
from cdplugin.data.stored import FORMAT, check_format
from cdplugin.data.text_files import TextFile, existing_file

INSTALLED = {file.stem: file for file in sorted((Path(__file__).parent / "installed").glob("*.toml"))}
# What to say when a key, or anything inside it, does not fit.
_EXPECTED = {
    "seeds": "seeds must be a list, such as [0, 1, 2].",
    "datasets": 'datasets must list names, or tables with a name: datasets = ["A", {name = "B", lr = 0.1}].',
    "algorithms": 'algorithms must list names, or tables with a name: algorithms = ["A", {name = "B", lr = 0.1}].',
    "search": "search must be the number of settings to draw for each method, such as 16.",
    "keep": f"keep must be one of {', '.join(get_args(Keep))}.",
    "flags": "flags must be a table, such as [flags].",
    "slurm": "slurm must be a table, such as [slurm].",
    "published": "[published] needs a source as text, and rows or others. Its note is text, and its methods a list.",
    "published.rows": '[published] needs rows = [{title = "A", split = "test", metric = "acc_wg", ERM = 0.7}].',
    "published.others": "[published] others must list tables of method, acc_wg, model, validation and source. "
    'Their labels may be "train", "val" or "none".',
}


class Entry(BaseModel):
    """A dataset or an algorithm, with any flags of its own."""

    model_config = ConfigDict(strict=True, extra="allow")
    name: str

    @model_validator(mode="before")
    @classmethod
    def _from_a_bare_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    def flags(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class PublishedRow(BaseModel):
    """One figure of a paper. Every further key is a method's name, with its value."""

    model_config = ConfigDict(strict=True, extra="allow")
    __pydantic_extra__: dict[str, float]
    title: str
    split: str
    metric: str


class OtherResult(BaseModel):
    """A published worst-group accuracy, with how it was reached. `validation` says what that split was used for."""

    model_config = ConfigDict(strict=True)
    method: str
    acc_wg: float
    model: str
    validation: str
    source: str
    labels: Literal["train", "val", "none"] | None = None  # the attribute labels that it used


class Published(BaseModel):
    """Only the report reads this table, and by then the runs have been paid for, so it is checked at the start."""

    model_config = ConfigDict(strict=True, extra="forbid")
    source: str
    note: str | None = None
    methods: list[str] | None = None
    rows: list[PublishedRow] | None = None
    others: list[OtherResult] | None = None

    @model_validator(mode="after")
    def _has_figures(self) -> Self:
        if self.rows is None and self.others is None:
            raise ValueError("no figures")
        return self


class SweepFile(BaseModel):
    """Seeds and flags are checked later, run by run, as run_expt.py checks them."""

    model_config = ConfigDict(strict=True, extra="forbid")
    format: int = FORMAT
    title: Any = None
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
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise UserError(f"It is not valid TOML: {error}.") from None
        check_format("It", content.get("format", FORMAT))
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise _in_one_line(error) from None


def find_sweep(source: str) -> Path:
    """A file's path, or an installed sweep's name."""
    if Path(source).is_file() or Path(source).suffix:
        return existing_file(source)
    if source not in INSTALLED:
        raise unknown("sweep", source, INSTALLED, "Or give the path of a TOML file.")
    return INSTALLED[source]


def _in_one_line(error: ValidationError) -> UserError:
    problems = error.errors()
    for problem in problems:  # a misspelt key comes first, since it explains a missing one
        if problem["type"] == "extra_forbidden":
            key = str(problem["loc"][-1])
            if len(problem["loc"]) > 1:
                return unknown("[published] key", key, Published.model_fields)
            return unknown("key", key, SweepFile.model_fields, "Flags of run_expt.py go under [flags].")
    place = [str(part) for part in problems[0]["loc"]]
    return UserError(_EXPECTED.get(".".join(place[:2])) or _EXPECTED.get(place[0]) or f"{place[0]} does not fit.")
