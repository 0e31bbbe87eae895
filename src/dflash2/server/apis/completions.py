"""OpenAI's /v1/completions: raw text or token ids, without the chat template."""

from collections import Counter
from collections.abc import Sequence
from typing import ClassVar, Literal, cast

from dflash2.replies import TokenLogprob
from dflash2.server.apis.base import MAX_CHOICES, TopLogprobs
from dflash2.server.apis.choice_lists import OPENAI_IGNORED, ListBody, ListWriter
from dflash2.server.choices import Choice, Delta
from dflash2.server.errors import ApiError, Json
from dflash2.server.service import GenerationRequest, Service


class CompletionBody(ListBody):
    ignored_options = OPENAI_IGNORED

    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: TopLogprobs | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def request(self, service: Service) -> GenerationRequest:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts = cast(list[str | list[int]], self.prompt if several else [self.prompt])
        if len(prompts) > MAX_CHOICES:
            raise ApiError(400, f"`prompt` holds {len(prompts):,} prompts. Give at most {MAX_CHOICES}.", param="prompt")
        params = self.sampling(service, max_tokens=self.max_tokens, stop=self.stop, logprobs=self.logprobs)
        return GenerationRequest(prompts, params, self.n)

    def writer(self, service: Service, choices: Sequence[Choice]) -> "CompletionWriter":
        return CompletionWriter(self, service, choices)


class CompletionWriter(ListWriter[CompletionBody]):
    id_prefix = "cmpl-"
    objects = ("text_completion", "text_completion")
    empty_chunk: ClassVar[Json] = {"text": ""}

    def __init__(self, body: CompletionBody, service: Service, choices: Sequence[Choice]) -> None:
        super().__init__(body, service, choices)
        self._offsets: Counter[Choice] = Counter()

    def _whole_choice(self, choice: Choice) -> Json:
        return {"text": choice.text(), "logprobs": self._logprobs_field(choice, choice.logprobs)}

    def _chunk_choice(self, delta: Delta) -> Json | None:
        if not (delta.blocks or delta.logprobs):
            return None
        text = "".join(block.text for block in delta.blocks)
        return {"text": text, "logprobs": self._logprobs_field(delta.choice, delta.logprobs)}

    def _logprobs_field(self, choice: Choice, logprobs: Sequence[TokenLogprob]) -> Json | None:
        if self.body.logprobs is None:
            return None
        entries = self._logprob_entries(logprobs)
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])  # the characters it begins
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries],
            "text_offset": offsets,
        }
