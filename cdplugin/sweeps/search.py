"""Random search: which settings vary, over what ranges, and the draws."""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import qmc

from cdplugin.core import registry
from cdplugin.core.errors import UserError, unknown
from cdplugin.core.exact_head import L2_PATH
from cdplugin.core.options import Range, declared_ranges, is_range, is_whole, options_of
from cdplugin.data.stored import RESULTS
from cdplugin.runs.comparing import result_settings
from cdplugin.runs.config import RunConfig
from cdplugin.runs.flags import CHECKOUT_ONLY, FLAGS
from cdplugin.runs.history import ranked
from cdplugin.runs.settings import implied_flags
from cdplugin.runs.solvers import has_linear_head
from cdplugin.runs.upgrade import read_record
from cdplugin.sweeps.job_checks import config_of, is_of_the_checkout
from cdplugin.sweeps.jobs import Job

Place = tuple[str, ...]  # a flag, or a flag and one of its options
# Runs that differ in one of these are not compared by their validation scores.
_NEVER_SEARCHED = (
    *("dataset_kwargs", "version", "split_scheme", "frac", "model", "preset", "freeze_featurizer"),
    *("solver", "wilds_dir", "val_metric", "val_metric_decreasing", "attribute_labels"),
)
_IN_A_CHECKOUT = {
    "groupDRO": {"group_dro_step_size": {"loguniform": [1e-3, 1e-1]}},
    "IRM": {"irm_lambda": {"loguniform": [0.1, 100]}},
    "deepCORAL": {"coral_penalty_weight": {"loguniform": [0.1, 10]}},
    "DANN": {"dann_penalty_weight": {"loguniform": [0.01, 1]}},
}


def without_ranges(flags: Mapping[str, Any], is_search: bool) -> tuple[dict[str, Any], dict[Place, Range]]:
    """A sweep's flags apart from its ranges. In a search, a list of values that compete is a range too."""
    rest: dict[str, Any] = {}
    ranges: dict[Place, Range] = {}

    def take(place: Place, value: Any) -> bool:
        name = " ".join(place)
        if is_range(value) or (isinstance(value, dict) and len(place) == 1):
            ranges[place] = Range.read(name, value)
            if not is_search:
                raise UserError(f"{name} has a range, which only a search draws from. Add search = N.")
            if not _compete(place, ranges[place].values):
                raise UserError(f"{name} cannot be searched: its values make separate rows or boards. Give a list.")
        elif is_search and is_set_of_values(place[-1], value) and _compete(place, value):
            ranges[place] = Range.read(name, value)
        return place in ranges

    for name, value in flags.items():
        if name.endswith("_kwargs"):
            rest[name] = {option: item for option, item in value.items() if not take((name, option), item)}
        elif not take((name,), value):
            rest[name] = value
    return rest, ranges


def is_set_of_values(name: str, value: Any) -> bool:
    """A flag that takes a list is tried with a list of lists."""
    takes_list = name in FLAGS and FLAGS[name].is_list
    return isinstance(value, list) and bool(value) and (not takes_list or isinstance(value[0], list))


def search_space(
    flags: Mapping[str, Any], asked: Mapping[str, Any], own: Mapping[Place, Range], given: Mapping[Place, Range]
) -> dict[Place, Range]:
    """The ranges that all methods share, then the algorithm's `own`, then the `given`.

    Of `flags`, those that the user `asked` for stay as they are.
    """
    fixed = {(name,) for name in asked} | {("algorithm_kwargs", option) for option in asked.get("algorithm_kwargs", {})}
    if "group_dro_step_size" in flags or ("group_dro_step_size",) in given:
        fixed.add(("algorithm_kwargs", "step_size"))
    declared = {place: one for place, one in {**_shared(flags), **own}.items() if place not in fixed}
    is_linear = has_linear_head(flags)
    return {place: one for place, one in {**declared, **given}.items() if not (is_linear and one.only_when_fine_tuning)}


def options_without_a_range(flags: Mapping[str, Any], space: Mapping[Place, Range]) -> list[str]:
    """The numeric options of a user's algorithm that are neither given nor searched."""
    if is_of_the_checkout(flags) or registry.algorithms.is_ours(flags["algorithm"]):
        return []
    options = options_of(registry.algorithms.load(flags["algorithm"]))
    numeric = [name for name, option in options.items() if type(option.default) in (int, float)]
    given = flags.get("algorithm_kwargs", {})
    return [name for name in numeric if name not in given and ("algorithm_kwargs", name) not in space]


def takes_whole_numbers(place: Place, flags: Mapping[str, Any]) -> bool:
    kind = FLAGS[place[0]].kind if place[0] in FLAGS else None
    if place[0] == "algorithm_kwargs" and not is_of_the_checkout(flags):
        option = options_of(registry.algorithms.load(flags["algorithm"])).get(place[1])
        kind = option.annotation if option else None
    return is_whole(kind)


