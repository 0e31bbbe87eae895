"""What `auto` costs on a mixture of experts when every draft fails.

That is less than a machine's speed drifts between two replies, so here the strategies take turns after every pass.
"""

import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict

from decoding import Requests
from inputs import EXPERTS, Inputs

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.config.options import SamplingParams, Speculation
from dflash2.engine.contracts import common_length
from dflash2.measure.bench.answers import Answer, Difference
from dflash2.measure.bench.trials import WARM_UP
from dflash2.runner.runner import Runner

DATASET = "gsm8k"  # any would do for random weights


def experts(inputs: Inputs) -> Iterator[Requests]:
    loaded = inputs.load(EXPERTS)
    runners = {name: Runner.of(loaded, Speculation(name)) for name in ("plain", "auto")}
    _pass_by_pass(runners, WARM_UP, inputs.params(64))
    prompts = inputs.datasets()[DATASET]
    requests: Requests = []
    for index in inputs.repeats(len(prompts)):
        plain, auto = _pass_by_pass(runners, prompts[index], inputs.params(128))
        if auto.token_ids != plain.token_ids:
            auto.difference = Difference("fault", common_length(plain.token_ids, auto.token_ids))
        answers = {"plain": asdict(plain), "auto": asdict(auto)}
        requests.append({"dataset": DATASET, "prompt_ids": [], "answers": answers})
        yield requests


def _pass_by_pass(runners: Mapping[str, Runner], prompt: Conversation, params: SamplingParams) -> list[Answer]:
    generations = {name: runner.prepare(prompt, params) for name, runner in runners.items()}
    for name, runner in runners.items():
        runner.submit(generations[name])
        while not runner.step():  # prefill
            pass
    seconds = dict.fromkeys(runners, 0.0)
    while running := [name for name in runners if not generations[name].finished]:
        for name in running:
            started = time.perf_counter()
            runners[name].step()
            seconds[name] += time.perf_counter() - started
    replies = {name: generation.result() for name, generation in generations.items()}
    return [
        Answer(reply.text, reply.token_ids, len(reply.token_ids), reply.stats.passes, 0, seconds[name])
        for name, reply in replies.items()
    ]
