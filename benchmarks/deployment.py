"""The dial, adaptation, estimates without labels, and repair. docs/results.md says what goes in data/."""

import argparse
import io
import logging
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cdplugin

N_ROWS = 512
SHIFTS = np.eye(2, 10) * [[2], [3]]  # of a generated row, by its label and by its attribute


def birds() -> pd.DataFrame:
    frame = pd.read_parquet("data/waterbirds_dinov2_small.parquet")
    return frame.rename(columns={"embedding": "x", "bird": "y", "background": "z"})[["x", "y", "z", "split"]]


def reviews() -> pd.DataFrame:
    dataset = cdplugin.get_dataset("suffix_amazon", path="data/amazon2018_video_games.json.gz", n_per_class=10_000)
    names = {code: name for name, code in dataset.split_dict.items()}
    columns = {"x": map(dataset.get_input, range(len(dataset))), "y": dataset.rows.y, "z": dataset.rows.z.codes}
    return pd.DataFrame({**columns, "split": map(names.get, dataset.split_array)}).query("split != 'test_flipped'")


def comments() -> pd.DataFrame:
    frame = pd.read_csv("data/civilcomments_part.csv.gz").dropna().drop_duplicates("comment_text")
    return with_splits(frame.rename(columns={"comment_text": "x", "toxic": "y", "black": "z"}))


def stars() -> pd.DataFrame:
    """Three classes, in the four largest categories."""
    frame = pd.read_json("data/amazon2018_multicategory.json.gz", lines=True).dropna(subset="reviewText")
    frame = frame[frame.category.isin(frame.category.value_counts().index[:4])].drop_duplicates("reviewText")
    y = pd.cut(frame.overall, [0, 2, 3, 5], labels=["bad", "middling", "good"]).astype(str)
    return with_splits(pd.DataFrame({"x": frame.reviewText, "y": y, "z": frame.category}).query("x.str.strip() != ''"))


def with_splits(frame: pd.DataFrame) -> pd.DataFrame:
    splits = np.random.default_rng(0).choice(["train", "val", "test"], len(frame), p=[0.7, 0.1, 0.2])
    return frame[["x", "y", "z"]].assign(split=splits)


DATA: dict[str, Callable[[], pd.DataFrame]] = {one.__name__: cache(one) for one in (birds, reviews, comments, stars)}


def fitted(frame: pd.DataFrame, **options: Any) -> Any:
    inputs = {"text": "x", "model": "bag_of_words"} if isinstance(frame.x.iloc[0], str) else {"features": "x"}
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return cdplugin.fit(frame, label="y", attribute="z", split="split", log_dir=folder, **inputs | options)


def training_mix(frame: pd.DataFrame) -> pd.Series:
    return frame.query("split == 'train'").value_counts(["y", "z"], normalize=True).sort_index()


def scores(frame: pd.DataFrame, predict: Callable[[pd.DataFrame], Any]) -> str:
    test = frame.query("split == 'test'")
    by_group = (test.y == list(predict(test))).groupby([test.y, test.z]).mean()
    return f"{by_group @ training_mix(frame):.3f} / {by_group.min():.3f}"


def mixes(frame: pd.DataFrame) -> dict[str, pd.Series]:
    """The reversed mix keeps the classes' shares, and within each makes the rare values common."""
    train = training_mix(frame)
    by_class, rarest = train.groupby("y").transform("sum"), train.groupby("y").sum()[::-1].idxmin()
    is_rarest = train.index.get_level_values("y") == rarest
    return {
        "as in training": train,
        "flat": train * 0 + 1 / len(train),
        "reversed": by_class / train / (1 / train).groupby("y").transform("sum"),
        "90% of one class": train * 0 + np.where(is_rarest, 0.9 / is_rarest.sum(), 0.1 / (~is_rarest).sum()),
    }


def drawn(frame: pd.DataFrame, mix: pd.Series, rng: np.random.Generator) -> pd.DataFrame:
    """From the test rows. One comes twice only where its group has too few."""
    groups, sizes = frame.query("split == 'test'").groupby(["y", "z"]), rng.multinomial(N_ROWS, mix)
    own = zip(map(groups.get_group, mix.index), sizes, strict=True)
    return pd.concat(rows.iloc[np.resize(rng.permutation(len(rows)), n)] for rows, n in own)


def dial(given: argparse.Namespace) -> None:
    print("The test average under the training mix / the worst group")
    for name in given.data:
        frame = DATA[name]()
        runs = {"ERM": fitted(frame, algorithm="ERM"), "balanced": fitted(frame)}
        runs |= {f"max_cost={cost}": fitted(frame, max_cost=cost) for cost in (0, 0.015, 0.05)}
        print(f"{name}:", "; ".join(f"{title} {scores(frame, run.predict)}" for title, run in runs.items()), flush=True)


def adaptation(given: argparse.Namespace) -> None:
    print(f"Means of {given.draws} draws of {N_ROWS} rows")
    for name in given.data:
        frame, rng = DATA[name](), np.random.default_rng(0)
        erm, run = fitted(frame, algorithm="ERM"), fitted(frame)
        for title, mix in mixes(frame).items():
            found = []
            for rows in (drawn(frame, mix, rng) for _ in range(given.draws)):
                said = erm.predict(rows), run.predict(rows), run.predict(rows, adapt=True)
                accuracies, estimate = [(rows.y == one).mean() for one in said], run.estimate(rows)
                low, high = estimate["intervals"].get("acc_avg", (0, 0))
                error, shortfall = abs(estimate["acc_avg"] - accuracies[1]), max(accuracies[:2]) - accuracies[2]
                is_covered = low <= accuracies[1] <= high
                found.append([*accuracies, shortfall, error, high - low, is_covered, estimate["is_unlike"]])
            mean, most = np.nanmean(found, axis=0), np.nanmax(found, axis=0)
            print(
                f"{name}, {title}: ERM {mean[0]:.3f}, balanced {mean[1]:.3f}, adapted {mean[2]:.3f} (at most "
                f"{most[3]:.3f} below the better); the estimate is off by {mean[4]:.3f} (at most {most[4]:.3f}), its "
                f"interval is {mean[5]:.3f} wide and covers {mean[6]:.0%}; flagged {mean[7]:.0%}",
                flush=True,
            )


