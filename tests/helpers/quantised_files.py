"""Tiny quantised safetensors checkpoints, written from the formats' definitions with none of the readers' code."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from helpers import tiny

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Widths that groups of 32 and 64 divide, and DeltaNet gates that fill AWQ's words.
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 32}
HYBRID_SIZES = SIZES | {"linear_num_value_heads": 8}


class Scheme(NamedTuple):
    config: dict  # to add to config.json
    quantise: Callable  # from a float32 matrix to its stored tensors, by their last name, and the values that they mean


def pack(codes, bits):
    """[rows, words] int32. Bit b of a row's code i is bit `i * bits + b` of the row."""
    stream = np.unpackbits(codes.byte().numpy()[..., None], -1, bits, "little").reshape(len(codes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, -1, "little")).view("<i4"))


def tile_ids(weight, rows, columns):
    """Each weight's tile, counted row by row, and the shape of the grid. None is the whole axis."""
    down = torch.arange(weight.shape[0]) // (rows or weight.shape[0])
    across = torch.arange(weight.shape[1]) // (columns or weight.shape[1])
    grid = (int(down[-1]) + 1, int(across[-1]) + 1)
    return down[:, None] * grid[1] + across, grid


def tile_peaks(weight, ids, grid):
    return torch.zeros(grid).flatten().scatter_reduce(0, ids.flatten(), weight.abs().flatten(), "amax").view(grid)


def round_to_integers(weight, bits, tile, *, symmetric, dtype, shuffled=False):
    """Unsigned codes, scales, zero points, each input's group, and the values. Zero points span their whole range."""
    ids, grid = tile_ids(weight, *tile)
    if shuffled:
        ids = ids[:, torch.randperm(weight.shape[1])]
    middle = 2 ** (bits - 1)
    scales = (tile_peaks(weight, ids, grid) / middle).to(dtype)
    zeros = torch.full(grid, middle) if symmetric else torch.randint(2 * middle, grid)
    scale = scales.float().flatten()[ids]
    zero = zeros.flatten()[ids]
    codes = (weight / scale + zero).round().clamp(0, 2 * middle - 1)
    return codes, scales, zeros, ids[0].int(), scale * (codes - zero)


def compressed_integers(weight, bits, tile, *, symmetric=True, packed=True, shuffled=False):
    codes, scales, zeros, groups, values = round_to_integers(
        weight, bits, tile, symmetric=symmetric, dtype=torch.bfloat16, shuffled=shuffled
    )
    middle = 2 ** (bits - 1)
    stored = {"weight_scale": scales.flatten() if tile == (None, None) else scales}
    if packed:
        stored |= {"weight_packed": pack(codes, bits), "weight_shape": torch.tensor(weight.shape)}
    else:
        stored |= {"weight": (codes - middle).char(), "input_scale": torch.ones(1)}
    if not symmetric and packed and tile[0] == 1:
        stored["weight_zero_point"] = pack(zeros.T, bits).T
    elif not symmetric:
        stored["weight_zero_point"] = (zeros - middle).char().view_as(stored["weight_scale"])
    if shuffled:
        stored["weight_g_idx"] = groups
    return stored, values


