"""Record a model's greedy replies with their hidden states, for scripts/train_shared.py. Repeat it to record more."""

import argparse
import time
from itertools import count
from pathlib import Path

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.cli.arguments import add_flags, from_flags
from dflash2.config.options import ModelOptions
from dflash2.config.training import TrainSettings
from dflash2.loader.model import LoadedModel
from dflash2.loader.plan import resolve
from dflash2.train.offline.replies import save_replies
from dflash2.train.offline.rollouts import Rollouts
from dflash2.train.prompts.data import Prompts, read_data
from dflash2.train.prompts.openings import Opening, Openings

ROUND_PROMPTS = 64  # from the data, and as many that the model writes
BATCH_REQUESTS = 32
LONGEST_PROMPT = 900  # characters; prefill takes as long as generating, and gives no anchors


def record(
    settings: TrainSettings, taps: tuple[int, ...], context: int, out: Path, longest: int = LONGEST_PROMPT
) -> None:
    assert settings.minutes
    end = time.monotonic() + 60 * settings.minutes
    rollouts = Rollouts(LoadedModel(resolve(settings, drafting=False)), taps, settings, BATCH_REQUESTS, context)
    short = [each for each in read_data(settings.data, None) if len(each.messages[-1]["content"]) <= longest]
    data = Prompts(short, held_out=1)
    openings = Openings(0, chat=True, thinking_varies=rollouts.can_reason)
    seed = f"{out.name} {settings.seed}"
    out.mkdir(parents=True, exist_ok=True)
    for number in count():
        path = out / f"{settings.seed}-{number:04d}.safetensors"
        if time.monotonic() > end:
            return
        if path.exists():
            continue
        started = time.monotonic()
        wanted = number * ROUND_PROMPTS, ROUND_PROMPTS, seed
        prompts: list[Conversation | Opening] = []
        for own, given in zip(openings.take(*wanted), data.take(*wanted), strict=True):
            prompts += own, given._replace(effort=own.conversation.effort)
        samples, _ = rollouts.generate(prompts, 0, lambda: time.monotonic() > end)
        save_replies(path, samples, taps=taps)
        tokens = sum(sample.anchors for sample in samples)
        print(f"{path}: {tokens:,} tokens, {tokens / (time.monotonic() - started):.0f} a second", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser, ModelOptions, skip=["draft"])
    add = parser.add_argument
    add("--data", nargs="+", required=True, help="files or folders of prompts")
    add("--taps", type=int, nargs="+", required=True, help="the layers that the model's drafter reads")
    add("--context", type=int, default=512, help="the most tokens to keep of a prompt")
    add("--longest", type=int, default=LONGEST_PROMPT, help="prompts of more characters are left out")
    add("--reply-tokens", type=int, default=320)
    add("--minutes", type=float, required=True)
    add("--seed", type=int, default=0, help="processes that share --out need one each")
    add("--out", type=Path, required=True)
    options = parser.parse_args()
    record(from_flags(TrainSettings, options), tuple(options.taps), options.context, options.out, options.longest)
