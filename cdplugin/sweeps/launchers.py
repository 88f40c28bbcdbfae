"""Where a sweep's runs are made: in a pool on this machine, or in Slurm's job arrays.

Workers import this, so it must not import wilds: a run may need its checkout's own.
"""

import gc
import logging
import math
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from cdplugin.core import registry
from cdplugin.core.errors import UserError, exit_status, import_extra, unknown
from cdplugin.data.stored import OUTPUT
from cdplugin.runs.flags import arguments_of

Runs = Mapping[Path, Mapping[str, Any]]  # the flags of each, by its folder
Ended = Iterator[tuple[Path, int | None]]  # each run as it ends, with its exit status if that is known
SECONDS_TO_SAVE = 120
# Imported once and forked for each worker, since importing takes longer than a small run.
_PRELOADED = ["torch._dynamo", "torchvision", "pandas", "scipy.optimize", "sklearn.datasets", "sklearn.linear_model"]
_SLURM_DEFAULTS = {"time": 1440, "cpus_per_task": 4, "array_parallelism": 64, "job_name": "cdplugin"}
_SECONDS_BETWEEN_POLLS = 5
_JOB_ID = "slurm_job.txt"
_MOST_PER_ARRAY = 1000  # Slurm's default MaxArraySize is 1001
log = logging.getLogger(__name__)


def arguments_for(folder: Path, flags: Mapping[str, Any]) -> list[str]:
    """Of run_expt.py, for a checkout's own script and for a command that is printed."""
    return [*arguments_of(flags), f"--log_dir={folder}", "--resume"]


