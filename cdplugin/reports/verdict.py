"""A board in words: the verdict above it, and below it what a reader must know before trusting it."""

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cdplugin.core import registry
from cdplugin.core.errors import listing, printable
from cdplugin.core.grouping import grouped
from cdplugin.data.stored import PREDICTIONS, epoch_files
from cdplugin.evaluation.readable import left_out_note
from cdplugin.pages.tables import Verdict
from cdplugin.reports.boards import Board
from cdplugin.reports.collection import Run
from cdplugin.reports.estimates import differences
from cdplugin.reports.methods import Method, chooses_by_seed
from cdplugin.runs.flags import SGD_FLAGS

_MOST_NAMED, _MOST_WARNINGS, _FEW_ROWS = 5, 8, 50
_EFFORT = ("n_epochs", "batch_size", "lr", "max_token_length", "target_resolution", "steps", "uniform_over_groups")


def verdict_on(board: Board) -> Verdict:
    """Validation alone chooses the method. Test scores only describe it."""
    others = [method for method in board.ranked if method is not board.picked]
    where = "in the worst inferred group" if board.has_inferred_groups else f"in the {board.headline.lower()}"
    sentences = [_choice(board, others)]
    if board.has_unchecked_groups:
        sentences.append("The test groups are inferred without a label, so they cannot show what a method gains.")
    elif np.isnan(board.picked.metrics["acc_wg"].mean):
        sentences.append(
            f"No test group is large enough to score. On average it scores {board.picked.average.mean:.3f}."
        )
    else:
        sentences.append(_against_erm(board, where))
        if others:
            sentences.append(_against_the_others(board, others, where))
    return Verdict(sentences, *_next_steps(board.picked.best))


def _choice(board: Board, others: list[Method]) -> str:
    pick = board.picked
    score = f"its {board.metric_words} is {pick.validation.mean:.3f}"
    if not others:
        return f"{pick.name} is the only method here, and on validation {score}."
    if pick.first.config.prompts and all(other.validation_kind != pick.validation_kind for other in others):
        return f"Validation cannot choose here, since the groups differ. It describes the first, {pick.name}: {score}."
    is_among_all = all(other.validation_kind == pick.validation_kind for other in others)
    if pick.is_erm:
        rivals = "Nothing" if is_among_all else "Nothing with a comparable score"
        return f"{rivals} beats {pick.name} on validation, where {score}."
    among = "" if is_among_all else ", of the methods whose scores can be compared"
    return f"Validation picks {pick.name}{among}: {score} there."


def _against_erm(board: Board, where: str) -> str:
    pick, erm, gain = board.picked, board.erm_for(board.picked), board.gain(board.picked)
    sentence = f"On the test rows it scores {pick.metrics['acc_wg'].mean:.3f} {where}"
    if pick.is_erm:
        return f"{sentence}." if board.is_by_domain else f"{sentence} and {pick.average.mean:.3f} on average."
    if erm is None or np.isnan(gain.mean):
        return f"{sentence}; run plain ERM with the same seeds to see what that gains."
    sentence += (
        f": against {erm.name}{'' if erm.runs.keys() == pick.runs.keys() else ', on the seeds that they share,'}"
    )
    sentence += f" it {'gains' if gain.mean >= 0 else 'loses'} {100 * abs(gain.mean):.1f} points there"
    if not board.is_by_domain:
        average = np.mean(differences(erm.split("test"), pick.split("test"), pick.average_name))
        sentence += f" and {'gains' if average > 0 else 'costs'} {100 * abs(average):.1f} points on average"
        if pick.average_name != "acc_avg":
            sentence += " under the training mix of groups"
    ours, theirs = pick.metrics["flip_rate"].mean, erm.metrics["flip_rate"].mean
    if not np.isnan([ours, theirs]).any():
        sentence += f", with a flip rate of {ours:.3f} against {theirs:.3f}"
    if board.beats_erm(pick):
        return f"{sentence}."
    if gain.low > 0:
        return f"{sentence}; among {len(board.methods)} methods that may be luck, so add seeds to be sure."
    if np.isnan(gain.spread):
        return f"{sentence}; one seed cannot show that anything beats ERM."
    who = "it is not" if any(map(board.beats_erm, board.methods)) else "nothing is"
    return f"{sentence}; given the noise, {who} shown to beat ERM {where}."


