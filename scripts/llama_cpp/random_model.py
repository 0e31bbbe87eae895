"""Write a large model and its drafter as Q4_K_M GGUF files with random weights, which both engines load.

They have the published shapes and llama-quantize's mix of types, so they cost what the real files cost to load and
run. Their text is nonsense, and no draft token is accepted. Each token picks its experts uniformly, so a wide pass
touches about as many as any router could make it. Needs the `gguf` package, and 18 to 20 GB of disk for all layers.
"""

import argparse
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

FULL_ATTENTION_INTERVAL = 4
DRAFTER_LAYERS = 5
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
POOL_BLOCKS = 4096  # a quantised matrix is drawn block by block from a pool of this size
WEIGHT_STD = 0.02
# Attention with random weights adds much the same vector to every row. Were that to outweigh the embedding, all rows
# would pick the same experts, and greedy decoding would repeat one token.
EMBEDDING_STD = 1
ATTENTION_OUTPUT_STD = 0.002

Type = gguf.GGMLQuantizationType
Metadata = dict[str, Any]


class Spec(NamedTuple):
    """A tensor of random values with this mean and standard deviation. A quantised one has the mean 0."""

    name: str
    shape: tuple[int, ...]
    type: Type = Type.Q4_K
    std: float = WEIGHT_STD
    mean: float = 0


class Model(NamedTuple):
    architecture: str
    pre_tokenizer: str
    layers: int
    vocab: int
    hidden: int
    feed_forward: int  # of the drafter too
    blocks: Callable[["Model", int], tuple[Metadata, list[Spec]]]
    shared_metadata: Metadata  # with the drafter
    taps: list[int]
    drafter_metadata: Metadata


def constant(name: str, *shape: int, value: float = 1) -> Spec:
    return Spec(name, shape, Type.F32, std=0, mean=value)


def in_block(layer: int, specs: Iterable[Spec]) -> list[Spec]:
    return [spec._replace(name=f"blk.{layer}.{spec.name}") for spec in specs]


