"""Any causal language model through transformers, one request at a time."""

import copy
import inspect
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from dflash2.backends.base import LinearMap, Ops
from dflash2.backends.segments import Segment, TargetOutput
from dflash2.backends.select import torch_ops
from dflash2.errors import DFlash2Error, UnsupportedError, first_line, notices
from dflash2.models.targets.base import PagedTarget
from dflash2.models.targets.hf_cache import PagedLayer, PagedStorage
from dflash2.models.targets.hf_matrices import NativeMatrix, compute_in_float32
from dflash2.util.threads import use_one_thread_after_fork
from dflash2.weights.base import OTHER_PARTS
from dflash2.weights.lora import Adapter
from dflash2.weights.safetensors import WeightFiles

_DEFAULT_CONTEXT_LENGTH = 1 << 20  # for a config that states none
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_SCALES = re.compile(r".*[._](weight_(global_)?scale\w*|scale_inv|weight_zero_point|qzeros|scales)")
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # of a model's forward, the newest name first


@dataclass
class _State:
    """What a slot holds beside its blocks."""

    # Sliding-window and recurrent layers, which drop the past, stay in here. None if it cannot be rolled back.
    cache: Any
    tokens: list[int] = field(default_factory=list)  # without a cache, the committed ones
    recording: bool = False  # whether the cache keeps what `crop` needs to drop rejected draft tokens


