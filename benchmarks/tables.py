"""`fit` and `predict` on tables, beside scikit-learn. The contenders take turns within one run."""

import contextlib
import io
import json
import multiprocessing
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from ratios import ratio_as_text
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import cdplugin
from cdplugin.core.exact_head import L2_PATH
from cdplugin.data.writing import aligned
from cdplugin.predictors.run import Run

_N_TURNS = 3
_SHORTEST_TURN = 0.2  # seconds, at full size. Quicker work is repeated
# scikit-learn's default and ours. Both bound the largest slope of the mean loss.
_DEFAULT_TOLERANCE, _OUR_TOLERANCE = 1e-4, 1e-6
Line = list[str]


def table(n_rows: int, width: int, is_correlated: bool) -> pd.DataFrame:
    """Columns of all sizes that tell the label y in part, and the attribute z, which agrees with y in 85% of rows."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=n_rows)
    z, x = np.where(rng.random(n_rows) < 0.85, y, 1 - y), rng.normal(size=(n_rows, width))
    if is_correlated:  # eight factors explain nine tenths of the variance
        x = 0.35 * x + rng.normal(size=(n_rows, 8)) @ rng.normal(size=(8, width)) / 8**0.5
    x += np.column_stack([y, z]) @ rng.normal(size=(2, width)) * (0.8 if is_correlated else 2) / width**0.5
    return pd.DataFrame(x * 10 ** rng.uniform(-1, 3, width)).add_prefix("x").assign(y=y, z=z)


def features_of(frame: pd.DataFrame) -> list[str]:
    return list(frame.columns[:-2])


def fit(frame: pd.DataFrame, folder: Path, array: np.ndarray | None = None) -> Run:
    log_dir = tempfile.mkdtemp(dir=folder)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        if array is not None:
            return cdplugin.fit(array, label=frame.y, attribute=frame.z, log_dir=log_dir)
        return cdplugin.fit(frame, features=features_of(frame), label="y", attribute="z", log_dir=log_dir)


def peer_fit(frame: pd.DataFrame, splits: np.ndarray, tolerance: float, n_threads: int | None = None) -> Pipeline:
    """The same path with warm starts, each strength scored on validation. The rows are scaled only once."""
    train, val, columns = frame[splits == "t"], frame[splits == "v"], features_of(frame)
    scaler, model = StandardScaler(), LogisticRegression(warm_start=True, tol=tolerance, max_iter=2000)
    with threadpool_limits(n_threads, "blas"):
        x, x_val = np.ascontiguousarray(scaler.fit_transform(train[columns])), scaler.transform(val[columns])
        for strength in L2_PATH:
            model.set_params(C=2 / (strength * len(x))).fit(x, train.y).score(x_val, val.y)
    return make_pipeline(scaler, model)


def splits_of(run: Run) -> np.ndarray:
    stored = json.loads((run.log_dir / "run.json").read_text())
    return np.array(list(stored["preparation"]["splits"]))


def in_turns(*contenders: Callable[[], object], size: float) -> list[list[float]]:
    """The seconds that one call took, for each contender and turn."""

    def seconds(work: Callable[[], object]) -> float:
        started, n_calls = time.perf_counter(), 0
        while not n_calls or time.perf_counter() - started < _SHORTEST_TURN * size:
            work()
            n_calls += 1
        return (time.perf_counter() - started) / n_calls

    turns = [list(map(seconds, contenders)) for _ in range(_N_TURNS if size >= 0.1 else 1)]
    return np.transpose(turns).tolist()


def line(case: str, peer: str, ours: list[float], theirs: list[float], target: str = "") -> Line:
    return [case, peer, f"{np.mean(ours):.3g} s", f"{np.mean(theirs):.3g} s", ratio_as_text(ours, theirs), target]


def long_frame(is_correlated: bool, folder: Path, size: float) -> Iterator[Line]:
    frame = table(max(round(200_000 * size), 2000), 50, is_correlated)
    tenth, shape = frame[: len(frame) // 10].copy(), f"{len(frame):,} × 50{', correlated' * is_correlated}"
    run = fit(frame, folder)
    peer = partial(peer_fit, frame, splits_of(run))
    # The idle threads of BLAS and of OpenMP can slow each other, so the peer gets whichever setting suits it.
    n_threads = min((1, None), key=lambda n: timeit.timeit(partial(peer, _DEFAULT_TOLERANCE, n), number=1))
    peers = [partial(peer, tolerance, n_threads) for tolerance in (_DEFAULT_TOLERANCE, _OUR_TOLERANCE)]
    ours, default, strict, small = in_turns(partial(fit, frame, folder), *peers, partial(fit, tenth, folder), size=size)
    yield line(f"fit, {shape}", "scikit-learn's path", ours, default, "2")
    yield line("", "the same at our tolerance", ours, strict)
    yield line("", "a tenth of the rows", ours, small, "11")
    if is_correlated:  # which makes no difference to a prediction
        return
    pipeline, x = peers[0](), frame[features_of(frame)]
    calls = [partial(run.predict, x), partial(pipeline.predict, x), partial(run.predict, tenth[features_of(frame)])]
    ours, theirs, small = in_turns(*calls, size=size)
    yield line(f"predict, {shape}", "scikit-learn's pipeline", ours, theirs, "5")
    yield line("", "a tenth of the rows", ours, small, "11")
    ours, theirs = in_turns(partial(run.predict, x[:1]), partial(pipeline.predict, x[:1]), size=size)
    yield line("predict, 1 × 50", "scikit-learn's pipeline", ours, theirs, "5")
    extra, own = extra_memory(frame, folder) / 1e6, frame.memory_usage().sum() / 1e6
    yield [f"memory of fit, {shape}", "the frame", f"{extra:.0f} MB", f"{own:.0f} MB", f"{extra / own:.2f}", "3"]


def wide_frame(folder: Path, size: float) -> Iterator[Line]:
    frame = table(500, max(round(2000 * size), 20), is_correlated=True)
    x, run = frame[features_of(frame)], fit(frame, folder)
    array, shape = np.ascontiguousarray(x), f"500 × {x.shape[1]:,}, correlated"
    ours, as_array = in_turns(partial(fit, frame, folder), partial(fit, frame, folder, array), size=size)
    yield line(f"fit, {shape}", "the same as an array", ours, as_array, "1.5")
    pipeline = peer_fit(frame, splits_of(run), _DEFAULT_TOLERANCE, 1)
    ours, theirs = in_turns(partial(run.predict, x), partial(pipeline.predict, x), size=size)
    yield line(f"predict, {shape}", "scikit-learn's pipeline", ours, theirs, "5")


def extra_memory(frame: pd.DataFrame, folder: Path) -> int:
    """By how many bytes a fresh process grows at most, once it has its imports and the frame."""
    frame.to_pickle(folder / "frame.pickle")
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    child = context.Process(target=_fit_when_told, args=(folder, there))
    child.start()
    there.close()
    here.recv()
    process = psutil.Process(child.pid)
    before = peak = process.memory_info().rss
    here.send("fit")
    while not here.poll(0.001):
        peak = max(peak, process.memory_info().rss)
    here.recv()
    child.join()
    return peak - before


def _fit_when_told(folder: Path, parent: Connection) -> None:
    fit(table(200, 2, is_correlated=False), folder)  # for the imports
    frame = pd.read_pickle(folder / "frame.pickle")
    parent.send("ready")
    parent.recv()
    fit(frame, folder)
    parent.send("done")


def report(size: float = 1.0) -> str:
    header = ["Tables", "Against", "Ours", "That", "Ours ÷ that", "Target, at most"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        lines = [*long_frame(False, folder, size), *long_frame(True, folder, size), *wide_frame(folder, size)]
    return aligned([header, *lines], left=2)
