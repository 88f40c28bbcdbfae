"""The device, and the other processes of a run started by torchrun or accelerate launch."""

import ctypes
import gc
import os
import platform
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from cdplugin.core.devices import chosen_device
from cdplugin.core.errors import RunStopped, UserError
from cdplugin.core.patches import let_process_groups_end

Result = TypeVar("Result")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_WORLD_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Processes:
    def __init__(self, config: Namespace) -> None:
        self.rank, self.count = 0, 1
        self._accelerator = accelerator = _accelerator_if_launched(config.device == ["cpu"])
        if accelerator:
            self.rank, self.count = accelerator.process_index, accelerator.num_processes
            self.device = accelerator.device if accelerator.device.type == "cuda" else torch.device("cpu")
        else:
            self.device = chosen_device(config.device[0] if config.device else None)
            if self.on_cuda:
                torch.cuda.set_device(self.device)
        if config.precision == "fp16" and not self.on_cuda:
            raise UserError("--precision fp16 needs a GPU with CUDA. Use fp32, which on a CPU is also the fastest.")
        self._dtype = _DTYPES[config.precision]
        if self.on_cuda:
            torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False  # as in WILDS
        elif self.device.type == "cpu":
            _keep_freed_memory()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def on_cuda(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._dtype == torch.float32 else torch.autocast(self.device.type, self._dtype)

    def parallel(self, model: nn.Module) -> nn.Module:
        return self._accelerator.prepare_model(model) if self._accelerator else model

    def summed(self, tensor: Tensor) -> Tensor:
        return self._accelerator.reduce(tensor.to(self.device), "sum") if self._accelerator else tensor

    def gathered(self, value: Any) -> list[Any]:
        if self._accelerator is None:
            return [value]
        from accelerate.utils import gather_object

        return gather_object([value])

    def share_buffers(self, model: nn.Module) -> None:
        """Batch-norm statistics drift apart, and evaluation must see the ones that are saved."""
        for buffer in model.buffers() if self._accelerator else ():
            torch.distributed.broadcast(buffer, 0)

    def on_main(self, action: Callable[[], Result]) -> Result | None:
        """Runs on the first process. If it refuses or fails, all processes do, instead of hanging."""
        result, failure = None, None
        if self.is_main:
            try:
                result = action()
            except (UserError, RunStopped, OSError) as error:
                failure = error
        failure = self.gathered(failure)[0]
        if failure is not None:
            raise failure
        return result

    def close(self) -> None:
        if self._accelerator:
            self._accelerator.state.destroy_process_group()
            self._accelerator = None
            gc.collect()  # the group's threads end only once the model that uses it is gone


def _accelerator_if_launched(on_cpu: bool) -> Any:
    if all(int(os.environ.get(name, 1)) <= 1 for name in _WORLD_SIZES):
        return None
    from accelerate import Accelerator, DistributedDataParallelKwargs

    let_process_groups_end()
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True, gradient_as_bucket_view=True)
    return Accelerator(cpu=on_cpu or not torch.cuda.is_available(), mixed_precision="no", kwargs_handlers=[ddp])


def _keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel, and every step then pays to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages; torch reads this at its first tensor
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
