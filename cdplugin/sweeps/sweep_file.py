"""From a sweep's TOML file to its list of runs, all checked before any starts."""

import ast
import hashlib
import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, get_origin

from cdplugin.core import registry
from cdplugin.core.choices import INPUT_RULES, KEEP
from cdplugin.core.errors import UserError, unknown
from cdplugin.core.options import checked_options
from cdplugin.files.stored import FORMAT, check_format
from cdplugin.files.text import TextFile, existing_file, file_digest
from cdplugin.runs.flags import CHECKOUT_ONLY, FLAGS, arguments_of, examples_folder, parse_flags
from cdplugin.runs.settings import check_checkout_flags, editor_file, resolve, result_settings

SHIPPED = Path(__file__).parent / "installed"
_KEYS = ("format", "title", "seeds", "datasets", "algorithms", "flags", "keep", "slurm", "published")
_PUBLISHED_KEYS = ("source", "note", "methods", "rows")
_PUBLISHED_ROW = ("title", "split", "metric")
_SET_BY_THE_SWEEP = ("dataset", "algorithm", "seed", "log_dir", "resume", "overwrite", "eval_only", "eval_epoch")


@dataclass(frozen=True)
class Job:
    name: str
    flags: dict[str, Any]

    def arguments(self, sweep_folder: Path) -> list[str]:
        return [*arguments_of(self.flags), f"--log_dir={sweep_folder / self.name}", "--resume"]


@dataclass(frozen=True)
class Sweep:
    name: str
    content: dict[str, Any]
    jobs: list[Job]
    changes: dict[str, Any]  # flags typed after the file's name that shape the results


def read_sweep(
    source: str, overrides: Mapping[str, Any], seeds: list[int] | None = None, algorithms: list[str] | None = None
) -> Sweep:
    """`overrides` are flags for every run; `seeds` and `algorithms` replace the file's."""
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.toml"))}
    if not Path(source).is_file() and not Path(source).suffix and source not in shipped:
        raise unknown("sweep", source, shipped, "Or give the path of a TOML file.")
    path = existing_file(source if Path(source).is_file() else shipped.get(source, source))
    _digest.cache_clear()
    try:
        content = tomllib.loads("".join(TextFile(path).lines()))
        _check_layout(content)
        jobs = _jobs(content, overrides, seeds, algorithms)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
    except UserError as error:
        raise UserError(f"In the sweep {source}: {error}") from None
    changes = {key: value for key, value in overrides.items() if FLAGS[key].shapes_result}
    return Sweep(path.stem, content, jobs, changes)


def _check_layout(content: dict[str, Any]) -> None:
    for key in content:
        if key not in _KEYS:
            raise unknown("key", key, _KEYS, "Flags of run_expt.py go under [flags].")
    check_format("It", content.get("format", FORMAT))
    if content.get("keep", "best") not in KEEP:
        raise unknown("value of keep", str(content["keep"]), KEEP)
    if not all(isinstance(content.get(key, {}), dict) for key in ("flags", "slurm", "published")):
        raise UserError("flags, slurm and published must be tables, such as [flags].")
    if "published" in content:
        _check_published(content["published"])


def _check_published(published: dict[str, Any]) -> None:
    """Only the report reads this table, and by then the runs have been paid for."""

    def is_row(row: Any) -> bool:
        if not isinstance(row, dict) or not all(isinstance(row.get(key), str) for key in _PUBLISHED_ROW):
            return False
        return all(isinstance(figure, int | float) for key, figure in row.items() if key not in _PUBLISHED_ROW)

    for key in published:
        if key not in _PUBLISHED_KEYS:
            raise unknown("[published] key", key, _PUBLISHED_KEYS)
    rows, texts = published.get("rows"), (published.get("source"), published.get("note", ""))
    if not all(isinstance(text, str) for text in texts) or not isinstance(published.get("methods", []), list):
        raise UserError("[published] needs a source as text. Its note is text too, and its methods are a list.")
    if not isinstance(rows, list) or not all(map(is_row, rows)):
        raise UserError('[published] needs rows = [{title = "A", split = "test", metric = "acc_wg", ERM = 0.7}].')


def _jobs(
    content: dict[str, Any], overrides: Mapping[str, Any], seeds: list[int] | None, algorithms: list[str] | None
) -> list[Job]:
    seeds = seeds or content.get("seeds", [0])
    if not isinstance(seeds, list) or not seeds:
        raise UserError("seeds must be a list, such as [0, 1, 2].")
    jobs, names = {}, [name for name, _ in _entries(content, "dataset")]
    listed = _entries(content, "algorithm")
    if algorithms:
        listed = [entry for name in algorithms for entry in [e for e in listed if e[0] == name] or [(name, {})]]
    for dataset, algorithm in product(_entries(content, "dataset"), listed):
        flags = dict(algorithm[1])
        only_on = flags.pop("datasets", names)
        if not isinstance(only_on, list) or not set(map(str, only_on)) <= set(names):
            raise UserError(f"The datasets of {algorithm[0]} must be a list of some of {', '.join(names)}.")
        if dataset[0] not in only_on:
            continue
        layers = [content.get("flags", {}), dataset[1], flags, overrides]
        for flags, seed in product(list(_grid(_stacked(layers))), seeds):
            job = _checked_job({"dataset": dataset[0], "algorithm": algorithm[0], "seed": seed, **flags})
            jobs[job.name] = job
    if not jobs:
        raise UserError("No algorithm applies to any dataset, so there is nothing to run.")
    return list(jobs.values())


