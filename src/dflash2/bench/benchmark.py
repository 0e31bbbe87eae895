"""A whole benchmark: load once, race, and gather the results in the form in which they are saved."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from dflash2 import __version__, system
from dflash2.bench.agent import REPLAY, session, turns
from dflash2.bench.clients import Contender, Server, Strategy
from dflash2.bench.concurrency import Load, loads
from dflash2.bench.costs import PassCost, PrefillCost, pass_costs, prefill_costs
from dflash2.bench.kl_divergence import Distance, distance
from dflash2.bench.summary import summarise
from dflash2.bench.trials import Heat, race, seeded
from dflash2.config.options import SamplingParams, Speculation
from dflash2.data.prompts import Conversation
from dflash2.errors import DFlash2Error
from dflash2.llm import LLM
from dflash2.loader.target import load_target

FORMAT_VERSION = 1


class Benchmark:
    """Plain decoding always runs, as the baseline. `auto` runs once more at each `width`. `options` go to `LLM`."""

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
        llm = LLM(strategy=needs[0] if needs else "plain", **options)
        self._pair, self._params, self._verification = llm._pair, seeded(params), verification
        self._plain = Strategy(llm, Speculation("plain"))
        self._contenders: list[Contender] = [
            Strategy(llm, Speculation(name, verification if name == "chain" else "noise"))
            for name in dict.fromkeys(strategies)
            if name != "plain"
        ]
        self._contenders += [Strategy(llm, Speculation(width=each)) for each in dict.fromkeys(width)]
        for url in urls:
            server = Server(url, url_model or self._pair.name, partial(self._pair.tokenizer.encode, framed=False))
            if any(server.name == other.name for other in self._contenders):
                server.name += f" ({len(self._contenders) + 1})"
            self._contenders.append(server)
        self._heats: list[Heat] = []
        self._replayed: list[Heat] = []
        self._loads: list[Load] = []
        self._distance: Distance | None = None
        self._passes: list[PassCost] = []
        self._prefills: list[PrefillCost] = []

    def run(self, datasets: Mapping[str, Sequence[Conversation]]) -> Iterator[Heat]:
        for heat in race(self._plain, self._contenders, datasets, self._params):
            self._heats.append(heat)
            yield heat

    def run_concurrently(
        self, datasets: Mapping[str, Sequence[Conversation]], levels: Sequence[int], repeats: int = 1
    ) -> Iterator[int]:
        """Yields each level once it is measured."""
        conversations = [each for conversations in datasets.values() for each in conversations]
        for rows in loads(self._plain, self._contenders, conversations, self._params, levels, repeats):
            self._loads += rows
            yield rows[0].concurrency

    def replay(self, tokens: int) -> Iterator[Heat]:
        """Plain decoding reads each turn anew, and the others may reuse the turn before."""
        context = self._pair.target.context_length
        if tokens >= context:
            raise DFlash2Error(f"The model's context holds {context:,} tokens. Give --replay fewer.")
        contenders = [each.with_reuse() if isinstance(each, Strategy) else each for each in self._contenders]
        script = session(self._pair.tokenizer, tokens, self._params.seed)
        for heat in race(self._plain, contenders, {REPLAY: [script]}, self._params):
            self._replayed.append(heat)
            yield heat

    def measure_costs(self) -> None:
        self._passes = pass_costs(self._pair.target)
        self._prefills = prefill_costs(self._pair.target)

    def measure_distance(self) -> None:
        """From the stored weights, which are loaded beside these, on the plain replies to first turns."""
        firsts = [heat for heat in self._heats if not heat.turn]
        texts = [(list(heat.prompt_ids), heat.answers[self._plain.name].token_ids) for heat in firsts]
        if texts:
            stored = load_target(self._pair.folder, "builtin", self._pair.target.device)
            self._distance = distance(stored, self._pair.target, texts)

    def results(self) -> dict[str, Any]:
        """Everything measured so far, as JSON data. docs/benchmarks.md describes it."""
        pair = self._pair
        return {
            "format_version": FORMAT_VERSION,
            "dflash2": __version__,
            "model": pair.name,
            "draft": pair.draft_name,
            "weights": pair.weights,
            "kernels": pair.target.kernels,
            "machine": system.describe(pair.target.device),
            "sampling": asdict(self._params),
            "verification": self._verification,
            "memory": {
                "peak_bytes": system.peak_bytes(),
                "libraries_bytes": self._libraries,
                "device_peak_bytes": system.peak_device_bytes(pair.target.device),
            },
            "summary": [asdict(row) for row in summarise(self._heats)],
            "concurrency": [asdict(row) for row in self._loads],
            "replay": [asdict(row) for row in turns(self._replayed)],
            "distance": self._distance and asdict(self._distance),
            "pass_costs": [asdict(cost) for cost in self._passes],
            "prefill_costs": [asdict(cost) for cost in self._prefills],
            "requests": [
                {
                    "dataset": heat.dataset,
                    "prompt": heat.prompt,
                    "turn": heat.turn,
                    "contender": name,
                    "loops": answer.loops,
                }
                | asdict(answer)
                for heat in [*self._heats, *self._replayed]
                for name, answer in heat.answers.items()
            ],
        }
