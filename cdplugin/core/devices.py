"""Where a model runs."""

import ctypes
import os
import platform
from functools import cache
from pathlib import Path
from typing import Literal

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


def has_bf16(device: torch.device) -> bool:
    """In its instructions. torch emulates bf16 anywhere, but that is slower than single precision."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu" or not (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()):
        return False
    return has_onednn(device) and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # which heeds ONEDNN_MAX_CPU_ISA


def best_precision(device: torch.device) -> Literal["bf16", "fp32"]:
    return "bf16" if has_bf16(device) else "fp32"


def has_onednn(device: torch.device) -> bool:
    """With its kernels for x86."""
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()


def has_slow_blas(device: torch.device) -> bool:
    """MKL leaves AMD's AVX-512 idle. No trial decides this, since a resumed run must round as it did before."""
    uses_mkl = has_onednn(device) and torch.backends.mkl.is_available()
    return uses_mkl and torch.cpu._is_avx512_supported() and "AuthenticAMD" in _processor()


@cache
def _processor() -> str:
    return Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else platform.processor()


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