def _against_the_others(board: Board, others: list[Method], where: str) -> str:
    leads = {other.name: board.gain(board.picked, over=other) for other in others}
    clear = [other.name for other in others if board.is_clear(board.picked, over=other)]
    unjudged = [name for name, lead in leads.items() if np.isnan(lead.low)]
    if len(unjudged) == len(leads):
        return "No other method can be told from it without more seeds."
    parts = []
    doubtful = [name for name, lead in leads.items() if lead.excludes_zero and name not in clear]
    if level := [name for name in leads if name not in (*clear, *doubtful, *unjudged)]:
        parts.append(f"{_listed(level)} cannot be told from it {where}")
    for side, sign in (("behind", 1), ("ahead of", -1)):
        if names := [name for name in doubtful if sign * leads[name].mean > 0]:
            verb = "seems" if len(names) == 1 else "seem"
            parts.append(f"{_listed(names)} {verb} {side} it, but among so many comparisons that may be luck")
    if ahead := [name for name in clear if leads[name].mean < 0]:
        verb = "is" if len(ahead) == 1 else "are"
        parts.append(f"{_listed(ahead)} {verb} clearly ahead of it, but to switch for that would select on test")
    if unjudged:
        parts.append(f"{_listed(unjudged)} cannot be compared with it without more seeds")
    return "; ".join(parts) + "." if parts else f"Every other method is clearly behind it {where}."


def _listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMED + 1:
        names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def _next_steps(run: Run) -> tuple[str, list[str]]:
    if run.is_bundled:
        return "A bundle holds no models. Its README.md says how to train them again.", []
    folder = str(run.folder.relative_to(Path.cwd()) if run.folder.is_relative_to(Path.cwd()) else run.folder)
    if folder.startswith("-"):
        folder = f"./{folder}"
    if run.record.harness:
        return f"Its best seed is in {folder}. Only {run.record.harness} can load that model.", []
    if not run.is_at_its_saved_epoch:
        remedy = "To export and audit this one, train with the matching --val_metric or --n_epochs."
        return f"Its best seed, in {folder}, kept another epoch than this rule chooses. {remedy}", []
    files = [f"{folder}/{PREDICTIONS}/{split}.csv" for split in ("test", "test_flipped") if split in run.record.splits]
    audit = printable(f"cdplugin audit {shlex.join(files)}")
    export = printable(f"cdplugin export {shlex.quote(folder)} --to onnx --out model")
    if not any(file.epoch == "best" and file.ending == "model.pth" for file in epoch_files(run.folder)):
        remedy = "For one to export, sweep into another --out with --keep best."
        return f"Its model was not kept. {remedy} To audit it:", [audit]
    if run.record.model is None:
        return "Only WILDS can load its model. To audit it:", [audit]
    if run.record.has_test_logits or registry.models.is_users(run.config.model):
        return "It predicts through code of your own, which an export cannot hold. To audit its best seed:", [audit]
    return "To export and audit its best seed:", [export, audit]


def notes_on(board: Board) -> list[str]:
    outdated = ["The sweep in this folder has since been run with other data or settings."] if board.is_outdated else []
    on_methods = (note for method in board.ranked for note in _on_a_method(method))
    return [*outdated, *board.notes, *_on_the_groups(board), *_on_the_comparison(board), *on_methods]


def _on_the_groups(board: Board) -> Iterator[str]:
    tests, test = {m.name: m.first.split("test") for m in board.methods}, board.first.split("test")
    if board.is_by_domain:
        yield "Validation is on the training domains, and each trial seed chooses its own settings."
        if not all("n" in one for one in tests.values()):
            yield "These accuracies do not tell how many rows were scored, so they have no intervals."
    elif board.record.has_classes_alone:
        yield (
            "The data has no attribute, so the groups are the classes. A method can only balance those, and removes "
            "no shortcut. Name an attribute, or look for one with cdplugin scan."
        )
    elif board.has_unchecked_groups:
        yield (
            "No gain is shown. With no attribute labels, the small groups are rows that a simple model gets wrong, so "
            "training against them lifts their score even where it does harm. Label the test rows, or look for the "
            "shortcut with cdplugin scan."
        )
    elif board.has_inferred_groups:
        yield (
            f"The attribute is inferred for {max(one.get('n_inferred', 0) for one in tests.values()):,} of "
            f"{test['n']:,} test rows, so every figure by group is only as right as that inference. "
            "Label the test rows for true ones."
        )
    elif names := [method.name for method in board.ranked if method.first.split("val").get("n_inferred")]:
        yield (
            f"Test scores use the true attribute, but validation groups are inferred for {listing(names, 4)}. A score "
            "on such groups is compared only with those of the same budget."
        )
    if small := [(n, board.group_names.get(g, g)) for g, n in test["count_by_group"].items() if 0 < n < _FEW_ROWS]:
        size, group = min(small)
        note = f"The smallest test group, “{group}”, has {size} row(s), which widens the intervals."
        if board.record.config.dataset == "table":
            note += " If you have no more rows and that group does not matter, min_group_size sets it aside."
        yield note
    if leaving_out := [name for name, one in tests.items() if left_out_note(one)]:
        worst = min(leaving_out, key=lambda name: tests[name]["groups_left_out"]["worst"][0]["accuracy"])
        yield f"For {worst}'s first seed, {left_out_note(tests[worst])}"


