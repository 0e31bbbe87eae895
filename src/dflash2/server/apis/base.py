"""What the APIs have in common: a validated body that makes a generation request, and a writer of the response."""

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

from dflash2.chat.messages import NO_PARAMETERS
from dflash2.chat.tools import Tool
from dflash2.config.options import MAX_LOGPROBS, SamplingParams
from dflash2.replies import TokenLogprob
from dflash2.server.choices import Choice, Delta
from dflash2.server.errors import ApiError, Json
from dflash2.server.service import GenerationRequest, Service

MAX_CHOICES = 16
_UNION_MEMBER = re.compile(r"[A-Z]|.*\[|(str|int|bool)$")  # as pydantic names one, on the way to a field
_ESCAPES = re.compile(rb"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f][\da-f]{2}))", re.IGNORECASE)
_MEDIA = re.compile("image|audio|video|file|document")
_LEAST_TOP_P = 1e-9  # keeps the likeliest token alone, which is what clients mean by 0


def as_blocks(content: object) -> object:
    if not isinstance(content, str | list):
        raise ValueError("give text, or a list of blocks")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ApiObject(BaseModel):
    """An object inside a request. Clients send back what they were given, so other keys are ignored."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _normalised(cls, given: object) -> object:
        """Null stands for an absent key, and some languages write 2 as 2.0."""
        if not isinstance(given, dict):
            return given
        return {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in given.items() if v is not None}


class TextBlock(ApiObject):
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


Texts = Annotated[list[TextBlock], BeforeValidator(as_blocks)]
Count = Annotated[int, Field(ge=1)]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


def joined(blocks: Iterable[TextBlock]) -> str:
    return "\n".join(block.text for block in blocks)


class Format(ApiObject):
    """What an answer must look like, in OpenAI's APIs."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = Field(
        default=None, validation_alias=AliasChoices(AliasPath("json_schema", "schema"), "schema")
    )

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("give the schema as `json_schema.schema` or `schema`")
        if self.type == "text" and self.json_schema is not None:
            raise ValueError("a schema needs the `type` 'json_schema'")
        return self

    def required_schema(self) -> Json | None:
        return {"type": "object"} if self.type == "json_object" and self.json_schema is None else self.json_schema


Parameters = Annotated[Json, AfterValidator(lambda schema: schema or dict(NO_PARAMETERS))]


class Function(ApiObject):
    name: str
    description: str = ""
    parameters: Parameters = Field(
        default_factory=dict, validate_default=True, validation_alias=AliasChoices("parameters", "input_schema")
    )
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


def _token_ids(biases: dict[str, float]) -> dict[int, float]:
    if not all(token.isdecimal() and len(token) < 12 for token in biases):
        raise ValueError("its keys must be token ids")
    return {int(token): bias for token, bias in biases.items()}


class Body(ApiObject, ABC):
    """A request. An unknown option might change the reply, so it is refused unless it is one of `ignored_options`."""

    model_config = ConfigDict(strict=True, extra="forbid")
    ignored_options: ClassVar[Collection[str]] = ()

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
    min_tokens: int | None = None
    ignore_eos: bool | None = None

    @classmethod
    def parse(cls, raw: bytes, ignored: Collection[str]) -> Self:
        try:
            given = pydantic_core.from_json(_repaired_json(raw), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object.")
        for option in (*cls.ignored_options, *ignored):
            _drop(given, option)
        try:
            return cls.model_validate({k: v for k, v in given.items() if k in cls.model_fields or v != []})
        except ValidationError as error:
            raise _refusal(error) from None

    @abstractmethod
    def request(self, service: Service) -> GenerationRequest: ...

    @abstractmethod
    def writer(self, service: Service, choices: Sequence[Choice]) -> "ResponseWriter[Any]": ...

    def sampling(self, service: Service, **own: Any) -> SamplingParams:
        """The server's defaults, overridden by the fields that all APIs share and by an API's `own`, unless None."""
        given = {name: getattr(self, name) for name in Body.model_fields.keys() - {"model", "stream"}} | own
        stop = given.get("stop")
        given["stop"] = [each for each in (stop if isinstance(stop, list) else [stop]) if each] or None
        return replace(service.settings.sampling, **{name: value for name, value in given.items() if value is not None})


def _repaired_json(raw: bytes) -> bytes:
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
    """Writes a response whole, or as server-sent events: the opening, each delta's, then the closing or a failure."""

    def __init__(self, body: B, service: Service, choices: Sequence[Choice]) -> None:
        self.body = body
        self.choices = choices
        self._service = service
        self._id = secrets.token_hex(12)
        self._created = int(time.time())

    @property
    def finished(self) -> bool:
        return all(choice.reply for choice in self.choices)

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

    def _logprob_entries(self, logprobs: Iterable[TokenLogprob]) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            token_bytes = self._service.runner.vocabulary().token_bytes(token)
            return {
                "token": token_bytes.decode(errors="backslashreplace"),
                "logprob": logprob,
                "bytes": list(token_bytes),
            }

        return [
            entry(each.token_id, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top_logprobs.items()]}
            for each in logprobs
        ]


def event(data: Json) -> str:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"