def _compete(place: Place, values: list[Any]) -> bool:
    are_words = any(isinstance(value, str | bool) for value in values)
    return place[0] not in _NEVER_SEARCHED and not (place[0] == "algorithm_kwargs" and are_words)


def _shared(flags: Mapping[str, Any]) -> dict[Place, Range]:
    """Around the recipe of the run's own model, since no one range of rates suits every model."""
    if flags.get("solver") == "exact":
        return {("weight_decay",): Range("loguniform", [min(L2_PATH), max(L2_PATH)])}
    if flags["dataset"] not in registry.datasets:  # only the checkout knows the recipe
        return {}
    defaults = {} if is_of_the_checkout(flags) else registry.algorithms.load(flags["algorithm"]).defaults
    recipe = implied_flags(flags, defaults)
    lr, decay = float(recipe["lr"]), float(recipe["weight_decay"])
    if has_linear_head(flags) and recipe["optimizer"] == "AdamW":
        decays = [0.01, 100.0]  # a head needs a strong penalty, and AdamW multiplies it by the rate
    elif decay:
        decays = [decay / 10, decay * 10]
    else:
        decays = [1e-6, 1e-3]
    return {("lr",): Range("loguniform", [lr / 10, lr * 10]), ("weight_decay",): Range("loguniform", decays)}


def own_ranges(flags: Mapping[str, Any]) -> dict[Place, Range]:
    name = flags["algorithm"]
    if is_of_the_checkout(flags):
        return {(flag,): Range.read(flag, written) for flag, written in _IN_A_CHECKOUT.get(name, {}).items()}
    algorithm = registry.algorithms.load(name)
    options, space = options_of(algorithm), dict[Place, Range]()
    if flags["dataset"] in registry.datasets:  # a range may depend on the length of the run
        flags = {**flags, "n_epochs": implied_flags(flags, algorithm.defaults)["n_epochs"]}
    for key, declared in declared_ranges(algorithm.search_space, name, flags).items():
        if key not in options and key not in FLAGS and key not in CHECKOUT_ONLY:
            raise unknown(f"key in the search_space of {name},", key, [*options, *FLAGS])
        place = ("algorithm_kwargs", key) if key in options else (key,)
        space[place] = declared
        if not _compete(place, space[place].values):
            raise UserError(f"The search_space of {name} cannot hold {key}: its values make separate rows or boards.")
    return space


def draws(flags: Mapping[str, Any], space: Mapping[Place, Range], n_draws: int) -> list[dict[str, Any]]:
    """Distinct settings, of which the first is `flags` itself. There are fewer only if `space` has no more."""
    found = {_identity(flags): dict(flags)}
    for drawn in _candidates(flags, space, 16 * n_draws):
        if len(found) == n_draws:
            break
        found.setdefault(_identity(drawn), drawn)
    return list(found.values())


def winner_of(jobs: Sequence[Job], folder: Path) -> int:
    """The position of the finished job that validation prefers. Average accuracy breaks a tie, then the earlier."""

    def score(position: int) -> tuple[float, float]:
        results = read_record(folder / jobs[position].name / RESULTS)
        best = results["history"][results["best_epoch"]]
        value = np.nan if best["val_score"] is None else best["val_score"]
        return ranked(value, RunConfig.from_stored(results["config"])), best["splits"]["val"]["acc_avg"]

    return max(range(len(jobs)), key=score)


def _candidates(flags: Mapping[str, Any], space: Mapping[Place, Range], n_least: int) -> Iterator[dict[str, Any]]:
    """Sobol points cover the ranges evenly, and a longer search begins with a shorter one's.

    Each setting's points are shifted by a hash of its name. SciPy's own scrambling could change with its version,
    and a stored search would then begin anew.
    """
    if not space:
        return
    shifts = [zlib.crc32(" ".join(place).encode()) / 2**32 for place in space]
    are_whole = [takes_whole_numbers(place, flags) for place in space]
    for point in (qmc.Sobol(len(space), scramble=False).random_base2(n_least.bit_length()) + shifts) % 1:
        drawn = dict(flags)
        for (place, one), share, whole in zip(space.items(), point.tolist(), are_whole, strict=True):
            value = one.at(share, whole)
            drawn[place[0]] = value if len(place) == 1 else {**drawn.get(place[0], {}), place[1]: value}
        yield drawn


def _identity(flags: Mapping[str, Any]) -> str:
    """The same for a draw that happens to spell out the defaults."""
    return json.dumps(result_settings(config_of(flags).as_stored()), sort_keys=True)
