"""An audit as a gate: limits on its metrics, and their verdicts as JUnit XML."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast
from xml.etree import ElementTree

from cdplugin.audits.audit import Audit, audit, audit_run_files
from cdplugin.audits.report import write_page
from cdplugin.core import registry
from cdplugin.core.errors import UserError, unknown
from cdplugin.data.spellings import value_key
from cdplugin.data.writing import claim_outputs, write_output
from cdplugin.evaluation.summary import Summary, figure, single_value

_OF_AN_EDITOR = ("flip_rate", "editable", "mean_change")
_OF_PARITY = ("demographic_parity", "equalized_odds")
_FURTHER = ("n", "n_pairs", "acc_wc", "acc_by_group", "corr_within_y_debiased", "ece_scaled", "log_loss_scaled")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_ROUNDING = 1e-12  # so that 0.1 + 0.2 is at most 0.3


class Limit(NamedTuple):
    """`part` is one class, group or editor. Without it, the limit holds for each."""

    side: Literal["min", "max"]
    metric: str
    part: str | None
    bound: float

    @classmethod
    def of(cls, side: Literal["min", "max"], text: str, known: Collection[str] = ()) -> "Limit":
        """`known` are the metrics, if they are not an audit's."""
        name, _, number = text.rpartition("=")
        metric, _, part = name.strip().partition(":")
        try:
            bound = float(number)
        except ValueError:
            bound = math.nan
        if not metric or not math.isfinite(bound):
            raise UserError(f"--{side} takes METRIC=NUMBER, such as acc_wg=0.8, not {text!r}.")
        known = known or dict.fromkeys([*registry.metrics.targets, *_OF_AN_EDITOR, *_OF_PARITY, *_FURTHER])
        if metric not in known:
            raise unknown("metric", metric, known)
        is_ours = metric not in registry.metrics or registry.metrics.is_ours(metric)
        is_a_share = is_ours and metric.startswith(("acc_", "corr_", "ece", "mix", *_OF_AN_EDITOR, *_OF_PARITY))
        if is_a_share and not 0 <= bound <= 1:  # --max flip_rate=5 would pass anything
            raise UserError(f"{metric} lies from 0 to 1, so the limit {number} means nothing. Write 5% as 0.05.")
        return cls(side, metric, part or None, bound)


class Check(NamedTuple):
    """One figure against one limit. The value is NaN where it cannot be computed."""

    name: str
    limit: Limit
    value: float
    remedy: str = ""  # for that case

    @property
    def passes(self) -> bool:
        if self.limit.side == "min":
            return self.value >= self.limit.bound - _ROUNDING
        return self.value <= self.limit.bound + _ROUNDING

    @property
    def demand(self) -> str:
        return f"{'at least' if self.limit.side == 'min' else 'at most'} {self.limit.bound:g}"

    @property
    def verdict(self) -> str:
        if math.isnan(self.value):
            return f"{self.name} cannot be computed here, and must be {self.demand}.{self.remedy}"
        digits = 4
        while not self.passes and float(f"{self.value:.{digits}g}") == self.limit.bound:
            digits += 1
        return f"{self.name} is {self.value:.{digits}g}, and must be {self.demand}."


def gated_audit(
    files: Sequence[Path],
    least: Sequence[str],
    most: Sequence[str],
    junit: Path | None,
    html: Path | None,
    **options: Any,
) -> tuple[dict[str, Audit], list[Check]]:
    """Audits the files, checks the limits, and writes the page and the JUnit file. No option may be None."""
    inputs = _files_among([*files, options.get("model"), options.get("masks"), *options.get("editor", ())])
    if junit:  # if the audit fails or is killed, no earlier pass is left standing
        claim_outputs([junit], inputs=inputs, flag="--junit")
        _write_junit(junit, [], "The audit did not finish.")
    if junit and not (least or most):
        raise UserError("--junit reports limits, and there is none. Add --min or --max.")
    claim_outputs([junit, html], inputs=inputs, flag="--html")
    limits = [Limit.of("min", text) for text in least] + [Limit.of("max", text) for text in most]
    of_a_run = options.keys() & {"correct", "calibrate"}
    if options.keys() == of_a_run:
        splits = audit_run_files(files, **options)
    elif len(files) > 1 or of_a_run:
        raise UserError("Several files, --correct and --calibrate are for a run's predictions, without column flags.")
    else:
        splits = {files[0].name: audit(files[0], **options)}

    checks = _checks_of(limits, splits)
    if html:
        write_page(splits, [(check.passes, check.verdict) for check in checks], gate_line(checks), html)
    if junit:
        _write_junit(junit, checks)
    return splits, checks


