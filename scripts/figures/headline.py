"""Plain decoding and `auto` beside the fastest of llama-server's settings, on one GGUF file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import Any

from decoding import strategies, take_turns
from inputs import HEADLINE, PROMPTS, Inputs
from peer import FLASH_ATTENTION

from dflash2.bench.remote import Server
from dflash2.bench.trials import WARM_UP
from dflash2.data.prompts import Conversation
from dflash2.text.tokenizer import Tokenizer

PEER = "llama.cpp"
DRAFT_MODEL = "135M Q8_0"
TRIAL_TOKENS = 96


def beside_llama_cpp(inputs: Inputs) -> Iterator[dict[str, Any]]:
    loaded = inputs.load(HEADLINE)
    plain, auto = strategies(loaded, "plain", "auto")
    if not inputs.llama_cpp:
        for requests in take_turns(inputs, plain, [auto], inputs.datasets(), inputs.params()):
            yield {"requests": requests}
        return
    # Each set's first prompt after those that are measured.
    prompts = [each[PROMPTS] for each in inputs.datasets(PROMPTS + 1).values()]
    speed = partial(_tokens_per_second, inputs, loaded.tokenizer)
    attention = max(FLASH_ATTENTION, key=lambda setting: speed(prompts[:2], ["-fa", setting]))
    settings = {name: ["-fa", attention, *arguments] for name, arguments in _drafting_settings(inputs).items()}
    trial = {name: speed(prompts, arguments) for name, arguments in settings.items()}
    fastest = max(trial, key=trial.__getitem__)
    with _server(inputs, loaded.tokenizer, settings[fastest]) as server:
        for requests in take_turns(inputs, plain, [auto, server], inputs.datasets(), inputs.params()):
            yield {"requests": requests, "flash_attention": attention, "trial": trial, "fastest": fastest}


def _drafting_settings(inputs: Inputs) -> dict[str, list[object]]:
    """llama.cpp's matmuls take rows in fours, so drafts have three or seven tokens."""

    def ngram(matched: int, drafted: int) -> list[object]:
        sizes = ["--spec-ngram-simple-size-n", matched, "--spec-ngram-simple-size-m", drafted]
        return ["--spec-type", "ngram-simple", *sizes]

    draft_model = ["--spec-type", "draft-simple", "-md", inputs.path(DRAFT_MODEL)]
    return {
        "no drafting": [],
        "3-gram lookup of 3 tokens": ngram(3, 3),
        "4-gram lookup of 7 tokens": ngram(4, 7),
        "the 135M drafting 3 tokens": [*draft_model, "--spec-draft-n-max", 3],
    }


def _tokens_per_second(
    inputs: Inputs, tokenizer: Tokenizer, prompts: Sequence[Conversation], arguments: Sequence[object]
) -> float:
    with _server(inputs, tokenizer, arguments) as server:
        server.answer(WARM_UP, inputs.params(8))
        answers = [server.answer(prompt, inputs.params(TRIAL_TOKENS)) for prompt in prompts]
    return 1 / fmean(answer.decode_seconds / (answer.tokens - 1) for answer in answers if answer.tokens > 1)


@contextmanager
def _server(inputs: Inputs, tokenizer: Tokenizer, arguments: Sequence[object]) -> Iterator[Server]:
    assert inputs.llama_cpp
    with inputs.llama_cpp.server(inputs.path(HEADLINE), "-c", 2048, *arguments) as url:
        server = Server(url, "model", partial(tokenizer.encode, framed=False))
        server.name = PEER
        yield server
