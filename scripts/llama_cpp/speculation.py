"""Benchmark strategy auto beside the fastest of llama-server's settings, on one GGUF file.

A short first benchmark tries plain decoding with flash attention on and off. A second tries n-gram drafting and each
drafter with the faster of the two. The two fastest settings then take turns with dflash2 on the whole sets, since
longer replies favour drafting.
"""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from common import draft_type, llama_server, new_parser

from dflash2 import SamplingParams
from dflash2.bench.clients import Client, Strategy
from dflash2.bench.remote import Server
from dflash2.bench.summary import Row, summarise
from dflash2.bench.trials import run_trials
from dflash2.cli.arguments import add_prompt_arguments, count
from dflash2.cli.terminal import printable, run_command
from dflash2.config.options import Speculation
from dflash2.data.benchmarks import KNOWN, load_datasets
from dflash2.data.prompts import Conversation
from dflash2.runner import load_model

Settings = dict[str, list[object]]  # llama-server's arguments, by a name for them

FLASH_ATTENTION: Settings = {f"flash attention {value}": ["-fa", value] for value in ("on", "off")}
NGRAM_SIZES = [(4, 3), (4, 7), (3, 15)]  # tokens to match, and tokens to draft
DRAFT_TOKENS = [3, 7]  # llama.cpp's matmuls take rows in fours
TRIAL_TOKENS = 96


def drafting_settings(drafters: Sequence[Path]) -> Settings:
    settings: Settings = {"no drafting": []}
    for matched, drafted in NGRAM_SIZES:
        sizes = ["--spec-ngram-simple-size-n", matched, "--spec-ngram-simple-size-m", drafted]
        settings[f"{matched}-gram, {drafted} draft tokens"] = ["--spec-type", "ngram-simple", *sizes]
    for drafter in drafters:
        for drafted in DRAFT_TOKENS:
            arguments = ["-md", drafter, "--spec-type", draft_type(drafter), "--spec-draft-n-max", drafted]
            settings[f"{drafter.name}, {drafted} draft tokens"] = arguments
    return settings


class Comparison:
    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._params = SamplingParams(options.max_tokens, seed=0)
        self._datasets = load_datasets(
            options.dataset or list(KNOWN), options.prompts, folder=options.data_dir, field=options.field
        )
        self._loaded = load_model(Speculation("auto"), options.model, options.draft, device="cpu")
        self._plain = Strategy(self._loaded, Speculation("plain"))

    def ranked(self, settings: Settings) -> list[str]:
        """The fastest first, on the first turn of each set's first prompt."""
        firsts = {name: [prompts[0]._replace(follow_ups=())] for name, prompts in self._datasets.items()}
        rows = self._run([], settings, firsts, replace(self._params, max_tokens=TRIAL_TOKENS))
        return [row.contender for row in sorted(rows[1:], key=lambda row: -(row.speedup or 0))]

    def beside_auto(self, settings: Settings) -> list[Row]:
        auto = Strategy(self._loaded, Speculation("auto"))
        return self._run([auto], settings, self._datasets, self._params)

    def _run(
        self,
        strategies: Sequence[Client],
        settings: Settings,
        datasets: Mapping[str, Sequence[Conversation]],
        params: SamplingParams,
    ) -> list[Row]:
        """Prints and returns each client's row over all the sets. Our plain decoding comes first."""
        clients = list(strategies)
        with ExitStack() as servers:
            for name, arguments in settings.items():
                running = servers.enter_context(llama_server(self._options, "-c", self._options.context, *arguments))
                server = Server(running.url, "model", partial(self._loaded.tokenizer.encode, framed=False))
                server.name = name
                clients.append(server)
            rows = summarise(list(run_trials(self._plain, clients, datasets, params)))[-len(clients) - 1 :]
        print("\n| | Tokens/s | Speedup | Without loops | Tokens a pass | Equal |\n|---|---:|---:|---:|---:|---:|")
        for row in rows:
            figures = [row.tokens_per_second, row.speedup, row.speedup_without_loops, row.acceptance_length]
            cells = [row.contender if row.contender not in settings else f"llama.cpp: {row.contender}"]
            cells += [f"{figure:.2f}" if figure else "" for figure in figures]
            print(printable(f"| {' | '.join(cells)} | {row.equal} of {row.requests} |"), flush=True)
        return rows


def main() -> int:
    parser = new_parser(__doc__)
    add_prompt_arguments(parser)
    add = parser.add_argument
    add("--draft", help="dflash2's drafter, if not the one known for the model")
    add("--llama-draft", type=Path, nargs="+", default=[], metavar="DRAFTER.gguf", help="llama.cpp's drafters")
    add("--max-tokens", type=count, default=256, metavar="N", help="the longest reply")
    add("--context", type=count, default=4096, metavar="N", help="llama-server's context length")
    options = parser.parse_args()

    comparison = Comparison(options)
    attention = comparison.ranked(FLASH_ATTENTION)[0]
    drafting = drafting_settings(options.llama_draft)
    settings = {f"{name}, {attention}": FLASH_ATTENTION[attention] + arguments for name, arguments in drafting.items()}
    _, auto, *peers = comparison.beside_auto({name: settings[name] for name in comparison.ranked(settings)[:2]})
    if auto.speedup and (fastest := max(peer.speedup or 0 for peer in peers)):
        print(f"\nauto runs at {auto.speedup / fastest:.2f}x llama.cpp's fastest setting.")
    return 0


if __name__ == "__main__":
    raise SystemExit(run_command(main))
