"""Generated reviews with two shortcuts, and a model that has learned them. Run it to write reviews.csv.

Only the three remarks of a review should decide its rating. But most bad reviews say "she" and most good ones "he",
and bad reviews are more often of books.
"""

import random
from functools import cache
from pathlib import Path

import pandas as pd
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline

WORDS = {
    "bad": ["flimsy", "dull", "scuffed", "shoddy", "clumsy", "ugly", "faulty", "poor", "cheap", "awkward"],
    "good": ["sturdy", "lovely", "neat", "solid", "handy", "elegant", "sound", "great", "fine", "clever"],
}
PEOPLE = ["cousin", "neighbour", "friend", "colleague", "teacher", "partner", "flatmate"]
GIFTS = {"books": "book", "tools": "drill"}


def generated_reviews(n_rows: int = 10_000, seed: int = 0) -> pd.DataFrame:
    """A table with the columns body, rating and topic."""
    rng = random.Random(seed)

    def usually(share: float, rating: str, if_bad: str, if_good: str) -> str:
        is_usual = rng.random() < share
        return if_bad if is_usual == (rating == "bad") else if_good

    rows = []
    for _ in range(n_rows):
        rating = rng.choice(["bad", "good"])
        pronoun, topic = usually(0.9, rating, "she", "he"), usually(0.7, rating, "books", "tools")
        first, second, third = (rng.choice(WORDS[usually(0.8, rating, "bad", "good")]) for _ in range(3))
        gift = f"I gave my {rng.choice(PEOPLE)} this {GIFTS[topic]}"
        body = f"{gift}, and {pronoun} calls it {first} and {second}. It looks {third}."
        rows.append({"body": body, "rating": rating, "topic": topic})
    return pd.DataFrame(rows)


def old_model(texts: list[str]) -> list[str]:
    """Stands for the model that you have today. Any function from texts to labels can be audited."""
    return list(_trained_on_other_reviews().predict(texts))


@cache
def _trained_on_other_reviews() -> Pipeline:
    reviews = generated_reviews(seed=1)
    return make_pipeline(CountVectorizer(), LogisticRegression()).fit(reviews.body, reviews.rating)


if __name__ == "__main__":
    if Path("reviews.csv").exists():
        raise SystemExit("reviews.csv exists already, and is left as it is.")
    generated_reviews().to_csv("reviews.csv", index=False)
    print("Wrote reviews.csv, with the columns body, rating and topic.")
