"""Any causal language model through transformers, with a cache for each slot and spans run in turn."""

import copy
import inspect
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from dflash2.checkpoint.safetensors import OTHER_PARTS
from dflash2.core import Capabilities, LinearMap, Segment, TargetOutput
from dflash2.errors import DFlash2Error, UnsupportedError, first_line, notices
from dflash2.system import use_one_thread_after_fork

_UNSTATED_CONTEXT = 1 << 20
_SAVED_STATES = 2  # a prompt's last chunk may be too short to hold what the next turn changes


@dataclass
class _Slot:
    cache: Any  # None where the model's cache cannot roll back
    tokens: list[int] = field(default_factory=list)
    tentative: Sequence[int] = ()
    recording: bool = False
    # By length, the layers that cannot be cropped as they were before the latest chunks of prompt.
    saved: dict[int, dict[int, Any]] = field(default_factory=dict)

    def forgetful_layers(self) -> dict[int, Any]:
        layers = self.cache.layers if self.cache is not None else ()
        return {i: layer for i, layer in enumerate(layers) if type(layer) is not transformers.DynamicLayer}

    def save(self) -> None:
        if self.tokens and (layers := self.forgetful_layers()):
            self.saved[len(self.tokens)] = copy.deepcopy(layers)
            self.saved = dict(sorted(self.saved.items())[-_SAVED_STATES:])


