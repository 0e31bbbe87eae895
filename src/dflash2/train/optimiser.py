"""Muon for the matrices and AdamW for the rest, with their state as plain tensors."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dflash2.speculation.drafter.network import Drafter

_WARM_UP_STEPS = 3
_DECAY_SHARE = 0.6
# On a CPU, Muon orthogonalises bands of at most this many rows separately. Whole matrices would take half of a step.
_CPU_BAND = 128


def rate_factor(step: int, progress: float) -> float:
    """The warmup-stable-decay schedule. The decay is linear, and reaches zero at the end of the budget."""
    return min(1, (step + 1) / _WARM_UP_STEPS, max(0, 1 - progress) / _DECAY_SHARE)


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` always iterates in bfloat16, which takes seconds on a CPU without bfloat16 instructions."""

    def __init__(self, parameters: list[nn.Parameter], dtype: torch.dtype) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, between: Callable[[], None] = lambda: None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for parameter in group["params"]:
            between()
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            direction = parameter.grad.lerp(momentum.lerp_(parameter.grad, 0.05), 0.95)
            rows, columns = parameter.shape
            parameter.sub_(self._orthogonal(direction), alpha=group["lr"] * math.sqrt(max(1, rows / columns)))

    def _orthogonal(self, matrix: Tensor) -> Tensor:
        """Bring every singular value near one, by a Newton-Schulz iteration."""
        if matrix.shape[0] > matrix.shape[1]:
            return self._orthogonal(matrix.T).T
        rows = len(matrix)
        band = next(n for n in range(min(rows, _CPU_BAND), 0, -1) if rows % n == 0) if matrix.is_cpu else rows
        x = matrix.reshape(rows // band, band, -1)
        x = (x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)).to(self._dtype).contiguous()
        for _ in range(5):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        return x.view(matrix.shape)


class Optimiser:
    def __init__(self, model: Drafter, learning_rate: float, dtype: torch.dtype) -> None:
        self._parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._learning_rate = learning_rate
        embeddings = {name for name in self._parameters if name.endswith(model.head.token_tables)}
        matrices = {name for name, value in self._parameters.items() if value.ndim == 2} - embeddings
        self._muon = Muon([value for name, value in self._parameters.items() if name in matrices], dtype)
        rest = [value for name, value in self._parameters.items() if name not in matrices]
        self._adam = torch.optim.AdamW(rest, betas=(0.9, 0.95), weight_decay=0)
        self._optimiser_of = {name: self._muon if name in matrices else self._adam for name in self._parameters}

    def step(self, factor: float, between: Callable[[], None] = lambda: None) -> bool:
        """Apply and clear the gradients. If they are not finite, touch nothing and return False.

        `between` is called before each matrix, and may raise to end the step there.
        """
        finite = bool(nn.utils.clip_grad_norm_(self._parameters.values(), 1.0).isfinite())
        for optimiser, share in ((self._muon, 1), (self._adam, 0.25)):
            optimiser.param_groups[0]["lr"] = self._learning_rate * share * factor
        if finite:
            self._muon.step(between)
            self._adam.step()
        self._muon.zero_grad()
        self._adam.zero_grad()
        return finite

    def keep_state_in(self, state: defaultdict[Tensor, Any]) -> None:
        """For optimisers that have parameters in common, and so should have their momentum in common."""
        self._muon.state = self._adam.state = state

    def tensors(self) -> dict[str, Tensor]:
        """Every parameter as `name`, and its optimiser's state as `name:key`."""
        state = {
            f"{name}:{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._optimiser_of[name].state[parameter].items()
        }
        return {name: value.detach().cpu() for name, value in (self._parameters | state).items()}

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for full_name, value in tensors.items():
            name, _, key = full_name.partition(":")
            parameter = self._parameters[name]
            if key:
                self._optimiser_of[name].state[parameter][key] = value.to(parameter.device) if value.ndim else value
            else:
                parameter.copy_(value)
