"""The processes of one run: a lone one, or those that torchrun or accelerate started."""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dflash2.backends.select import choose_device


class ProcessGroup:
    """Each process holds the whole target and drafter, and writes its own share of the replies."""

    def __init__(self, device: str) -> None:
        self.size, self.rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
        self.leads = self.rank == 0
        on_cuda = choose_device(device).type == "cuda"
        if on_cuda:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        if self.size > 1:
            dist.init_process_group("cpu:gloo,cuda:nccl" if on_cuda else "gloo")

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def largest(self, *values: float) -> list[float]:
        """Clocks and signals differ between processes, and decisions must not."""
        agreed = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(agreed, dist.ReduceOp.MAX)
        return agreed.tolist()

    def shared(self, module: nn.Module) -> nn.Module:
        """`module`, with its gradients averaged over the team."""
        return nn.parallel.DistributedDataParallel(module) if self.size > 1 else module

    def disband(self) -> None:
        if self.size > 1:
            dist.destroy_process_group()
