"""What a part is given: models, prompts, the peer and a deadline."""

import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from peer import LlamaCpp, output_of

from dflash2.api.prompt_files.prompts import Conversation, user_turns
from dflash2.config.options import SamplingParams, Speculation
from dflash2.errors import DFlash2Error
from dflash2.loader.model import LoadedModel
from dflash2.measure.datasets import KNOWN, load_datasets
from dflash2.runner.runner import load_model
from dflash2.weights.hub import locate

Datasets = Mapping[str, Sequence[Conversation]]

SCRIPTS = Path(__file__).resolve().parents[1]
SIZES = ("135M", "360M", "1.7B")  # of SmolLM2
HEADLINE = "1.7B Q4_K_M"
EXPERTS = "qwen3-30b-a3b"
# The shapes of published models, with random weights and this many of their layers.
RANDOM_LAYERS = {"muse-glimmer-30b": 8, EXPERTS: 12, "qwen3.8-27b": 8}
PROMPTS = 24  # from each set, if time allows
REPLY_TOKENS = 256


@dataclass(frozen=True)
class Inputs:
    """A model is named by its size, as in "360M", and a GGUF file by its type too, as in "1.7B Q4_K_M".

    `quick` puts the 135M in every model's place, and cuts every length short.
    """

    cache: Path
    llama_cpp: LlamaCpp | None = None
    data_dir: Path | None = None
    mlx_python: Path | None = None
    quick: bool = False
    deadline: float = 0  # by time.time()

    def path(self, model: str) -> Path:
        """A GGUF file is made if the cache lacks it. Without llama.cpp, it is the one that SmolLM2's authors made."""
        if model in RANDOM_LAYERS:
            return self.path(HEADLINE) if self.quick else self._random_model(model)
        size, _, kind = model.partition(" ")
        name = f"SmolLM2-{'135M' if self.quick else size}-Instruct"
        if not kind:
            return locate(f"HuggingFaceTB/{name}")
        path = self.cache / f"{name}-{kind}.gguf"
        if not path.exists():
            if not self.llama_cpp:
                return locate(f"HuggingFaceTB/{name}-GGUF:{kind}", "pass --llama-cpp")
            self.llama_cpp.quantise(self.path(size), kind, path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
        return path

    def _random_model(self, model: str) -> Path:
        layers = RANDOM_LAYERS[model]
        path = self.cache / f"{model}-{layers}" / "model.gguf"
        if not path.exists():  # it is written after its drafter
            shutil.rmtree(path.parent, ignore_errors=True)
            command = [sys.executable, SCRIPTS / "llama_cpp/random_model.py", model, path.parent, "--layers", layers]
            output_of(command if model == EXPERTS else [*command, "--no-drafter"])
        return path

    def load(self, model: str, weights: str = "auto") -> LoadedModel:
        """With its bundled drafter, or for random weights with a random one."""
        path = self.path(model)
        draft = path.with_name("drafter.gguf") if model in RANDOM_LAYERS and not self.quick else None
        loaded = load_model(Speculation("auto"), path, draft, device="cpu", weights=weights)
        if not draft and loaded.draft_name != "bundled":
            raise DFlash2Error(f"No bundled drafter was found for {loaded.name}. Check src/dflash2/loader/bundled.")
        return loaded

    def datasets(self, count: int = PROMPTS) -> Datasets:
        datasets = load_datasets(list(KNOWN), count, folder=self.data_dir)
        if not self.quick:
            return datasets
        return {name: [user_turns(each.messages[-1]["content"][:24]) for each in datasets[name]] for name in datasets}

    def length(self, tokens: int) -> int:
        return min(tokens, 12) if self.quick else tokens

    def params(self, tokens: int = REPLY_TOKENS, temperature: float = 0) -> SamplingParams:
        return SamplingParams(self.length(tokens), temperature, seed=0)

    def repeats(self, most: int) -> Iterator[int]:
        """Counts from 0: once, and then for as long as one more turn of the caller's loop fits the deadline."""
        started = time.time()
        for done in range(1, most + 1):
            yield done - 1
            if self.quick or time.time() + (time.time() - started) / done > self.deadline:
                return

    def rounds(self, datasets: Datasets, step: int = 1) -> Iterator[Datasets]:
        """The next `step` prompts of every set, for as long as time allows."""
        step = 1 if self.quick else step
        for index in self.repeats(min(map(len, datasets.values())) // step):
            yield {name: prompts[index * step : (index + 1) * step] for name, prompts in datasets.items()}
