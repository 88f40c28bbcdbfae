"""A bounded pool on this machine: one run for each GPU, or for each share of the cores."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from cdplugin.files.stored import OUTPUT
from cdplugin.sweeps.jobs import Job

Runner = Callable[[Sequence[str]], int]
# Imported once and forked for each run, since importing takes longer than a small run. Not wilds: a run
# may need its checkout's own.
_PRELOADED = [
    "torch",
    "torch._dynamo",
    "torchvision",
    "pandas",
    "scipy.optimize",
    "sklearn.datasets",
    "sklearn.linear_model",
]
_SECONDS_TO_SAVE = 120


def run_locally(
    jobs: Sequence[Job], folder: Path, runner: Runner, n_parallel: int | None
) -> Generator[tuple[Job, int], None, None]:
    """Yields each job with its exit status as it ends."""
    import torch

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    n_gpus = torch.cuda.device_count()
    gpus = visible.split(",")[:n_gpus] if visible else [str(number) for number in range(n_gpus)]
    n_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    n_slots = n_parallel or len(gpus) or max(min(n_cores, 2), n_cores // 4)
    # The share depends on the pool and not on the runs left, so a restarted sweep rounds as before.
    n_threads = max(1, n_cores // n_slots)
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(_PRELOADED)
    waiting, free = deque(jobs), list(range(n_slots))
    running: dict[Any, tuple[Any, Job, int]] = {}
    try:
        while waiting or running:
            while waiting and free:
                job, slot = waiting.popleft(), free.pop()
                gpu = gpus[slot % len(gpus)] if gpus else None
                process = context.Process(target=_work, args=(runner, job, folder, gpu, n_threads))
                process.start()
                running[process.sentinel] = process, job, slot
            for sentinel in wait(list(running)):
                process, job, slot = running.pop(sentinel)
                process.join()
                free.append(slot)
                yield job, process.exitcode
    finally:
        for process, _, _ in running.values():
            process.terminate()  # each saves a checkpoint first
        for process, _, _ in running.values():
            process.join(_SECONDS_TO_SAVE)
            process.kill()


def _work(runner: Runner, job: Job, folder: Path, gpu: str | None, n_threads: int) -> None:
    import torch
    from threadpoolctl import threadpool_limits

    from cdplugin.core.devices import keep_freed_memory

    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    else:
        keep_freed_memory()
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(n_threads)
    threadpool_limits(n_threads)
    torch.set_num_threads(n_threads)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they would in a lone run
    (folder / job.name).mkdir(parents=True, exist_ok=True)
    with (folder / job.name / OUTPUT).open("a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    sys.exit(runner(job.arguments(folder)))


def _stop_with_parent() -> None:
    """Even a sweep killed with SIGKILL leaves no run behind."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
