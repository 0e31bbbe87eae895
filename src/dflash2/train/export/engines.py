"""What each serving engine needs of a drafter, and the command that starts it.

From the engines' sources, at vLLM 0.32.0, SGLang 1.0.1, llama.cpp f5e6915c2, TensorRT-LLM 00458fc23 and oMLX 000b8b5d6.
"""

import json
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dflash2.models.rotary import Llama3Scaling, YarnScaling
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.train.export.padding import can_widen

GGUF_NAME = "drafter.gguf"
TARGET_GGUF = "target.gguf"
_TENSORRT_LLM_CONFIG = "tensorrt-llm.yaml"
_OMLX_SETTINGS = "omlx.json"
_OMLX_FAMILIES = ("qwen", "gemma4", "muse_glimmer", "laguna", "mimo_v2")  # how a `model_type` begins


@dataclass(frozen=True)
class Launch:
    """A drafter in `folder`, and the target to serve it with."""

    config: DrafterConfig
    folder: Path
    target: str  # a path or a hub name
    revision: str | None
    family: str  # the target's `model_type`
    context_length: int  # the target's
    quantisation: str | None  # of the target: "gguf", or the `quant_method` of a quantised folder
    target_gguf: Path = Path(TARGET_GGUF)
    context: int | None = None  # to serve with

    def context_arguments(self, flag: str) -> list[object]:
        return [flag, self.context] if self.context else []

    @property
    def revision_arguments(self) -> list[str]:
        return ["--revision", self.revision] if self.revision else []


@dataclass(frozen=True)
class ServingEngine:
    title: str
    obstacles: Callable[[Launch], Iterator[str]]
    arguments: Callable[[Launch], list[object]]
    tensor_parallel: bool = False
    files: Mapping[str, Callable[[Launch], str]] = field(default_factory=dict)  # that its command reads, by name
    placeholders: Mapping[str, str] = field(default_factory=dict)  # words in its command, and what they stand for

    def command(self, launch: Launch) -> str:
        return shlex.join(map(str, self.arguments(launch)))


def _rope_scaling(config: DrafterConfig) -> Llama3Scaling | YarnScaling | None:
    return config.backbone.ropes[0].scaling


def _last_layer(launch: Launch) -> Iterator[str]:
    last = launch.config.target_layers - 1
    if last in launch.config.taps:
        yield f"`target_layer_ids` holds the last layer, {last}, whose normed output it does not give to a drafter"


def _obstacles_outside_vllm(launch: Launch, *, takes_own_tables: bool = False) -> Iterator[str]:
    yield from _last_layer(launch)
    if launch.config.carried and not takes_own_tables and launch.quantisation != "gguf":  # that is refused anyway
        yield (
            "it would ignore the embeddings and LM head that this drafter needs (`dflash2 train --portable`, with this "
            "--model, makes one that needs none)"
        )
    scaling = _rope_scaling(launch.config)
    if isinstance(scaling, YarnScaling) and not (scaling.has_usual_attention and scaling.truncate):
        yield "its YaRN is known to match ours only with the default `attention_factor` and `truncate`"


def _target_format(launch: Launch, *refused: str) -> Iterator[str]:
    if launch.quantisation and launch.quantisation in refused:
        yield (
            f"it is not known to run DFlash with a target in {launch.quantisation.upper()} format "
            "(give --model the unquantised model)"
        )


def _without_hidden_states(launch: Launch, *families: str) -> Iterator[str]:
    if launch.family in families:
        yield f"it gives a drafter no hidden states of a target whose `model_type` is {launch.family}"


def _vllm_obstacles(launch: Launch) -> Iterator[str]:
    yield from _last_layer(launch)
    yield from _target_format(launch, "gguf", "mlx")
    if launch.config.embedding_scale != 1 and launch.config.architecture == "dflash":
        yield "it ignores `input_embedding_scale` in a DFlash drafter"


def _sglang_obstacles(launch: Launch) -> Iterator[str]:
    yield from _obstacles_outside_vllm(launch)
    yield from _target_format(launch, "gguf", "mlx")
    yield from _without_hidden_states(launch, "qwen2")
    if launch.config.embedding_scale != 1:
        yield "it ignores `input_embedding_scale`"


