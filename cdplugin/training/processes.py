"""The device, and the other processes of a run started by torchrun or accelerate launch."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn

from cdplugin.core.devices import chosen_device, is_launched
from cdplugin.core.errors import RunStopped, UserError

if TYPE_CHECKING:
    from accelerate import Accelerator

Value = TypeVar("Value")


class Processes:
    """The processes that share a run. With one, each of these methods does the plain thing."""

    def __init__(self, device: torch.device, accelerator: "Accelerator | None" = None) -> None:
        self.device, self.accelerator = device, accelerator
        self.rank: int = accelerator.process_index if accelerator else 0
        self.count: int = accelerator.num_processes if accelerator else 1
        self.is_main, self.on_cuda = self.rank == 0, device.type == "cuda"

    def parallel(self, model: nn.Module) -> nn.Module:
        return self.accelerator.prepare_model(model) if self.accelerator else model

    def summed(self, tensor: Tensor) -> Tensor:
        return self.accelerator.reduce(tensor, "sum") if self.accelerator else tensor

    def gathered(self, value: Value) -> list[Value]:
        return import_module("accelerate.utils").gather_object([value]) if self.accelerator else [value]

    def whole_batch(self, share: Tensor, n_rows: int) -> Tensor:
        """Every process's rows, in the batch's order. Gradients flow to this process's share alone."""
        if self.count == 1:
            return share
        mine = torch.arange(n_rows, device=self.device)[self.rank :: self.count]
        spread = share.new_zeros(n_rows, *share.shape[1:]).index_copy(0, mine, share[: len(mine)])
        return self.summed(spread.detach()) + (spread - spread.detach())

    def agree_on_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """For parameters outside the model. Each process has their whole gradient, times the number of processes."""
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad = self.summed(parameter.grad) / self.count**2

    def share_buffers(self, model: nn.Module) -> None:
        """Batch-norm statistics drift apart, and evaluation must see the ones that are saved."""
        if self.accelerator:
            for buffer in model.buffers():
                torch.distributed.broadcast(buffer, 0)

    def on_main(self, action: Callable[[], object]) -> None:
        """Runs on the first process. If it refuses or fails, all processes do, instead of hanging."""
        failure = None
        if self.is_main:
            try:
                action()
            except (UserError, RunStopped, OSError) as error:
                failure = error
        if failure := self.gathered(failure)[0]:
            raise failure


@contextmanager
def joined_processes(device: int | str | None = None) -> Iterator[Processes]:
    """This process and those that were launched with it. `device` is the value of --device."""
    if not is_launched():
        yield Processes(chosen_device(device))
        return
    # torch imports this module late, and its default arguments would then hold the process group for ever. A gloo
    # thread that is still at work when Python exits aborts the process, so a finished run would count as failed.
    import_module("torch.distributed.nn")
    from accelerate import Accelerator, DistributedDataParallelKwargs

    on_cpu = device == "cpu" or not torch.cuda.is_available()
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True, gradient_as_bucket_view=True)
    accelerator = Accelerator(cpu=on_cpu, mixed_precision="no", kwargs_handlers=[ddp])
    try:
        yield Processes(torch.device("cpu") if on_cpu else accelerator.device, accelerator)
    finally:
        accelerator.state.destroy_process_group()
        accelerator.free_memory()
        gc.collect()  # the group's threads end only once the model that uses it is gone
