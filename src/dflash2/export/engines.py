"""What each serving engine needs of a drafter, and the command that starts it.

From the sources of vLLM 0.35.0, SGLang 1.0.1 and llama.cpp f5e6915c2.
"""

import json
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dflash2.config.drafter import DrafterConfig
from dflash2.config.model import Llama3Scaling, YarnScaling

GGUF_NAME = "drafter.gguf"
TARGET_GGUF = "target.gguf"


@dataclass(frozen=True)
class Launch:
    """A drafter in `folder`, and the target to serve it with."""

    config: DrafterConfig
    folder: Path
    target: str  # a path or a hub name
    revision: str | None
    family: str  # the target's `model_type`
    quantisation: str | None  # of the target: "gguf", or the `quant_method` of a quantised folder
    target_gguf: Path = Path(TARGET_GGUF)

    @property
    def revision_arguments(self) -> list[str]:
        return ["--revision", self.revision] if self.revision else []


@dataclass(frozen=True)
class ServingEngine:
    title: str
    obstacles: Callable[[Launch], Iterator[str]]
    arguments: Callable[[Launch], list[object]]

    def command(self, launch: Launch) -> str:
        return shlex.join(map(str, self.arguments(launch)))


def _common_obstacles(launch: Launch) -> Iterator[str]:
    last = launch.config.target_layers - 1
    if last in launch.config.taps:
        yield f"`target_layer_ids` holds the last layer, {last}, whose normed output it does not give to a drafter"


def _sglang_and_llama_cpp_obstacles(launch: Launch) -> Iterator[str]:
    if launch.config.carried:
        yield "it is not known to take a drafter with a `target_hidden_size` and its own embeddings and LM head"
    if launch.family == "qwen2":
        yield "it gives a drafter no hidden states of a target whose `model_type` is qwen2"
    scaling = launch.config.backbone.rotary.scaling
    if isinstance(scaling, YarnScaling) and not (scaling.has_usual_attention and scaling.truncate):
        yield "its YaRN is known to match ours only with the default `attention_factor` and `truncate`"


def _vllm_and_sglang_obstacles(launch: Launch) -> Iterator[str]:
    if launch.quantisation in ("gguf", "mlx"):
        yield (
            f"it is not known to run DFlash with a target in {launch.quantisation.upper()} format "
            "(give --model the model that this one was made from)"
        )


def _vllm_obstacles(launch: Launch) -> Iterator[str]:
    yield from _common_obstacles(launch)
    yield from _vllm_and_sglang_obstacles(launch)
    if launch.config.embedding_scale != 1 and not launch.config.selector_rank:
        yield "it ignores `input_embedding_scale` in a DFlash drafter"


def _sglang_obstacles(launch: Launch) -> Iterator[str]:
    yield from _common_obstacles(launch)
    yield from _vllm_and_sglang_obstacles(launch)
    yield from _sglang_and_llama_cpp_obstacles(launch)
    if launch.config.embedding_scale != 1:
        yield "it ignores `input_embedding_scale`"


def _llama_cpp_obstacles(launch: Launch) -> Iterator[str]:
    config = launch.config
    backbone = launch.config.backbone
    yield from _common_obstacles(launch)
    yield from _sglang_and_llama_cpp_obstacles(launch)
    if len({layer.causal for layer in backbone.layers}) > 1:
        yield "it has one `is_causal` for all layers, and here only the sliding ones are causal"
    if config.selector_rank and backbone.hidden_size < (least := config.candidates * (config.candidates + 1)):
        yield f"a `selector_top_k` of {config.candidates} needs a `hidden_size` of {least} or more there"
    if backbone.qkv_bias:
        yield "its drafter has no `attention_bias`"
    if isinstance(backbone.rotary.scaling, Llama3Scaling):
        yield "its converter drops a drafter's `rope_type` llama3"


def _vllm(launch: Launch) -> list[object]:
    settings = {"method": "dflash", "model": str(launch.folder), "num_speculative_tokens": launch.config.block_size - 1}
    return ["vllm", "serve", launch.target, *launch.revision_arguments, "--speculative-config", json.dumps(settings)]


def _sglang(launch: Launch) -> list[object]:
    """Unlike the other engines, SGLang counts the anchor as a draft token."""
    return [
        *("python", "-m", "sglang.launch_server", "--model-path", launch.target, *launch.revision_arguments),
        *("--speculative-algorithm", "DFLASH", "--speculative-draft-model-path", launch.folder),
        *("--speculative-num-draft-tokens", launch.config.block_size),
    ]


def _llama_cpp(launch: Launch) -> list[object]:
    return [
        *("llama-server", "-m", launch.target_gguf, "-md", launch.folder / GGUF_NAME),
        *("--spec-type", "draft-dflash2" if launch.config.selector_rank else "draft-dflash"),
        *("--spec-draft-n-max", launch.config.block_size - 1, "-fa", "on", "--jinja"),
    ]


ENGINES = {
    "vllm": ServingEngine("vLLM", _vllm_obstacles, _vllm),
    "sglang": ServingEngine("SGLang", _sglang_obstacles, _sglang),
    "llama.cpp": ServingEngine("llama.cpp", _llama_cpp_obstacles, _llama_cpp),
}
