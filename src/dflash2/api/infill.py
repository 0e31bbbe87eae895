"""llama.cpp's /infill, which editors ask for the code at the cursor."""

from collections.abc import Iterable, Sequence
from typing import Annotated

from pydantic import AliasChoices, Field

from dflash2.api.base import Body, GenerationRequest, ResponseWriter, ServedModel, event
from dflash2.api.choices import Choice, Delta
from dflash2.api.objects import ApiObject, Json


class OtherFile(ApiObject):
    filename: str = ""
    text: str


class InfillBody(Body):
    # llama.vim and llama.vscode send these.
    hints = (
        "cache_prompt",
        "id_slot",
        "n_indent",
        "response_fields",
        "samplers",
        "t_max_predict_ms",
        "t_max_prompt_ms",
    )

    input_prefix: str
    input_suffix: str
    input_extra: list[OtherFile] = Field(default_factory=list)
    prompt: str = ""  # the cursor's line, up to the cursor
    # -1 sets no limit, and 0 only fills the prefix cache.
    n_predict: Annotated[int, Field(ge=-1, validation_alias=AliasChoices("n_predict", "max_tokens"))] = -1
    stop: str | list[str] | None = None

    def request(self, served: ServedModel) -> GenerationRequest:
        infill = served.runner.prompts.infill
        files = [(each.filename, each.text) for each in self.input_extra]
        tokens = infill.tokens(self.input_prefix + self.prompt, self.input_suffix, files)
        params = self.sampling(served, max_tokens=None if self.n_predict < 0 else self.n_predict or 1, stop=self.stop)
        return GenerationRequest([tokens], infill.stopping(params))

    def writer(self, served: ServedModel, choices: Sequence[Choice]) -> "InfillWriter":
        choices[0].prompt_only = not self.n_predict
        return InfillWriter(self, served, choices)


class InfillWriter(ResponseWriter[InfillBody]):
    def whole(self) -> Json:
        (choice,) = self.choices
        word = choice.generation.stop_string
        return {
            "content": choice.text(),
            "model": self._served.name,
            "stop": True,
            "stop_type": "limit" if choice.finish == "length" else "word" if word else "eos",
            "stopping_word": word or "",
            "truncated": False,
            "tokens_evaluated": choice.prompt_tokens,
            "tokens_cached": choice.usage.cached,
            "tokens_predicted": choice.usage.tokens,
        }

    def events(self, delta: Delta) -> Iterable[str]:
        if text := "".join(part.text for part in delta.parts):
            yield event({"content": text, "stop": False})

    def closing(self) -> Iterable[str]:
        return [event(self.whole() | {"content": ""})]