class BorrowedLinear:
    """A module's plain weight, without any scale or norm that the module adds."""

    def __init__(self, module: nn.Module | None, role: str) -> None:
        if not (
            isinstance(module, nn.Linear | nn.Embedding)
            and type(module.weight.data) is Tensor
            and module.weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
        ):
            raise UnsupportedError(
                f"A drafter borrows the target's {role}, and cannot read it from a {type(module).__name__}. "
                "Leave that layer unquantised, or use strategy lookup."
            )
        self.weight, self.bias = module.weight.detach(), getattr(module, "bias", None)
        self.out_features, self.in_features = self.weight.shape

    def __call__(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden.to(self.weight), self.weight, self.bias)

    def rows(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class TransformersTarget:
    kernels = "torch"
    capabilities = Capabilities()
    supports_trees = False

    def __init__(self, model: Any) -> None:
        use_one_thread_after_fork()
        self._model = model.eval().requires_grad_(False)
        config = model.config.get_text_config(decoder=True)
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.vocab_size: int = config.vocab_size
        self.layer_count: int = config.num_hidden_layers
        stated = getattr(config, "max_position_embeddings", None) or 0
        self.context_length: int = stated if stated > 0 else _UNSTATED_CONTEXT
        self._trims_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._slots: dict[int, _Slot] = {}
        self._slot_ids = itertools.count()

        self._caching = True
        if fault := self._rollback_fault():
            self._caching = False
            notices.warning(
                "The cache of %s cannot be rolled back (%s). Every pass will reread the whole text: exact, but slow.",
                type(model).__name__,
                fault,
            )

    @classmethod
    def load(cls, folder: Path, device: torch.device, dtype: torch.dtype) -> "TransformersTarget":
        log = transformers.logging
        verbosity, progress = log.get_verbosity(), log.is_progress_bar_enabled()
        log.set_verbosity_error()  # its loading report would repeat our message as a table
        log.disable_progress_bar()
        try:
            model, report = _model_class(folder).from_pretrained(
                folder,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,  # so that they are reported, and refused below
                output_loading_info=True,
            )
        except Exception as error:  # the library raises every kind for a folder it cannot load
            raise DFlash2Error(
                f"transformers cannot load {folder} as a causal language model: {first_line(error)}. "
                "Check its config.json; code shipped with a model is never run."
            ) from error
        finally:
            log.set_verbosity(verbosity)
            if progress:
                log.enable_progress_bar()
        # Tensors of another part, such as a vision tower, may go unused. One more of a kind in use may not.
        kinds = {_kind(name) for name, _ in model.named_parameters()}
        surplus = [name for name in report["unexpected_keys"] if _kind(name) in kinds]
        if wrong := sorted([*report["missing_keys"], *surplus, *(name for name, *_ in report["mismatched_keys"])]):
            raise DFlash2Error(
                f"The weights in {folder} do not match its config.json: {len(wrong)} tensors are missing, extra or "
                f"of the wrong shape, such as {', '.join(wrong[:3])}. Use the files that were saved together."
            )
        for name, _ in list(model.base_model.named_children()):
            if OTHER_PARTS.match(f"{name}."):
                setattr(model.base_model, name, None)
        return cls(model.to(device))

    def embedding_and_head(self) -> tuple[LinearMap, LinearMap]:
        embedding, head = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        return BorrowedLinear(embedding, "embedding table"), BorrowedLinear(head, "output head")

    def open(self, capacity: int) -> int:
        cache = transformers.DynamicCache(config=self._model.config) if self._caching else None
        slot = next(self._slot_ids)
        self._slots[slot] = _Slot(cache)
        return slot

    def forward(self, segments: Sequence[Segment], taps: tuple[int, ...]) -> list[TargetOutput]:
        return [self._forward(segment, taps) for segment in segments]

    def commit(self, slot: int, rows: Sequence[int]) -> None:
        held = self._slots[slot]
        assert rows[-1] == len(rows) - 1
        held.tokens += held.tentative[: len(rows)]
        if held.recording:  # even with nothing to remove, since it frees what was recorded
            held.cache.crop(len(rows) - len(held.tentative))

    def rewind(self, slot: int, length: int, capacity: int) -> int:
        held = self._slots[slot]
        held.saved = {at: layers for at, layers in held.saved.items() if at <= length}
        if length < len(held.tokens) and held.cache is not None:
            if held.forgetful_layers():
                length = max(held.saved, default=0)
            if not length:
                self._slots[slot] = self._slots.pop(self.open(capacity))
                return 0
            saved = held.saved.pop(length, {})
            for i, layer in enumerate(held.cache.layers):
                if i in saved:
                    held.cache.layers[i] = saved[i]
                else:
                    layer.crop(length - len(held.tokens))
        del held.tokens[length:]
        return length

    def close(self, slot: int) -> None:
        self._slots.pop(slot, None)

    def _forward(self, segment: Segment, taps: tuple[int, ...]) -> TargetOutput:
        slot, rows = self._slots[segment.slot], len(segment.tokens)
        slot.tentative = segment.tokens
        if not segment.parents:
            slot.save()
        scored = rows if segment.parents else 1
        options: dict[str, Any] = {"logits_to_keep": scored} if self._trims_logits else {}
        if taps:
            options["output_hidden_states"] = [tap + 1 for tap in taps]
        if slot.cache is None:
            tokens = [*slot.tokens, *segment.tokens]
        else:
            tokens, options["cache"] = list(segment.tokens), slot.cache
            # A recurrent layer restores the wrong state, silently, unless it keeps one for each draft.
            if scored > 1 or slot.recording:
                slot.cache.activate_past_recording(recurrent_states_to_keep=scored - 1)
                slot.recording = True
        output = self._model(torch.tensor([tokens], device=self.device), use_cache=self._caching, **options)
        features = torch.cat([output.hidden_states[tap + 1][0, -rows:] for tap in taps], 1) if taps else None
        return TargetOutput(output.logits[0, -scored:], features)

    @torch.inference_mode()
    def _rollback_fault(self) -> str | None:
        """Reject drafts and compare with a fresh pass: a cache that forgets badly often raises nothing."""
        tokens = [token % self.vocab_size for token in (11, 23, 5, 17, 29, 7, 13, 19)]
        try:
            slot = self.open(len(tokens))
            self._forward(Segment.of(slot, tokens[:3]), ())
            self.commit(slot, range(3))
            self._forward(Segment.of(slot, tokens[3:7], range(-1, 3)), ())
            self.commit(slot, range(2))
            cached = self._forward(Segment.of(slot, tokens[7:], [-1]), ()).logits[0].float()
            kinds = {type(layer).__name__ for layer in self._slots[slot].cache.layers}
            kept = torch.tensor([tokens[:5] + tokens[7:]], device=self.device)
            fresh = self._model(kept, use_cache=False).logits[0, -1].float()
        except Exception as error:  # whatever it is, the path without a cache does not depend on it
            return first_line(error)
        finally:
            self._slots.clear()
        tolerance = 1e-3 if self.dtype == torch.float32 else 0.2
        if (cached - fresh).norm() <= tolerance * (fresh - fresh.mean()).norm():
            return None
        return f"its layers, {' and '.join(sorted(kinds))}, give other logits after a rejected draft"


def _model_class(folder: Path) -> Any:
    """Some models, Muse Glimmer among them, exist only together with their vision tower."""
    kind = type(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
    if (
        kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _kind(name: str) -> str:
    """A tensor's name without its layer number."""
    return re.sub(r"\d+", "", name)
