"""Parts that time a server's engine, without HTTP: many requests at once, and the prefix cache."""

import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from decoding import strategies
from inputs import Inputs

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.config.options import Speculation
from dflash2.config.serving import ServeSettings
from dflash2.measure.bench.agent import session
from dflash2.measure.bench.concurrency import measure_throughput
from dflash2.measure.bench.trials import WARM_UP
from dflash2.runner.runner import Runner
from dflash2.server.service import Service

_LEVELS = (4, 16)
_SESSION_TOKENS = 4000


def concurrency(inputs: Inputs) -> Iterator[list[dict[str, Any]]]:
    plain, auto = strategies(inputs.load("135M"), "plain", "auto")
    datasets = inputs.datasets(max(_LEVELS) // 2)
    prompts = [*datasets["gsm8k"], *datasets["mbpp"]]
    levels = measure_throughput(plain, [auto], prompts, inputs.params(128), _LEVELS, repeats=1 if inputs.quick else 2)
    yield [asdict(row) for rows in levels for row in rows]


def prefix_caching(inputs: Inputs) -> Iterator[dict[str, dict[str, Any]]]:
    params = inputs.params(64)
    with tempfile.TemporaryDirectory(dir=inputs.cache) as folder:

        def start() -> Runner:
            """On a model that is loaded anew, so that only the folder holds anything of an earlier one."""
            runner = Service(inputs.load("135M"), Speculation(), ServeSettings(cache_dir=Path(folder))).runner
            runner.generate([WARM_UP], inputs.params(8))
            return runner

        runner = start()
        opening = session(runner.loaded.tokenizer, 100 if inputs.quick else _SESSION_TOKENS, seed=0)

        def asking(question: str, *history: Any) -> list[Conversation]:
            return [Conversation([*history, {"role": "user", "content": question}])]

        system = opening.messages[0]
        (first,) = runner.generate([opening], params)
        (second,) = runner.generate(asking(opening.follow_ups[0], *opening.messages, first.message), params)
        (other,) = runner.generate(asking("Which classes does the file define?", system), params)
        (restarted,) = start().generate(asking("Which modules does the file import?", system), params)
    replies = {
        "The first turn": first,
        "The second turn, with a tool's output": second,
        "Another conversation under that system prompt": other,
        "A third, after a restart with `--cache-dir`": restarted,
    }
    yield {name: asdict(reply.stats) for name, reply in replies.items()}
