"""Plain decoding and `auto` beside the fastest of llama-server's settings, on one GGUF file."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any

from decoding import Requests, strategies, summary, take_turns
from inputs import HEADLINE, PROMPTS, Inputs
from peer import FLASH_ATTENTION

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.chat.tokenizer import Tokenizer
from dflash2.measure.bench.remote import Server
from dflash2.measure.bench.summary import ALL
from dflash2.measure.bench.trials import WARM_UP

Arguments = Sequence[object]  # of llama-server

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
    # From every other set, the first prompt after those that are measured.
    prompts = [each[PROMPTS] for each in inputs.datasets(PROMPTS + 1).values()][:: 5 if inputs.quick else 2]
    settings = _drafting_settings(inputs)
    speeds = _trial(inputs, loaded.tokenizer, settings, prompts)
    fastest = max(speeds, key=speeds.__getitem__)
    # Whether flash attention pays depends on the length of the context, so the requests themselves decide.
    with ExitStack() as stack:
        servers = [
            stack.enter_context(_server(inputs, loaded.tokenizer, each, ["-fa", each, *settings[fastest]]))
            for each in FLASH_ATTENTION
        ]
        for requests in take_turns(inputs, plain, [auto, *servers], inputs.datasets(), inputs.params()):
            yield with_faster_attention(requests) | {"trial": speeds, "fastest": fastest}


def with_faster_attention(requests: Requests) -> dict[str, Any]:
    """The peer's answers are those of the flash attention setting that was faster over all the requests."""
    attention = max(FLASH_ATTENTION, key=lambda each: summary(requests, each)[ALL].tokens_per_second or 0)
    requests = [each | {"answers": each["answers"] | {PEER: each["answers"][attention]}} for each in requests]
    return {"requests": requests, "flash_attention": attention}


def _drafting_settings(inputs: Inputs) -> dict[str, Arguments]:
    """llama.cpp's matmuls take rows in fours, so drafts have three or seven tokens."""
    lookup = ["--spec-ngram-simple-size-n", 4, "--spec-ngram-simple-size-m", 7]
    draft_model = ["-md", inputs.path(DRAFT_MODEL), "--spec-draft-n-max", 3]
    return {
        "No drafting": [],
        "4-gram lookup of 7 tokens": ["--spec-type", "ngram-simple", *lookup],
        "The 135M drafting 3 tokens": ["--spec-type", "draft-simple", *draft_model],
        "Both": ["--spec-type", "ngram-simple,draft-simple", *lookup, *draft_model],
    }


def _trial(
    inputs: Inputs, tokenizer: Tokenizer, settings: Mapping[str, Arguments], prompts: Sequence[Conversation]
) -> dict[str, float]:
    """Each setting's tokens a second. They take turns on each prompt."""
    with ExitStack() as stack:
        servers = {name: stack.enter_context(_server(inputs, tokenizer, name, each)) for name, each in settings.items()}
        for server in servers.values():
            server.answer(WARM_UP, inputs.params(4))
        times: dict[str, list[float]] = {name: [] for name in servers}
        for prompt, name in product(prompts, servers):
            answer = servers[name].answer(prompt, inputs.params(TRIAL_TOKENS))
            times[name].append(answer.decode_seconds / max(answer.tokens - 1, 1))
    return {name: 1 / fmean(seconds) for name, seconds in times.items()}


@contextmanager
def _server(inputs: Inputs, tokenizer: Tokenizer, name: str, arguments: Arguments) -> Iterator[Server]:
    assert inputs.llama_cpp
    with inputs.llama_cpp.server(inputs.path(HEADLINE), "-c", 2048, *arguments) as url:
        server = Server(url, "model", partial(tokenizer.encode, framed=False))
        server.name = name
        yield server
