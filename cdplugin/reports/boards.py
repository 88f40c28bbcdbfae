"""A board: the methods whose runs can be compared, in the order of their validation scores."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import combinations
from pathlib import Path

from cdplugin.core.grouping import grouped
from cdplugin.models.spec import preprocessing_of
from cdplugin.reports.collection import Run
from cdplugin.reports.estimates import Estimate
from cdplugin.reports.gains import Answers, Gain, clear_gains
from cdplugin.reports.methods import Method, mean_of, methods_of
from cdplugin.runs.comparing import PATH_OPTIONS
from cdplugin.runs.config import RunConfig
from cdplugin.runs.record import RunRecord

Pair = tuple[Method, Method]
_OF_PROMPTS = ("attribute_prompts", "prompt_model")
_NOT_IN_A_TITLE = (*PATH_OPTIONS, *_OF_PROMPTS, "masks", "encoding", "val_flipped", "data_dir", "test_envs")
METRIC_WORDS = {
    "acc_wg": "worst-group accuracy",
    "acc_avg": "average accuracy",
    "acc_wc": "worst-class accuracy",
    "adj_acc_avg": "average under the training mix",
    "corr_within_y": "correlation with the attribute",
    "flip_rate": "flip rate",
    "ece": "calibration error",
    "ece_scaled": "calibration error",
    "log_loss": "log loss",
    "auroc": "AUROC",
}


def boards_of(runs: Iterable[Run]) -> list["Board"]:
    """By title, with those last that their sweep has since replaced."""
    boards: list[Board] = []
    for alike in grouped(runs, _comparable).values():
        # A run that did not record its images fits with any one set of them.
        by_images = grouped(alike, lambda run: run.record.data.get("images", ""))
        boards += map(Board, by_images.values() if len(by_images.keys() - {""}) > 1 else [alike])
    for namesakes in grouped(boards, lambda board: board.data_name).values():
        for key in dict.fromkeys(key for board in namesakes for key in _data_options(board.record.config, given=True)):
            values = [_data_options(board.record.config).get(key) for board in namesakes]
            for board, value in zip(namesakes, values, strict=True):
                board.varied |= {key: value} if value is not None and values.count(value) < len(values) else {}
    return sorted(boards, key=lambda board: (board.is_outdated, in_natural_order(board.title), board.subtitle))


class Board:
    """Runs that share data, groups, model and validation metric. No test score has a say in its order or its pick."""

    def __init__(self, runs: list[Run]) -> None:
        self.first, self.record = runs[0], runs[0].record  # for what all have in common
        self.notes: list[str] = []  # on the runs that do not count
        self.varied: dict[str, object] = {}  # the options of its data in which a board of the same name differs
        self.methods = list(methods_of(runs, self.notes))
        self.runs = [run for method in self.methods for run in method.runs.values()]
        self.is_outdated = all(run.is_superseded for run in self.runs)
        self.is_by_domain = bool(self.record.held_out_domains)  # whether the test groups are held-out domains
        # A tie goes to ERM, and then to the method that needs less.
        best_first = sorted(self.methods, key=lambda m: (not m.is_erm, m.n_labels, len(m.first.record.needs), m.name))
        rank = self.first.selection.rank
        best_first.sort(key=lambda m: (m.validation_kind is not None, rank(*mean_of(m.runs))), reverse=True)
        self._best_first = best_first
        self.ranked = sorted(best_first, key=lambda method: method.budget)
        # The pick is the best of all whose scores can be compared with those of the largest budget.
        kind = next((method.validation_kind for method in self.ranked if method.validation_kind), None)
        self.picked = next(method for method in best_first if method.validation_kind == kind)

    def erm_for(self, method: Method) -> Method | None:
        """With the same labels, host and solver if there is one, and otherwise with every label.

        Of several alike, it is the one that validation prefers.
        """
        own = method.first.config

        def likeness(erm: Method) -> tuple[bool, ...]:
            config = erm.first.config
            budget = config.attribute_labels, config.prompts_name
            labels = budget == (own.attribute_labels, own.prompts_name), budget == ("all", None)
            return *labels, bool(config.wilds_dir) == bool(own.wilds_dir), config.solver == own.solver

        return max((one for one in self._best_first if one.is_erm), key=likeness, default=None)

    @cached_property
    def gains(self) -> dict[Pair, Gain]:
        """Of each pair's second method over its first. Those over ERM come first."""
        pairs = [(erm, one) for one in self.ranked if (erm := self.erm_for(one)) and erm is not one]
        pairs += [(b, a) for a, b in combinations(self.ranked, 2) if (a, b) not in pairs and (b, a) not in pairs]
        return {
            (base, other): Gain(base.split("test"), other.split("test"), _answers(base, other))
            for base, other in ([] if self.has_unchecked_groups else pairs)
        }

    @cached_property
    def clear(self) -> set[Pair]:
        """The pairs that can be told apart, allowing for all that the board compares."""
        over_erm = {pair: gain for pair, gain in self.gains.items() if self.erm_for(pair[1]) is pair[0]}
        return clear_gains(over_erm, {pair: gain for pair, gain in self.gains.items() if pair not in over_erm})

    def gain(self, method: Method, over: Method | None = None) -> Estimate:
        """In worst-group accuracy, by default over ERM."""
        base = over or self.erm_for(method)
        if (method, base) in self.gains and over:
            mean, spread, low, high = self.gains[method, over].estimate()
            return Estimate(-mean, spread, -high, -low)
        return self.gains[base, method].estimate() if base and (base, method) in self.gains else Estimate()

    def is_clear(self, method: Method, over: Method | None = None) -> bool:
        base = over or self.erm_for(method)
        return (base, method) in self.clear or (over is not None and (method, base) in self.clear)

    def beats_erm(self, method: Method) -> bool:
        return self.is_clear(method) and self.gain(method).mean > 0

    @cached_property
    def has_inferred_groups(self) -> bool:
        is_inferred = any(method.first.split("test").get("n_inferred") for method in self.methods)
        return is_inferred and not self.record.has_classes_alone

    @property
    def has_unchecked_groups(self) -> bool:
        """Whether the test groups come from a model's errors, with no attribute label at all."""
        return self.has_inferred_groups and any(m.first.record.inference_method == "twins" for m in self.methods)

    @cached_property
    def group_names(self) -> dict[str, str]:
        """Of the test groups, by key."""
        tests = (method.first.record.splits["test"] for method in self.methods)
        return {key: name for test in tests for key, name in test.get("group_names", {}).items()}

    @property
    def data_key(self) -> str:
        """The same for boards that differ only in their validation metric."""
        return _data_and_model(self.record) + self.record.data.get("images", "")

    def key_without(self, setting: str) -> str:
        """The same for boards that differ in that setting alone."""
        config = self.record.config
        if setting not in (options := _data_options(config)):
            return f"{_comparable(self.first)}{self.data_key}"
        others = {key: value for key, value in options.items() if key != setting}
        return json.dumps([config.data_name, self.model, config.val_metric, others, _shared_code(self.record)])

    @property
    def data_name(self) -> str:
        return self.data_name_without(None)

    def data_name_without(self, setting: str | None) -> str:
        name, domains = self.record.config.data_name, ", ".join(map(str, self.record.held_out_domains))
        options = [f"{key.rpartition('.')[2]}={value}" for key, value in self.varied.items() if key != setting]
        return ", ".join([f"{name} without domain {domains}" if domains else name, *options])

    @property
    def model(self) -> str:
        return ", ".join(filter(None, [self.record.harness, self.record.config.model_name]))

    @property
    def title(self) -> str:
        return self.title_without(None)

    def title_without(self, setting: str | None) -> str:
        metric = self.record.config.val_metric
        by = "" if metric == "acc_wg" or self.is_by_domain else f" · by {METRIC_WORDS.get(metric, metric)}"
        return self.titled(self.data_name_without(setting)) + by

    def titled(self, data_name: str) -> str:
        groups = " · inferred groups" if self.has_inferred_groups else ""
        if self.record.has_classes_alone:
            groups = " · no attribute"
        return f"{data_name} · {self.model}{groups}{' (earlier)' if self.is_outdated else ''}"

    @property
    def subtitle(self) -> str:
        return ", ".join(self.facts)

    @cached_property
    def facts(self) -> list[str]:
        """Of its data and its model: all that may set it apart from a board of the same title."""
        config, data, model = self.record.config, self.record.data, self.record.model
        facts = [
            f"{key}={Path(str(value)).name if key in (*PATH_OPTIONS, 'masks') else value}"
            for key, value in config.given_options("dataset_kwargs").items()
            if key not in _OF_PROMPTS or _prompted_groups(self.record)
        ]
        if "split" in data:
            facts.append(f"{data['split']} split")
        if config.frac != 1:
            facts.append(f"frac={config.frac}")
        if "rows" in data:
            facts.append(f"{data['rows']['test']:,} test rows")
        facts.append(f"validation metric {config.val_metric}")
        if not self.record.harness:
            facts.append(f"data {data.get('images', data['fingerprint'])[:8]}")
        if model:
            facts += [f"{name}={value}" for name, value in preprocessing_of(model).items()]
        if model and model.identity:
            facts.append(f"encoder {model.identity[:8]}")
        return facts + [f"{part} code {digest}" for part, digest in _shared_code(self.record).items()]

    @property
    def headline(self) -> str:
        """What `acc_wg` on the test split is called."""
        return self.record.headline or ("Worst class" if self.record.has_classes_alone else "Worst group")

    @property
    def metric_words(self) -> str:
        """For the validation metric that ranks the methods."""
        metric = self.first.metric
        return METRIC_WORDS.get("acc_wc" if metric == "acc_wg" and self.record.has_classes_alone else metric, metric)


