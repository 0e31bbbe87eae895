"""Short training runs on tiny models."""

import time

from dflash2.train.budget import Budget
from dflash2.train.loop import Trainer
from dflash2.train.process_group import ProcessGroup
from dflash2.train.store import RunFolder

SMALL = {"round_prompts": 6, "buffer_rounds": 2, "step_sequences": 3, "sequence_anchors": 8, "held_out": 4}


def train(settings, out, *, at_step=None, **changes):
    """`at_step` maps a step to something to do just after it."""
    folder = RunFolder(out)
    try:
        trainer = Trainer(
            settings, folder, ProcessGroup("cpu"), Budget(settings, time.monotonic()), print, **SMALL | changes
        )
        step = trainer._step
        trainer._step = lambda progress: (step(progress), (at_step or {}).get(trainer._state.step, int)())
        return trainer.run()
    finally:
        folder.release()