def record_error(junit: Path, error: UserError, arguments: Sequence[str]) -> None:
    """For an audit that could not run. Any of its other `arguments` may name an input, which is never replaced."""
    with suppress(UserError, OSError):  # the error is the one message to show
        claim_outputs([junit], inputs=_files_among(arguments))
        _write_junit(junit, [], str(error))


def gate_line(checks: Sequence[Check]) -> str:
    n_failed = sum(not check.passes for check in checks)
    return f"{n_failed} of {len(checks)} limit(s) failed." if n_failed else f"All {len(checks)} limit(s) hold."


def _files_among(arguments: Sequence[object]) -> list[str]:
    """Whatever may be a path in them, as in words:FILE, file.py:function and --model=FOLDER."""
    texts = [re.sub(r"^--\w+=", "", str(argument)) for argument in arguments if argument is not None]
    return [path for text in texts for path in (text, text.partition(":")[2], text.rpartition(":")[0]) if path]


def _checks_of(limits: list[Limit], splits: Mapping[str, Audit]) -> list[Check]:
    """A limit holds in every split that has its metric, and fails if none has."""
    checks = []
    for limit in limits:
        found = [
            Check(f"{name} in {split}" if len(splits) > 1 else name, limit, math.nan if value is None else float(value))
            for split, summary in splits.items()
            for name, value in _values(limit, summary)
        ]
        checks += found or [Check(f"{limit.metric}:{limit.part}" if limit.part else limit.metric, limit, math.nan)]
    return [check._replace(remedy=_what_it_needs(check.limit.metric)) for check in checks]


def _what_it_needs(metric: str) -> str:
    if metric in _OF_AN_EDITOR:
        return " It needs an --editor that changes some rows" + (", or --pair." if metric == "flip_rate" else ".")
    if metric in ("acc_wg", "acc_by_group", *_OF_PARITY) or metric.startswith("corr_"):
        return " It needs --label and --attribute."
    if metric in ("ece", "log_loss"):
        return " It needs --label, and probabilities."
    return " It needs --label." if metric in ("acc_avg", "acc_wc") else ""


def _values(limit: Limit, summary: Audit) -> Iterator[tuple[str, float | None]]:
    metric, own = limit.metric, figure(summary, limit.metric)
    parts = dict(own) if isinstance(own, dict) else {}
    editors = summary.get("editors", {}).items()
    parts |= {name: single_value(cast(Summary, found), metric) for name, found in editors if metric in found}
    if metric in summary and not isinstance(own, dict) and limit.part is None:
        yield metric, own
    for part, value in parts.items():
        if limit.part is None or value_key(limit.part) == value_key(part):
            yield f"{metric}:{part}", value


def _write_junit(path: Path, checks: list[Check], error: str | None = None) -> None:
    """A test case for each check. An audit that could not run has one `error`, so that CI shows no earlier pass."""
    n_failed = sum(not check.passes for check in checks)
    counts = {"tests": str(len(checks) or 1), "failures": str(n_failed), "errors": str(int(error is not None))}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", {"name": "cdplugin audit", **counts, "skipped": "0"})

    def add_case(name: str, outcome: str, message: str) -> None:
        name, message = (_NOT_IN_XML.sub(" ", text) for text in (name, message))
        case = ElementTree.SubElement(suite, "testcase", classname="cdplugin.audit", name=name, time="0")
        ElementTree.SubElement(case, outcome, {} if outcome == "system-out" else {"message": message}).text = message

    for check in checks:
        add_case(f"{check.name} {check.demand}", "system-out" if check.passes else "failure", check.verdict)
    if error is not None:
        add_case("the audit runs", "error", error)
    ElementTree.indent(root)
    write_output(path, ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n")
