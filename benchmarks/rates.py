"""How fast this processor multiplies two large matrices, which no network can outdo."""

import platform
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from contenders import synchronise
from torch.nn import functional as F

from cdplugin.core.devices import best_device, has_bf16, has_onednn
from cdplugin.models.arithmetic import InIntegers, InOneDNN


def timers() -> dict[str, Callable[[], float]]:
    """For each way to multiply that the device has, a function that measures its operations a second once."""
    device = best_device()
    side = 1536 if device.type == "cpu" else 8192
    x, weight = torch.randn(side, side, device=device), torch.nn.Parameter(torch.randn(side, side, device=device))
    products = {"fp32": partial(F.linear, x, weight)}
    if has_bf16(device):
        products["bf16"] = partial(F.linear, x.bfloat16(), weight.detach().bfloat16())
    if has_onednn(device):
        products["fp32 through oneDNN"] = partial(InOneDNN.apply, x, weight, None)
        products["int8"] = partial(InIntegers(), x, weight, None)

    @torch.no_grad()
    def rate(product: Callable[[], object]) -> float:
        product()
        synchronise()
        started = time.perf_counter()
        product()
        synchronise()
        return 2 * side**3 / (time.perf_counter() - started)

    return {name: partial(rate, product) for name, product in products.items()}


def processor() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name(0)
    name = platform.processor()
    if platform.system() == "Linux":
        facts = dict(re.findall(r"(?m)^(model name|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
        name = ", ".join(f"{key} {value}".removeprefix("model name ") for key, value in facts.items())
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def report() -> str:
    named = timers()
    medians = np.median([[timer() for timer in named.values()] for _ in range(7)], axis=0)
    figures = ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in zip(named, medians, strict=True))
    lack = "" if "bf16" in named else " It has no bf16."
    return f"Processor: {processor()}.{lack}\nBillions of operations a second in a matrix product: {figures}."