def _make_run(folder: Path, flags: Mapping[str, Any]) -> None:
    """In a process that multiprocessing has started. A run that fails takes the process with it."""
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they would in a lone run
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / OUTPUT).open("a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    if status := exit_status(partial(_train, folder, flags)):
        sys.exit(status)
    sys.stdout.flush()
    sys.stderr.flush()


def _train(folder: Path, flags: Mapping[str, Any]) -> None:
    if "wilds_dir" in flags:
        from cdplugin.hosts.wilds.launch import run_checkout

        run_checkout(arguments_for(folder, flags))
    else:
        from cdplugin.hosts.builtin.runner import run
        from cdplugin.predictors.base_scores import scorer_of
        from cdplugin.runs.settings import resolve

        run(config := resolve({**flags, "log_dir": folder, "resume": True}), base=scorer_of(config))


class LocalPool:
    """One run for each GPU, or for each share of the cores. A worker keeps its data and features for its next run."""

    def __init__(self, n_parallel: int | None) -> None:
        import torch

        visible, n_gpus = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.device_count()
        gpus = visible.split(",")[:n_gpus] if visible else [str(number) for number in range(n_gpus)]
        n_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # OpenMP takes a list
        asked = int(first) if first.isdecimal() else 0
        n_slots = n_parallel or len(gpus) or min(max(2, n_cores // 4), max(1, n_cores // (asked or 1)))
        # The share depends on the pool and not on the runs left, so a restarted sweep rounds as before.
        n_threads = asked or max(1, n_cores // n_slots)
        self._workers = [_Worker(gpus[slot % len(gpus)] if gpus else None, n_threads) for slot in range(n_slots)]

    def run(self, runs: Runs) -> Ended:
        waiting, free, running = deque(runs), list(self._workers), dict[_Worker, Path]()
        while waiting or running:
            while waiting and free:
                worker, folder = free.pop(), waiting.popleft()
                worker.begin(folder, runs[folder])
                running[worker] = folder
            signs = {sign: worker for worker in running for sign in (worker.pipe, worker.process.sentinel)}
            free.append(worker := signs[wait(list(signs))[0]])
            yield running.pop(worker), worker.status()

    def close(self) -> None:
        _stop(self._workers)


class _Worker:
    """One slot of the pool. It starts a new process wherever a run could have left something behind."""

    def __init__(self, gpu: str | None, n_threads: int) -> None:
        self._settings, self._is_clean = (gpu, n_threads), False
        self.process: Any = None
        self.pipe: Any = None

    def begin(self, folder: Path, flags: Mapping[str, Any]) -> None:
        # A checkout brings its own wilds package and is patched for good. A user's code may keep global state.
        if "wilds_dir" in flags or not (self._is_clean and self.process.is_alive()):
            _stop([self])
            context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
            context.set_forkserver_preload(_PRELOADED)
            self.pipe, theirs = context.Pipe()
            process = context.Process(target=_work, args=(theirs, *self._settings))
            process.start()
            self.process = process
            theirs.close()
        self._is_clean = "wilds_dir" not in flags and flags["algorithm"] in registry.algorithms.own
        self._is_clean &= not (
            registry.datasets.is_loose(flags["dataset"]) or registry.models.is_loose(flags.get("model", ""))
        )
        with suppress(BrokenPipeError):  # it has just died, as its status will say
            self.pipe.send((folder, flags))

    def status(self) -> int:
        """Of the run that has just ended."""
        with suppress(EOFError, OSError):
            if self.pipe.poll():
                return self.pipe.recv()
        self.process.join()
        return self.process.exitcode


def _stop(workers: list[_Worker]) -> None:
    started = [worker for worker in workers if worker.process is not None]
    for worker in started:
        worker.process.terminate()  # a run saves a checkpoint first
        worker.pipe.close()
    for worker in started:
        worker.process.join(SECONDS_TO_SAVE)
        worker.process.kill()


def _work(pipe: Connection, gpu: str | None, n_threads: int) -> None:
    import torch
    from threadpoolctl import threadpool_limits

    from cdplugin.core.devices import keep_freed_memory
    from cdplugin.core.global_state import start_reusing

    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    else:
        keep_freed_memory()
    os.environ["OMP_NUM_THREADS"] = str(n_threads)
    os.environ.setdefault("RAYON_NUM_THREADS", str(n_threads))
    threadpool_limits(n_threads)
    torch.set_num_threads(n_threads)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    start_reusing()
    gc.freeze()  # or each collection walks all that was imported
    while True:
        try:
            folder, flags = pipe.recv()
        except (EOFError, ConnectionResetError, KeyboardInterrupt):
            return
        _make_run(folder, flags)
        gc.collect()  # the run's model, which hooks hold in cycles
        with suppress(BrokenPipeError):  # the sweep is stopping
            pipe.send(0)


def _stop_with_parent() -> None:
    """Even a sweep killed with SIGKILL leaves no run behind."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


class Slurm:
    """Job arrays through submitit. Every run resumes, so a requeued one goes on from its checkpoint."""

    def __init__(self, sweep_folder: Path, settings: Mapping[str, Any]) -> None:
        submitit = import_extra("submitit", "slurm", "--launcher slurm")
        if not shutil.which("sbatch"):
            raise UserError("--launcher slurm needs Slurm's sbatch on the PATH.")
        self.executor = submitit.SlurmExecutor(sweep_folder / "slurm", max_num_timeout=100)
        if strangers := sorted(settings.keys() - self.executor._valid_parameters()):
            raise unknown("[slurm] setting", strangers[0], sorted(self.executor._valid_parameters()))
        extra = {"requeue": True, **settings.get("additional_parameters", {})}
        asked = " ".join([*settings, *extra])
        if "gpu" not in asked and "gres" not in asked:
            log.warning("The jobs ask Slurm for no GPU, so they may train on CPUs. Add, say, --slurm gpus_per_node=1.")
        if "mem" not in asked:
            log.warning("The jobs ask Slurm for no memory, and its default may be too little. Add, say, mem=32G.")
        settings = {**_SLURM_DEFAULTS, **settings, "additional_parameters": extra}
        self.executor.update_parameters(**settings | {"time": _minutes(str(settings["time"]))})

    def run(self, runs: Runs) -> Ended:
        """A run that an earlier call has queued is awaited, not submitted again."""
        from submitit.core.utils import FailedJobError

        if (queued := _queued()) is None:
            raise UserError("squeue does not answer, so Slurm cannot be reached from here.")
        ids = {folder: (folder / _JOB_ID).read_text() for folder in runs if (folder / _JOB_ID).exists()}
        new = [folder for folder in runs if ids.get(folder) not in queued]
        for start in range(0, len(new), _MOST_PER_ARRAY):
            part = new[start : start + _MOST_PER_ARRAY]
            try:
                submitted = self.executor.submit_array([_Task(folder, runs[folder]) for folder in part])
            except FailedJobError as error:
                raise UserError(f"Slurm refused the jobs: {str(error).strip()} Check the [slurm] settings.") from None
            for folder, job in zip(part, submitted, strict=True):
                ids[folder] = job.job_id
                folder.mkdir(parents=True, exist_ok=True)
                (folder / _JOB_ID).write_text(job.job_id)
        while ids:
            time.sleep(_SECONDS_BETWEEN_POLLS)
            if (queued := _queued()) is not None:  # a busy controller is no sign that jobs have ended
                yield from ((folder, None) for folder in ids if ids[folder] not in queued)
                ids = {folder: job for folder, job in ids.items() if job in queued}

    def close(self) -> None:
        """The jobs stay queued, for the next call to await."""


class _Task:
    """What one task of an array executes. Its run has a process of its own, since submitit keeps this one's signals."""

    def __init__(self, folder: Path, flags: Mapping[str, Any]) -> None:
        self._run = folder, flags

    def __call__(self) -> None:
        self._process = multiprocessing.get_context("fork").Process(target=self._in_its_process)
        self._process.start()
        self._process.join()
        sys.exit(self._process.exitcode)  # no result file: the run's own folder says how it ended

    def checkpoint(self) -> object:
        """submitit calls this shortly before the time limit, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        self._process.terminate()
        self._process.join()
        return DelayedSubmission(_Task(*self._run))

    def _in_its_process(self) -> None:
        from submitit import JobEnvironment

        # Slurm sends its warning to every process of the job, but the run must wait for `checkpoint` to ask it to save.
        signal.signal(JobEnvironment._usr_sig(), signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for name in [name for name in os.environ if name.startswith(("PMI_", "PMIX_"))]:
            del os.environ[name]  # or a lone run would take itself for one rank of many
        from cdplugin.core.devices import best_device, keep_freed_memory

        if best_device().type == "cpu":
            keep_freed_memory()
        _make_run(*self._run)


def _minutes(limit: str) -> int:
    """From any of Slurm's spellings. submitit passes them on, but computes with the limit when it requeues a job."""
    if limit.lower() in ("unlimited", "infinite", "-1"):
        return 0  # as Slurm also writes it
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)):
        raise UserError(f"Slurm's time must be minutes, or a limit such as 04:00:00 or 2-12, not {limit!r}.")
    numbers = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(numbers) == 3 else (60, 1)
    seconds = sum(number * unit for number, unit in zip(numbers, units, strict=False))
    return 1440 * int(found[1] or 0) + math.ceil(seconds / 60)


def _queued() -> set[str] | None:
    """From squeue, which unlike sacct works on a cluster without accounting."""
    answer = subprocess.run(["squeue", "--me", "--array", "--noheader", "--format=%i"], capture_output=True, text=True)
    return None if answer.returncode else set(answer.stdout.split())
