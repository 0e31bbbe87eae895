"""Optimiser steps on a copy of the drafter that is being served. There is no I/O here."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from dflash2.config.options import Effort
from dflash2.config.training import Recipe, TrainSettings
from dflash2.loader.model import LoadedModel
from dflash2.speculation.drafter.network import feeds_cache
from dflash2.train.blocks import draw_anchors
from dflash2.train.loss import Objective, step_bytes
from dflash2.train.matmul import fastest_dtype
from dflash2.train.optimiser import Optimiser
from dflash2.train.recorder import Sample
from dflash2.train.student import Student

_REHEARSAL_SHARE = 0.25  # of a step's sequences


class Interrupted(Exception):
    """A step has given way. It changed no weight, or only some, which does training no harm."""


class Learner:
    """The weights that make the drafter's KV cache stay as they are, so every cached prefix stays valid.

    So does a carried drafter's `head_projection`, of which the pruned LM head is made.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        files = loaded.drafter_files
        assert files
        config = files.config
        device = loaded.target.device
        dtype = fastest_dtype(device)
        effort: Effort | None = "none" if loaded.drafter_trained_without_thinking else None
        settings = TrainSettings(
            loaded.name, (), tokens=0, init=loaded.draft_name, revision=loaded.revision, reasoning_effort=effort
        )
        self._recipe = recipe = Recipe.default(settings, config.backbone.hidden_size, on_cpu=device.type == "cpu")
        self.anchors_a_step = round(recipe.step_sequences * (1 - _REHEARSAL_SHARE)) * recipe.sequence_anchors
        unscaled = torch.ones((len(config.taps) + 1) * config.target_width)
        student = Student(loaded, dict(files.fields.values), unscaled, settings, files, matmul_dtype=dtype)
        self.trained_for = student.trained_for
        self._model = student.model
        self._parameters = dict(student.model.named_parameters())
        for name, parameter in self._parameters.items():
            parameter.requires_grad_(not (feeds_cache(name) or name.startswith("head_projection")))
        self._trained = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}
        self.trained_names = list(self._trained)
        self._optimiser = Optimiser(student.model, recipe.learning_rate, dtype)
        tables = loaded.target.embedding_and_head()
        self._objective = Objective(student.model, tables, student.feature_scale, recipe, dtype)
        self._rng = random.Random(0)
        self._generator = torch.Generator().manual_seed(0)

    def peak_bytes(self, context: int) -> int:
        """Float32 weights, gradients and two moments, and a step over samples of `context` tokens."""
        weights = sum(parameter.nbytes for parameter in self._parameters.values())
        trained = sum(parameter.nbytes for parameter in self._trained.values())
        return weights + 3 * trained + step_bytes(self._model.config, self._recipe, context)

    def step(
        self,
        traffic: Sequence[Sample],
        rehearsal: Sequence[Sample],
        token_counts: Tensor,
        rate_factor: float,
        interrupted: Callable[[], bool],
    ) -> None:
        """Raises `Interrupted` within an operator or two of `interrupted` becoming true."""
        recipe = self._recipe
        rehearsed = round(recipe.step_sequences * _REHEARSAL_SHARE)
        anchored = draw_anchors(traffic, recipe.step_sequences - rehearsed, recipe.sequence_anchors, self._rng)
        anchored += draw_anchors(rehearsal, rehearsed, recipe.sequence_anchors, self._rng)

        def give_way() -> None:
            if interrupted():
                raise Interrupted

        def checked(tensor: Tensor) -> Tensor:
            give_way()
            return tensor.detach()

        try:
            # Nearly every operator saves a tensor in the forward pass, and reads it back in the backward pass.
            with torch.autograd.graph.saved_tensors_hooks(checked, checked):
                self._objective.backward(self._objective.micro_batches(anchored, 1, token_counts, self._generator))
            self._optimiser.step(rate_factor, give_way)
        finally:
            self._model.zero_grad()

    def weights(self, *, frozen: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Copies as they are stored: of the trained weights, and with `frozen` of the others too."""
        for name, parameter in (self._parameters if frozen else self._trained).items():
            yield name, parameter.detach().to("cpu", torch.bfloat16)

    def retreat(self, towards: Mapping[str, Tensor]) -> Iterator[None]:
        """Go half the way back to earlier weights, yielding after each tensor."""
        for name, parameter in self._trained.items():
            parameter.data.lerp_(towards[name].to(parameter), 0.5)
            yield