class SharedWeight:
    """The embedding or LM head as a drafter uses it: the bare weight, without any scale or norm of its module."""

    def __init__(self, module: nn.Module | None, role: str) -> None:
        if not (
            isinstance(module, nn.Linear | nn.Embedding)
            and type(module.weight.data) in (Tensor, NativeMatrix)
            and module.weight.dtype in _FLOATS
        ):
            raise UnsupportedError(
                f"A drafter shares the target's {role}, and cannot read it from a {type(module).__name__}. "
                "Leave that layer unquantised, or use strategy lookup."
            )
        self.weight = module.weight.detach()
        self.bias = getattr(module, "bias", None)
        self.out_features, self.in_features = self.weight.shape

    def __call__(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden.to(self.weight.device, self.weight.dtype), self.weight, self.bias)

    def rows(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class TransformersTarget(PagedTarget):
    kernels = "torch"
    supports_trees = False
    portable_states = False

    def __init__(self, model: Any) -> None:
        super().__init__()
        use_one_thread_after_fork()
        self.model = model.eval().requires_grad_(False)
        config = model.config.get_text_config(decoder=True)
        self.device: torch.device = model.device
        self.ops = torch_ops(self.device)
        self.capabilities = self.ops.capabilities
        self.dtype: torch.dtype = model.dtype
        self.kv_dtype = self.dtype
        self.vocab_size: int = config.vocab_size
        self.layer_count: int = config.num_hidden_layers
        positions = getattr(config, "max_position_embeddings", None) or 0
        self.context_length: int = positions if positions > 0 else _DEFAULT_CONTEXT_LENGTH
        arguments = inspect.signature(model.forward).parameters
        self._takes_logits_to_keep = "logits_to_keep" in arguments
        # A model ignores a cache that is passed under another name.
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in arguments), _CACHE_ARGUMENTS[0])
        # Older versions of transformers roll back attention layers only.
        recording = inspect.signature(transformers.Cache.activate_past_recording).parameters
        self._records_recurrent_states = len(recording) > 1
        self.storage = PagedStorage()
        self._states: dict[int, _State] = {}
        self._fixed_state_bytes = 0
        self._windows: list[tuple[int, int]] = []  # of each layer that is not paged: its window, and a token's bytes

        self._caching = True
        if fault := self._rollback_fault():
            self._caching = False
            self.storage = PagedStorage()
            notices.warning(
                "The KV cache of %s cannot be rolled back (%s). "
                "Every pass will recompute the whole sequence, which is exact but slow.",
                type(model).__name__,
                fault,
            )

    @classmethod
    def load(
        cls,
        folder: Path,
        device: torch.device,
        dtype: torch.dtype,
        adapter: Adapter | None = None,
        native: Ops | None = None,
    ) -> "TransformersTarget":
        """The weights are loaded in `dtype`. With `native` ops, the model then computes in float32 if it can."""
        log = transformers.logging
        verbosity = log.get_verbosity()
        progress = log.is_progress_bar_enabled()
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
        _check_loading_report(folder, model, report)
        if adapter:
            adapter.merge_into(model)
        for name, _ in list(model.base_model.named_children()):
            if OTHER_PARTS.match(f"{name}."):
                setattr(model.base_model, name, None)
        model.to(device)
        if native:
            compute_in_float32(model, native)
        target = cls(model)
        _warn_if_dequantised(folder, model)  # only now, since some quantisers unpack in the first forward pass
        return target

    def embedding_and_head(self) -> tuple[LinearMap, LinearMap]:
        embedding = SharedWeight(self.model.get_input_embeddings(), "embedding")
        head = SharedWeight(self.model.get_output_embeddings(), "output head")
        return embedding, head

    def state_bytes(self, length: int) -> int:
        if not self._caching:
            return 8 * length
        return self._fixed_state_bytes + sum(min(window, length) * size for window, size in self._windows)

    def pass_bytes(self, prefill_rows: int, decode_rows: int) -> int:
        return 0

    def forward(self, segments: Sequence[Segment], taps: tuple[int, ...]) -> list[TargetOutput]:
        return [self._forward(self._place(segment), taps) for segment in segments]

    def snapshot(self, slot: int) -> _State:
        return copy.deepcopy(self._states[slot])

    def close(self, slot: int) -> None:
        super().close(slot)
        del self._states[slot]

    def _start(self, slot: int, length: int, state: _State | None) -> None:
        cache = transformers.DynamicCache(config=self.model.config) if self._caching and not state else None
        self._states[slot] = copy.deepcopy(state) or _State(cache)

    def _keep(self, segment: Segment, rows: Sequence[int]) -> None:
        state = self._states[segment.slot]
        assert rows[-1] == len(rows) - 1  # a chain, since this backend verifies no trees
        if state.cache is None:
            state.tokens += segment.tokens[: len(rows)]
        elif state.recording:  # also if every token was accepted, since `crop` frees the recorded states
            for layer in state.cache.layers:
                if not _is_paged(layer):  # a paged one stays empty, which transformers 5.17 cannot crop
                    layer.crop(len(rows) - segment.rows)

    def _forward(self, segment: Segment, taps: tuple[int, ...]) -> TargetOutput:
        state = self._states[segment.slot]
        rows = segment.rows
        logit_rows = rows if segment.parents else 1
        options: dict[str, Any] = {"logits_to_keep": logit_rows} if self._takes_logits_to_keep else {}
        if taps:
            # A list of layers would save memory, but versions of transformers number its entries differently.
            options["output_hidden_states"] = True
        if state.cache is None:
            tokens = [*state.tokens, *segment.tokens]
        else:
            tokens = list(segment.tokens)
            if logit_rows > 1 or state.recording:
                # A recurrent layer silently restores the wrong state unless it keeps one for each draft token.
                states = {"recurrent_states_to_keep": logit_rows - 1} if self._records_recurrent_states else {}
                state.cache.activate_past_recording(**states)
                state.recording = True
            options[self._cache_argument] = self._paged(state.cache, segment)
        output = self.model(torch.tensor([tokens], device=self.device), use_cache=self._caching, **options)
        features = torch.cat([output.hidden_states[tap + 1][0, -rows:] for tap in taps], 1) if taps else None
        return TargetOutput(output.logits[0, -logit_rows:], features)

    def _paged(self, cache: Any, segment: Segment) -> Any:
        """The cache for one pass, with its full-attention layers on the segment's blocks."""
        self.storage.plan(segment, self.device)
        paged = copy.copy(cache)
        paged.layers = [
            PagedLayer(self.storage, index) if _is_paged(layer) else layer for index, layer in enumerate(cache.layers)
        ]
        return paged

    def _measure_state(self, layers: Sequence[Any]) -> None:
        for layer in layers:
            for name, held in vars(layer).items():
                for tensor in held.values() if isinstance(held, dict) else [held]:
                    if not (isinstance(tensor, Tensor) and tensor.numel()):
                        continue
                    if name in ("keys", "values"):
                        window = getattr(layer, "sliding_window", self.context_length)
                        self._windows.append((window, tensor.nbytes // tensor.shape[-2]))
                    else:
                        self._fixed_state_bytes += tensor.nbytes

    @torch.inference_mode()
    def _rollback_fault(self) -> str | None:
        """Why the cache cannot drop rejected draft tokens, or None if it can.

        A wrong rollback often raises nothing, so this rejects two tokens and compares with a pass that has no cache.
        """
        tokens = [token % self.vocab_size for token in (11, 23, 5, 17, 29, 7, 13, 19)]
        try:
            slot = self.open(len(tokens))
            layers = self._states[slot].cache.layers
            if not self._records_recurrent_states and any(hasattr(layer, "recurrent_states") for layer in layers):
                return f"its recurrent layers need transformers 5.25 or later, and this is {transformers.__version__}"
            self.forward([Segment.of(slot, tokens[:3])], ())
            self.commit(slot, range(3))
            self._measure_state(layers)
            self.forward([Segment.of(slot, tokens[3:7], range(-1, 3))], ())
            self.commit(slot, range(2))
            cached = self.forward([Segment.of(slot, tokens[7:], [-1])], ())[0].logits[0].float()
            kept = torch.tensor([tokens[:5] + tokens[7:]], device=self.device)
            fresh = self.model(kept, use_cache=False).logits[0, -1].float()
        except Exception as error:  # of any kind: the path without a cache does not run the code that failed
            return first_line(error)
        finally:
            for slot in list(self.slots):
                self.close(slot)
        tolerance = 1e-3 if self.dtype == torch.float32 else 0.2
        if (cached - fresh).norm() <= tolerance * (fresh - fresh.mean()).norm():
            return None
        kinds = sorted({type(layer).__name__ for layer in layers})
        return f"its layers, {' and '.join(kinds)}, give other logits after a rejected draft token"


def _is_paged(layer: Any) -> bool:
    return type(layer) is transformers.DynamicLayer


def _model_class(folder: Path) -> Any:
    """Some models, Muse Glimmer among them, exist only together with their vision tower."""
    kind = type(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
    if (
        kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _check_loading_report(folder: Path, model: Any, report: dict[str, Any]) -> None:
    """transformers only logs tensors that it leaves out, or initialises at random."""
    # The tensors of a vision tower or an MTP head may go unused. Those of an extra layer, or scales, may not.
    unused = [name for name in report["unexpected_keys"] if not OTHER_PARTS.match(name)]
    if scales := sorted(filter(_SCALES.fullmatch, unused)):
        raise UnsupportedError(
            f"transformers would load the quantised weights in {folder} without their scales, such as {scales[0]}. "
            "Use a GGUF file of the model, or an unquantised copy."
        )
    used = {_without_numbers(name) for name, _ in model.named_parameters()}
    extra = [name for name in report["unexpected_keys"] if _without_numbers(name) in used]
    if wrong := sorted([*report["missing_keys"], *extra, *(name for name, *_ in report["mismatched_keys"])]):
        raise DFlash2Error(
            f"The weights in {folder} do not match its config.json: {len(wrong)} tensors are missing, extra or "
            f"of the wrong shape, such as {', '.join(wrong[:3])}. Use the files that were saved together."
        )


def _warn_if_dequantised(folder: Path, model: Any) -> None:
    """Where transformers has no kernel for a quantisation, it turns the weights into floats and only logs that."""
    files = WeightFiles.of_model(folder)
    stored_floats = 0
    stored_codes = 0  # several may share an element
    for name in files.names:
        if OTHER_PARTS.match(name):
            continue
        if files.dtype(name):
            stored_floats += math.prod(files.shape(name))
        else:
            stored_codes += math.prod(files.shape(name))
    floats = [each for each in model.parameters() if each.dtype in _FLOATS and type(each.data) is Tensor]
    if stored_codes and sum(each.numel() for each in floats) - stored_floats > stored_codes / 2:
        notices.warning(
            "transformers dequantised the weights in %s, so they take %.3g GB, against %.3g GB on disk. "
            "Only the builtin backend keeps them quantised.",
            folder,
            sum(each.nbytes for each in floats) / 1e9,
            files.size / 1e9,
        )


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)
