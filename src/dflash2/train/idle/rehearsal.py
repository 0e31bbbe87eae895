"""The target's replies to general prompts. Training on some, and measuring on the others, keeps a drafter general."""

from collections.abc import Generator
from typing import NamedTuple

from dflash2.config.options import SamplingParams, Speculation
from dflash2.loader.model import LoadedModel
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.train.prompts.openings import general_prompts
from dflash2.train.recorder import Collector, Recorder, Sample

BATCH_REQUESTS = 8
REPLY_TOKENS = 160
_HELD_OUT_ONE_IN = 4


class Rehearsal(NamedTuple):
    training: list[Sample]
    held_out: list[Sample]


def rehearse(loaded: LoadedModel, config: DrafterConfig) -> Generator[None, None, Rehearsal]:
    """Generate the replies. It yields after each pass of the target, and leaves the server's prefix cache alone."""
    collected = Collector()
    recorder = Recorder(loaded.target, config.taps, collected, config.window)
    runner = loaded.runner(Speculation("plain"), observers=[recorder], max_requests=BATCH_REQUESTS)
    generations = [runner.prepare(prompt, SamplingParams(REPLY_TOKENS)) for prompt in general_prompts()]
    try:
        for generation in generations:
            runner.submit(generation)
        while not all(generation.finished for generation in generations):
            runner.step()
            yield
    finally:
        runner.close()
    samples = collected.take()
    training = [sample for index, sample in enumerate(samples) if index % _HELD_OUT_ONE_IN]
    return Rehearsal(training, samples[::_HELD_OUT_ONE_IN])
