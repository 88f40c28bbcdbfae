from collections import Counter

import numpy as np
import pytest

from cdplugin import Example, UserError, appendix_model, get_dataset, review_model
from cdplugin.algorithms.cda import FullCDA, GuessCDA
from cdplugin.causal.contexts import ColumnContexts, learned_posteriors, most_likely
from cdplugin.editors.rewrites import RewriteTable
from cdplugin.editors.simple import SuffixEditor
from cdplugin.editors.word_swap import GenderSwap
from cdplugin.runs.config import RunConfig
from cdplugin.training.requirements import build_algorithm
from tests.support import from_counts, summary_of, train


def shares(kind, model, x, z=0, **options):
    summary = summary_of([1, 0], [z, 1 - z], [x, x], editor=model.editor(), context_model=model.context_model())
    algorithm, rng = kind(summary, **options), np.random.default_rng(0)
    draws = Counter(algorithm.augment(Example(0, x, 1, z), rng).x for _ in range(20_000))
    return {value: n / 20_000 for value, n in draws.items()}


@pytest.mark.parametrize("recorded_z", [0, 1])
@pytest.mark.parametrize(
    ("kind", "options", "model", "x", "expected"),
    [
        (GuessCDA, {}, review_model, "positive", {"positive": 0.5, "negative": 0.5}),
        (FullCDA, {}, review_model, "positive", {"positive": 0.5, "negative": 0.45, "neutral": 0.05}),
        (
            FullCDA,
            {"contexts": "likely"},
            review_model,
            "positive",
            {"positive": 0.5, "negative": 0.25, "neutral": 0.25},
        ),
        (
            FullCDA,
            {"contexts": "likely", "threshold": 0.95},
            review_model,
            "positive",
            {"positive": 0.5, "negative": 0.5},
        ),
        (GuessCDA, {"keep_original": 0.5}, review_model, "positive", {"positive": 0.75, "negative": 0.25}),
        (GuessCDA, {}, appendix_model, 1, {1: 1 / 2, 3: 1 / 2}),
        (FullCDA, {}, appendix_model, 1, {-1: 1 / 6, 1: 1 / 2, 3: 1 / 3}),
    ],
)
def test_samplers_match_the_paper_whatever_z_is_recorded(kind, options, model, x, expected, recorded_z):
    assert shares(kind, model(), x, recorded_z, **options) == pytest.approx(expected, abs=0.012)


def test_recorded_contexts_give_classic_augmentation_and_an_impossible_one_keeps_the_row():
    assert shares(FullCDA, review_model(), "positive", context_model="recorded") == pytest.approx(
        {"positive": 0.5, "neutral": 0.5}, abs=0.012
    )
    assert shares(FullCDA, review_model(), "neutral", context_model="recorded") == {"neutral": 1}


def test_ties_go_to_the_lowest_index_despite_rounding():
    assert most_likely(np.array([[0.3, 0.1 + 0.2, 0.2]])).tolist() == [[1, 0, 0]]


def test_refusals_say_what_to_do():
    with pytest.raises(UserError, match="needs an editor"):
        build_algorithm(summary_of([0, 1], [0, 1]), RunConfig(algorithm="FullCDA"))
    with pytest.raises(UserError, match="reverse the bias"):
        FullCDA(summary_of([0, 1], [0, 1], ["a", "b"], np.array([0.5, 1.5]), editor=SuffixEditor()))


def test_the_log_tells_of_coincidence_and_of_missing_rewrites(caplog):
    caplog.set_level("INFO")
    y, z = from_counts([[180, 20], [20, 180]])
    texts = [f"text {i}" for i in range(400)]
    FullCDA(
        summary_of(y, z, texts, editor=RewriteTable([("text 0", None, 0, "a"), ("text 0", None, 1, "b")])),
        context_model="recorded",
    )
    assert "Guess and Full coincide" in caplog.text
    assert "399 of the 400 rows that needed a rewrite had none" in caplog.text
    assert "leave label and attribute correlated" in caplog.text


@pytest.mark.parametrize(("text", "warns"), [("it broke", True), ("he broke it", False)])
def test_a_swap_that_changes_nothing_counts_as_a_missing_rewrite(text, warns, caplog):
    y, z = from_counts([[180, 20], [20, 180]])
    FullCDA(summary_of(y, z, [text] * 400, editor=GenderSwap()), context_model="recorded")
    assert ("leave label and attribute correlated" in caplog.text) == warns


def test_a_text_without_a_suffix_needs_no_rewrite(caplog):
    y, z = from_counts([[180, 20], [20, 180]])
    FullCDA(summary_of(y, z, ["it broke"] * 400, editor=SuffixEditor()))
    assert "correlated" not in caplog.text


def test_votes_are_normalised_and_conditioned_on_the_label():
    model = ColumnContexts(np.array([[1.0, 4.0]]), np.array([[7.5, 1.5], [1.5, 7.5]]))
    assert model(Example(0, "x", None, None)) == pytest.approx([0.2, 0.8])
    assert model(Example(0, "x", 0, None)) == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("with_label", [False, True])
@pytest.mark.slow
def test_learned_contexts_approach_the_exact_ones(with_label):
    dataset = get_dataset("review_tone", n_train=5000)
    index = dataset.get_subset("train").indices
    rows, texts = dataset.rows.take(index), [dataset.get_input(i) for i in index]
    exact = np.array(
        [
            dataset.context_model(Example(0, x, y if with_label else None, None))
            for x, y in zip(texts, rows.y, strict=True)
        ]
    )
    assert np.abs(learned_posteriors(texts, rows, with_label) - exact).mean() < 0.025


@pytest.mark.slow
def test_full_beats_guess_on_review_tone():
    flags = "-d review_tone --n_epochs 2 --algorithm"
    full, guess = (train(f"{flags} {name}", name)["splits"]["test"]["acc_wg"] for name in ("FullCDA", "GuessCDA"))
    assert full > 0.79 and guess < full - 0.15


def test_guess_and_full_make_the_same_draws_without_sarcasm():
    model = review_model(sarcasm=0)
    assert shares(FullCDA, model, "positive", 1) == shares(GuessCDA, model, "positive", 1)
