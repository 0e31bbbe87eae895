"""The processes of one run: a single one, or those that torchrun or accelerate started."""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dflash2.backends.select import choose_device
from dflash2.errors import DFlash2Error, first_line

_SMALL_TENSOR = 1 << 20  # elements


class ProcessGroup:
    """Data parallelism: each rank holds the whole target and drafter, and generates its own share of the replies."""

    def __init__(self, device: str) -> None:
        self.size = int(os.environ.get("WORLD_SIZE", 1))
        self.rank = int(os.environ.get("RANK", 0))
        self.is_main = self.rank == 0
        if self.size > 1 and device.startswith("cuda:"):
            raise DFlash2Error(
                f"All {self.size} processes would share {device}. Use --device cuda, with CUDA_VISIBLE_DEVICES."
            )
        on_cuda = choose_device(device).type == "cuda"
        if device in ("auto", "cuda") and on_cuda:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        if self.size > 1:
            dist.init_process_group("cpu:gloo,cuda:nccl" if on_cuda else "gloo")

    def sum(self, values: Tensor) -> Tensor:
        return self._all_reduce(values, dist.ReduceOp.SUM)

    def max(self, *values: float) -> list[float]:
        """Each value's maximum over the ranks. Their clocks and signals differ, and their decisions must not."""
        return self._all_reduce(torch.tensor(values, dtype=torch.float64), dist.ReduceOp.MAX).tolist()

    def barrier(self) -> None:
        self.max(0)

    def average_gradients(self, module: nn.Module) -> None:
        """Small tensors travel together, which saves round trips. Large ones go alone, which saves a copy."""
        if self.size == 1:
            return
        gradients = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
        small = [each for each in gradients if each.numel() < _SMALL_TENSOR]
        joined = torch.cat([each.flatten() for each in small])
        for each in (joined, *(each for each in gradients if each.numel() >= _SMALL_TENSOR)):
            self.sum(each).div_(self.size)
        for each, part in zip(small, joined.split([each.numel() for each in small]), strict=True):
            each.copy_(part.view_as(each))

    def close(self) -> None:
        if self.size > 1:
            dist.destroy_process_group()

    def _all_reduce(self, values: Tensor, op: "dist.ReduceOp.RedOpType") -> Tensor:
        try:
            if self.size > 1:
                dist.all_reduce(values, op)
        except RuntimeError as error:
            raise DFlash2Error(
                f"Rank {self.rank} has lost another process of this run ({first_line(error)}). "
                "See that process's message, then repeat the command to resume."
            ) from None
        return values