def _answers(base: Method, other: Method) -> tuple[Answers | None, Answers | None]:
    """Their files are read only if an interval can come of it."""
    return (base.answers, other.answers) if len(base.runs.keys() & other.runs.keys()) > 1 else (None, None)


def _data_options(config: RunConfig, given: bool = False) -> dict[str, object]:
    """Those that a title may show, by setting."""
    options = config.given_options("dataset_kwargs") if given else config.dataset_kwargs
    own = {f"dataset_kwargs.{key}": value for key, value in options.items() if key not in _NOT_IN_A_TITLE}
    return own | ({} if given and config.frac == 1 else {"frac": config.frac})


def in_natural_order(title: str) -> list[tuple[str, float]]:
    """A key under which n=200 comes before n=1000."""
    return [(words, float(number or 0)) for words, number in re.findall(r"(.*?)(?:(?<==)(\d+\.?\d*)|$)", title)]


def _shared_code(record: RunRecord) -> dict[str, object]:
    return {part: digest for part, digest in record.config.code.items() if part in ("dataset", "model", "editor")}


def _prompted_groups(record: RunRecord) -> str | None:
    """The phrases that made the test groups, if any did."""
    return record.config.prompts_name if record.splits["test"].get("n_inferred") else None


def _data_and_model(record: RunRecord) -> str:
    config, model = record.config, record.model
    data = config.dataset_name, config.frac, record.data["fingerprint"], config.dataset_kwargs.get("min_group_size")
    encoder = config.model_name, model and model.identity, preprocessing_of(model) if model else {}
    return json.dumps(
        [*data, _prompted_groups(record), record.has_classes_alone, *encoder, _shared_code(record)], sort_keys=True
    )


def _comparable(run: Run) -> str:
    metric = run.config.val_metric, run.config.val_metric_decreasing, run.config.code.get("val_metric")
    return json.dumps([_data_and_model(run.record), *metric])
