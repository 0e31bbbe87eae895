"""A whole benchmark: load the model once, run every client, and gather the results in the form that is saved."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.chat.reasoning import known_efforts, nearest_effort
from dflash2.config.options import ModelOptions, SamplingParams, Speculation
from dflash2.engine.acceptance_monitor import without_acceptance_notices
from dflash2.errors import DFlash2Error
from dflash2.loader.model import LoadedModel, load_model
from dflash2.measure.bench.agent import AGENT_SET, session, turns
from dflash2.measure.bench.answers import Answer
from dflash2.measure.bench.clients import Client, Strategy
from dflash2.measure.bench.concurrency import Throughput, measure_throughput
from dflash2.measure.bench.costs import PassCost, PrefillCost, pass_costs, prefill_costs
from dflash2.measure.bench.kl_divergence import KLDivergence, check_reference, kl_divergence, load_reference
from dflash2.measure.bench.remote import Server
from dflash2.measure.bench.summary import summarise
from dflash2.measure.bench.trials import Trial, run_trials, seeded
from dflash2.util import VERSION, system

FORMAT_VERSION = 1


def speculations(
    strategies: Sequence[str], verification: str = "noise", widths: Sequence[int] = ()
) -> list[Speculation]:
    """What runs beside plain decoding. `auto` also runs at each of the `widths`."""
    if verification == "rejection" and "chain" not in strategies:
        raise DFlash2Error("Verification by rejection needs strategy chain. Add it to the strategies.")
    named = [Speculation(name, verification if name == "chain" else "noise") for name in strategies if name != "plain"]
    return list(dict.fromkeys([*named, *(Speculation(width=width) for width in widths)]))


class Benchmark:
    """Plain decoding always runs, as the baseline."""

    def __init__(
        self,
        options: ModelOptions,
        chosen: Sequence[Speculation],
        params: SamplingParams,
        urls: Sequence[str] = (),
        url_model: str | None = None,
    ) -> None:
        self._params = seeded(params)
        self._verification = "rejection" if any(each.verification == "rejection" for each in chosen) else "noise"
        self._library_bytes = system.resident_bytes()
        self._loaded = load_model(options, next((each for each in chosen if each.drafting), Speculation("plain")))
        self._plain = Strategy(self._loaded, Speculation("plain"))
        self._others: list[Client] = [Strategy(self._loaded, each) for each in chosen]
        for url in urls:
            self._add_server(url, url_model or self._loaded.files.name)

        self._trials: list[Trial] = []
        self._agent_turns: list[Trial] = []
        self._throughput: list[Throughput] = []
        self._kl_divergence: KLDivergence | None = None
        self._pass_costs: list[PassCost] = []
        self._prefill_costs: list[PrefillCost] = []

    def run(self, datasets: Mapping[str, Sequence[Conversation]]) -> Iterator[Trial]:
        for trial in run_trials(self._plain, self._others, datasets, self._params):
            self._trials.append(trial)
            yield trial

    def run_concurrently(
        self, datasets: Mapping[str, Sequence[Conversation]], levels: Sequence[int], repeats: int = 1
    ) -> Iterator[int]:
        """Yields each level of concurrency once it is measured."""
        conversations = [conversation for dataset in datasets.values() for conversation in dataset]
        for rows in measure_throughput(self._plain, self._others, conversations, self._params, levels, repeats):
            self._throughput += rows
            yield rows[0].concurrency

    def run_agent_session(self, tokens: int) -> Iterator[Trial]:
        """An agent's session. Plain decoding prefills each turn whole, and the others may use a prefix cache."""
        context_length = self._loaded.context_length
        if tokens >= context_length:
            raise DFlash2Error(f"The context holds {context_length:,} tokens. Give --replay fewer.")
        others = [client.with_prefix_cache() if isinstance(client, Strategy) else client for client in self._others]
        conversation = session(self._loaded.tokenizer, tokens, self._params.seed)
        for trial in run_trials(self._plain, others, {AGENT_SET: [conversation]}, self._params):
            self._agent_turns.append(trial)
            yield trial

    def measure_costs(self) -> None:
        self._pass_costs = pass_costs(self._loaded.target)
        self._prefill_costs = prefill_costs(self._loaded.target)

    def check_kl_divergence(self) -> None:
        """Refuse now what `measure_kl_divergence` could not do after the run."""
        check_reference(self._loaded)

    def measure_kl_divergence(self) -> None:
        """Measure it from a reference that is loaded beside the model, over the plain replies to first turns."""
        first_turns = [trial for trial in self._trials if trial.turn == 0]
        texts = [(list(trial.prompt_ids), trial.answers[self._plain.name].token_ids) for trial in first_turns]
        if texts:
            reference = load_reference(self._loaded.files.checkpoint, self._loaded.target.device)
            self._kl_divergence = kl_divergence(reference, self._loaded.target, texts)

    def results(self) -> dict[str, Any]:
        """Everything measured so far, as JSON data. docs/formats.md describes it."""
        return {
            "format_version": FORMAT_VERSION,
            **describe_run(self._loaded, self._params),
            "verification": self._verification,
            "memory": {
                "peak_bytes": system.peak_bytes(),
                "libraries_bytes": self._library_bytes,
                "device_peak_bytes": system.peak_device_bytes(self._loaded.target.device),
            },
            "summary": [asdict(row) for row in summarise(self._trials)],
            "concurrency": [asdict(row) for row in self._throughput],
            "replay": [asdict(row) for row in turns(self._agent_turns)],
            "distance": self._kl_divergence and asdict(self._kl_divergence),
            "pass_costs": [asdict(cost) for cost in self._pass_costs],
            "prefill_costs": [asdict(cost) for cost in self._prefill_costs],
            "requests": [
                _request_record(trial, client, answer)
                for trial in [*self._trials, *self._agent_turns]
                for client, answer in trial.answers.items()
            ],
        }

    def _add_server(self, url: str, model: str) -> None:
        tokenizer = self._loaded.tokenizer
        effort = self._loaded.options.reasoning_effort
        if effort and effort != "none" and tokenizer.template:
            # Other servers hand the level to the chat template as it is, which may refuse it or render another prompt.
            effort = nearest_effort(effort, known_efforts(tokenizer.template))
        server = Server(url, model, partial(tokenizer.encode, add_special_tokens=False), effort)
        if any(server.name == other.name for other in self._others):
            server.name += f" ({len(self._others) + 1})"
        self._others.append(server)


