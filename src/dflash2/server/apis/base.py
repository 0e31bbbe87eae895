"""What the APIs have in common: a validated body that makes an order, and a writer of its answer."""

import json
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

import pydantic_core
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from dflash2.config.options import SamplingParams
from dflash2.server.choices import Choice, Delta, Scored
from dflash2.server.errors import ApiError, Json
from dflash2.server.service import Order, Service
from dflash2.text.tools import Tool, parsed

MAX_CHOICES, MAX_LOGPROBS = 16, 20
_UNION_MEMBER = re.compile(r"[A-Z]|.*\[|(str|int|bool)$")  # as pydantic names one, on the way to a field


def as_blocks(content: object) -> object:
    if not isinstance(content, str | list):
        raise ValueError("give text, or a list of blocks")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Shape(BaseModel):
    """An object inside a request. Clients send back what they were given, so other keys are passed over."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class TextBlock(Shape):
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


Texts = Annotated[list[TextBlock], BeforeValidator(as_blocks)]
Count = Annotated[int, Field(ge=1)]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


def joined(blocks: Iterable[TextBlock]) -> str:
    return "\n".join(block.text for block in blocks)


class Function(Shape):
    name: str
    description: str = ""
    parameters: Json = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


def past_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """A call in the history, as chat templates take it. Arguments that are no object stay visible as they were."""
    value = parsed(arguments or "{}") if isinstance(arguments, str) else arguments
    value = value if isinstance(value, dict) else {"arguments": arguments}
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": value}}


def assistant_turn(text: str, reasoning: str, calls: Sequence[Json]) -> Json:
    """Templates test whether these keys are present, so empty ones are left out."""
    extras = {"reasoning_content": reasoning, "tool_calls": list(calls)}
    return {"role": "assistant", "content": text} | {key: value for key, value in extras.items() if value}


def _token_ids(biases: dict[str, float]) -> dict[int, float]:
    if not all(token.isdecimal() and len(token) < 12 for token in biases):
        raise ValueError("its keys must be token ids")
    return {int(token): bias for token, bias in biases.items()}


class Body(Shape, ABC):
    """A request. An unknown option might change the reply, so it is refused unless it is listed as `harmless`."""

    model_config = ConfigDict(strict=True, extra="forbid")
    harmless: ClassVar[Collection[str]] = ()

    model: str = ""  # any name means the one model
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, AfterValidator(lambda k: 0 if k == -1 else k)] | None = None
    min_p: float | None = None
    seed: int | None = None
    logit_bias: Annotated[dict[str, float], AfterValidator(_token_ids)] | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    @classmethod
    def parse(cls, raw: bytes, ignored: Collection[str]) -> Self:
        try:
            given = pydantic_core.from_json(raw, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object.")
        try:
            return cls.model_validate({k: v for k, v in given.items() if k not in cls.harmless and k not in ignored})
        except ValidationError as error:
            raise _refusal(error) from None

    @abstractmethod
    def order(self, service: Service) -> Order: ...

    @abstractmethod
    def writer(self, service: Service, choices: Sequence[Choice]) -> "Writer[Any]": ...

    def sampling(self, service: Service, max_tokens: int | None, stop: str | list[str] | None = None) -> SamplingParams:
        given = {name: getattr(self, name) for name in Body.model_fields.keys() - {"model", "stream"}}
        given |= {"max_tokens": max_tokens, "stop": stop or None}
        return replace(service.settings.sampling, **{name: value for name, value in given.items() if value is not None})


def _refusal(error: ValidationError) -> ApiError:
    """Of a union's several complaints, the deepest is the one about the form that was meant."""
    faults = error.errors(include_url=False)
    fault = max((each for each in faults if each["loc"][:1] == faults[0]["loc"][:1]), key=lambda each: len(each["loc"]))
    steps = (step for step in fault["loc"] if isinstance(step, int) or not _UNION_MEMBER.match(step))
    name = ".".join(map(str, steps if len(fault["loc"]) > 1 else fault["loc"]))[:100]
    if fault["type"] == "extra_forbidden":
        message = f"`{name}` is not supported. Leave it out, or start the server with --ignore and its name."
    elif fault["type"] == "missing":
        message = f"`{name}` is missing. Add it."
    elif fault["type"] == "literal_error":
        message = f"`{name}` cannot be {fault['input']!r:.60} here. Use {fault['ctx']['expected']}."
    elif fault["type"] == "union_tag_invalid":
        message = f"`{name}` cannot have type {fault['ctx']['tag']!r:.60} here. Use {fault['ctx']['expected_tags']}."
    else:
        message = f"`{name}` is wrong: {fault['msg'].removeprefix('Value error, ')}."
    return ApiError(400, message, param=name)


B = TypeVar("B", bound=Body, covariant=True)


class Writer(ABC, Generic[B]):
    """Writes an answer whole, or as server-sent events: the opening, each delta's, then the closing or a failure."""

    def __init__(self, body: B, service: Service, choices: Sequence[Choice]) -> None:
        self.body, self._service, self._choices = body, service, choices
        self._id, self._created = secrets.token_hex(12), int(time.time())

    @property
    def finished(self) -> bool:
        return all(choice.reply for choice in self._choices)

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def events(self, delta: Delta) -> Iterable[str]: ...

    def opening(self) -> Iterable[str]:
        return ()

    def closing(self) -> Iterable[str]:
        return ()

    def failure(self, error: ApiError) -> Iterable[str]:
        return [event(error.openai())]

    def _logprobs(self, scores: Iterable[Scored]) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            spelling = self._service.vocabulary().spelling(token)
            return {"token": spelling.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(spelling)}

        return [
            entry(token, logprobs.chosen) | {"top_logprobs": [entry(*rival) for rival in logprobs.top.items()]}
            for token, logprobs in scores
        ]


def event(data: Json) -> str:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"
