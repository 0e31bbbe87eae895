"""The target's replies to general prompts. Training on some, and measuring on the others, keeps a drafter general."""

from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

from dflash2.api.prompt_files.prompts import Conversation, read_prompts
from dflash2.config.options import Effort, SamplingParams
from dflash2.loader.model import LoadedModel
from dflash2.runner.runner import Runner
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.train.recorder import Recorder, Sample

BATCH_REQUESTS = 8
REPLY_TOKENS = 160
_HELD_OUT_ONE_IN = 4


class Rehearsal(NamedTuple):
    training: list[Sample]
    held_out: list[Sample]


def prompts() -> list[Conversation]:
    return read_prompts(Path(__file__).with_name("general.txt"))


def rehearse(loaded: LoadedModel, config: DrafterConfig, effort: Effort | None) -> Generator[None, None, Rehearsal]:
    """It yields after each pass of the target, and leaves the server's prefix cache alone."""
    recorder = Recorder((*config.taps, loaded.target.layer_count - 1), config.target_width, config.window)
    runner = Runner(loaded, recorder, max_requests=BATCH_REQUESTS, reasoning_effort=effort)
    generations = [runner.prepare(prompt, SamplingParams(REPLY_TOKENS)) for prompt in prompts()]
    try:
        for generation in generations:
            runner.submit(generation)
        while not all(generation.finished for generation in generations):
            runner.step()
            yield
    finally:
        runner.close()
    samples = recorder.take_samples()
    training = [sample for index, sample in enumerate(samples) if index % _HELD_OUT_ONE_IN]
    return Rehearsal(training, samples[::_HELD_OUT_ONE_IN])
