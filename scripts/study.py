"""The DFlash 2 study at a small scale: five drafters, trained on the same anchors and evaluated on the same replies.

Finished drafters in --out are kept, and an unfinished one resumes.
"""

import json
import math
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from itertools import product
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

from dflash2 import DFlash2Error, SamplingParams
from dflash2.api.prompt_files.prompts import Conversation
from dflash2.cli.arguments import add_prompt_arguments
from dflash2.cli.terminal import run_command
from dflash2.config.flags import count
from dflash2.config.options import DEFAULT_MODEL, ModelOptions, Speculation
from dflash2.config.training import DrafterSizes, TrainSettings
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.model import load_model
from dflash2.measure.analysis.recall import Record, acceptance, recall, transcribe
from dflash2.measure.bench.clients import Strategy
from dflash2.measure.bench.trials import run_trials
from dflash2.measure.datasets import KNOWN, load_datasets
from dflash2.speculation.acceptance import Transcript, simulate_chain
from dflash2.speculation.heads.base import Head
from dflash2.train.offline.budget import Budget
from dflash2.train.offline.loop import Trainer
from dflash2.train.offline.process_group import ProcessGroup
from dflash2.train.offline.rollouts import Rollouts
from dflash2.train.offline.store import RunFolder
from dflash2.train.prompts.openings import Opening
from dflash2.train.recorder import Sample
from dflash2.util.fields import Fields
from dflash2.util.files import expanded, write_atomically
from dflash2.util.terminal import printable

TEMPERATURES = (0, 1)
RESAMPLES = 10_000
BATCH = 24  # replies that a drafter is evaluated on at once


class Variant(NamedTuple):
    folder: str
    shape: DrafterSizes
    selector_weight: float = 1
    selector: bool = True
    published: float | None = None  # the authors' mean acceptance on Qwen3.5-4B


VARIANTS = {
    "DFlash": Variant("dflash", DrafterSizes("dflash", layers=2), published=4.92),
    "With the convolution": Variant("with-the-convolution", DrafterSizes(layers=2), selector_weight=0, selector=False),
    "DSpark": Variant("dspark", DrafterSizes("dspark", layers=2), published=5.49),
    "Domino": Variant("domino", DrafterSizes("domino", layers=2)),
    "DFlash 2": Variant("dflash2", DrafterSizes(layers=2), published=5.97),
    "DFlash 2, selector off": Variant("dflash2", DrafterSizes(layers=2), selector=False),
    "Deeper DFlash": Variant("deeper", DrafterSizes("dflash", layers=4)),
}

Records = dict[str, list[Record]]  # by set


def shared_rollouts() -> type[Rollouts]:
    """A class whose instances generate each round once and share it in memory. A round is known by its seed."""
    rounds: dict[int | None, tuple[list[Sample], Counter[str]]] = {}

    class SharedRollouts(Rollouts):
        def generate(
            self,
            prompts: Sequence[Conversation | Opening],
            seed: int | None,
            deadline: Callable[[], bool],
            between_passes: Callable[[], None] = lambda: None,
        ) -> tuple[list[Sample], Counter[str]]:
            if seed not in rounds:
                rounds[seed] = super().generate(prompts, seed, deadline, between_passes)
            return rounds[seed]

    return SharedRollouts


def train(variant: Variant, options: Namespace, rollouts_class: type[Rollouts]) -> None:
    """One seed and one budget of tokens give every drafter the same replies and the same anchors."""
    settings = TrainSettings(
        options.model,
        tuple(options.data),
        tokens=options.tokens,
        shape=variant.shape,
        reply_tokens=options.max_tokens,
        weights=options.weights,
    )
    path = options.out / variant.folder
    record = Fields.read(path / "run" / "run.json", required=False)
    if record.get("finished", bool, False):
        before = record.get("settings", dict)
        now = json.loads(json.dumps(asdict(settings)))
        if any(value is not None and before.get(key, value) != value for key, value in now.items()):
            raise DFlash2Error(f"{path} was trained with other settings. Repeat them, or use another --out.")
        return
    folder = RunFolder(path)
    budget = Budget(settings, time.monotonic())

    def show_progress(line: str) -> None:
        print(f"{variant.folder}: {line}", file=sys.stderr)

    try:
        Trainer(
            settings,
            folder,
            ProcessGroup(settings.device),
            budget,
            show_progress,
            rollouts_class,
            selector_weight=variant.selector_weight,
        ).run()
        folder.finish()
    finally:
        folder.release()


def draft_seconds(drafters: dict[str, LoadedDrafter], transcript: Transcript) -> dict[str, float]:
    """The median time of a draft. The drafters are interleaved, so that timing noise affects all alike."""
    simulations = {
        name: simulate_chain(drafter.proposer(as_published=True), [transcript], SamplingParams(), every_anchor=True)
        for name, drafter in drafters.items()
    }
    times = defaultdict(list)
    for _ in range(transcript.anchors):
        for name, steps in simulations.items():
            started = time.perf_counter()
            next(steps)
            times[name].append(time.perf_counter() - started)
    return {name: median(seconds) for name, seconds in times.items()}


def interval(by_set: Sequence[Sequence[float]]) -> list[float]:
    """The mean over the sets of their requests' means, and its 95% bootstrap interval."""
    rng = np.random.default_rng(0)
    means = np.mean([rng.choice(values, (RESAMPLES, len(values))).mean(1) for values in by_set], 0)
    return [float(np.mean([np.mean(values) for values in by_set])), *np.quantile(means, [0.025, 0.975]).tolist()]