def foreign(given: argparse.Namespace) -> None:
    print(f"Unlikeness of {N_ROWS} rows, which are flagged above 1")
    texts = {name: DATA[name]().query("split == 'test'") for name in ("reviews", "comments", "stars")}
    for name in texts:
        run = fitted(DATA[name]())
        found = {other: run.estimate(rows.sample(N_ROWS, random_state=0)) for other, rows in texts.items()}
        print(f"{name}:", "; ".join(f"{other} {one['unlikeness']:.2f}" for other, one in found.items()), flush=True)
    run, own = fitted(birds()), np.stack(birds().query("split == 'test'").x.sample(N_ROWS, random_state=0))
    found = {"birds": own, "shuffled columns": np.random.default_rng(0).permuted(own, axis=0)}
    print("birds:", "; ".join(f"{other} {run.estimate(rows)['unlikeness']:.2f}" for other, rows in found.items()))


def simulation(given: argparse.Namespace) -> None:
    """Each group is a Gaussian, so there is no end of new rows. Each turn trains a run of its own."""
    rng, found = np.random.default_rng(1), []

    def generated(mix: np.ndarray, n: int) -> pd.DataFrame:
        y, z = np.divmod(rng.choice(4, n, p=mix), 2)
        x = rng.normal(size=(n, 10)) + np.outer(y, SHIFTS[0]) + np.outer(z, SHIFTS[1])
        return pd.DataFrame({"x": list(x), "y": y, "z": z})

    for turn in range(3 * given.draws):
        frame = with_splits(generated(np.array([0.45, 0.05, 0.05, 0.45]), 6000))
        run = fitted(frame, algorithm=["ERM", "PriorCorrectedERM"][turn % 2])
        for rows in (generated(mix, N_ROWS) for mix in rng.dirichlet([2] * 4, 5)):
            estimate, is_right = run.estimate(rows), rows.y == run.predict(rows)
            truths = {"acc_avg": is_right.mean(), "acc_wg": is_right.groupby([rows.y, rows.z]).mean().min()}
            ends = [estimate["intervals"].get(name, (0, 0)) for name in truths]
            covered = [low <= truth <= high for truth, (low, high) in zip(truths.values(), ends, strict=True)]
            found.append([*covered, estimate["is_unlike"]])
    average, worst, flagged = np.mean(found, axis=0)
    print(f"Of {len(found)} samples, intervals cover the average in {average:.1%} and the worst group in {worst:.1%}.")
    print(f"{flagged:.1%} are flagged.", flush=True)


def repair(given: argparse.Namespace) -> None:
    print("The test average under the training mix / the worst group")

    def show(title: str, frame: pd.DataFrame, base: Any) -> None:
        results, mix = fitted(frame, base=base).results, training_mix(frame)
        figures = []
        for test in (results["history"][0]["splits"]["test"], results["splits"]["test"]):
            by_group = np.array([test["acc_by_group"][f"y:{y}_z:{z}"] for y, z in mix.index])
            low, high = test.get("intervals", {}).get("acc_wg", (np.nan, np.nan))
            figures.append(f"{by_group @ mix:.3f} / {by_group.min():.3f}")
        print(f"{title}: base {figures[0]}; repaired {figures[1]} [{low:.3f}, {high:.3f}]", flush=True)

    train = birds().query("split == 'train'")
    models = {
        "logistic regression, penalty by cross-validation": make_pipeline(StandardScaler(), LogisticRegressionCV()),
        "logistic regression": make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
        "logistic regression, unscaled": LogisticRegression(max_iter=1000),
        "gradient boosting": HistGradientBoostingClassifier(random_state=0),
    }
    for name, model in models.items():
        show(f"birds, {name}", birds(), model.fit(np.stack(train.x), train.y))
    for name in ("reviews", "comments"):
        train = DATA[name]().query("split == 'train'")
        words = CountVectorizer(binary=True, max_features=2000, dtype=float)
        model = make_pipeline(words, GradientBoostingClassifier(random_state=0)).fit(train.x, train.y)
        show(f"{name}, gradient boosting", DATA[name](), model)
    show(f"CEBaB, {given.classifier}", cebab(), given.classifier)


def cebab() -> pd.DataFrame:
    """Whether the food was good, where a sentiment model also hears of the service."""
    frame = pd.read_json("data/cebab.jsonl.gz", lines=True).drop_duplicates("description")
    y, z = frame.food_aspect_majority.str.upper(), frame.service_aspect_majority
    frame = pd.DataFrame({"x": frame.description.str.strip(), "y": y, "z": z, "review": frame.original_id})
    frame = frame.query("y in ['POSITIVE', 'NEGATIVE'] and z in ['Positive', 'Negative']")
    return frame.assign(split=np.array(["train", "train", "val", "val", "test"])[pd.factorize(frame.review)[0] % 5])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (dial, adaptation, foreign, simulation, repair)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--data", nargs="+", choices=DATA, default=list(DATA))
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--classifier", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    arguments = parser.parse_args()
    logging.getLogger("cdplugin").addHandler(logging.NullHandler())
    for part in arguments.parts:
        parts[part](arguments)
