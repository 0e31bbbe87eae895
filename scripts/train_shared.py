"""Train one drafter's layers on several models' replies, with only the maps for each model. Repeat it to resume.

The replies are from scripts/record_replies.py. Under torchrun, the processes average their gradients.
"""

import argparse
import random
import time
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path

import torch

from dflash2.config.options import ModelOptions
from dflash2.config.training import Recipe, TrainSettings
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.drafter_files import DrafterFiles, is_shared
from dflash2.loader.model import LoadedModel
from dflash2.loader.plan import resolve
from dflash2.measure.bench.answers import is_looping
from dflash2.speculation.acceptance import chain_acceptance
from dflash2.train.blocks import draw_anchors
from dflash2.train.learner import Learner
from dflash2.train.matmul import fastest_dtype
from dflash2.train.offline.budget import Budget
from dflash2.train.offline.buffer import channel_rms
from dflash2.train.offline.process_group import ProcessGroup
from dflash2.train.offline.replies import load_replies
from dflash2.train.offline.store import RunFolder, State
from dflash2.train.optimiser import rate_factor
from dflash2.train.recorder import Sample
from dflash2.train.student import Student
from dflash2.util.system import keep_freed_memory

HELD_OUT = 48  # replies of each model
MICRO_BATCH = 5
WARM_UP_STEPS = 20


class Part:
    """One model: its replies, and its view of the drafter."""

    def __init__(self, model: str, draft: str, replies: str, share: str, held_out: int = HELD_OUT) -> None:
        self.name = Path(replies).name
        self.share = float(share)
        loaded = LoadedModel(resolve(ModelOptions(model, draft=draft, weights="int8"), drafting=True))
        self.target = loaded.target
        self.files = sorted(Path(replies).glob("*.safetensors"))
        first, *later = (load_replies(path)[0] for path in self.files)
        random.Random(0).shuffle(first)
        self.held_out = list(map(before_loop, first[:held_out]))
        self.samples = [before_loop(each) for samples in (first[held_out:], *later) for each in samples]
        tokens = torch.cat([each.tokens[each.reply_start :] for each in self.samples])
        self.counts = tokens.bincount(minlength=self.target.vocab_size)
        initial = loaded.files.drafter_files
        assert initial
        dtype = fastest_dtype(self.target.device)
        self.student = Student(loaded, dict(initial.fields.values), channel_rms(first), initial, matmul_dtype=dtype)

    def share_weights_of(self, other: "Part") -> None:
        for name, parameter in other.student.model.named_parameters():
            if is_shared(name):
                owner, _, attribute = name.rpartition(".")
                setattr(self.student.model.get_submodule(owner), attribute, parameter)

    def saved_acceptance(self, out: Path) -> float:
        """Of chains from the pruned LM head, which is quicker to measure than the whole one."""
        (folder := out / self.name).mkdir(exist_ok=True)
        self.student.save(folder, self.counts)
        proposer = LoadedDrafter(DrafterFiles(folder), self.target).proposer(as_published=False)
        *_, acceptance = chain_acceptance(proposer, self.held_out, 16)
        return acceptance


def before_loop(sample: Sample) -> Sample:
    """A reply that repeats itself teaches nothing, and flatters the drafter."""
    reply = sample.tokens[sample.reply_start :].tolist()
    while is_looping(reply):
        reply = reply[: len(reply) * 2 // 3]
    return replace(sample, tokens=sample.tokens[: sample.reply_start + len(reply)])


def train(parts: list[Part], recipe: Recipe, minutes: float, out: Path, group: ProcessGroup) -> None:
    """A step is on one model's replies. The layers and their momentum start from those of the first part."""
    moments: defaultdict[torch.Tensor, object] = defaultdict(dict)
    learners = {}
    for part in parts:
        part.share_weights_of(parts[0])
        learners[part] = Learner(part.student, part.target, recipe)
        learners[part].optimiser.keep_state_in(moments)
    folder = RunFolder(out)
    if group.is_main:
        folder.claim(asdict(recipe) | {part.name: part.share for part in parts})
    group.barrier()
    state, saved = folder.latest() or (State(), {})
    for part, learner in learners.items():
        prefix = f"{part.name}/"
        learner.optimiser.restore(
            {key.removeprefix(prefix): each for key, each in saved.items() if key.startswith(prefix)}
        )
    budget = Budget(TrainSettings(minutes=minutes), time.monotonic() - state.seconds)
    saved_at = state.seconds
    losses: dict[str, list[float]] = defaultdict(list)
    with budget.catching_signals():
        while True:
            state.seconds, interrupted = group.max(budget.elapsed(), budget.interrupted)
            progress = budget.progress(state.seconds)
            if group.is_main and (interrupted or progress >= 1 or state.seconds - saved_at > recipe.save_seconds):
                saved_at = state.seconds
                tensors = {
                    f"{p.name}/{key}": each.clone()
                    for p in parts
                    for key, each in learners[p].optimiser.tensors().items()
                }
                folder.save(state, tensors)
                means = ", ".join(f"{name} {sum(each) / len(each):.3f}" for name, each in sorted(losses.items()))
                print(f"step {state.step}, {state.anchors:,} anchors, loss: {means}", flush=True)
                losses.clear()
            if interrupted:
                raise SystemExit("Stopped and saved.")
            if progress >= 1:
                break
            (part,) = random.Random(f"{out.name} {state.step}").choices(parts, [part.share for part in parts])
            rng = random.Random(f"{out.name} {state.step} {group.rank}")
            anchored = draw_anchors(part.samples, recipe.step_sequences, recipe.sequence_anchors, rng)
            factor = rate_factor(state.step, progress) * min(1, (state.step + 1) / WARM_UP_STEPS)
            generator = torch.Generator().manual_seed(rng.getrandbits(62))
            if result := learners[part].step(
                anchored,
                part.counts,
                generator,
                factor,
                micro_batch=MICRO_BATCH,
                average_gradients=group.average_gradients,
            ):
                losses[part.name].append(result[0])
            state.step += 1
            state.anchors += group.size * sum(len(anchors) for _, anchors in anchored)
    for part in parts[group.rank :: group.size]:
        tokens = int(part.counts.sum())
        print(f"{part.name}: {tokens:,} tokens, held-out acceptance {part.saved_acceptance(out):.3f}", flush=True)
    group.barrier()
    if group.is_main:
        folder.finish()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--part", nargs=4, action="append", required=True, metavar=("MODEL", "DRAFT", "REPLIES", "SHARE"))
    add("--learning-rate", type=float, default=0.001)
    add("--sequences", type=int, default=10, help="in a step of each process")
    add("--anchors", type=int, default=56, help="in each of those")
    add("--minutes", type=float, required=True)
    add("--out", type=Path, required=True, help="it gets a drafter for each part, named as its replies are")
    options = parser.parse_args()
    keep_freed_memory()
    chosen = Recipe(options.learning_rate, step_sequences=options.sequences, sequence_anchors=options.anchors)
    train([Part(*each) for each in options.part], chosen, options.minutes, options.out, ProcessGroup("auto"))
