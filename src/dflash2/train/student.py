"""The drafter being trained: how its weights are initialised, and how they are saved."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dflash2.backends.eager.ops import EagerOps
from dflash2.loader.drafter_files import DrafterFiles, TrainedFor, resize_rows, write_drafter
from dflash2.loader.model import LoadedModel
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.speculation.drafter.network import Drafter
from dflash2.train.carry.tokens import in_new_vocabulary
from dflash2.train.matmul import TrainingOps
from dflash2.util.fields import Fields

FREQUENT_TOKENS = 12_000
# With these at zero, each sublayer and the dynamic convolution start as no-ops.
_ZERO_INITIALISED = ("o_proj.weight", "down_proj.weight", "kernel_projection.weight")
# These start larger, so that the sublayers soon outweigh the mask token's embedding.
_FULL_GAIN = ("v_proj.weight", "gate_proj.weight", "up_proj.weight")


class Student:
    """
    Args:
        channel_rms: [(taps + 1) * target hidden], for the tapped hidden states and then the target's final state.
        initial: The drafter to take parameters from.
        fitted: Parameters that replace those, for a drafter that is carried over.
        shared_tokens: For an `initial` drafter of another tokenizer: its token for each of the target's, or -1.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        config: dict[str, Any],
        channel_rms: Tensor,
        initial: DrafterFiles | None = None,
        fitted: Mapping[str, Tensor] = {},
        matmul_dtype: torch.dtype = torch.float32,
        seed: int = 0,
        shared_tokens: Tensor | None = None,
    ) -> None:
        self.matmul_dtype = matmul_dtype
        self.config = config
        self._frequent = initial.frequent_tokens() if initial else None
        if self._frequent is not None and shared_tokens is not None:
            self._frequent = in_new_vocabulary(self._frequent, shared_tokens)
        checkpoint = loaded.files.checkpoint
        self.trained_for = TrainedFor(
            loaded.files.name,
            loaded.tokenizer.fingerprint(),
            checkpoint.fingerprint(),
            loaded.options.reasoning_effort,
            loaded.options.revision,
            checkpoint.norm_fingerprint(),
            bool(checkpoint.quant_method) or None,
        )
        self.embedding = embedding = loaded.target.embedding_and_head()[0]
        inherited = (
            Drafter(EagerOps(), initial.config, embedding.rows if initial.compact else None).shapes() if initial else {}
        )
        stored_codebooks = "candidate_selector.successor_codebook" in inherited and shared_tokens is None
        parsed = DrafterConfig.parse(Fields(config, "The drafter's config"))
        self.model = Drafter(
            TrainingOps(loaded.target.device, matmul_dtype), parsed, None if stored_codebooks else embedding.rows
        )

        # Channels differ in magnitude by hundreds of times. Each is divided by a power of two, which folds
        # into `fc` without rounding.
        hidden = parsed.target_width
        self.feature_scale = channel_rms[:-hidden].clamp_min(1e-6).log2().round().exp2().to(loaded.target.device)
        some_tokens = torch.linspace(0, parsed.backbone.vocab_size - 1, 256, device=loaded.target.device).long()
        embedding_std = float(embedding.rows(some_tokens).float().std(0).mean())
        shapes = self.model.shapes()
        generator = torch.Generator().manual_seed(seed)

        def initial_value(name: str) -> Tensor:
            shape = shapes[name]
            if name in fitted:
                return fitted[name] * self.feature_scale.cpu() if name == "fc.weight" else fitted[name]
            if initial and name in inherited and inherited[name][1:] == shape[1:]:
                value = initial.read_floats(name).float()
                if name == "fc.weight":
                    return value * self.feature_scale.cpu()
                if shared_tokens is not None and name.endswith(self.model.head.token_tables):
                    return value[shared_tokens] * (shared_tokens >= 0)[:, None]
                return value if len(value) == shape[0] else resize_rows(value, shape[0])  # for another vocabulary size
            if name == "norm.weight":
                # Scaled like the target's final states, less their outlier channels, which would make the loss spike.
                return channel_rms[-hidden:].clamp(max=channel_rms[-hidden:].median()) / 2
            if len(shape) == 1:
                return torch.ones(shape)
            if name.endswith("base_kernel"):
                return torch.zeros(shape).index_fill(1, torch.tensor(0), 1)
            if name.endswith(_ZERO_INITIALISED):
                return torch.zeros(shape)
            head = self.model.head
            if (
                name.startswith(head.tensor_prefix)
                and (own := head.initial_value(name, shape, generator, embedding_std)) is not None
            ):
                return own
            gain = 1 if name.endswith(_FULL_GAIN) else 0.5
            return torch.randn(shape, generator=generator) * gain / math.sqrt(shape[1])

        self.model.load(initial_value)
        self.model.requires_grad_(True)

    def parameters(self) -> dict[str, Tensor]:
        """As they are stored, for features that are not scaled."""
        parameters: dict[str, Tensor] = dict(self.model.named_parameters())
        return parameters | {"fc.weight": parameters["fc.weight"] / self.feature_scale}

    def frequent_tokens(self, counts: Tensor) -> Tensor:
        """`counts` says how often each token was in a reply.

        Ties are broken by the initial drafter's list, and then by id, which is roughly by frequency.
        """
        rank = counts.double()
        if self._frequent is not None:
            earlier = self._frequent[self._frequent < len(rank)]
            rank[earlier] += torch.linspace(0.9, 0.1, len(earlier), dtype=torch.float64)
        return rank.sort(descending=True, stable=True).indices[:FREQUENT_TOKENS]

    def save(self, folder: Path, counts: Tensor) -> None:
        write_drafter(folder, self.config, self.parameters(), self.frequent_tokens(counts), self.trained_for)
