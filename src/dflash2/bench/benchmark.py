"""A whole benchmark: load once, race, and gather the results in the form in which they are saved."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from dflash2 import __version__, system
from dflash2.bench.agent import REPLAY, session, turns
from dflash2.bench.clients import Client, Server, Strategy
from dflash2.bench.concurrency import Load, loads
from dflash2.bench.costs import PassCost, PrefillCost, pass_costs, prefill_costs
from dflash2.bench.kl_divergence import KLDivergence, distance
from dflash2.bench.summary import summarise
from dflash2.bench.trials import Trial, run_trials, seeded
from dflash2.config.options import SamplingParams, Speculation
from dflash2.data.prompts import Conversation
from dflash2.errors import DFlash2Error
from dflash2.loader.target import load_target
from dflash2.runner import load_model

FORMAT_VERSION = 1


class Benchmark:
    """Plain decoding always runs, as the baseline. `auto` runs once more at each `width`."""

    def __init__(
        self,
        strategies: Sequence[str],
        params: SamplingParams,
        *,
        urls: Sequence[str] = (),
        url_model: str | None = None,
        verification: str = "noise",
        width: Sequence[int] = (),
        **options: Any,
    ) -> None:
        if verification == "rejection" and "chain" not in strategies:
            raise DFlash2Error("Verification by rejection needs strategy chain. Add it to the strategies.")
        self._libraries = system.resident_bytes()
        needs = [name for name in ("chain", "tree", "auto") if name in strategies or (width and name == "auto")]
        loaded = load_model(Speculation(needs[0] if needs else "plain"), **options)
        self._loaded, self._params, self._verification = loaded, seeded(params), verification
        self._plain = Strategy(loaded, Speculation("plain"))
        self._contenders: list[Client] = [
            Strategy(loaded, Speculation(name, verification if name == "chain" else "noise"))
            for name in dict.fromkeys(strategies)
            if name != "plain"
        ]
        self._contenders += [Strategy(loaded, Speculation(width=each)) for each in dict.fromkeys(width)]
        for url in urls:
            server = Server(url, url_model or self._loaded.name, partial(self._loaded.tokenizer.encode, framed=False))
            if any(server.name == other.name for other in self._contenders):
                server.name += f" ({len(self._contenders) + 1})"
            self._contenders.append(server)
        self._trials: list[Trial] = []
        self._replayed: list[Trial] = []
        self._loads: list[Load] = []
        self._distance: KLDivergence | None = None
        self._passes: list[PassCost] = []
        self._prefills: list[PrefillCost] = []

    def run(self, datasets: Mapping[str, Sequence[Conversation]]) -> Iterator[Trial]:
        for trial in run_trials(self._plain, self._contenders, datasets, self._params):
            self._trials.append(trial)
            yield trial

    def run_concurrently(
        self, datasets: Mapping[str, Sequence[Conversation]], levels: Sequence[int], repeats: int = 1
    ) -> Iterator[int]:
        """Yields each level once it is measured."""
        conversations = [each for conversations in datasets.values() for each in conversations]
        for rows in loads(self._plain, self._contenders, conversations, self._params, levels, repeats):
            self._loads += rows
            yield rows[0].concurrency

    def replay(self, tokens: int) -> Iterator[Trial]:
        """Plain decoding reads each turn anew, and the others may reuse the turn before."""
        context = self._loaded.target.context_length
        if tokens >= context:
            raise DFlash2Error(f"The model's context holds {context:,} tokens. Give --replay fewer.")
        contenders = [each.with_reuse() if isinstance(each, Strategy) else each for each in self._contenders]
        script = session(self._loaded.tokenizer, tokens, self._params.seed)
        for trial in run_trials(self._plain, contenders, {REPLAY: [script]}, self._params):
            self._replayed.append(trial)
            yield trial

    def measure_costs(self) -> None:
        self._passes = pass_costs(self._loaded.target)
        self._prefills = prefill_costs(self._loaded.target)

    def measure_distance(self) -> None:
        """From the stored weights, which are loaded beside these, on the plain replies to first turns."""
        firsts = [trial for trial in self._trials if not trial.turn]
        texts = [(list(trial.prompt_ids), trial.answers[self._plain.name].token_ids) for trial in firsts]
        if texts:
            stored = load_target(self._loaded.folder, "builtin", self._loaded.target.device)
            self._distance = distance(stored, self._loaded.target, texts)

    def results(self) -> dict[str, Any]:
        """Everything measured so far, as JSON data. docs/benchmarks.md describes it."""
        loaded = self._loaded
        return {
            "format_version": FORMAT_VERSION,
            "dflash2": __version__,
            "model": loaded.name,
            "draft": loaded.draft_name,
            "weights": loaded.weights,
            "kernels": loaded.target.kernels,
            "machine": system.describe(loaded.target.device),
            "sampling": asdict(self._params),
            "verification": self._verification,
            "memory": {
                "peak_bytes": system.peak_bytes(),
                "libraries_bytes": self._libraries,
                "device_peak_bytes": system.peak_device_bytes(loaded.target.device),
            },
            "summary": [asdict(row) for row in summarise(self._trials)],
            "concurrency": [asdict(row) for row in self._loads],
            "replay": [asdict(row) for row in turns(self._replayed)],
            "distance": self._distance and asdict(self._distance),
            "pass_costs": [asdict(cost) for cost in self._passes],
            "prefill_costs": [asdict(cost) for cost in self._prefills],
            "requests": [
                {
                    "dataset": trial.dataset,
                    "prompt": trial.prompt,
                    "turn": trial.turn,
                    "contender": name,
                    "loops": answer.loops,
                }
                | asdict(answer)
                for trial in [*self._trials, *self._replayed]
                for name, answer in trial.answers.items()
            ],
        }
