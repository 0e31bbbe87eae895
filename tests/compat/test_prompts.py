"""A history that the release took is rendered as the same prompt.

No public call returns the prompt, but the prefix cache reveals it. Each test sends the history, and then the recorded
prompt as raw text. They are the same tokens if their lengths match and all but the last token are found in the cache.
"""

import pytest

from dflash2 import LLM, SamplingParams

from .common import recorded
from .prompts import HISTORIES, REQUESTS, TEMPLATES, model_with_template
from .server import with_server

pytestmark = [pytest.mark.usefixtures("in_a_copy"), pytest.mark.parametrize("family", TEMPLATES)]

# The release's library handed these to the template unconverted, where real templates drop them, refuse them or quote
# their JSON twice. It now renders them as the release's server did.
_CORRECTED = ["a developer message", "a call with JSON text"]
_CORRECTED_BY_FAMILY = {
    "no tools": ["a call with an object", "earlier reasoning"],
    "qwen3.5": ["two leading system messages", "a later system message"],
}


def test_the_library_renders_the_released_prompts(family):
    llm = LLM(model_with_template(family), strategy="plain", device="cpu")
    params = SamplingParams(max_tokens=1)
    released = recorded("prompts")[family]
    corrected = [*_CORRECTED, *_CORRECTED_BY_FAMILY.get(family, ())]
    prompts = released["library"] | {name: released["server"][f"/v1/chat/completions: {name}"] for name in corrected}
    for name, prompt in prompts.items():
        llm.generate("~", params)  # forget the previous prompt
        length = llm.chat(HISTORIES[name], params).stats.prompt_tokens
        raw = llm.generate(prompt, params).stats
        assert (length, raw.cached_tokens) == (raw.prompt_tokens, length - 1), f"{name}: expected {prompt!r}"


def test_the_server_renders_the_released_prompts(family):
    def visit(client):
        def complete(prompt):
            return client.post("/v1/completions", {"model": "any", "prompt": prompt, "max_tokens": 1})["usage"]

        for name, prompt in recorded("prompts")[family]["server"].items():
            complete("~")  # forget the previous prompt
            usage = client.post(*REQUESTS[name])["usage"]
            length = usage.get("prompt_tokens") or usage["input_tokens"] + (usage.get("cache_read_input_tokens") or 0)
            raw = complete(prompt)
            cached = raw["prompt_tokens_details"]["cached_tokens"]
            assert (length, cached) == (raw["prompt_tokens"], length - 1), f"{name}: expected {prompt!r}"

    with_server(["--model", model_with_template(family), "--strategy=plain", "--max-idle=1"], visit)