def _llama_cpp_obstacles(launch: Launch) -> Iterator[str]:
    config = launch.config
    backbone = launch.config.backbone
    yield from _obstacles_outside_vllm(launch, takes_own_tables=True)
    yield from _without_hidden_states(launch, "qwen2", "smollm3", "gpt2", "phi3", "gemma2", "gemma3", "gemma3_text")
    if not can_widen(config):
        yield f"a drafter must have its target's `hidden_size` there, and {backbone.hidden_size} cannot be padded to it"
    if len({layer.causal for layer in backbone.attention_layers}) > 1:
        yield "it has one `is_causal` for all layers, and here only the sliding ones are causal"
    if config.architecture == "dflash2" and config.target_width < (
        least := config.head.candidates * (config.head.candidates + 1)
    ):
        yield f"a `selector_top_k` of {config.head.candidates} needs a `hidden_size` of {least} or more there"
    if config.attention.qkv_bias:
        yield "its drafter has no `attention_bias`"
    if isinstance(_rope_scaling(config), Llama3Scaling):
        yield "its drafter has no `rope_type` llama3"


def _tensorrt_llm_obstacles(launch: Launch) -> Iterator[str]:
    config = launch.config
    yield from _obstacles_outside_vllm(launch)
    yield from _target_format(launch, "gguf", "mlx")
    yield from _without_hidden_states(launch, "qwen2")
    if launch.family.startswith("muse_glimmer"):
        yield f"it has no model whose `model_type` is {launch.family}"
    if config.embedding_scale != 1:
        yield "it ignores `input_embedding_scale`"
    if isinstance(_rope_scaling(config), Llama3Scaling):
        yield "its drafter has no `rope_type` llama3"
    if config.architecture == "dflash2":
        if config.head.candidates < 2:
            yield "it needs a `selector_top_k` of 2 or more"
        if config.head.logit_scale != 1 or config.head.logit_cap:
            yield "its selector gets logits without `output_multiplier` and `final_logit_softcapping`"
    elif any(layer.causal != bool(layer.window) for layer in config.backbone.attention_layers):
        yield "it ignores `is_causal` in a DFlash drafter, and makes the sliding layers alone causal"


def _omlx_obstacles(launch: Launch) -> Iterator[str]:
    config = launch.config
    if not launch.family.startswith(_OMLX_FAMILIES):
        yield f"it has no DFlash for a target whose `model_type` is {launch.family}"
        return
    yield from _obstacles_outside_vllm(launch)
    yield from _target_format(launch, "gguf")
    if launch.family.startswith("qwen3_5"):  # for these it takes mlx-vlm's drafter in place of dflash-mlx's
        if config.attention.qkv_bias:
            yield "its drafter for Qwen3.5 has no `attention_bias`"
        if config.architecture == "dflash2" and any(layer.causal for layer in config.backbone.attention_layers):
            yield "its DFlash 2 for Qwen3.5 needs an `is_causal` of false"
        if config.embedding_scale != 1 and config.architecture == "dflash":
            yield "it ignores `input_embedding_scale` in a DFlash drafter for Qwen3.5"


def tensor_parallel_warning(config: DrafterConfig) -> str | None:
    """Each GPU takes an equal share of the heads and of the MLP. With fewer key heads than GPUs, they are copied."""
    heads = config.attention.num_heads
    kv_heads = config.attention.num_kv_heads
    mlp = config.mlp_size
    uneven = [str(gpus) for gpus in (2, 4, 8) if heads % gpus or mlp % gpus or (kv_heads % gpus and gpus % kv_heads)]
    if not uneven:
        return None
    counts = " or ".join(filter(None, [", ".join(uneven[:-1]), uneven[-1]]))
    return (
        f"The drafter's sizes do not divide for tensor parallelism over {counts} GPUs: "
        f"`num_attention_heads` is {heads}, `num_key_value_heads` {kv_heads} and `intermediate_size` {mlp}. "
        "Serve it on fewer, or train one from nothing with the default sizes."
    )


