"""Names to lazily imported `module:attribute` targets. Other packages add theirs through entry points."""

import inspect
import os
import re
from contextlib import suppress
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from cdplugin.core.errors import UserError, unknown
from cdplugin.core.user_code import import_from_file_or_module, loose_file, own_files

OWN_CODE_HINT = {
    "algorithm": "A class of your own is given as module:Class or file.py:Class.",
    "dataset": "A class of your own is given as file.py:Class.",
    "model": "A function of your own is given as file.py:function.",
}
_EXPECTED = {
    "algorithm": "a subclass of cdplugin.Algorithm",
    "dataset": "a subclass of cdplugin.AttributeDataset",
    "model": "a function from a ModelSpec to a cdplugin.Classifier",
    "metric": "a function of cdplugin.Predictions",
}
# No package may take one of these. Any other name of ours is younger than the entry points, so a package may have had
# it first. It keeps it, since its stored runs mean its own part. This list therefore never grows.
_RESERVED = {
    *("ERM", "PriorCorrectedERM", "GuessCDA", "FullCDA", "Reweighted", "groupDRO", "DFR"),
    *("colored_digits", "suffix_amazon", "amazon_books", "review_tone", "cebab", "table"),
    *("waterbirds", "celebA", "civilcomments", "amazon", "bag_of_words", "small_cnn"),
    *("acc_avg", "acc_wg", "corr_within_y", "corr_within_y_logit", "corr_within_y_label", "flip_rate"),
    *("ece", "log_loss", "ece_corrected", "log_loss_corrected"),
}


class Registry:
    """The names of one kind of part: ours, and those that installed packages add."""

    def __init__(self, kind: str, /, **own: str) -> None:
        self.kind = kind
        self.own = {name: f"cdplugin.{target}" for name, target in own.items()}

    @cached_property
    def targets(self) -> dict[str, str]:
        targets = dict(self.own)
        for point in entry_points(group=f"cdplugin.{self.kind}s"):
            if point.name in self.own and point.name not in _RESERVED:
                del self.own[point.name]
            elif point.name in targets:
                raise UserError(
                    f"The {self.kind} name {point.name!r} is registered twice, by {targets[point.name]} "
                    f"and by {point.value}. Rename or uninstall one."
                )
            targets[point.name] = point.value
        return targets

    def __contains__(self, name: object) -> bool:
        return name in self.targets

    def is_ours(self, name: object) -> bool:
        return name in self and name in self.own

    def is_users(self, name: object) -> bool:
        """Whether a user's package or loose file provides it."""
        return name in self and name not in self.own

    def load(self, name: str, hint: str = "") -> Any:
        if name not in self:
            raise unknown(self.kind, name, self.targets, hint)
        try:
            target = resolve_name(self.targets[name])
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"The {self.kind} {name!r} ({self.targets[name]}) cannot load: {error}.") from None
        return target if name in self.own else self._checked(target, f"{name!r} ({self.targets[name]})")

    def files_of(self, name: str) -> list[Path]:
        """Those of a user's part, which has been loaded."""
        if name in self.targets:
            return own_files(self.targets[name].partition(":")[0])
        return own_files(name.rpartition(":")[0], loose_file(name))

    def _checked(self, target: Any, described: str) -> Any:
        if not _fits(self.kind, target):
            raise UserError(f"The {self.kind} {described} must be {_EXPECTED[self.kind]}.")
        return target


class OpenRegistry(Registry):
    """Also knows any `module:name`, so that trying a part out needs no package."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self.is_loose(str(name))

    def is_loose(self, name: str) -> bool:
        if self.kind == "model":  # the name of a folder or of a hub's model may hold a colon too
            return bool(re.fullmatch(r"(.+\.py|[\w.]+):\w+", name)) and not os.path.isdir(name)
        return ":" in name and name not in self.targets

    def load(self, name: str, hint: str = "") -> Any:
        if not self.is_loose(name):
            return super().load(name, f"{hint} {OWN_CODE_HINT[self.kind]}".strip())
        return self._checked(import_from_file_or_module(name), repr(name))


def _fits(kind: str, target: Any) -> bool:
    if kind == "algorithm":
        return isinstance(target, type) and issubclass(target, algorithms.load("ERM"))
    with suppress(TypeError, ValueError):  # it cannot be called, or takes no argument
        inspect.signature(target).bind_partial(*([] if kind == "dataset" else [None]))
        return True
    return False


algorithms = OpenRegistry(
    "algorithm",
    ERM="algorithms.base:Algorithm",
    PriorCorrectedERM="algorithms.prior_corrected:PriorCorrectedERM",
    GuessCDA="algorithms.cda:GuessCDA",
    FullCDA="algorithms.cda:FullCDA",
    Reweighted="algorithms.reweighted:Reweighted",
    groupDRO="algorithms.group_dro:GroupDRO",
    DFR="algorithms.dfr:DFR",
    JTT="algorithms.jtt:JTT",
    AFR="algorithms.afr:AFR",
    SUBG="algorithms.subg:SUBG",
    ConditionalMMD="algorithms.conditional_mmd:ConditionalMMD",
    LogitPairing="algorithms.logit_pairing:LogitPairing",
    LISA="algorithms.lisa:LISA",
    VSLoss="algorithms.vs_loss:VSLoss",
)
datasets = OpenRegistry(
    "dataset",
    colored_digits="datasets.colored_digits:ColoredDigits",
    suffix_amazon="datasets.suffix_amazon:SuffixAmazon",
    amazon_books="datasets.amazon_books:AmazonBooks",
    review_tone="datasets.review_tone:ReviewTone",
    cebab="datasets.cebab:CEBaB",
    multinli="datasets.multinli:MultiNLI",
    table="datasets.table:TableDataset",
    waterbirds="datasets.benchmarks:waterbirds",
    celebA="datasets.benchmarks:celeba",
    civilcomments="datasets.benchmarks:civilcomments",
    amazon="datasets.benchmarks:amazon",
)
models = OpenRegistry(
    "model",
    bag_of_words="models.small:bag_of_words",
    small_cnn="models.small:small_cnn",
    linear="models.small:linear",
    mlp="models.small:mlp",
)
metrics = Registry(
    "metric",
    acc_avg="evaluation.metrics:acc_avg",
    acc_wg="evaluation.metrics:acc_wg",
    corr_within_y="evaluation.metrics:corr_within_y",
    corr_within_y_logit="evaluation.metrics:corr_within_y_logit",
    corr_within_y_label="evaluation.metrics:corr_within_y_label",
    flip_rate="evaluation.metrics:flip_rate",
    ece="evaluation.metrics:ece",
    log_loss="evaluation.metrics:log_loss",
    ece_corrected="evaluation.metrics:ece_corrected",
    log_loss_corrected="evaluation.metrics:log_loss_corrected",
)
