"""The acceptance length of `chain`, from plain replies that are generated in batches and replayed to the drafter."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from inputs import Inputs

from dflash2.config.training import TrainSettings
from dflash2.measure.bench.answers import is_looping
from dflash2.runner.runner import Runner
from dflash2.speculation.acceptance import replay
from dflash2.train.offline.rollouts import Rollouts

_PROMPTS_A_ROUND = 6  # from each set
_BATCH = 32


def acceptance(inputs: Inputs, model: str) -> Iterator[list[dict[str, Any]]]:
    """Yields a record for each reply so far, after each round."""
    loaded = inputs.load(model)
    assert loaded.drafter
    proposer = loaded.drafter.proposer(published=True)
    params = inputs.params()
    settings = TrainSettings(loaded.name, (), tokens=0, reply_tokens=params.max_tokens or 256)
    rollouts = Rollouts(loaded, proposer.taps, settings, _BATCH)
    encoder = Runner(loaded, None)
    records = []
    for datasets in inputs.rounds(inputs.datasets(), _PROMPTS_A_ROUND):
        conversations = [conversation for prompts in datasets.values() for conversation in prompts]
        # Samples come back in an order of their own. Each turn's tokens start with its conversation's opening.
        openings = [(encoder.prompt(each).tokens, name) for name, prompts in datasets.items() for each in prompts]
        samples, _ = rollouts.generate(conversations, None, deadline=lambda: False)
        passes = Counter(step.transcript for step in replay(proposer, samples, params))
        for index, sample in enumerate(samples):
            tokens = sample.tokens.tolist()
            records.append(
                {
                    "dataset": next(name for opening, name in openings if tokens[: len(opening)] == opening),
                    "acceptance_length": sample.anchors / passes[index],
                    "loops": is_looping(tokens[sample.reply_start :]),
                }
            )
        yield records