@without_acceptance_notices()
def speedups(
    options: ModelOptions, conversations: Sequence[Conversation], params: SamplingParams, stop: Callable[[], bool]
) -> tuple[dict[str, float], int]:
    """The speedups of `auto` and `lookup` on the conversations that run before `stop` is true, and their number."""
    benchmark = Benchmark(options, speculations(["auto", "lookup"]), params)
    for _ in benchmark.run({"held-out": conversations}):
        if stop():
            break
    rows = benchmark.results()["summary"][1:]
    return {row["contender"]: row["speedup"] for row in rows if row["speedup"]}, rows[0]["requests"] if rows else 0


def describe_run(loaded: LoadedModel, params: SamplingParams) -> dict[str, Any]:
    """What ran where: the keys that the results of `bench` and `analyze` share."""
    return {
        "dflash2": VERSION,
        "model": loaded.files.name,
        "revision": loaded.options.revision,
        "draft": loaded.plan.draft_name,
        "weights": loaded.options.weights,
        "quantised": loaded.files.checkpoint.quantised,
        "kv_cache_dtype": str(loaded.target.kv_dtype).removeprefix("torch."),
        "kernels": loaded.target.kernels,
        "machine": system.describe(loaded.target.device),
        "sampling": asdict(params),
        "reasoning_effort": loaded.options.reasoning_effort,
    }


def _request_record(trial: Trial, client: str, answer: Answer) -> dict[str, Any]:
    record = {"dataset": trial.dataset, "prompt": trial.prompt, "turn": trial.turn, "contender": client}
    record |= {"loops": answer.loops} | asdict(answer)
    del record["message"]  # `text` has all that it says
    return record