def sensitive_type(layer: int, layers: int) -> Type:
    """Q4_K_M gives more bits to the value and down projections of the outer eighths, and of every third layer."""
    outer = layer < layers // 8 or layer >= 7 * layers // 8
    return Type.Q6_K if outer or (layer - layers // 8) % 3 == 2 else Type.Q4_K


def attention_sizes(heads: int, kv_heads: int, head_dim: int) -> Metadata:
    return {
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
    }


def attention(hidden: int, sizes: Metadata, value_type: Type, *, gated_queries: bool = False) -> Iterator[Spec]:
    head_dim = sizes["attention.key_length"]
    queries = sizes["attention.head_count"] * head_dim
    keys = sizes["attention.head_count_kv"] * head_dim
    yield constant("attn_norm.weight", hidden)
    yield Spec("attn_q.weight", (2 * queries if gated_queries else queries, hidden))
    yield Spec("attn_k.weight", (keys, hidden))
    yield Spec("attn_v.weight", (keys, hidden), value_type)
    yield Spec("attn_output.weight", (hidden, queries), std=ATTENTION_OUTPUT_STD)
    yield constant("attn_q_norm.weight", head_dim)
    yield constant("attn_k_norm.weight", head_dim)


def gated_delta(hidden: int, value_type: Type) -> Iterator[Spec]:
    """16 key heads and 48 value heads of 128."""
    yield constant("attn_norm.weight", hidden)
    yield Spec("attn_qkv.weight", ((2 * 16 + 48) * 128, hidden), value_type)
    yield Spec("attn_gate.weight", (48 * 128, hidden))
    yield Spec("ssm_beta.weight", (48, hidden))
    yield Spec("ssm_alpha.weight", (48, hidden))
    yield Spec("ssm_out.weight", (hidden, 48 * 128), std=ATTENTION_OUTPUT_STD)
    yield constant("ssm_conv1d.weight", (2 * 16 + 48) * 128, 4, value=0.25)
    yield constant("ssm_dt.bias", 48, value=0)
    yield constant("ssm_a", 48, value=-0.1)
    yield constant("ssm_norm.weight", 128)


def mlp(model: Model, down_type: Type, norm: str = "ffn_norm") -> Iterator[Spec]:
    yield constant(f"{norm}.weight", model.hidden)
    yield Spec("ffn_gate.weight", (model.feed_forward, model.hidden))
    yield Spec("ffn_up.weight", (model.feed_forward, model.hidden))
    yield Spec("ffn_down.weight", (model.hidden, model.feed_forward), down_type)


def hybrid_blocks(model: Model, layers: int) -> tuple[Metadata, list[Spec]]:
    """The MTP head is one more block."""
    hidden = model.hidden
    metadata = attention_sizes(24, 4, 256) | {
        "block_count": layers + 1,
        "nextn_predict_layers": 1,
        "full_attention_interval": FULL_ATTENTION_INTERVAL,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 48,
        "ssm.inner_size": 48 * 128,
    }
    specs = []
    for layer in range(layers + 1):
        more_bits = sensitive_type(layer, layers + 1)
        if layer == layers or (layer + 1) % FULL_ATTENTION_INTERVAL == 0:
            block = list(attention(hidden, metadata, more_bits, gated_queries=True))
        else:
            block = list(gated_delta(hidden, more_bits))
        if layer == layers:
            block.append(Spec("nextn.eh_proj.weight", (hidden, 2 * hidden)))
            block += [constant(f"nextn.{norm}.weight", hidden) for norm in ("enorm", "hnorm", "shared_head_norm")]
        specs += in_block(layer, [*block, *mlp(model, more_bits, "post_attention_norm")])
    return metadata, specs


def muse_glimmer_blocks(model: Model, layers: int) -> tuple[Metadata, list[Spec]]:
    metadata = attention_sizes(32, 2, 128) | {
        "attention.sliding_window": 2048,
        "attention.sliding_window_pattern": [(layer + 1) % FULL_ATTENTION_INTERVAL > 0 for layer in range(layers)],
    }
    specs = []
    for layer in range(layers):
        more_bits = sensitive_type(layer, layers)
        block = [
            *attention(model.hidden, metadata, more_bits),
            Spec("attn_gate.weight", (32 * 128, model.hidden)),
            constant("post_attention_norm.weight", model.hidden, value=0.1),  # it undoes ATTENTION_OUTPUT_STD
            *mlp(model, more_bits),
            constant("post_ffw_norm.weight", model.hidden),
        ]
        specs += in_block(layer, block)
    return metadata, specs


def expert_blocks(model: Model, layers: int) -> tuple[Metadata, list[Spec]]:
    experts = 128
    width = 768
    metadata = attention_sizes(32, 4, 128) | {
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": width,
    }
    specs = []
    for layer in range(layers):
        more_bits = sensitive_type(layer, layers)
        block = [
            *attention(model.hidden, metadata, more_bits),
            constant("ffn_norm.weight", model.hidden),
            Spec("ffn_gate_inp.weight", (experts, model.hidden), Type.F32),
            Spec("ffn_gate_exps.weight", (experts, width, model.hidden)),
            Spec("ffn_up_exps.weight", (experts, width, model.hidden)),
            Spec("ffn_down_exps.weight", (experts, model.hidden, width), more_bits),
        ]
        specs += in_block(layer, block)
    return metadata, specs


DFLASH2 = attention_sizes(32, 8, 128) | {
    "attention.causal": False,
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}
MODELS = {
    "qwen3.8-27b": Model(
        "qwen35",
        pre_tokenizer="qwen35",
        layers=64,
        vocab=248320,
        hidden=5120,
        feed_forward=17408,
        blocks=hybrid_blocks,
        shared_metadata={"context_length": 262144, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e7},
        taps=[5, 19, 33, 47, 61],
        drafter_metadata=DFLASH2 | {"block_size": 8, "rope.dimension_sections": [64, 0, 0, 0]},
    ),
    "muse-glimmer-30b": Model(
        "muse-glimmer",
        pre_tokenizer="llama4",
        layers=52,
        vocab=202048,
        hidden=6656,
        feed_forward=19968,
        blocks=muse_glimmer_blocks,
        shared_metadata={
            "context_length": 131072,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": 5e5,
            "logit_scale": (6656 / 256) ** -0.5,
            "final_logit_softcapping": 20.0,
        },
        taps=[1, 13, 25, 37, 49],
        drafter_metadata=DFLASH2 | {"block_size": 16},
    ),
    # Red Hat's DFlash 1 drafter, but for its own head of 32,000 tokens, which llama.cpp's converter cannot write.
    "qwen3-30b-a3b": Model(
        "qwen3moe",
        pre_tokenizer="qwen2",
        layers=48,
        vocab=151936,
        hidden=2048,
        feed_forward=6144,
        blocks=expert_blocks,
        shared_metadata={"context_length": 40960, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6},
        taps=[0, 11, 22, 33, 44],
        drafter_metadata=attention_sizes(32, 4, 128) | {"block_size": 8, "attention.causal": True},
    ),
}


def sizes(model: Model, layers: int) -> Metadata:
    widths = {"embedding_length": model.hidden, "feed_forward_length": model.feed_forward}
    return {"block_count": layers} | widths | model.shared_metadata


def target(model: Model, layers: int) -> tuple[Metadata, list[Spec]]:
    metadata, blocks = model.blocks(model, layers)
    specs = [
        Spec("token_embd.weight", (model.vocab, model.hidden), std=EMBEDDING_STD),
        Spec("output.weight", (model.vocab, model.hidden), Type.Q6_K),
        constant("output_norm.weight", model.hidden),
    ]
    return sizes(model, layers) | metadata, specs + blocks


def drafter(model: Model, target_layers: int) -> tuple[Metadata, list[Spec]]:
    """It keeps all its layers. With fewer layers in the target, its taps move closer together, and may merge."""
    hidden = model.hidden
    taps = sorted({min(tap * target_layers // model.layers, target_layers - 2) for tap in model.taps})
    metadata: Metadata = model.drafter_metadata | {
        "target_layers": [tap + 1 for tap in taps],
        "attention.sliding_window": 2048,
        "attention.sliding_window_pattern": [True] * DRAFTER_LAYERS,
    }
    specs = [
        Spec("fc.weight", (hidden, len(taps) * hidden)),
        constant("enc.output_norm.weight", hidden),
        constant("output_norm.weight", hidden),
    ]
    convolutions = []
    if rank := metadata.get("selector_rank"):
        specs.append(Spec("selector_hidden.weight", (rank, hidden)))
        specs += [Spec(f"selector_{side}.weight", (model.vocab, rank)) for side in ("predecessor", "successor")]
        for sublayer in ("attn", "ffn"):
            convolutions.append(constant(f"{sublayer}_conv_base", 2, 2, hidden, value=0.5))
            convolutions.append(Spec(f"{sublayer}_conv_proj.weight", (2 * 2 * hidden // 16, hidden)))
    for layer in range(DRAFTER_LAYERS):
        more_bits = sensitive_type(layer, DRAFTER_LAYERS)
        specs += in_block(layer, [*attention(hidden, metadata, more_bits), *convolutions, *mlp(model, more_bits)])
    return sizes(model, DRAFTER_LAYERS) | metadata, specs


@cache
def vocabulary(size: int, pre_tokenizer: str) -> Metadata:
    """Byte-level BPE of the real size: every byte, then pairs and triples of ASCII characters."""
    bytes_as_text = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    letters = bytes_as_text[:94]
    words = ("".join(word) for length in (2, 3) for word in itertools.product(letters, repeat=length))
    merged = list(itertools.islice(words, size - len(bytes_as_text) - len(SPECIAL_TOKENS)))
    tokens = [*bytes_as_text, *merged, *SPECIAL_TOKENS]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre_tokenizer,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in SPECIAL_TOKENS else 1 for token in tokens],
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in merged],
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.ggml.mask_token_id": tokens.index("<|mask|>"),
        "tokenizer.chat_template": TEMPLATE,
    }


@cache
def random_blocks(kind: Type, std: float) -> NDArray[np.uint8]:
    """Random bytes, with scales that centre the weights and give them this standard deviation."""
    blocks = np.random.default_rng(0).integers(0, 256, (POOL_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if kind == Type.Q4_K:  # each group of 32 gets a 6-bit offset that equals its 6-bit scale
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 0x0F) * 0x11

    def set_scale(scale: float) -> None:
        if kind == Type.Q4_K:  # the second float16 scales the offsets, and a code's mean is 7.5
            blocks[:, :4] = np.array([scale, 7.5 * scale], np.float16).view(np.uint8)
        else:
            blocks[:, -2:] = np.array([scale], np.float16).view(np.uint8)

    set_scale(1)
    set_scale(std / gguf.dequantize(blocks, kind).std())
    return blocks


def stored_bytes(spec: Spec) -> int:
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[spec.type]
    return math.prod(spec.shape) // block_weights * block_bytes


def random_data(spec: Spec, rng: np.random.Generator) -> NDArray[Any]:
    if spec.type == Type.F32:
        return rng.normal(spec.mean, spec.std, spec.shape).astype(np.float32)
    pool = random_blocks(spec.type, spec.std)
    return pool.take(rng.integers(POOL_BLOCKS, size=stored_bytes(spec) // pool.shape[1]), axis=0)


def write(path: Path, architecture: str, model: Model, metadata: Metadata, specs: list[Spec]) -> None:
    """One tensor is in memory at a time. The file gets its name only once it is whole."""
    unfinished = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(unfinished, architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    prefixed = {f"{architecture}.{key}": value for key, value in metadata.items()}
    for key, value in (prefixed | vocabulary(model.vocab, model.pre_tokenizer)).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for spec in specs:
        writer.add_tensor_info(spec.name, spec.shape, np.dtype(np.float32), stored_bytes(spec), spec.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(list(architecture.encode()))
    for spec in specs:
        writer.write_tensor_data(random_data(spec, rng))
    writer.close()
    unfinished.rename(path)
    print(f"Wrote {path}: {len(specs)} tensors, {path.stat().st_size / 1e9:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path, help="where to write model.gguf and drafter.gguf")
    parser.add_argument("--layers", type=int, help="fewer than the model has, in a multiple of 4")
    parser.add_argument("--no-drafter", action="store_true", help="write model.gguf only")
    options = parser.parse_args()
    model = MODELS[options.model]
    layers = model.layers if options.layers is None else options.layers
    if layers not in range(FULL_ATTENTION_INTERVAL, model.layers + 1, FULL_ATTENTION_INTERVAL):
        parser.error(f"--layers must be a multiple of {FULL_ATTENTION_INTERVAL}, up to {model.layers}, not {layers}")
    model_path = options.folder / "model.gguf"
    drafter_path = options.folder / "drafter.gguf"
    if model_path.exists() or drafter_path.exists():
        parser.error(f"{options.folder} has a model.gguf or a drafter.gguf. Remove them, or give another folder.")
    options.folder.mkdir(parents=True, exist_ok=True)
    if not options.no_drafter:
        write(drafter_path, "dflash", model, *drafter(model, layers))
    write(model_path, model.architecture, model, *target(model, layers))


if __name__ == "__main__":
    main()