def figures(results: Records, dflash: Records, drafts: int) -> dict[str, Any]:
    everything = [record for records in results.values() for record in records]
    gains = [
        [acceptance([a]) - acceptance([b]) for a, b in zip(results[name], dflash[name], strict=True)]
        for name in results
    ]
    return {
        "by_set": {name: acceptance(records) for name, records in results.items()},
        "mean": interval([[acceptance([record]) for record in records] for records in results.values()]),
        "over_dflash": interval(gains),
        "recall": [recall(everything, "selector", position) for position in range(1, drafts + 1)],
    }


@torch.inference_mode()
def measure(options: Namespace) -> list[dict[str, Any]]:
    datasets = load_datasets(
        options.dataset or list(KNOWN), options.prompts, folder=options.data_dir, field=options.field
    )
    speculation = Speculation("lookup")
    loaded = load_model(ModelOptions(options.model), speculation)
    target = loaded.target
    drafters = {name: LoadedDrafter(DrafterFiles(options.out / each.folder), target) for name, each in VARIANTS.items()}
    for name, variant in VARIANTS.items():
        if not variant.selector:
            model = drafters[name].model
            model.use_head(Head(model.ops, model.config.head))
    proposers = {name: drafter.proposer(as_published=True) for name, drafter in drafters.items()}

    records: dict[tuple[str, int], Records] = defaultdict(lambda: defaultdict(list))
    longest: Transcript | None = None
    for temperature, (dataset, conversations) in product(TEMPERATURES, datasets.items()):
        print(f"Temperature {temperature}, {printable(dataset)}", file=sys.stderr)
        params = SamplingParams(options.max_tokens, temperature, seed=0)
        transcripts = [
            transcribe(target, trial.prompt_ids, reply, proposers["DFlash"].taps)
            for trial in run_trials(Strategy(loaded, speculation), [], {dataset: conversations}, params, warmed_up=True)
            if len(reply := trial.answers["lookup"].token_ids) > 1
        ]
        for (name, proposer), start in product(proposers.items(), range(0, len(transcripts), BATCH)):
            records[name, temperature][dataset] += Record.of(proposer, transcripts[start : start + BATCH], params)
        longest = max(filter(None, [longest, *transcripts]), key=lambda each: each.anchors, default=None)
    if longest is None:
        raise DFlash2Error("Every reply ended at its first token. Raise --max-tokens, or use other prompts.")
    seconds = draft_seconds(drafters, longest)

    rows = []
    for name, drafter in drafters.items():
        last_entry = json.loads((drafter.files.path / "metrics.jsonl").read_text().splitlines()[-1])
        size = sum(map(math.prod, drafter.model.shapes().values()))
        at = {t: figures(records[name, t], records["DFlash", t], drafter.drafts) for t in TEMPERATURES}
        rows.append(
            {"name": name, "anchors": last_entry["anchors"], "parameters": size, "seconds": seconds[name], "at": at}
        )
    return rows


def print_tables(rows: list[dict[str, Any]]) -> None:
    def table(title: str, headings: Sequence[str], cells: Sequence[Sequence[str]]) -> None:
        lines = [["Drafter", *headings], ["---", *["---:"] * len(headings)]]
        lines += [[row["name"], *values] for row, values in zip(rows, cells, strict=True)]
        print(f"\n{title}\n", *(printable(f"| {' | '.join(line)} |") for line in lines), sep="\n")

    for temperature in TEMPERATURES:
        results = [row["at"][temperature] for row in rows]
        cells = [
            [
                *(f"{length:.2f}" for length in each["by_set"].values()),
                "{:.2f} ({:.2f} to {:.2f})".format(*each["mean"]),
                "{:+.2f} ({:+.2f} to {:+.2f})".format(*each["over_dflash"]),
            ]
            for each in results
        ]
        table(f"Acceptance at temperature {temperature}", [*results[0]["by_set"], "Mean", "Over DFlash"], cells)
    recalls = [["-" if share is None else f"{share:.0%}" for share in row["at"][0]["recall"]] for row in rows]
    table("Recall by position, greedy", [str(position + 1) for position in range(len(recalls[0]))], recalls)
    costs = [
        [
            f"{(row['parameters'] - rows[0]['parameters']) / 1e6:+.2f}M",
            f"{(row['seconds'] - rows[0]['seconds']) * 1000:+.2f} ms",
            str(VARIANTS[row["name"]].published or ""),
        ]
        for row in rows
    ]
    base = f"DFlash has {rows[0]['parameters'] / 1e6:.2f}M parameters and takes {rows[0]['seconds'] * 1000:.2f} ms"
    table(base, ["Added parameters", "Added time", "The authors' acceptance"], costs)


def run(options: Namespace) -> int:
    rollouts_class = shared_rollouts()
    for variant in VARIANTS.values():
        train(variant, options, rollouts_class)
    rows = measure(options)
    print_tables(rows)
    write_atomically(options.out / "study.json", json.dumps({"format_version": 1, "drafters": rows}))
    return 0


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--data", nargs="+", required=True, metavar="FILE", help="the prompts to train on")
    add("--out", type=expanded, required=True, metavar="DIR")
    add("--tokens", type=count, default=150_000, metavar="N", help="of replies, and so anchors (default: %(default)s)")
    add("--weights", choices=("auto", "int8"), default="auto", help="of the target during training")
    add("--max-tokens", type=count, default=256, metavar="N", help="the longest reply (default: %(default)s)")
    add_prompt_arguments(parser)
    if status := run_command(partial(run, parser.parse_args(arguments))):
        sys.exit(status)


if __name__ == "__main__":
    main()
