"""Format 1 read some of NumPy's arrays otherwise, and its runs go on with the numbers that they had."""

import numpy as np
import pytest

from cdplugin.data.spec import TableSpec
from cdplugin.datasets.loading import load_dataset
from cdplugin.runs.upgrade import preparation_from


@pytest.mark.parametrize("kind", ["datetime64[ns]", "timedelta64[ns]"])
def test_an_array_of_times_is_its_count_of_nanoseconds(kind):
    counts, splits = np.arange(60) ** 2 * 10**13, np.array(["train", "train", "train", "val", "test"] * 12)
    spec = TableSpec.of(None, features=counts.astype(kind), label=np.arange(60) % 2, split=splits)
    dataset = load_dataset("table", spec.options(), preparation=preparation_from({"format_1": {"input_rules": 2}}))
    train = counts[splits == "train"].astype(float)
    features = np.concatenate([dataset.get_input(row) for row in range(60)])
    assert features == pytest.approx((counts - train.mean()) / train.std(), abs=1e-5)
