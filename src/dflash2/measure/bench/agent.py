"""A coding agent's session: a long context, then turns that each add a tool's output and ask for an edit."""

import argparse
import inspect
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.chat.tokenizer import Tokenizer
from dflash2.measure.bench.trials import Trial

AGENT_SET = "replay"  # in stored results, after the flag --replay
_TASKS = (
    "Say in one paragraph what this file does.",
    "read_file returned:\n```python\ndef area(w, h):\n    return w * h\n\n"
    "def perimeter(w, h):\n    return 2 * (w + h)\n"
    "```\nWrite both functions again with w renamed to width and h to height.",
    "run_tests returned:\nFAILED test_area - TypeError: area() got a string\n"
    "Write both functions again, converting their arguments with float().",
)


@dataclass(frozen=True)
class Turn:
    """One client on one turn. The fields are stored keys."""

    turn: int
    contender: str  # the client's name
    cached_tokens: int
    time_to_first_token: float
    against_cold: float  # the time to first token, over the same client's on the first turn
    tokens_per_second: float | None
    equal: bool


def session(tokenizer: Tokenizer, tokens: int, seed: int | None) -> Conversation:
    """The session's context is `tokens` of Python's source. It starts with the seed, so that no cache has it yet."""
    source = tokenizer.encode(inspect.getsource(textwrap) + inspect.getsource(argparse), add_special_tokens=False)
    file = tokenizer.decode((source * (1 + tokens // len(source)))[:tokens])
    system = f"Session {seed}. You are a coding agent. The open file is:\n```python\n{file}\n```"
    return Conversation([{"role": "system", "content": system}, {"role": "user", "content": _TASKS[0]}], _TASKS[1:])


def turns(trials: Sequence[Trial]) -> list[Turn]:
    return [
        Turn(
            turn=trial.turn,
            contender=client,
            cached_tokens=answer.cached_tokens,
            time_to_first_token=answer.time_to_first_token,
            against_cold=answer.time_to_first_token / trials[0].answers[client].time_to_first_token,
            tokens_per_second=(answer.tokens - 1) / answer.decode_seconds if answer.decode_seconds else None,
            equal=answer.difference is None,
        )
        for trial in trials
        for client, answer in trial.answers.items()
    ]
