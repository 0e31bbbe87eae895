"""The one training step, which `dflash2 train` and `serve --learn` both drive. There is no I/O here."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from dflash2.config.training import Recipe
from dflash2.engine.contracts import Target
from dflash2.train.blocks import Anchored
from dflash2.train.loss import Objective, step_bytes
from dflash2.train.optimiser import Optimiser
from dflash2.train.student import Student


class Interrupted(Exception):
    """A step was abandoned for more urgent work. If it had begun to update the weights, that does training no harm."""


class Learner:
    """Trains the `student`'s parameters, except those whose names are `frozen`."""

    def __init__(
        self, student: Student, target: Target, recipe: Recipe, frozen: Callable[[str], bool] = lambda _: False
    ) -> None:
        self._model = model = student.model
        self._recipe = recipe
        self.parameters = dict(model.named_parameters())
        for name, parameter in self.parameters.items():
            parameter.requires_grad_(not frozen(name))
        self.trained = {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}
        self.optimiser = Optimiser(model, recipe.learning_rate, student.matmul_dtype)
        self._objective = Objective(
            model, target.embedding_and_head(), student.feature_scale, recipe, student.matmul_dtype
        )

    def peak_bytes(self, context: int) -> int:
        """Float32 weights, gradients and two moments, and a step over samples of `context` tokens."""
        weights = sum(parameter.nbytes for parameter in self.parameters.values())
        trained = sum(parameter.nbytes for parameter in self.trained.values())
        return weights + 3 * trained + step_bytes(self._model.config, self._recipe, context)

    def step(
        self,
        anchored: Sequence[Anchored],
        token_counts: Tensor,
        generator: torch.Generator,
        rate_factor: float,
        *,
        micro_batch: int = 1,
        average_gradients: Callable[[nn.Module], None] = lambda _: None,
        interrupted: Callable[[], bool] | None = None,
    ) -> list[float] | None:
        """Returns the losses, or None if the gradients were not finite and so no weight was changed.

        It raises `Interrupted` within an operator or two of `interrupted` becoming true.
        """

        def check() -> None:
            if interrupted and interrupted():
                raise Interrupted

        def checked(tensor: Tensor) -> Tensor:
            check()
            return tensor.detach()

        # Nearly every operator saves a tensor in the forward pass, and reads it back in the backward pass.
        hooks = torch.autograd.graph.saved_tensors_hooks(checked, checked) if interrupted else nullcontext()
        try:
            with hooks:
                micro_batches = self._objective.micro_batches(anchored, micro_batch, token_counts, generator)
                losses = self._objective.backward(micro_batches)
            average_gradients(self._model)
            return losses.tolist() if self.optimiser.step(rate_factor, check) else None
        finally:
            self._model.zero_grad()
