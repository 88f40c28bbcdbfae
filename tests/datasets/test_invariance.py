"""A feature reaches the model whatever its unit or type, and the form of the data changes no prediction."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cdplugin import PriorCorrectedClassifier, UserError, fit, get_dataset
from tests.support import review_rows

few = settings(max_examples=3)
FEATURES = ["a", "b", "c"]


def table(seed, n=150, n_classes=3):
    rng = np.random.default_rng(seed)
    y = rng.integers(n_classes, size=n)
    z = np.where(rng.random(n) < 0.7, y % 2, 1 - y % 2)
    columns = {"a": y + rng.normal(size=n), "b": z + rng.normal(size=n), "c": (y == 1) + rng.normal(size=n)}
    return pd.DataFrame({**columns, "y": y, "z": z})


def fitted(data, **options):
    return fit(data, **{"features": FEATURES, "label": "y", "attribute": "z", "progress_bar": False, **options})


def accuracy(run):
    return run.results["splits"]["test"]["acc_avg"]


@few
@given(st.integers(0, 99), st.lists(st.integers(-9, 9), min_size=3, max_size=3), st.floats(-1e6, 1e6))
def test_rescaling_and_shifting_features(seed, powers, shift):
    frame = table(seed)
    x = frame[FEATURES].to_numpy()
    moved = (x + shift) * 10.0 ** np.array(powers) * [1, -1, 1]
    for train in (
        lambda inputs: fit(inputs, label=frame.y, attribute=frame.z),
        lambda inputs: PriorCorrectedClassifier(l2=0.01).fit(inputs, frame.y, attribute=frame.z),
    ):
        assert train(moved).predict_proba(moved) == pytest.approx(train(x).predict_proba(x), abs=1e-3)


@few
@given(st.integers(0, 99), st.permutations(["Spam", "ham", "10"]), st.sampled_from(["linear", "mlp"]))
def test_renaming_and_reordering_classes(seed, names, model):
    frame, options = table(seed), {"model": model, **({"n_epochs": 3} if model == "mlp" else {})}
    renamed = frame.assign(y=np.array(names)[frame.y], z=np.array(["west", "east"])[frame.z])
    assert fitted(renamed, **options).predict(frame) == [names[k] for k in fitted(frame, **options).predict(frame)]


def test_renaming_the_classes_of_the_estimator_and_of_texts():
    frame = table(0)
    one, other = (PriorCorrectedClassifier().fit(frame[FEATURES], y, attribute=frame.z) for y in (frame.y, 2 - frame.y))
    assert one.predict_proba(frame[FEATURES]) == pytest.approx(other.predict_proba(frame[FEATURES])[:, ::-1], abs=1e-3)
    texts = pd.DataFrame(review_rows(120))
    one, other = (
        fit(texts, text="body", label=labels, attribute="topic", model="bag_of_words").predict_proba(texts)
        for labels in (texts.rating, texts.rating.replace({"good": "all right"}))
    )
    assert one == pytest.approx(other[:, ::-1], abs=1e-3)


@pytest.mark.parametrize("has_gaps", [False, True])
def test_a_file_a_frame_and_an_array(has_gaps):
    frame = table(0)
    frame.loc[::11, "b"] = np.nan if has_gaps else 0.25
    frame = pd.concat([frame, frame.iloc[:30]], ignore_index=True)
    frame.to_csv("rows.csv", index=False)
    frame.to_parquet("rows.parquet")
    x, run = frame[FEATURES].to_numpy(), fitted(frame)
    for other in (fitted("rows.csv"), fitted("rows.parquet"), fit(x, label=frame.y.to_numpy(), attribute=frame.z)):
        assert other.predict_proba(x) == pytest.approx(run.predict_proba(frame), abs=1e-4)
        assert other.predict(x) == run.predict(frame)


@pytest.mark.parametrize("noise", [0.1 + 0.2, float(np.float32(0.3))])
def test_rounding_noise_is_no_signal(noise):
    frame = table(0, 300, 2).assign(part=np.resize(["train", "train", "val", "test"], 300))
    frame["dose"] = np.where(frame.part == "test", 0.32, np.where(frame.y == 1, noise, 0.3))
    with_it, alone = (fitted(frame, features=columns, split="part") for columns in (["a", "dose"], ["a"]))
    assert with_it.predict_proba(frame) == pytest.approx(alone.predict_proba(frame), abs=1e-4)
    train, test = frame[frame.part == "train"], frame[frame.part == "test"]
    with_it, alone = (
        PriorCorrectedClassifier(l2=0.01).fit(train[columns], train.y, attribute=train.z).predict_proba(test[columns])
        for columns in (["a", "dose"], ["a"])
    )
    assert with_it == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize("form", ["category", "text", "parquet", "X"])
def test_declared_codes_are_categories(form):
    codes = np.random.default_rng(0).choice([1100, 2200, 3300, 4400], 200)
    y, z = np.isin(codes, [1100, 3300]), np.arange(200) % 2  # no line through the numbers gives this
    frame = pd.DataFrame({"ward": codes.astype(str) if form == "text" else pd.Categorical(codes), "y": y, "z": z})
    frame.to_parquet("rows.parquet")
    data = "rows.parquet" if form == "parquet" else frame
    run = fit(label=y, attribute=z, features=frame[["ward"]]) if form == "X" else fitted(data, features="ward")
    assert run.predict(pd.DataFrame({"ward": [1100, 2200, 3300, 4400]})) == [True, False, True, False]


@pytest.mark.parametrize(
    "spelling",
    [
        None,
        "%Y-%m-%d",
        "%Y-%m-%dT%H:%M:%S+02:00",
        "%d.%m.%Y",
        "%m/%d/%Y",
        "%d %b %Y",
        "%m/%d/%y",
        "%d-%b-%y",
        "%m/%d/%Y %I:%M %p",
    ],
)
def test_a_date_is_a_time(spelling):
    days = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(np.r_[0:300:3, 500:800:3], "D"))
    frame = pd.DataFrame({"day": days.dt.strftime(spelling) if spelling else days, "y": days > "2021-01-01"})
    run = fitted(frame.assign(z=np.arange(200) // 2 % 2), features="day")
    assert accuracy(run) == 1 and run.predict([{"day": "2019-05-01"}, {"day": "2024-02-29"}]) == [False, True]


@pytest.mark.parametrize(("last", "message"), [("03/04/2021", "ambiguous"), ("soon", "'soon' cannot be read")])
def test_dates_that_may_be_misread_are_refused(last, message):
    days = [f"{day:02}/{month:02}/2021" for day in range(1, 11) for month in range(1, 5)]
    with pytest.raises(UserError, match=message):
        get_dataset(
            "table", path=pd.DataFrame({"day": [*days[:-1], last], "y": [0, 1] * 20}), features="day", label="y"
        )


@pytest.mark.parametrize("form", ["duration", "time of day", "09:30"])
def test_a_duration_is_a_number_of_seconds(form):
    minutes = np.r_[0:500:5, 800:1300:5]
    clock = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(minutes, "min"))
    spelt = {"duration": (clock - clock[3]) * 9, "time of day": clock.dt.time, "09:30": clock.dt.strftime("%H:%M")}
    dataset = get_dataset("table", path=pd.DataFrame({"t": spelt[form], "y": minutes > 600}), features="t", label="y")
    assert np.corrcoef([dataset.get_input(row)[0] for row in range(200)], minutes)[0, 1] == pytest.approx(1)


@pytest.mark.parametrize("features", ["town,state,people", "age,months,is_old,band"])
def test_different_cases_with_equal_features_are_no_repeats(features):
    k = np.random.default_rng(0).integers(30, size=600)
    places = {"town": [f"t{i}" for i in k], "state": [f"s{i % 7}" for i in k], "people": k * 7919 % 1000}
    ages = {"age": k + 40, "months": 12 * k, "is_old": k > 20, "band": [f"b{i // 5}" for i in k]}
    frame = pd.DataFrame({**places, **ages, "y": k % 2, "part": np.resize(["train", "val", "test"], 600)})
    assert len(get_dataset("table", path=frame, features=features, label="y", split="part")) == 600


def test_rows_of_numbers_that_repeat_stay_in_one_split():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(100, 120))).add_prefix("x").assign(y=rng.integers(2, size=100), z=0)
    run = fitted(pd.concat([frame] * 6, ignore_index=True), features="x*", weight_decay=0.001)
    tested = pd.read_csv(run.log_dir / "predictions/test.csv").id
    assert (np.unique(tested % 100, return_counts=True)[1] == 6).all() and accuracy(run) < 0.75


def test_given_splits_lose_the_training_rows_that_repeat_held_out_ones(caplog):
    frame = pd.DataFrame(review_rows(100)).assign(part=np.repeat(["train", "val", "test"], [60, 20, 20]))
    frame.loc[[0, 1, 62], "body"] = frame.body[[60, 81, 82]].str.upper().to_numpy()
    options = {"path": frame, "text": "body", "label": "rating", "attribute": "topic", "split": "part"}
    assert set(range(100)) - set(get_dataset("table", **options).rows.id) == {0, 1, 62}
    assert "Left out 1 training rows that repeat a test row" in caplog.text
    assert len(get_dataset("table", **options, allow_repeats=True)) == 100
    frame["body"] = frame.rating
    with pytest.raises(UserError, match="would measure memory"):
        get_dataset("table", **options)


def test_a_key_that_comes_late_in_a_json_file_is_a_feature():
    records = [{"a": i, "y": i % 2, **({"late": i % 7} if i > 1500 else {})} for i in range(2000)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert [c["name"] for c in get_dataset("table", path="rows.jsonl", features="*", label="y").notes["features"]] == [
        "a",
        "late",
    ]


def test_vectors_in_a_file_keep_their_precision():
    frame = table(0)
    frame["v"] = (frame[FEATURES].to_numpy() + 1e8).tolist()
    frame.to_parquet("rows.parquet")
    assert fitted("rows.parquet", features="v").predict(frame) == fitted(frame).predict(frame)


def test_codes_that_would_be_merged_are_refused():
    frame = pd.DataFrame(review_rows(40)).assign(rating=["0389", "389"] * 20)
    with pytest.raises(UserError, match="ambiguous"):
        get_dataset("table", path=frame, text="body", label="rating")
