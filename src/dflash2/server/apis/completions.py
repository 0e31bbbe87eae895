"""OpenAI's /v1/completions: raw text or token ids, without the chat template."""

from collections import Counter
from collections.abc import Sequence
from typing import ClassVar, Literal, cast

from dflash2.server.apis.base import MAX_CHOICES, TopLogprobs
from dflash2.server.apis.choice_lists import OPENAI_HARMLESS, ListBody, ListWriter
from dflash2.server.choices import Choice, Delta, Scored
from dflash2.server.errors import ApiError, Json
from dflash2.server.service import Order, Service


class CompletionBody(ListBody):
    harmless = OPENAI_HARMLESS

    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: TopLogprobs | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def order(self, service: Service) -> Order:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts = cast(list[str | list[int]], self.prompt if several else [self.prompt])
        if len(prompts) > MAX_CHOICES:
            raise ApiError(400, f"`prompt` holds {len(prompts):,} prompts. Give at most {MAX_CHOICES}.", param="prompt")
        params = self.sampling(service, self.max_tokens, self.stop)
        return Order([service.raw_prompt(prompt) for prompt in prompts], params, self.n, self.logprobs)

    def writer(self, service: Service, choices: Sequence[Choice]) -> "CompletionWriter":
        return CompletionWriter(self, service, choices)


class CompletionWriter(ListWriter[CompletionBody]):
    id_prefix, objects = "cmpl-", ("text_completion", "text_completion")
    no_change: ClassVar[Json] = {"text": ""}

    def __init__(self, body: CompletionBody, service: Service, choices: Sequence[Choice]) -> None:
        super().__init__(body, service, choices)
        self._offsets: Counter[Choice] = Counter()

    def _entry(self, choice: Choice) -> Json:
        return {"text": choice.text(), "logprobs": self._table(choice, choice.scores)}

    def _change(self, delta: Delta) -> Json | None:
        if not (delta.growths or delta.scores):
            return None
        text = "".join(growth.text for growth in delta.growths)
        return {"text": text, "logprobs": self._table(delta.choice, delta.scores)}

    def _table(self, choice: Choice, scores: Sequence[Scored]) -> Json | None:
        if self.body.logprobs is None:
            return None
        entries, offsets = self._logprobs(scores), []
        for entry in entries:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])  # the characters it begins
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries],
            "text_offset": offsets,
        }