def gptq(weight, bits, group_size, *, symmetric=False, v2=False, shuffled=False):
    codes, scales, zeros, groups, values = round_to_integers(
        weight, bits, (1, group_size), symmetric=symmetric, dtype=torch.float16, shuffled=shuffled
    )
    qzeros = pack(zeros.T, bits)
    if not v2:
        qzeros = qzeros - pack(torch.ones_like(zeros.T), bits)
    return {"qweight": pack(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}, values


def awq(weight, group_size):
    def pack_outputs(codes):
        return pack(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes, scales, zeros, _, values = round_to_integers(weight, 4, (1, group_size), symmetric=False, dtype=torch.half)
    return {"qweight": pack_outputs(codes), "qzeros": pack_outputs(zeros), "scales": scales.T}, values


def mlx(weight, bits, group_size):
    groups = weight.unflatten(1, (-1, group_size))
    biases = groups.amin(-1, keepdim=True).bfloat16()
    scales = ((groups.amax(-1, keepdim=True) - biases) / (2**bits - 1)).bfloat16()
    codes = ((groups - biases) / scales).round().clamp(0, 2**bits - 1)
    stored = {"weight": pack(codes.flatten(1), bits).view(torch.uint32), "scales": scales[..., 0]}
    return stored | {"biases": biases[..., 0]}, (scales * codes + biases).flatten(1)


def fp8(weight, tile, name="weight_scale", dtype=torch.float32, reshape=lambda scales: scales):
    ids, grid = tile_ids(weight, *tile)
    scales = (tile_peaks(weight, ids, grid) / 448).to(dtype)
    scale = scales.float().flatten()[ids]
    codes = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, name: reshape(scales), "input_scale": torch.ones(())}, codes.float() * scale


def nvfp4(weight, *, modelopt):
    groups = weight.unflatten(1, (-1, 16))
    divisor = 448 * 6 / weight.abs().max()
    scales = (groups.abs().amax(-1) * divisor / 6).clamp(max=448).to(torch.float8_e4m3fn)
    scale = scales.float()[..., None] * (1 / divisor) if modelopt else scales.float()[..., None] / divisor
    codes = ((groups / scale)[..., None] - E2M1).abs().argmin(-1)
    packed = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte().flatten(1)
    if modelopt:
        stored = {"weight": packed, "weight_scale_2": 1 / divisor, "input_scale": torch.ones(())}
    else:
        stored = {"weight_packed": packed, "weight_global_scale": divisor[None], "input_global_scale": torch.ones(1)}
    return stored | {"weight_scale": scales}, (E2M1[codes] * scale).flatten(1)


def declared(method, **settings):
    return {"quantization_config": {"quant_method": method} | settings}


def compressed(format, *weights):
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": each} for i, each in enumerate(weights)}
    return declared("compressed-tensors", format=format, config_groups=groups)


def integer_scheme(bits, strategy, tile, *, symmetric=True, packed=True, shuffled=False):
    weights = {"type": "int", "num_bits": bits, "strategy": strategy, "symmetric": symmetric}
    weights |= {"group": {"group_size": tile[1]}, "block": {"block_structure": list(tile)}}.get(strategy, {})
    weights |= {"actorder": "group"} if shuffled else {}
    quantise = partial(compressed_integers, bits=bits, tile=tile, symmetric=symmetric, packed=packed, shuffled=shuffled)
    return Scheme(compressed("pack-quantized" if packed else "int-quantized", weights), quantise)


def gptq_scheme(bits, group_size, *, v2=False, **options):
    config = declared("gptq", bits=bits, group_size=group_size or -1, checkpoint_format="gptq_v2" if v2 else "gptq")
    return Scheme(config, partial(gptq, bits=bits, group_size=group_size, v2=v2, **options))


def mlx_scheme(bits, group_size):
    settings = {"bits": bits, "group_size": group_size}
    return Scheme({"quantization": settings, "quantization_config": settings}, partial(mlx, **settings))


FP8_WEIGHTS = {"type": "float", "num_bits": 8}
NVFP4_WEIGHTS = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
SCHEMES = {
    "ct-int4-group": integer_scheme(4, "group", (1, 64)),
    "ct-int4-group-zeros": integer_scheme(4, "group", (1, 32), symmetric=False),
    "ct-int4-actorder": integer_scheme(4, "group", (1, 32), symmetric=False, shuffled=True),
    "ct-int4-channel": integer_scheme(4, "channel", (1, None)),
    "ct-int3-group": integer_scheme(3, "group", (1, 64)),
    "ct-int6-group-zeros": integer_scheme(6, "group", (1, 64), symmetric=False),
    "ct-int8-group": integer_scheme(8, "group", (1, 64)),
    "ct-int8-channel-zeros": integer_scheme(8, "channel", (1, None), symmetric=False),
    "ct-int8-block": integer_scheme(8, "block", (16, 64), packed=False),
    "ct-w8a8-channel": integer_scheme(8, "channel", (1, None), packed=False),
    "ct-w8a8-tensor-zeros": integer_scheme(8, "tensor", (None, None), symmetric=False, packed=False),
    "ct-fp8-channel": Scheme(
        compressed("float-quantized", FP8_WEIGHTS | {"strategy": "channel"}),
        partial(fp8, tile=(1, None), dtype=torch.bfloat16),
    ),
    "ct-fp8-block": Scheme(
        compressed("float-quantized", FP8_WEIGHTS | {"strategy": "block", "block_structure": [32, 128]}),
        partial(fp8, tile=(32, 128)),
    ),
    "ct-nvfp4": Scheme(compressed("nvfp4-pack-quantized", NVFP4_WEIGHTS), partial(nvfp4, modelopt=False)),
    "awq": Scheme(declared("awq", bits=4, group_size=64, version="GEMM"), partial(awq, group_size=64)),
    "gptq4": gptq_scheme(4, 64),
    "gptq4-symmetric": gptq_scheme(4, 64, symmetric=True),
    "gptq4-actorder": gptq_scheme(4, 128, shuffled=True),  # whose last group falls short
    "gptq4-v2": gptq_scheme(4, 32, v2=True),
    "gptq2": gptq_scheme(2, 32),
    "gptq8-channel": gptq_scheme(8, None),
    **{f"mlx{bits}": mlx_scheme(bits, 64 if bits < 5 else 32) for bits in (2, 3, 4, 5, 6, 8)},
    "fp8-block": Scheme(
        declared("fp8", weight_block_size=[128, 128]),
        partial(fp8, tile=(128, 128), name="weight_scale_inv", dtype=torch.bfloat16),
    ),
    "fp8-tensor": Scheme(declared("fp8"), partial(fp8, tile=(None, None), reshape=torch.squeeze)),
    "modelopt-fp8": Scheme(
        declared("modelopt", quant_algo="FP8"), partial(fp8, tile=(None, None), reshape=torch.squeeze)
    ),
    "modelopt-fp8-channel": Scheme(
        declared("modelopt", quant_algo="FP8_PER_CHANNEL_PER_TOKEN"),
        partial(fp8, tile=(1, None), reshape=torch.flatten),
    ),
    "modelopt-fp8-block": Scheme(
        declared("modelopt", quant_algo="FP8_PB_WO", group_size=64),
        partial(fp8, tile=(64, 64), reshape=lambda scales: scales[:, None, :, None]),
    ),
    "modelopt-nvfp4": Scheme(declared("modelopt", quant_algo="NVFP4"), partial(nvfp4, modelopt=True)),
}


def save_tensors(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_layer(folder, stored, config):
    """A checkpoint of one layer, whose weight is `layer.weight`."""
    return save_tensors(folder, {f"layer.{part}": tensor for part, tensor in stored.items()}, config)


def quantise_folder(source, folder, config, choose):
    """Write a quantised copy of `source` to `folder`, and put the values that it means in `source`.

    `choose` takes the name of a matrix's layer, and returns the function that quantises it, or None.
    """
    stored = {}
    floats = load_file(source / "model.safetensors")
    for name, tensor in floats.items():
        layer = name.removesuffix(".weight")
        if tensor.ndim == 2 and "visual" not in name and (quantise := choose(layer)):
            parts, floats[name] = quantise(tensor.float())
            stored |= {f"{layer}.{part}": each for part, each in parts.items()}
        else:
            stored[name] = tensor
    original = json.loads((source / "config.json").read_text())
    save_tensors(source, floats, original)
    tiny.save_tokenizer(save_tensors(folder, stored, original | config))
    return folder
