"""A bounded pool on this machine: one run for each GPU, or for each share of the cores."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from cdplugin.core import registry
from cdplugin.data.stored import OUTPUT
from cdplugin.sweeps.jobs import Job

Runner = Callable[[Sequence[str]], int]
# Imported once and forked for each worker, since importing takes longer than a small run. Not wilds: a run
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


class LocalPool:
    """Its workers take one run after another, and keep the data and features that they have loaded."""

    def __init__(self, folder: Path, runner: Runner, n_parallel: int | None) -> None:
        import torch

        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        n_gpus = torch.cuda.device_count()
        gpus = visible.split(",")[:n_gpus] if visible else [str(number) for number in range(n_gpus)]
        n_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        asked = _threads_asked_for()
        n_shares = min(max(2, n_cores // 4), max(1, n_cores // (asked or 1)))
        n_slots = n_parallel or len(gpus) or n_shares
        # The share depends on the pool and not on the runs left, so a restarted sweep rounds as before.
        n_threads = asked or max(1, n_cores // n_slots)
        self._workers = [
            _Worker(runner, folder, gpus[slot % len(gpus)] if gpus else None, n_threads) for slot in range(n_slots)
        ]

    def run(self, jobs: Sequence[Job]) -> Generator[tuple[Job, int], None, None]:
        """Yields each job with its exit status as it ends."""
        waiting, free = deque(jobs), list(self._workers)
        running: dict[_Worker, Job] = {}
        while waiting or running:
            while waiting and free:
                worker = free.pop()
                running[worker] = waiting.popleft()
                worker.begin(running[worker])
            ready = wait([sign for worker in running for sign in worker.signs_of_an_end])
            for worker in [worker for worker in running if set(worker.signs_of_an_end) & set(ready)]:
                free.append(worker)
                yield running.pop(worker), worker.status()

    def close(self) -> None:
        for worker in self._workers:
            worker.ask_to_stop()
        for worker in self._workers:
            worker.stop()


def _threads_asked_for() -> int:
    """For each run, as OMP_NUM_THREADS gives them to a lone one. OpenMP takes a list, and passes over anything else."""
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(first) if first.isdecimal() else 0


class _Worker:
    """One slot of the pool. It starts a new process wherever a run could have left something behind."""

    def __init__(self, runner: Runner, folder: Path, gpu: str | None, n_threads: int) -> None:
        self._settings = runner, folder, gpu, n_threads
        self._process: Any = None
        self._pipe: Any = None
        self._is_clean = False

    def begin(self, job: Job) -> None:
        # A checkout brings its own wilds package and is patched for good. A user's algorithm may keep global state.
        in_a_checkout = "wilds_dir" in job.flags
        if in_a_checkout or not (self._is_clean and self._process.is_alive()):
            self._restart()
        self._is_clean = not in_a_checkout and job.flags["algorithm"] in registry.algorithms.own
        with suppress(BrokenPipeError):  # it has just died, as its status will say
            self._pipe.send(job)

    @property
    def signs_of_an_end(self) -> list[Any]:
        return [self._pipe, self._process.sentinel]

    def status(self) -> int:
        """Of the run that has just ended. One that fails takes its process with it."""
        with suppress(EOFError, OSError):
            if self._pipe.poll():
                return self._pipe.recv()
        self._process.join()
        return self._process.exitcode

    def ask_to_stop(self) -> None:
        if self._process is not None:
            self._process.terminate()  # a run saves a checkpoint first
            self._pipe.close()

    def stop(self) -> None:
        if self._process is not None:
            self._process.join(_SECONDS_TO_SAVE)
            self._process.kill()

    def _restart(self) -> None:
        self.ask_to_stop()
        self.stop()
        context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
        context.set_forkserver_preload(_PRELOADED)
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_work, args=(theirs, *self._settings))
        process.start()
        self._process = process
        theirs.close()


def _work(pipe: Connection, runner: Runner, folder: Path, gpu: str | None, n_threads: int) -> None:
    import torch
    from threadpoolctl import threadpool_limits

    from cdplugin.core.devices import keep_freed_memory
    from cdplugin.core.reuse import start_reusing

    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    else:
        keep_freed_memory()
    os.environ["OMP_NUM_THREADS"] = str(n_threads)
    os.environ.setdefault("RAYON_NUM_THREADS", str(n_threads))
    threadpool_limits(n_threads)
    torch.set_num_threads(n_threads)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they would in a lone run
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    start_reusing()
    gc.freeze()  # or each collection walks all that was imported
    for job in _jobs_from(pipe):
        (folder / job.name).mkdir(parents=True, exist_ok=True)
        with (folder / job.name / OUTPUT).open("a") as output:
            for stream in (1, 2):
                os.dup2(output.fileno(), stream)
        if status := runner(job.arguments(folder)):
            sys.exit(status)
        sys.stdout.flush()
        sys.stderr.flush()
        gc.collect()  # the run's model, which hooks hold in cycles
        with suppress(BrokenPipeError):  # the sweep is stopping
            pipe.send(0)


def _jobs_from(pipe: Connection) -> Iterator[Job]:
    with suppress(EOFError, ConnectionResetError, KeyboardInterrupt):
        while True:
            yield pipe.recv()


def _stop_with_parent() -> None:
    """Even a sweep killed with SIGKILL leaves no run behind."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
