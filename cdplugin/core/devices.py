"""Where a model runs."""

import ctypes
import os
import platform

import torch

from cdplugin.core.errors import UserError

_WORLD_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def best_device() -> torch.device:
    """An NVIDIA GPU, Apple's GPU, or else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def is_launched() -> bool:
    """Whether this is one of several processes that train together."""
    return any(int(os.environ.get(name, 1)) > 1 for name in _WORLD_SIZES)


def chosen_device(choice: int | str | None) -> torch.device:
    """For --device, which is a GPU's number or "cpu". Without a GPU, a number is left to `check_idle_flags`."""
    if choice == "cpu":
        return torch.device("cpu")
    device = best_device()
    if choice is None or device.type == "cpu":
        return device
    n_gpus = torch.cuda.device_count() if device.type == "cuda" else 1
    if int(choice) >= n_gpus:
        raise UserError(f"--device {choice} does not exist: there are {n_gpus} GPU(s).")
    return torch.device("cuda", int(choice)) if device.type == "cuda" else device


def sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Only CUDA keeps the source alive during a copy that is not waited for."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel, and every step on a CPU then pays to fault it in again.

    This cannot be undone, so it is only for a process that exists to do one run.
    """
    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages; torch reads this at its first tensor
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
