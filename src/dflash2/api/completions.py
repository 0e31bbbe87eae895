"""OpenAI's /v1/completions: raw text or token ids, without the chat template."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, cast

from pydantic import Field

from dflash2.api.base import GenerationRequest, ServedModel, TopLogprobs, token_text
from dflash2.api.choice_lists import OPENAI_HINTS, ListBody, ListWriter
from dflash2.api.choices import Choice, Delta
from dflash2.api.errors import ApiError
from dflash2.api.json_body import MAX_TOKEN_IDS
from dflash2.api.objects import Json
from dflash2.replies import TokenLogprob

MAX_PROMPT_LOGPROBS = 1 << 18  # in one response, alternatives included


class CompletionBody(ListBody):
    hints = OPENAI_HINTS
    max_values = MAX_TOKEN_IDS

    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: TopLogprobs | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None  # 0 only scores the prompt
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: str = ""

    @property
    def prompts(self) -> list[str | list[int]]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return cast(list[str | list[int]], self.prompt if several else [self.prompt])

    def request(self, served: ServedModel) -> GenerationRequest:
        if self.max_tokens == 0 and not self.echo:
            raise ApiError(400, "`max_tokens` can be 0 only with `echo`. Give 1 or more.", param="max_tokens")
        params = self.sampling(
            served,
            max_tokens=1 if self.max_tokens == 0 else self.max_tokens,
            stop=self.stop,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
        )
        if not self.suffix:
            return GenerationRequest(self.prompts, params, self.n)
        if self.echo or len(self.prompts) > 1 or not isinstance(prefix := self.prompts[0], str):
            raise ApiError(400, "`suffix` needs one prompt, as text, and no `echo`.", param="suffix")
        infill = served.runner.prompts.infill
        return GenerationRequest([infill.tokens(prefix, self.suffix)], infill.stopping(params), self.n)

    def writer(self, served: ServedModel, choices: Sequence[Choice]) -> "CompletionWriter":
        if self.echo and self.logprobs is not None:
            count = sum(choice.prompt_tokens for choice in choices) * (1 + self.logprobs)
            if count > MAX_PROMPT_LOGPROBS:
                message = f"`echo` asks for {count:,} logprobs, and the limit is {MAX_PROMPT_LOGPROBS:,}."
                raise ApiError(400, f"{message} Send fewer prompts at once, or lower `logprobs`.", param="echo")
        for choice in choices:
            choice.prompt_only = self.max_tokens == 0
        return CompletionWriter(self, served, choices)


class CompletionWriter(ListWriter[CompletionBody]):
    id_prefix = "cmpl-"
    objects = ("text_completion", "text_completion")
    empty_chunk: ClassVar[Json] = {"text": ""}

    def __init__(self, body: CompletionBody, served: ServedModel, choices: Sequence[Choice]) -> None:
        super().__init__(body, served, choices)
        self._offsets: Counter[Choice] = Counter()
        self._unechoed = set(choices if body.echo else ())

    def _whole_choice(self, choice: Choice) -> Json:
        return self._fields(choice, choice.text(), choice.logprobs)

    def _chunk_choice(self, delta: Delta) -> Json | None:
        if not (delta.parts or delta.logprobs or delta.choice in self._unechoed):
            return None
        return self._fields(delta.choice, "".join(part.text for part in delta.parts), delta.logprobs)

    def _fields(self, choice: Choice, text: str, logprobs: Sequence[TokenLogprob]) -> Json:
        """With `echo`, a choice's first text and logprobs begin with those of its prompt."""
        echoed = choice.generation.prompt.tokens if choice in self._unechoed else []
        self._unechoed.discard(choice)
        prompt = self._prompt_text(choice) if echoed else ""
        if self.body.logprobs is None:
            return {"text": prompt + text, "logprobs": None}
        # The prompt's text may lack a token that its ids have, such as BOS. The reply's offsets start where it ends.
        self._offsets[choice] += len(prompt) - sum(map(self._characters, echoed))
        tokens = [*echoed, *(each.token_id for each in logprobs)]
        scored = [*choice.generation.prompt_logprobs, *logprobs] if echoed else logprobs
        unscored = [None] * (len(tokens) - len(scored))  # nothing comes before a prompt's first token
        offsets = []
        for token in tokens:
            offsets.append(max(self._offsets[choice], 0))
            self._offsets[choice] += self._characters(token)
        table = {
            "tokens": [token_text(self._served, token) for token in tokens],
            "token_logprobs": [*unscored, *(each.logprob for each in scored)],
            "top_logprobs": [*unscored, *map(self._alternatives, scored)],
            "text_offset": offsets,
        }
        return {"text": prompt + text, "logprobs": table}

    def _prompt_text(self, choice: Choice) -> str:
        given = self.body.prompts[choice.index // self.body.n]
        tokenizer = self._served.runner.tokenizer
        return given if isinstance(given, str) else tokenizer.decode(given, keep=tokenizer.special_tokens)

    def _alternatives(self, scored: TokenLogprob) -> dict[str, float]:
        """The top logprobs by each token's text. If tokens share a text, the likeliest counts."""
        alternatives: dict[str, float] = {}
        for token, logprob in scored.top_logprobs.items():
            alternatives.setdefault(token_text(self._served, token), logprob)
        return alternatives

    def _characters(self, token: int) -> int:
        """The number of characters that begin in the token."""
        return sum(byte & 0xC0 != 0x80 for byte in self._served.runner.vocabulary().token_bytes(token))
