"""What a pass and a draft cost at the full size of published pairs. The weights are random, so it needs no network."""

import argparse
import copy
import json
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from dflash2 import DFlash2Error, SamplingParams
from dflash2.backends.eager.ops import EagerOps
from dflash2.backends.select import choose_device
from dflash2.bench.costs import CONTEXT, pass_costs
from dflash2.checkpoint.drafter import DrafterFiles
from dflash2.config.drafter import DrafterConfig
from dflash2.config.fields import Fields
from dflash2.config.options import CHOICES
from dflash2.core import Draft, Request, Target
from dflash2.engine.engine import Engine
from dflash2.errors import notices
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.target import load_target
from dflash2.models.drafter import Drafter
from dflash2.system import describe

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
HYBRID = {"model_type": "qwen3_5_text", "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
WINDOWED = {"layer_types": ["sliding_attention"] * 5 + ["full_attention"], "use_sliding_window": True}
TINY = QWEN3 | {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
# Each target, and its published DFlash drafter. "tiny" is for trying this script out.
PAIRS: dict[str, tuple[Config, Config]] = {
    "tiny": (
        TINY | {"num_hidden_layers": 2, "tie_word_embeddings": True},
        TINY | {"num_hidden_layers": 1, "mask_token_id": 511, "target_layer_ids": [0]},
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
}
VERSIONS: dict[str, Config] = {
    "DFlash": {"architectures": ["DFlashDraftModel"]},
    "DFlash 2": {
        "architectures": ["DFlash2DraftModel"],
        "dflash_config": {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16},
    },
}
CYCLES = 24


def save_random(folder: Path, config: Config, shapes: Mapping[str, Sequence[int]]) -> Path:
    """A shard for each tensor, so that one is in memory at a time. Drawing billions of numbers would take minutes."""
    folder.mkdir()
    pool = (torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    for name, shape in shapes.items():
        count = torch.Size(shape).numel()
        values = pool.repeat(count // len(pool) + 1)[:count].view(*shape).add_(name.endswith("norm.weight"))
        save_file({name: values}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {name: name for name in shapes}}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def random_target(folder: Path, config: Config, device: torch.device, weights: str) -> Target:
    with torch.device("meta"):
        parsed = transformers.AutoConfig.for_model(**copy.deepcopy(config))  # it modifies rope_parameters in place
        model = transformers.AutoModelForCausalLM.from_config(parsed)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    return load_target(save_random(folder, config, shapes), "builtin", device, weights)


class TimedChain:
    """Times the drafts and the whole steps of one request under strategy chain."""

    def __init__(self, folder: Path, config: Config, target: Target) -> None:
        config = config | {"num_target_layers": target.layer_count}
        shapes = Drafter(EagerOps(), DrafterConfig.parse(Fields(config, "drafter"))).shapes()
        proposer = LoadedDrafter(DrafterFiles(save_random(folder, config, shapes)), target).proposer(published=True)
        self.drafts: list[float] = []
        self.cycles: list[float] = []
        self._propose = proposer.propose
        proposer.propose = self._timed_propose  # type: ignore[method-assign]
        self._engine = Engine(target, proposer)
        self._engine.submit(range(min(CONTEXT, target.context_length // 2)), SamplingParams(16 * CYCLES + 2))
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
    target_config, drafter_config = PAIRS[name]
    with tempfile.TemporaryDirectory(prefix="dflash2-") as scratch:
        target = random_target(Path(scratch, "target"), target_config, device, weights)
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


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", choices=PAIRS)
    parser.add_argument("--device", choices=CHOICES["device"], default="auto")
    parser.add_argument("--weights", choices=CHOICES["weights"], default="auto")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each pair instead")
    options = parser.parse_args(arguments)
    notices.addFilter(lambda record: "tokens a pass" not in record.getMessage())  # a random drafter is never right
    try:
        for name in options.pairs:
            result = measure(name, choose_device(options.device), options.weights)
            print(json.dumps(result) if options.json else report(result), flush=True)
    except DFlash2Error as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