def _entries(content: dict[str, Any], kind: str) -> list[tuple[str, dict[str, Any]]]:
    entries = content.get(f"{kind}s")
    entries = [{"name": e} if isinstance(e, str) else e for e in entries] if isinstance(entries, list) else []
    if not entries or not all(isinstance(e, dict) and isinstance(e.get("name"), str) for e in entries):
        raise UserError(f'{kind}s must list names, or tables with a name: {kind}s = ["A", {{name = "B", lr = 0.1}}].')
    return [(entry["name"], {key: value for key, value in entry.items() if key != "name"}) for entry in entries]


def _stacked(layers: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Later layers win, option by option."""
    flags: dict[str, Any] = {}
    for name, value in (item for layer in layers for item in layer.items()):
        if name in _SET_BY_THE_SWEEP:
            raise UserError(f"{name} is set by the sweep itself. See its datasets, --algorithms, --seeds and --out.")
        if name not in FLAGS and name not in CHECKOUT_ONLY:
            raise unknown("flag", name, [*FLAGS, *CHECKOUT_ONLY])
        if name.endswith("_kwargs") != isinstance(value, dict):
            raise UserError(f"{name} must {'' if name.endswith('_kwargs') else 'not '}be a table of options.")
        flags[name] = {**flags.get(name, {}), **value} if isinstance(value, dict) else value
    return flags


def _grid(flags: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A list is a set of values to try. A flag that takes a list is tried with a list of lists."""

    def choices(name: str, value: Any) -> list[Any]:
        if value == []:
            raise UserError(f"{name} is an empty list, which would leave no runs.")
        if isinstance(value, dict):
            return list(_grid(value))
        takes_list = name in FLAGS and get_origin(FLAGS[name].kind) is list
        return value if isinstance(value, list) and (not takes_list or isinstance(value[0], list)) else [value]

    for values in product(*(choices(name, value) for name, value in flags.items())):
        yield dict(zip(flags, values, strict=True))


def _checked_job(flags: dict[str, Any]) -> Job:
    if "wilds_dir" not in flags:
        typed = parse_flags(arguments_of(flags))
        config = resolve(typed)
        typed |= {key: getattr(config, key) for key in ("dataset_kwargs", "algorithm_kwargs")}
    else:
        typed = _checked_for_checkout(flags)
    settings = {key: value for key, value in result_settings(typed).items() if value != {}}
    if typed.get("input_rules", INPUT_RULES) != INPUT_RULES:
        settings["input_rules"] = typed["input_rules"]
    if path := typed.get("dataset_kwargs", {}).get("path"):  # changed data must not pass for a finished run
        settings["data"] = Path(path).name if Path(path).expanduser().is_dir() else _digest(existing_file(path))
    if file_editor := editor_file(typed.get("dataset_kwargs", {})):
        settings["edits"] = _digest(existing_file(file_editor[1]))
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
    return Job(re.sub(r"[^\w-]", "_", "{dataset}_{algorithm}_seed{seed}_".format(**flags)) + digest, flags)


def _checked_for_checkout(flags: dict[str, Any]) -> dict[str, Any]:
    from cdplugin.datasets.loading import checked_dataset_options

    theirs = _checkout_algorithms(examples_folder(flags["wilds_dir"]))
    if flags["algorithm"] not in (*theirs, *registry.algorithms.targets):
        raise unknown("algorithm", flags["algorithm"], [*theirs, *registry.algorithms.targets])
    check_checkout_flags(flags, theirs)
    with_more_choices = ("scheduler", "transform", "additional_train_transform", "loss_function")
    shared = {key: value for key, value in flags.items() if key in FLAGS and key not in with_more_choices}
    typed = flags | parse_flags(arguments_of(shared))
    if flags["algorithm"] not in theirs:
        checked_options(
            registry.algorithms.load(flags["algorithm"]), typed.get("algorithm_kwargs", {}), flags["algorithm"]
        )
    if flags["dataset"] in registry.datasets:
        checked_dataset_options(flags["dataset"], typed.get("dataset_kwargs", {}))
    else:
        import wilds

        if flags["dataset"] not in wilds.supported_datasets:
            raise unknown("dataset", flags["dataset"], [*registry.datasets.targets, *wilds.supported_datasets])
    return typed


@cache
def _checkout_algorithms(examples: Path) -> list[str]:
    """Read without importing, which would tie this process to one checkout."""
    for node in ast.parse((examples / "configs" / "supported.py").read_bytes()).body:
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == "algorithms":
            return [
                item.value
                for item in ast.walk(node.value)
                if isinstance(item, ast.Constant) and isinstance(item.value, str)
            ]
    raise UserError(f"{examples}/configs/supported.py does not list the checkout's algorithms.")


_digest = cache(file_digest)
