"""What the APIs have in common: a validated body that makes an order, and a writer of its answer."""

import codecs
import json
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

import pydantic_core
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from dflash2.chat.tools import Tool, parsed
from dflash2.config.options import SamplingParams
from dflash2.server.choices import Choice, Delta, Scored
from dflash2.server.errors import ApiError, Json
from dflash2.server.service import Order, Service

MAX_CHOICES, MAX_LOGPROBS = 16, 20
_UNION_MEMBER = re.compile(r"[A-Z]|.*\[|(str|int|bool)$")  # as pydantic names one, on the way to a field
_ESCAPES = re.compile(rb"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f][\da-f]{2}))", re.IGNORECASE)
_MEDIA = re.compile("image|audio|video|file|document")
_LEAST_TOP_P = 1e-9  # keeps the likeliest token alone, which is what clients mean by 0


def as_blocks(content: object) -> object:
    if not isinstance(content, str | list):
        raise ValueError("give text, or a list of blocks")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Schema(BaseModel):
    """An object inside a request. Clients send back what they were given, so other keys are passed over."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _tidied(cls, given: object) -> object:
        """Null stands for an absent key, and some languages write 2 as 2.0."""
        if not isinstance(given, dict):
            return given
        return {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in given.items() if v is not None}


class TextBlock(Schema):
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


Texts = Annotated[list[TextBlock], BeforeValidator(as_blocks)]
Count = Annotated[int, Field(ge=1)]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


def joined(blocks: Iterable[TextBlock]) -> str:
    return "\n".join(block.text for block in blocks)


class Format(Schema):
    """What an answer must look like, in OpenAI's APIs."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    shape: Json | None = Field(
        default=None, validation_alias=AliasChoices(AliasPath("json_schema", "schema"), "schema")
    )

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.type == "json_schema" and self.shape is None:
            raise ValueError("give the schema as `json_schema.schema` or `schema`")
        if self.type == "text" and self.shape is not None:
            raise ValueError("a schema needs the `type` 'json_schema'")
        return self

    def demanded(self) -> Json | None:
        return {"type": "object"} if self.type == "json_object" and self.shape is None else self.shape


Parameters = Annotated[Json, AfterValidator(lambda schema: schema or {"type": "object", "properties": {}})]


class Function(Schema):
    name: str
    description: str = ""
    parameters: Parameters = Field(
        default_factory=dict, validate_default=True, validation_alias=AliasChoices("parameters", "input_schema")
    )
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


class Body(Schema, ABC):
    """A request. An unknown option might change the reply, so it is refused unless it is listed as `harmless`."""

    model_config = ConfigDict(strict=True, extra="forbid")
    harmless: ClassVar[Collection[str]] = ()

    model: str = ""  # any name means the one model
    stream: bool = False
    temperature: float | None = None
    top_p: Annotated[float, AfterValidator(lambda p: p or _LEAST_TOP_P)] | None = None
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
            given = pydantic_core.from_json(_mended(raw), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object.")
        for option in (*cls.harmless, *ignored):
            _drop(given, option)
        try:
            return cls.model_validate({k: v for k, v in given.items() if k in cls.model_fields or v != []})
        except ValidationError as error:
            raise _refusal(error) from None

    @abstractmethod
    def order(self, service: Service) -> Order: ...

    @abstractmethod
    def writer(self, service: Service, choices: Sequence[Choice]) -> "ResponseWriter[Any]": ...

    def sampling(self, service: Service, max_tokens: int | None, stop: str | list[str] | None = None) -> SamplingParams:
        given = {name: getattr(self, name) for name in Body.model_fields.keys() - {"model", "stream"}}
        stops = [each for each in ([stop] if isinstance(stop, str) else stop or ()) if each]
        given |= {"max_tokens": max_tokens, "stop": stops or None}
        return replace(service.settings.sampling, **{name: value for name, value in given.items() if value is not None})


def _mended(raw: bytes) -> bytes:
    """Windows tools write a byte order mark, and JavaScript leaves half a surrogate pair where it cuts a string."""
    return _ESCAPES.sub(lambda found: rb"\ufffd" if found[1] else found[0], raw.removeprefix(codecs.BOM_UTF8))


def _drop(given: Json, option: str) -> None:
    """Dots lead into objects, as in `text.verbosity`."""
    given.pop(option, None)
    outer, _, inner = option.partition(".")
    if inner and isinstance(given.get(outer), dict):
        _drop(given[outer], inner)


def _refusal(error: ValidationError) -> ApiError:
    """Of a union's several complaints, the deepest is the one about the form that was meant."""
    faults = error.errors(include_url=False)
    fault = max((each for each in faults if each["loc"][:1] == faults[0]["loc"][:1]), key=lambda each: len(each["loc"]))
    steps = (step for step in fault["loc"] if isinstance(step, int) or not _UNION_MEMBER.match(step))
    name = ".".join(map(str, steps if len(fault["loc"]) > 1 else fault["loc"]))[:100]
    if fault["type"] == "extra_forbidden":  # all at once, or each would cost a restart
        names = [str(each["loc"][0])[:100] for each in faults if each["type"] == "extra_forbidden"][:16]
        verb, them = ("are", "them") if names[1:] else ("is", "it")
        message = f"`{'`, `'.join(names)}` {verb} not supported. Leave {them} out, or {_restart(*names)}."
    elif fault["type"] == "missing":
        message = f"`{name}` is missing. Add it."
    elif fault["type"] in ("model_type", "model_attributes_type", "dict_type"):
        message = f"`{name}` must be an object, not {fault['input']!r:.60}."
    elif fault["type"] == "literal_error":
        advice = _advice(fault["input"], expected := fault["ctx"]["expected"])
        if " or " not in expected and not name.endswith(".type"):  # an option of which only the default is supported
            advice += f", or {_restart(name)}"
        message = f"`{name}` cannot be {fault['input']!r:.60} here. {advice}."
    elif fault["type"] == "union_tag_invalid":
        tag = fault["ctx"]["tag"]
        message = f"`{name}` cannot have type {tag!r:.60} here. {_advice(tag, fault['ctx']['expected_tags'])}."
    else:
        message = f"`{name}` is wrong: {fault['msg'].removeprefix('Value error, ')}."
    return ApiError(400, message, param=name)


def _advice(given: object, expected: str) -> str:
    is_media = "'input_text'" in expected and _MEDIA.search(str(given))
    return "This server reads only text, so leave it out" if is_media else f"Use {expected}"


def _restart(*options: str) -> str:
    return "start the server with " + " ".join(f"--ignore {option}" for option in options)


B = TypeVar("B", bound=Body, covariant=True)


class ResponseWriter(ABC, Generic[B]):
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
