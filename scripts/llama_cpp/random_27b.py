"""Write Qwen3.8-27B and its DFlash 2 drafter as Q4_K_M GGUF files with random weights, which both engines load.

They have the published shapes and llama-quantize's mix of types, so they cost what the real files cost to load and
run. Their text is nonsense, and no draft token is accepted. Needs the `gguf` package, and 18 GB of disk.
"""

import argparse
import itertools
import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

HIDDEN = 5120
FEED_FORWARD = 17408
VOCAB = 248320
LAYERS = 64
FULL_ATTENTION_INTERVAL = 4
DRAFTER_LAYERS = 5
DRAFTER_TAPS = [5, 19, 33, 47, 61]
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
POOL_BLOCKS = 50021  # a prime, so that a matrix repeats a row only after this many rows
WEIGHT_STD = 0.02

Type = gguf.GGMLQuantizationType


class Spec(NamedTuple):
    """A tensor. A quantised one is random, and a float32 one is `value` throughout."""

    name: str
    shape: tuple[int, ...]
    type: Type = Type.Q4_K
    value: float = 0


def constant(name: str, *shape: int, value: float = 1) -> Spec:
    return Spec(name, shape, Type.F32, value)


def sensitive_type(layer: int, layers: int) -> Type:
    """Q4_K_M gives more bits to the value and down projections of the outer eighths, and of every third layer."""
    outer = layer < layers // 8 or layer >= 7 * layers // 8
    return Type.Q6_K if outer or (layer - layers // 8) % 3 == 2 else Type.Q4_K


def attention(queries: int, kv_heads: int, head_dim: int, outputs: int, value_type: Type) -> Iterator[Spec]:
    yield Spec("attn_q.weight", (queries, HIDDEN))
    yield Spec("attn_k.weight", (kv_heads * head_dim, HIDDEN))
    yield Spec("attn_v.weight", (kv_heads * head_dim, HIDDEN), value_type)
    yield Spec("attn_output.weight", (HIDDEN, outputs))
    yield constant("attn_q_norm.weight", head_dim)
    yield constant("attn_k_norm.weight", head_dim)


def gated_delta(value_type: Type) -> Iterator[Spec]:
    """16 key heads and 48 value heads of 128."""
    yield Spec("attn_qkv.weight", ((2 * 16 + 48) * 128, HIDDEN), value_type)
    yield Spec("attn_gate.weight", (48 * 128, HIDDEN))
    yield Spec("ssm_beta.weight", (48, HIDDEN))
    yield Spec("ssm_alpha.weight", (48, HIDDEN))
    yield Spec("ssm_out.weight", (HIDDEN, 48 * 128))
    yield constant("ssm_conv1d.weight", (2 * 16 + 48) * 128, 4, value=0.25)
    yield constant("ssm_dt.bias", 48, value=0)
    yield constant("ssm_a", 48, value=-0.1)
    yield constant("ssm_norm.weight", 128)


def block(layer: int, mixer: list[Spec], second_norm: str, down_type: Type) -> list[Spec]:
    specs = [
        constant("attn_norm.weight", HIDDEN),
        *mixer,
        constant(f"{second_norm}.weight", HIDDEN),
        Spec("ffn_gate.weight", (FEED_FORWARD, HIDDEN)),
        Spec("ffn_up.weight", (FEED_FORWARD, HIDDEN)),
        Spec("ffn_down.weight", (HIDDEN, FEED_FORWARD), down_type),
    ]
    return [spec._replace(name=f"blk.{layer}.{spec.name}") for spec in specs]


def target(layers: int) -> tuple[dict[str, Any], list[Spec]]:
    """Metadata and tensors. The MTP head is one more block."""
    specs = [
        Spec("token_embd.weight", (VOCAB, HIDDEN)),
        Spec("output.weight", (VOCAB, HIDDEN), Type.Q6_K),
        constant("output_norm.weight", HIDDEN),
    ]
    for layer in range(layers + 1):
        more_bits = sensitive_type(layer, layers + 1)
        if layer == layers or (layer + 1) % FULL_ATTENTION_INTERVAL == 0:
            mixer = list(attention(2 * 24 * 256, 4, 256, 24 * 256, more_bits))  # each query comes with a gate
        else:
            mixer = list(gated_delta(more_bits))
        if layer == layers:
            mixer.append(Spec("nextn.eh_proj.weight", (HIDDEN, 2 * HIDDEN)))
            mixer += [constant(f"nextn.{norm}.weight", HIDDEN) for norm in ("enorm", "hnorm", "shared_head_norm")]
        specs += block(layer, mixer, "post_attention_norm", more_bits)
    metadata = sizes(layers + 1, heads=24, kv_heads=4, head_dim=256) | {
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
    return metadata, specs


def drafter(target_layers: int) -> tuple[dict[str, Any], list[Spec]]:
    taps = sorted({min(tap * target_layers // LAYERS, target_layers - 2) for tap in DRAFTER_TAPS})
    specs = [
        Spec("fc.weight", (HIDDEN, len(taps) * HIDDEN)),
        constant("enc.output_norm.weight", HIDDEN),
        constant("output_norm.weight", HIDDEN),
        Spec("selector_hidden.weight", (256, HIDDEN)),
        Spec("selector_predecessor.weight", (VOCAB, 256)),
        Spec("selector_successor.weight", (VOCAB, 256)),
    ]
    for layer in range(DRAFTER_LAYERS):
        more_bits = sensitive_type(layer, DRAFTER_LAYERS)
        mixer = list(attention(32 * 128, 8, 128, 32 * 128, more_bits))
        for sublayer in ("attn", "ffn"):
            mixer.append(constant(f"{sublayer}_conv_base", 2, 2, HIDDEN, value=0.5))
            mixer.append(Spec(f"{sublayer}_conv_proj.weight", (2 * 2 * HIDDEN // 16, HIDDEN)))
        specs += block(layer, mixer, "ffn_norm", more_bits)
    metadata = sizes(DRAFTER_LAYERS, heads=32, kv_heads=8, head_dim=128) | {
        "block_size": 8,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
        "target_layers": [tap + 1 for tap in taps],
        "attention.causal": False,
        "attention.sliding_window": 2048,
        "attention.sliding_window_pattern": [True] * DRAFTER_LAYERS,
        "rope.dimension_sections": [64, 0, 0, 0],
    }
    return metadata, specs


def sizes(blocks: int, *, heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    return {
        "block_count": blocks,
        "context_length": 262144,
        "embedding_length": HIDDEN,
        "feed_forward_length": FEED_FORWARD,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
    }


def vocabulary() -> dict[str, Any]:
    """Byte-level BPE of the real size: every byte, then pairs and triples of ASCII characters."""
    bytes_as_text = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    letters = bytes_as_text[:94]
    words = ("".join(word) for length in (2, 3) for word in itertools.product(letters, repeat=length))
    merged = list(itertools.islice(words, VOCAB - len(bytes_as_text) - len(SPECIAL_TOKENS)))
    tokens = [*bytes_as_text, *merged, *SPECIAL_TOKENS]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in SPECIAL_TOKENS else 1 for token in tokens],
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in merged],
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.ggml.mask_token_id": tokens.index("<|mask|>"),
        "tokenizer.chat_template": TEMPLATE,
    }


@cache
def random_blocks(kind: Type) -> NDArray[np.uint8]:
    """Random bytes, with float16 scales that centre the weights and give them `WEIGHT_STD`."""
    blocks = np.random.default_rng(0).integers(0, 256, (POOL_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)

    def set_scale(scale: float) -> None:
        if kind == Type.Q4_K:  # the second scale is for the offset, and a code's mean is 7.5
            blocks[:, :4] = np.array([scale, 7.5 * scale], np.float16).view(np.uint8)
        else:
            blocks[:, -2:] = np.array([scale], np.float16).view(np.uint8)

    set_scale(1)
    set_scale(WEIGHT_STD / gguf.dequantize(blocks[:1000], kind).std())
    return blocks.ravel()


def stored_bytes(spec: Spec) -> int:
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[spec.type]
    return math.prod(spec.shape) // block_weights * block_bytes


def write(path: Path, architecture: str, metadata: dict[str, Any], specs: list[Spec]) -> None:
    """One tensor is in memory at a time."""
    if path.exists():
        raise SystemExit(f"error: {path} exists already. Remove it, or give another folder.")
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    for key, value in ({f"{architecture}.{key}": value for key, value in metadata.items()} | vocabulary()).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for spec in specs:
        writer.add_tensor_info(spec.name, spec.shape, np.dtype(np.float32), stored_bytes(spec), spec.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for spec in specs:
        if spec.type == Type.F32:
            writer.write_tensor_data(np.full(spec.shape, spec.value, np.float32))
        else:
            writer.write_tensor_data(np.resize(random_blocks(spec.type), stored_bytes(spec)))
    writer.close()
    print(f"Wrote {path}: {len(specs)} tensors, {path.stat().st_size / 1e9:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write model.gguf and drafter.gguf")
    parser.add_argument(
        "--layers", type=int, choices=range(4, LAYERS + 1, 4), default=LAYERS, help="fewer, for a trial"
    )
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    write(options.folder / "model.gguf", "qwen35", *target(options.layers))
    write(options.folder / "drafter.gguf", "dflash", *drafter(options.layers))


if __name__ == "__main__":
    main()