def _vllm(launch: Launch) -> list[object]:
    settings = {"method": "dflash", "model": str(launch.folder), "num_speculative_tokens": launch.config.block_size - 1}
    target = launch.target, *launch.revision_arguments, *launch.context_arguments("--max-model-len")
    return ["vllm", "serve", *target, "--speculative-config", json.dumps(settings)]


def _sglang(launch: Launch) -> list[object]:
    """Unlike the other engines, SGLang counts the anchor as a draft token."""
    return [
        *("python", "-m", "sglang.launch_server", "--model-path", launch.target, *launch.revision_arguments),
        *("--speculative-algorithm", "DFLASH", "--speculative-draft-model-path", launch.folder),
        *("--speculative-num-draft-tokens", launch.config.block_size, *launch.context_arguments("--context-length")),
    ]


def _llama_cpp(launch: Launch) -> list[object]:
    return [
        *("llama-server", "-m", launch.target_gguf, "-md", launch.folder / GGUF_NAME, *launch.context_arguments("-c")),
        *("--spec-type", "draft-dflash2" if launch.config.architecture == "dflash2" else "draft-dflash"),
        *("--spec-draft-n-max", launch.config.block_size - 1, "-fa", "on", "--jinja"),
    ]


def _tensorrt_llm(launch: Launch) -> list[object]:
    revision = ["--hf_revision", launch.revision] if launch.revision else []
    return ["trtllm-serve", launch.target, *revision, "--config", launch.folder / _TENSORRT_LLM_CONFIG]


def _tensorrt_llm_config(launch: Launch) -> str:
    """Of its attention backends for drafters, VANILLA alone runs on every GPU, and TRTLLM has no two-sided window."""
    return f"""\
# The drafter's KV cache is allocated whole, for max_batch_size requests of max_seq_len tokens.
max_batch_size: 8
max_seq_len: {launch.context or min(launch.context_length, 32_768)}
speculative_config:
  decoding_type: DFlash
  speculative_model: {json.dumps(str(launch.folder.absolute()), ensure_ascii=False)}
  max_draft_len: {launch.config.block_size - 1}
  attention_backend: VANILLA
"""


def _omlx(launch: Launch) -> list[object]:
    """oMLX has no flag for a drafter: that is a setting of one model, in a server that is running."""
    return [
        *("curl", "-X", "PUT", "http://127.0.0.1:8000/admin/api/models/MODEL_ID/settings"),
        *("-H", "Authorization: Bearer API_KEY", "-H", "Content-Type: application/json"),
        *("-d", f"@{launch.folder / _OMLX_SETTINGS}"),
    ]


def _omlx_settings(launch: Launch) -> str:
    settings = {
        "dflash_enabled": True,
        "dflash_draft_model": str(launch.folder.absolute()),
        "dflash_block_size": launch.config.block_size,
        # It refuses two kinds of speculation for one model.
        "mtp_enabled": False,
        "vlm_mtp_enabled": False,
    }
    return json.dumps(settings, indent=2) + "\n"


ENGINES = {
    "vllm": ServingEngine("vLLM", _vllm_obstacles, _vllm, tensor_parallel=True),
    "sglang": ServingEngine("SGLang", _sglang_obstacles, _sglang, tensor_parallel=True),
    "llama.cpp": ServingEngine("llama.cpp", _llama_cpp_obstacles, _llama_cpp),
    "tensorrt-llm": ServingEngine(
        "TensorRT-LLM",
        _tensorrt_llm_obstacles,
        _tensorrt_llm,
        tensor_parallel=True,
        files={_TENSORRT_LLM_CONFIG: _tensorrt_llm_config},
    ),
    "omlx": ServingEngine(
        "oMLX",
        _omlx_obstacles,
        _omlx,
        files={_OMLX_SETTINGS: _omlx_settings},
        placeholders={"MODEL_ID": "the name of the model's folder in oMLX", "API_KEY": "oMLX's main API key"},
    ),
}