def _on_the_comparison(board: Board) -> Iterator[str]:
    trained = [method for method in board.methods if not method.first.record.repair]
    by_sgd = [method for method in trained if not method.first.record.l2]
    if len(by_sgd) < len(trained):
        but = f", except for {listing([method.name for method in by_sgd])}, trained by SGD" if by_sgd else ""
        yield f"The heads are fitted exactly{but}. Their seeds differ only where rows or labels are drawn."
    for flag in _EFFORT:
        methods = [m for m in trained if flag not in SGD_FLAGS or m.first.config.solver != "exact"]
        values = {method.name: str(method.first.config.as_stored().get(flag)) for method in methods}
        if len({*values.values()}) > 1 and not all(flag in method.chosen for method in methods):
            parts = (f"{value} for {listing(names, 4)}" for value, names in grouped(values, values.__getitem__).items())
            yield f"The methods differ in {flag}: {'; '.join(parts)}."
    for alike in grouped(board.methods, _test_scores).values():
        if len(alike) > 1:
            yield f"{_listed([method.name for method in alike])} score the same in every seed."


def _test_scores(method: Method) -> str:
    return json.dumps(
        [(seed, test["acc_by_group"], test.get("log_loss")) for seed, test in method.split("test").items()]
    )


def _on_a_method(method: Method) -> Iterator[str]:
    name, record, metric = method.name, method.first.record, method.first.config.val_metric
    if method.chosen:
        chosen = ", ".join(_in_words(key, value) for key, value in method.chosen.items())
        how = f", by {metric} on one seed" if method.is_searched else ""
        if chooses_by_seed(method.first):
            how = ", in its best trial" if record.held_out_domains else ", in its best seed; each seed chooses its own"
        yield f"{name}: {chosen}, chosen on validation from {method.n_candidates} settings{how}."
    has_a_preference = record.l2 and len({(one["val_score"], one["val_acc_avg"]) for one in record.l2["path"]}) > 1
    if record.l2 and has_a_preference and "weight_decay" not in method.chosen:
        yield f"{name}: weight_decay={record.l2['chosen']:g}, chosen by validation {metric} from the L2 path."
    if record.config.algorithm == "ERM" and record.dial and not record.repair:
        yield f"{name} is no ordinary model: its dial corrects it after training."
    if not record.is_validation_held_out:
        yield f"{name} fits on the validation rows, so its score on them cannot rank it, and it stands last."
    if method.is_constant:
        yield f"{name} predicts one class only in at least one seed, so its flip rate means nothing."


def _in_words(setting: str, value: object) -> str:
    name = setting.removeprefix("algorithm.")
    return f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"


def warnings_of(board: Board) -> list[str]:
    """In a sweep, what the runs warned of would otherwise stay in their logs."""
    alike: dict[str, list[tuple[Method, Run, str]]] = {}  # seeds and methods often give one warning with other numbers
    for method in board.methods:
        for run in method.runs.values():
            for warning in run.record.warnings:
                alike.setdefault(re.sub(r"\d[\d.,]*", "0", warning), []).append((method, run, warning))
    lines = []
    for found in alike.values():
        methods, wordings = list(dict.fromkeys(method for method, _, _ in found)), [text for _, _, text in found]
        whom = "" if methods == board.methods else f" for {listing([method.name for method in methods], 3)}"
        if len({run.folder for _, run, _ in found}) < sum(len(method.runs) for method in methods):
            whom += ", in some seeds"
        varies = " The logs have it with other numbers too." if len(set(wordings)) > 1 else ""
        lines.append(f"Warning{whom}: {wordings[0]}{varies}")
    if len(lines) > _MOST_WARNINGS:
        lines[_MOST_WARNINGS:] = [f"{len(lines) - _MOST_WARNINGS} more warning(s) are in the runs' log.txt."]
    return lines
