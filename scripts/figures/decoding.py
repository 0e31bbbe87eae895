"""Parts that time whole replies, as `dflash2 bench` does. Every reply is saved, and summarised for the tables."""

import colorsys
import fnmatch
import inspect
import shutil
import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from inputs import Datasets, Inputs

from dflash2.api.prompt_files.prompts import user_turns
from dflash2.config.options import SamplingParams, Speculation
from dflash2.loader.model import LoadedModel
from dflash2.measure.bench.answers import Answer
from dflash2.measure.bench.clients import Client, Strategy
from dflash2.measure.bench.kl_divergence import kl_divergence
from dflash2.measure.bench.summary import Row, summarise
from dflash2.measure.bench.trials import Trial, run_trials, warm_up

Requests = list[dict[str, Any]]  # trials, as they are saved

STORED = "stored weights"
_EDITED: list[Callable[..., object]] = [colorsys.rgb_to_hsv, string.capwords, fnmatch.filter, shutil.copyfileobj]
_LANGUAGES = [
    "请介绍一下中国的四大发明。",
    "Расскажи, почему небо голубое.",
    "Erkläre, wie ein Fahrrad funktioniert.",
    "Escribe una receta de tortilla de patatas.",
]


def strategies(loaded: LoadedModel, *names: str) -> list[Strategy]:
    return [Strategy(loaded, Speculation(name)) for name in names]


def take_turns(
    inputs: Inputs, plain: Strategy, others: Sequence[Client], datasets: Datasets, params: SamplingParams
) -> Iterator[Requests]:
    """Yields all the requests so far, after each round."""
    warm_up([plain, *others], params)
    requests: Requests = []
    for prompts in inputs.rounds(datasets):
        requests += [
            {
                "dataset": trial.dataset,
                "prompt_ids": trial.prompt_ids,
                "answers": {client: asdict(answer) for client, answer in trial.answers.items()},
            }
            for trial in run_trials(plain, others, prompts, params, warmed_up=True)
        ]
        yield requests


def summary(requests: Requests, client: str, against: str = "plain") -> dict[str, Row]:
    """The client's row for each set, and for all."""
    trials = []
    for request in requests:
        answers = {name: Answer(**request["answers"][name]) for name in (against, client)}
        trials.append(Trial(request["dataset"], 0, 0, answers, request["prompt_ids"], user_turns("")))
    return {row.dataset: row for row in summarise(trials) if row.contender == client}


def against_plain(
    inputs: Inputs, model: str, names: Sequence[str] = ("auto",), temperature: float = 0
) -> Iterator[Requests]:
    plain, *others = strategies(inputs.load(model), "plain", *names)
    yield from take_turns(inputs, plain, others, inputs.datasets(), inputs.params(temperature=temperature))


def special_cases(inputs: Inputs) -> Iterator[Requests]:
    edits = [
        f"Here is a file:\n```python\n{inspect.getsource(function)}```\nWrite the whole file again, "
        f"with `{function.__name__}` renamed to `{function.__name__}_v2` and nothing else changed."
        for function in _EDITED
    ]
    datasets = {"edits": list(map(user_turns, edits)), "languages": list(map(user_turns, _LANGUAGES))}
    plain, auto = strategies(inputs.load("135M"), "plain", "auto")
    yield from take_turns(inputs, plain, [auto], datasets, inputs.params())


def int8(inputs: Inputs) -> Iterator[dict[str, Any]]:
    rounded = inputs.load("135M", "int8")
    exact = inputs.load("135M")
    plain, auto = strategies(rounded, "plain", "auto")
    (stored,) = strategies(exact, "plain")
    stored.name = STORED
    *_, requests = take_turns(inputs, plain, [auto, stored], inputs.datasets(1), inputs.params())
    texts = [(request["prompt_ids"], request["answers"][STORED]["token_ids"]) for request in requests]
    yield {"requests": requests, "divergence": asdict(kl_divergence(exact.target, rounded.target, texts))}
