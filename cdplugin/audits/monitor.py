"""cdplugin monitor: what to expect of a run on a file without labels, and limits on that."""

from collections.abc import Sequence
from pathlib import Path

from cdplugin.audits.gate import Check, Limit
from cdplugin.core.errors import UserError, for_terminal, printable, unknown
from cdplugin.core.global_state import restored_import_path
from cdplugin.data.spellings import value_key
from cdplugin.data.writing import aligned
from cdplugin.evaluation.readable import shown
from cdplugin.predictors.files import sample_of
from cdplugin.predictors.kinds import load_run
from cdplugin.predictors.mixes import Estimate

_FIGURES, _BY_GROUP = ("acc_avg", "acc_wg", "n"), ("acc_by_group", "mix")


@restored_import_path()
def monitor(
    folder: str, data: Path, least: Sequence[str], most: Sequence[str], base: str | None = None, **options: object
) -> tuple[Estimate, list[Check]]:
    """`options` are text, image, encoding and header."""
    known = [*_FIGURES, *_BY_GROUP]
    limits = [Limit.of("min", text, known) for text in least] + [Limit.of("max", text, known) for text in most]
    run = load_run(folder, base=base)
    keys = {value_key(key): key for key in run.groups.keys}
    for limit in limits:
        if limit.part and limit.metric in _FIGURES:
            raise UserError(f"{limit.metric} is one figure. For a group, write acc_by_group:{limit.part}.")
        if limit.part and value_key(limit.part) not in keys:
            raise unknown("group", limit.part, run.groups.keys)
    estimate = sample_of(run, data, **options).estimate(run.predicted)
    checks = []
    for limit in limits:
        figure = estimate[limit.metric]  # type: ignore[literal-required]
        if limit.metric in _FIGURES:
            checks.append(Check(limit.metric, limit, figure))
            continue
        counted = [key for key, value in figure.items() if value == value or estimate["is_unlike"]]
        parts = [keys[value_key(limit.part)]] if limit.part else counted
        checks += [Check(f"{limit.metric}:{key}", limit, figure[key]) for key in parts]
    return estimate, checks


def for_a_terminal(estimate: Estimate) -> str:
    if estimate["is_unlike"]:
        return f"Nothing can be expected of these {estimate['n']:,} rows, since they are unlike the run's groups."
    bounds, names = estimate["intervals"], estimate["group_names"]
    figures = [
        ["average accuracy", shown(estimate["acc_avg"], bounds["acc_avg"])],
        ["worst-group accuracy", shown(estimate["acc_wg"], bounds["acc_wg"])],
    ]
    groups = [
        [
            printable(names[key]),
            shown(share, bounds["mix"][key]),
            shown(estimate["train_mix"][key]),
            shown(estimate["acc_by_group"][key]),
        ]
        for key, share in estimate["mix"].items()
    ]
    title = f"Expected of {estimate['n']:,} rows, without their labels. Brackets are 95% intervals."
    closing = "To predict for this mix, add --adapt to cdplugin predict."
    table = aligned([["group", "share", "share in training", "accuracy"], *groups])
    return for_terminal("\n\n".join([title, aligned(figures), table, closing]))
