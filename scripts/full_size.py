"""What a pass and a draft cost at the full size of published pairs. The weights are random, so it needs no network."""

import argparse
import copy
import json
import tempfile
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any, cast

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from dflash2 import DFlash2Error, SamplingParams
from dflash2.backends.eager.ops import EagerOps
from dflash2.backends.select import choose_device
from dflash2.config.options import CHOICES
from dflash2.engine.acceptance_monitor import acceptance_notices
from dflash2.engine.contracts import Draft, Request, Target
from dflash2.engine.engine import Engine
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.target import load_target
from dflash2.measure.bench.costs import CONTEXT, dummy_prompt, pass_costs
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.speculation.drafter.network import Drafter
from dflash2.util.fields import Fields
from dflash2.util.system import describe
from dflash2.weights.base import Checkpoint, StoredWeights
from dflash2.weights.formats import Q4_K
from dflash2.weights.matrix import QuantisedMatrix, QuantisedRows, Weight

Config = dict[str, Any]

QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
QWEN3_5 = QWEN3 | {
    "vocab_size": 248320,
    "intermediate_size": 9216,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
}
QWEN3_8 = QWEN3_5 | {"hidden_size": 5120, "intermediate_size": 17408}
HYBRID = {"model_type": "qwen3_5_text", "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
WINDOWED = {"layer_types": ["sliding_attention"] * 5 + ["full_attention"], "use_sliding_window": True}
TINY = QWEN3 | {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "head_dim": 8}
# Each target, and its published DFlash drafter. The tiny ones are for trying this script out.
PAIRS: dict[str, tuple[Config, Config]] = {
    "tiny": (
        TINY | {"num_hidden_layers": 2, "tie_word_embeddings": True},
        TINY | {"num_hidden_layers": 1, "mask_token_id": 511, "target_layer_ids": [0]},
    ),
    "tiny-hybrid": (
        TINY | HYBRID | {"num_hidden_layers": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
        TINY | {"num_hidden_layers": 1, "mask_token_id": 511, "target_layer_ids": [0, 2]},
    ),
    "qwen3-4b": (
        QWEN3 | {"num_hidden_layers": 36, "tie_word_embeddings": True},
        QWEN3 | {"num_hidden_layers": 5, "mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33]},
    ),
    "qwen3.5-4b": (
        QWEN3_5 | HYBRID | {"num_hidden_layers": 32, "tie_word_embeddings": True},
        QWEN3_5
        | WINDOWED
        | {
            "num_hidden_layers": 6,
            "sliding_window": 4096,
            "mask_token_id": 248077,
            "target_layer_ids": [*range(1, 30, 4)],
        },
    ),
    "qwen3.8-27b": (
        QWEN3_8 | HYBRID | {"num_hidden_layers": 64, "num_attention_heads": 24, "linear_num_value_heads": 48},
        QWEN3_8
        | {
            "num_hidden_layers": 5,
            "layer_types": ["sliding_attention"] * 5,
            "use_sliding_window": True,
            "sliding_window": 2048,
            "is_causal": False,
            "block_size": 8,
            "mask_token_id": 248070,
            "target_layer_ids": [5, 19, 33, 47, 61],
        },
    ),
}
VERSIONS: dict[str, Config] = {
    "DFlash": {"architectures": ["DFlashDraftModel"]},
    "DFlash 2": {
        "architectures": ["DFlash2DraftModel"],
        "dflash_config": {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16},
    },
}
IN_FOUR_BITS = {"tiny-hybrid", "qwen3.8-27b"}
CYCLES = 24
_POOL = 1_000_003  # random numbers, which are repeated: drawing billions would take minutes


class RandomWeights(StoredWeights):
    """Tensors that are made as they are read: in bfloat16 on `device`, or with `four_bits`, matrices in Q4_K."""

    def __init__(self, shapes: Mapping[str, Sequence[int]], device: torch.device, *, four_bits: bool = False) -> None:
        generator = torch.Generator().manual_seed(0)
        self._shapes = {name: torch.Size(shape) for name, shape in shapes.items()}
        self._floats = (torch.randn(_POOL, generator=generator) * 0.02).to(device, torch.bfloat16)
        self._codes = torch.randint(16, (_POOL,), generator=generator, dtype=torch.uint8).repeat(4)
        # A hybrid stores its other norms' weights less one.
        self._norms = "linear_attn.norm.weight" if any("linear_attn" in name for name in shapes) else "norm.weight"
        self.quantisation = "Q4_K" if four_bits else None
        self.size = self.size_of(shapes)

    @property
    def names(self) -> Collection[str]:
        return self._shapes.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._shapes[name])

    def dtype(self, name: str) -> torch.dtype:
        return torch.bfloat16

    def size_of(self, names: Iterable[str]) -> int:
        bits = {name: Q4_K.bits_per_weight if self._is_quantised(name) else 16 for name in names}
        return int(sum(self._shapes[name].numel() * each for name, each in bits.items()) / 8)

    def read(self, name: str) -> Weight:
        shape = self._shapes[name]
        start = list(self._shapes).index(name) * 7919
        if self._is_quantised(name):
            return QuantisedMatrix(Q4_K, (shape[0], shape[1]), lambda *rows: self._rows(start, shape[1], *rows))
        values = _repeated(self._floats, start, shape.numel()).view(shape).clone()  # to be aligned
        return values + 1 if name.endswith(self._norms) else values

    def _mismatch(self, faults: str) -> str:
        return faults

    def _is_quantised(self, name: str) -> bool:
        return bool(self.quantisation) and len(self._shapes[name]) == 2

    def _rows(self, start: int, inputs: int, first: int, stop: int) -> QuantisedRows:
        """Centred on zero, and as large as the floats."""
        rows = stop - first
        codes = _repeated(self._codes, start + first * inputs, rows * inputs).view(rows, inputs)
        scales = torch.full((rows, inputs // Q4_K.block_size), 2**-8, dtype=Q4_K.scale_dtype)
        groups = torch.ones(rows, inputs // 32, dtype=Q4_K.group_dtype)
        return QuantisedRows(codes, scales, -7.5 * scales, groups, groups)


def _repeated(pool: Tensor, start: int, count: int) -> Tensor:
    start %= _POOL
    copies = -(-(start + count) // len(pool))
    return (pool.repeat(copies) if copies > 1 else pool)[start : start + count]


def transformers_model(name: str) -> Any:
    """On the default device."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(PAIRS[name][0]))  # it modifies rope_parameters in place
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def random_weights(name: str, device: torch.device) -> RandomWeights:
    with torch.device("meta"):
        shapes = {key: parameter.shape for key, parameter in transformers_model(name).named_parameters()}
    return RandomWeights(shapes, device, four_bits=name in IN_FOUR_BITS)


def random_target(name: str, device: torch.device, weights: str = "auto") -> Target:
    checkpoint = SimpleNamespace(config=Fields(PAIRS[name][0], name), weights=random_weights(name, device))
    return load_target(cast(Checkpoint, checkpoint), "builtin", device, weights)


def random_drafter(config: Config, target: Target, folder: Path) -> LoadedDrafter:
    """It is read from `folder` as it is needed. A shard for each tensor keeps one in memory at a time."""
    config = config | {"num_target_layers": target.layer_count}
    shapes = Drafter(EagerOps(), DrafterConfig.parse(Fields(config, "drafter"))).shapes()
    weights = RandomWeights(shapes, torch.device("cpu"))
    folder.mkdir()
    for name in shapes:
        save_file({name: weights.read_floats(name)}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {name: name for name in shapes}}))
    (folder / "config.json").write_text(json.dumps(config))
    return LoadedDrafter(DrafterFiles(folder), target)


class TimedChain:
    """Times the drafts and the whole steps of one request under strategy chain."""

    def __init__(self, folder: Path, config: Config, target: Target) -> None:
        proposer = random_drafter(config, target, folder).proposer(published=True)
        self.drafts: list[float] = []
        self.cycles: list[float] = []
        self._propose = proposer.propose
        proposer.propose = self._timed_propose  # type: ignore[method-assign]
        self._engine = Engine(target, proposer)
        prompt = dummy_prompt(target, min(CONTEXT, target.context_length // 2))
        self._engine.submit(prompt, SamplingParams(16 * CYCLES + 2))
        while not self._engine.step():
            pass
        self.drafts.clear()

    def cycle(self) -> None:
        started = time.perf_counter()
        self._engine.step()
        self.cycles.append(time.perf_counter() - started)

    def _timed_propose(self, requests: Sequence[Request]) -> list[Draft]:
        started = time.perf_counter()
        drafts = self._propose(requests)
        self.drafts.append(time.perf_counter() - started)
        return drafts


def measure(name: str, device: torch.device, weights: str) -> dict[str, Any]:
    drafter_config = PAIRS[name][1]
    target = random_target(name, device, weights)
    with tempfile.TemporaryDirectory(prefix="dflash2-") as scratch:
        chains = {each: TimedChain(Path(scratch, each), drafter_config | VERSIONS[each], target) for each in VERSIONS}
    for _ in range(CYCLES):
        for chain in chains.values():
            chain.cycle()
    first, second = chains.values()
    added = median(b - a for a, b in zip(first.drafts, second.drafts, strict=True))
    return {
        "pair": name,
        "weights": weights,
        "kernels": target.kernels,
        "machine": describe(device),
        "passes": [asdict(cost) for cost in pass_costs(target, requests=1)],
        "drafters": {each: {"draft": median(c.drafts), "cycle": median(c.cycles)} for each, c in chains.items()},
        "selector_and_convolution": added / median(second.cycles),
    }


def report(result: dict[str, Any]) -> str:
    single = result["passes"][0]["seconds"]
    lines = [f"{result['pair']}, random weights, {result['kernels']} kernels on {result['machine']['device']}"]
    lines += [
        f"  {c['tokens']:2}-token pass {1e3 * c['seconds']:8.1f} ms {c['relative']:5.2f}x" for c in result["passes"]
    ]
    lines += [
        f"  {name}: a draft takes {1e3 * seconds['draft']:.1f} ms and a cycle {1e3 * seconds['cycle']:.1f} ms. "
        f"Projected speedup of chain: tokens a pass / {seconds['cycle'] / single:.2f}"
        for name, seconds in result["drafters"].items()
    ]
    return "\n".join([*lines, f"  Selector and convolution: {result['selector_and_convolution']:.1%} of a cycle"])


def ignore_low_acceptance() -> None:
    """A random drafter is never right."""
    acceptance_notices.disabled = True


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", choices=PAIRS)
    parser.add_argument("--device", choices=CHOICES["device"], default="auto")
    parser.add_argument("--weights", choices=CHOICES["weights"], default="auto")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each pair instead")
    options = parser.parse_args(arguments)
    ignore_low_acceptance()
    try:
        for name in options.pairs:
            result = measure(name, choose_device(options.device), options.weights)
            print(json.dumps(result) if options.json else report(result), flush=True)
    except DFlash2Error as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
