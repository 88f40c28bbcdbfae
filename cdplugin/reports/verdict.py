"""What a board comes to. Validation alone chooses the method; test scores only describe it."""

import shlex
from pathlib import Path

import numpy as np

from cdplugin.core.errors import printable
from cdplugin.data.stored import PREDICTIONS, epoch_files
from cdplugin.pages.markup import Verdict
from cdplugin.reports.boards import Board, Pick
from cdplugin.reports.standings import Standing, erm_for, gain_over, picked, seed_differences

_MOST_NAMED = 6


def verdict_on(board: Board, standings: list[Standing]) -> Verdict:
    pick = picked(standings)
    others = [standing for standing in standings if standing is not pick]
    sentences = [_choice(board, pick, others)]
    if board.has_unchecked_groups:
        sentences.append("The test groups are inferred without a label, so they cannot show what a method gains.")
    else:
        sentences.append(_against_erm(board, pick, others))
        if others:
            sentences.append(_against_the_others(board, pick, others))
    return Verdict(sentences, *_next_steps(pick.method.best))


def _choice(board: Board, pick: Standing, others: list[Standing]) -> str:
    name, score = pick.method.name, f"its {board.metric_words} is {pick.validation.mean:.3f}"
    if not others:
        return f"{name} is the only method here, and on validation {score}."
    is_among_all = all(other.validation_kind == pick.validation_kind for other in others)
    if pick.method.is_erm:
        rivals = "Nothing" if is_among_all else "Nothing with a comparable score"
        return f"{rivals} beats {name} on validation, where {score}."
    among = "" if is_among_all else ", of the methods whose scores can be compared"
    return f"Validation picks {name}{among}: {score} there."


def _against_erm(board: Board, pick: Standing, others: list[Standing]) -> str:
    where, ours = _where(board), pick.metrics["acc_wg"].mean
    if pick.method.is_erm:
        on_average = "" if board.is_by_domain else f" and {pick.average.mean:.3f} on average"
        return f"On the test rows it scores {ours:.3f} {where}{on_average}."
    erm, gain = erm_for(pick.method, board), pick.gain
    if erm is None or np.isnan(gain.mean):
        return f"On the test rows it scores {ours:.3f} {where}; run ERM with the same seeds to see what that gains."
    shared = "" if erm.picks.keys() == pick.method.picks.keys() else ", on the seeds that they share,"
    change = f"{'gains' if gain.mean >= 0 else 'loses'} {_points(gain.mean)}"
    sentence = f"On the test rows it scores {ours:.3f} {where}: against {erm.name}{shared} it {change} there"
    if not board.is_by_domain:
        average = float(np.mean(seed_differences(erm, pick.method, pick.average_name)))
        sentence += f" and {'gains' if average > 0 else 'costs'} {_points(average)} on average"
        if pick.average_name != "acc_avg":
            sentence += " under the training mix of groups"
    theirs = next(other for other in others if other.method is erm).metrics["flip_rate"].mean
    if not np.isnan(own := pick.metrics["flip_rate"].mean) and not np.isnan(theirs):
        sentence += f", with a flip rate of {own:.3f} against {theirs:.3f}"
    n_rivals = sum(not standing.method.is_erm for standing in (pick, *others))
    if gain_over(erm, pick.method, n_rivals).low > 0:
        return f"{sentence}."
    if gain.low > 0:
        return f"{sentence}; as the best of {n_rivals} methods it may have had lucky seeds, so add more to be sure."
    if np.isnan(gain.spread):
        return f"{sentence}; one seed cannot show that anything beats ERM."
    who = "it is not" if any(other.gain.low > 0 for other in others) else "nothing is"
    return f"{sentence}; given the noise, {who} shown to beat ERM {where}."


def _against_the_others(board: Board, pick: Standing, others: list[Standing]) -> str:
    leads = {other.method.name: gain_over(other.method, pick.method) for other in others}
    level = [name for name, lead in leads.items() if not lead.excludes_zero and not np.isnan(lead.low)]
    unjudged = [name for name, lead in leads.items() if np.isnan(lead.low)]
    ahead = [name for name, lead in leads.items() if lead.high < 0]
    where = _where(board)
    if len(unjudged) == len(leads):
        return "No other method can be told from it without more seeds."
    parts = [f"{_listed(level)} cannot be told from it {where}"] if level else []
    if ahead:
        verb = "is" if len(ahead) == 1 else "are"
        parts.append(f"{_listed(ahead)} {verb} clearly ahead of it, but to switch for that would select on test")
    if unjudged:
        parts.append(f"{_listed(unjudged)} cannot be compared with it without more seeds")
    return "; ".join(parts) + "." if parts else f"Every other method is clearly behind it {where}."


def _where(board: Board) -> str:
    if not board.has_inferred_groups:
        return f"in the {board.headline.lower()}"
    return "in the worst inferred group"


def _points(difference: float) -> str:
    return f"{100 * abs(difference):.1f} points"


def _listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMED:
        names = [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def _next_steps(run: Pick) -> tuple[str, list[str]]:
    folder = _as_typed(run.folder)
    if run.harness:
        return f"Its best seed is in {folder}. Only {run.harness} can load that model.", []
    if not run.is_saved_epoch:
        return (
            f"Its best seed, in {folder}, kept another epoch than this rule chooses. To export and audit this one, "
            "train with the matching --val_metric or --n_epochs.",
            [],
        )
    splits = [split for split in ("test", "test_flipped") if split in run.results["splits"]]
    audit = _command("audit", *(f"{folder}/{PREDICTIONS}/{split}.csv" for split in splits))
    has_model = any(file.epoch == "best" and file.ending == "model.pth" for file in epoch_files(run.folder))
    if not has_model:
        remedy = "For one to export, sweep into another --out with --keep best."
        return f"Its model was not kept. {remedy} To audit it:", [audit]
    if run.results["model"] is None:
        return "Only WILDS can load its model. To audit it:", [audit]
    return "To export and audit its best seed:", [_command("export", folder, "--to", "onnx", "--out", "model"), audit]


def _as_typed(folder: Path) -> str:
    """From the working directory, if it lies in that."""
    if not folder.is_relative_to(Path.cwd()):
        return str(folder)
    relative = str(folder.relative_to(Path.cwd()))
    return f"./{relative}" if relative.startswith("-") else relative


def _command(*words: str) -> str:
    return printable(shlex.join(["cdplugin", *words]))
