"""Training steps of a WILDS checkout, transformers.Trainer and the built-in runner, on the same batches.

Each contender lives in a process of its own, and they take turns step by step, so that a machine whose
speed drifts treats all alike. A GPU is used if there is one.
"""

import argparse
import logging
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from contenders import CONTENDERS, Case, synchronise
from ratios import ratio_as_text

ON_TEXT = ["WILDS", "Trainer", "Trainer, grouped by length", "earlier", "ours", "ours, fp32"]


def serve(name: str, flags: list[str], options: Case, pipe: Any) -> None:
    import torch

    def pause(kind: str, n_rows: int, flops: float = 0) -> None:
        """Reports the work since the last pause, and waits for the next turn."""
        nonlocal started
        synchronise()
        on_gpu = torch.cuda.is_available()
        peak = (
            torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        )
        pipe.send((kind, n_rows, time.perf_counter() - started, flops, peak))
        pipe.recv()
        started = time.perf_counter()

    logging.disable(logging.WARNING)
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch) / "output", "w") as sys.stdout:
        CONTENDERS[name]([*flags, f"--log_dir={scratch}/logs"], options, pause)
    pipe.send(None)


def take_turns(
    names: list[str], flags: list[str], options: Case, matmul_rate: Callable[[], float]
) -> dict[str, list[Any]]:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name in names:
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(name, flags, options, theirs)).start()
        theirs.close()
    for pipe in pipes.values():
        pipe.recv()  # the first step, which warms up and is not counted
    reports: dict[str, list[Any]] = {name: [] for name in names}
    while pipes:
        for name, pipe in list(pipes.items()):
            pipe.send("go")
            if (report := pipe.recv()) is None:
                del pipes[name]
            else:
                reports[name].append(report)
        reports.setdefault("matmul", []).append(matmul_rate())
    return reports


def table(reports: dict[str, list[Any]], precision: str) -> str:
    from cdplugin.data.writing import aligned  # not at the top, which a contender with another cdplugin imports

    peak_rate = float(np.median(reports.pop("matmul")))

    def rate(own: list[Any], kind: str, column: int = 1) -> float:
        chosen = [report for report in own if report[0] == kind]
        return sum(r[column] for r in chosen) / sum(r[2] for r in chosen) if chosen else np.nan

    def step_times(own: list[Any]) -> list[float]:
        return [report[2] for report in own if report[0] == "train"]

    ours = step_times(reports["ours"])
    rows = [["", "training rows/s", "ours ÷ this", "evaluation rows/s", "peak GB", "share of matmul rate"]]
    for name, own in reports.items():
        train, evaluation, flops = rate(own, "train"), rate(own, "eval"), rate(own, "train", 3)
        ratio, peak = ratio_as_text(step_times(own), ours), max(report[4] for report in own) / 1e9
        figures = [f"{train:.2f}", ratio, f"{evaluation:.1f}".replace("nan", "-"), f"{peak:.2f}"]
        rows.append([name, *figures, f"{flops / peak_rate:.0%}" if flops else "-"])
    slowest = max(np.mean(step_times(own)) for own in reports.values())
    steps = f"{len(ours)} timed steps, of {slowest:.1f} s for the slowest."
    return f"{aligned(rows)}\n{steps} Matrix multiplication: {peak_rate / 1e9:.0f} GFLOP/s in {precision}"


def cases(options: argparse.Namespace, flags: list[str]) -> Iterator[tuple[str, list[str], list[str], int]]:
    """Each case's title, contenders, flags and number of timed steps."""
    common = ["--algorithm=ERM", "--batch_size=16", *flags]
    if options.short_reviews:
        data = ["-d", "suffix_amazon", "--dataset_kwargs", f"path={options.short_reviews}", "n_per_class=1500"]
        names = [*ON_TEXT, "ours, PriorCorrectedERM", "ours, FullCDA"]
        yield "20-word reviews, length limit 64", names, [*data, "--max_token_length=64", *common], options.steps
    if options.long_reviews:
        data = ["-d", "amazon_books", "--dataset_kwargs", f"path={options.long_reviews}", "n_per_class=1000"]
        yield "Long reviews, length limit 300", ON_TEXT, [*data, *common], options.long_steps
    if options.images:
        data = ["--model=resnet18", "--model_kwargs", "pretrained=false", "--target_resolution", "224", "224"]
        yield (
            "ResNet-18, 224 pixels",
            ["WILDS", "earlier", "ours", "ours, fp32"],
            ["-d", "colored_digits", *data, *common],
            options.steps,
        )


def reports(options: argparse.Namespace, more_flags: list[str]) -> Iterator[str]:
    from rates import timers

    from cdplugin.core.devices import best_device, best_precision

    precision = best_precision(best_device())
    is_present = {"WILDS": options.wilds_dir, "earlier": options.earlier, "ours, fp32": precision != "fp32"}
    for title, names, flags, n_steps in cases(options, more_flags):
        case = Case(options.wilds_dir, options.earlier, n_steps + 1)  # the first warms up
        turns = take_turns([name for name in names if is_present.get(name, True)], flags, case, timers()[precision])
        yield f"{title}. Ours and Trainer compute in {precision}.\n{table(turns, precision)}"
