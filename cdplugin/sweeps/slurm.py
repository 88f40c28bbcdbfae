"""Job arrays through submitit. Every run has --resume, so a requeued one goes on from its checkpoint."""

import logging
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cdplugin.core.errors import UserError, import_extra, unknown
from cdplugin.data.stored import OUTPUT
from cdplugin.sweeps.jobs import Job

_DEFAULTS = {"time": 1440, "cpus_per_task": 4, "array_parallelism": 64, "job_name": "cdplugin"}
_SECONDS_BETWEEN_POLLS = 5
_JOB_ID = "slurm_job.txt"
_MOST_PER_ARRAY = 1000  # Slurm's default MaxArraySize is 1001
log = logging.getLogger(__name__)


class _Run:
    """What one array task executes."""

    def __init__(self, command: list[str], output: Path) -> None:
        self._command, self._output = command, output

    def __call__(self) -> None:
        # The launcher's variables would make a lone run take itself for one rank of many.
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("PMI_", "PMIX_"))}
        with self._output.open("a") as output:
            self._process = subprocess.Popen(
                self._command, stdout=output, stderr=output, env=environment, preexec_fn=_ignore_time_warning
            )
        sys.exit(self._process.wait())  # no result file: the run's own folder says how it ended

    def checkpoint(self) -> Any:
        """submitit calls this shortly before the time limit, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        self._process.send_signal(signal.SIGTERM)
        os.waitpid(self._process.pid, 0)  # Popen.wait is locked by the call that this signal interrupted
        return DelayedSubmission(_Run(self._command, self._output))


def _ignore_time_warning() -> None:
    """Slurm sends it to every process of the job, and it would kill the run before `checkpoint` asks it to save."""
    from submitit import JobEnvironment

    signal.signal(JobEnvironment._usr_sig(), signal.SIG_IGN)


def executor_for(folder: Path, settings: Mapping[str, Any]) -> Any:
    submitit = import_extra("submitit", "slurm", "--launcher slurm")
    if not shutil.which("sbatch"):
        raise UserError("--launcher slurm needs Slurm's sbatch on the PATH.")
    executor = submitit.SlurmExecutor(folder / "slurm", max_num_timeout=100)
    for key in settings:
        if key not in executor._valid_parameters():
            raise unknown("[slurm] setting", key, sorted(executor._valid_parameters()))
    extra = {"requeue": True, **settings.get("additional_parameters", {})}
    asked = " ".join([*settings, *extra])
    if "gpu" not in asked and "gres" not in asked:
        log.warning("The jobs ask Slurm for no GPU, so they may train on CPUs. For one, add --slurm gpus_per_node=1.")
    if "mem" not in asked:
        log.warning("The jobs ask Slurm for no memory, and its default may be too little. Add, say, --slurm mem=32G.")
    settings = {**_DEFAULTS, **settings, "additional_parameters": extra}
    executor.update_parameters(**{**settings, "time": _minutes(str(settings["time"]))})
    return executor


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


def run_on_slurm(
    jobs: Sequence[Job], folder: Path, module: str, executor: Any
) -> Generator[tuple[Job, None], None, None]:
    """Yields each job once it has left the queue. One that an earlier call queued is awaited, not resubmitted."""
    from submitit.core.utils import FailedJobError

    queued, ids = _queued(), {}
    if queued is None:
        raise UserError("squeue does not answer, so Slurm cannot be reached from here.")
    for job in jobs:
        (folder / job.name).mkdir(parents=True, exist_ok=True)
        record = folder / job.name / _JOB_ID
        if record.exists() and record.read_text() in queued:
            ids[job.name] = record.read_text()
    new = [job for job in jobs if job.name not in ids]
    for start in range(0, len(new), _MOST_PER_ARRAY):
        part = new[start : start + _MOST_PER_ARRAY]
        runs = [
            _Run([sys.executable, "-m", module, *job.arguments(folder)], folder / job.name / OUTPUT) for job in part
        ]
        try:
            submitted = executor.submit_array(runs)
        except FailedJobError as error:
            raise UserError(f"Slurm refused the jobs: {str(error).strip()} Check the sweep's [slurm] table.") from None
        for job, handle in zip(part, submitted, strict=True):
            ids[job.name] = handle.job_id
            (folder / job.name / _JOB_ID).write_text(handle.job_id)
    waiting = list(jobs)
    while waiting:
        time.sleep(_SECONDS_BETWEEN_POLLS)
        if (queued := _queued()) is not None:  # a busy controller is no sign that jobs have ended
            yield from ((job, None) for job in waiting if ids[job.name] not in queued)
            waiting = [job for job in waiting if ids[job.name] in queued]


def _queued() -> set[str] | None:
    """From squeue, which unlike sacct works on a cluster without accounting."""
    answer = subprocess.run(["squeue", "--me", "--array", "--noheader", "--format=%i"], capture_output=True, text=True)
    return None if answer.returncode else set(answer.stdout.split())
