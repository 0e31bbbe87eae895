"""What the APIs have in common: a validated body that makes a generation request, and a writer of the response."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

from pydantic import AfterValidator, AliasChoices, AliasPath, ConfigDict, Field, model_validator

from dflash2.api.choices import Choice, Delta
from dflash2.api.conversation import ApiConversation
from dflash2.api.errors import ApiError
from dflash2.api.json_body import MAX_VALUES, parse_object
from dflash2.api.objects import ApiObject, Json
from dflash2.api.toolbox import ClientName, free_text
from dflash2.chat.request import ChatRequest
from dflash2.config.options import MAX_LOGPROBS, SamplingParams
from dflash2.errors import notices
from dflash2.replies import TokenLogprob
from dflash2.runner.parts import Part
from dflash2.runner.runner import Input, Runner

MAX_CHOICES = 16
_LEAST_TOP_P = 1e-9  # keeps the likeliest token alone, which is what clients mean by 0
# Options of llama.cpp and vLLM that we lack, each with the value that turns it off. Clients send them unasked.
_SWITCHED_OFF = {
    **dict.fromkeys(["mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "n_probs", "top_a"], 0),
    **dict.fromkeys(["typical_p", "tfs_z", "length_penalty", "best_of"], 1),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output"], False),
    "top_n_sigma": -1,
    "grammar": "",
}
# These only tune one of those, which is refused unless it is off.
_IDLE_SETTINGS = (
    "mirostat_tau",
    "mirostat_eta",
    "dry_base",
    "dry_allowed_length",
    "dry_penalty_last_n",
    "xtc_threshold",
    "dynatemp_exponent",
)

Count = Annotated[int, Field(ge=1)]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class ServedModel(NamedTuple):
    """What an API needs of the server."""

    name: str
    runner: Runner
    sampling: SamplingParams  # for a request that does not say
    ignored: Collection[str]  # options of requests that would otherwise be refused


@dataclass(frozen=True)
class GenerationRequest:
    """`n` replies to each of the inputs."""

    inputs: Sequence[Input]
    params: SamplingParams
    n: int = 1
    speculate: bool = True
    cache_salt: str = ""
    benchmark: bool = False


class ResponseFormat(ApiObject):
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


def _token_ids(biases: dict[str, float]) -> dict[int, float]:
    if not all(token.isdecimal() and len(token) < 12 for token in biases):
        raise ValueError("its keys must be token ids")
    return {int(token): bias for token, bias in biases.items()}


class Body(ApiObject, ABC):
    """A request. An unknown option might change the reply, so it is refused unless it is one of the `hints`."""

    model_config = ConfigDict(strict=True, extra="forbid")
    hints: ClassVar[Collection[str]] = ()  # what clients send unasked, and a reply can do without
    max_values: ClassVar[int] = MAX_VALUES

    model: str = ""  # any name means the one model
    stream: bool = False
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] = ""
    temperature: float | None = None
    top_p: Annotated[float, AfterValidator(lambda p: p or _LEAST_TOP_P)] | None = None
    top_k: Annotated[int, AfterValidator(lambda k: 0 if k == -1 else k)] | None = None
    min_p: float | None = None
    seed: int | None = None
    logit_bias: Annotated[dict[str, float], AfterValidator(_token_ids)] | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None  # llama.cpp's name for it
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: list[int] | None = None

    @classmethod
    def parse(cls, raw: bytes, ignored: Collection[str]) -> Self:
        return cls.read(parse_object(raw, cls.max_values), ignored)

    @classmethod
    def read(cls, given: Json, ignored: Collection[str]) -> Self:
        for option in (*cls.hints, *ignored):
            if _drop(given, option):
                note_ignored(option)
        return cls.validated({key: value for key, value in given.items() if not cls._changes_nothing(key, value)})

    @classmethod
    def _changes_nothing(cls, option: str, value: object) -> bool:
        return option not in cls.model_fields and (option in _IDLE_SETTINGS or value in ([], _SWITCHED_OFF.get(option)))

    @abstractmethod
    def request(self, served: ServedModel) -> GenerationRequest: ...

    @abstractmethod
    def writer(self, served: ServedModel, choices: Sequence[Choice]) -> "ResponseWriter[Any]": ...

    def sampling(self, served: ServedModel, **own: Any) -> SamplingParams:
        """The server's defaults, overridden by the fields that all APIs share and by an API's `own`, unless None."""
        given = {
            name: getattr(self, name) for name in Body.model_fields.keys() - {"model", "stream", "cache_salt"}
        } | own
        if (alias := given.pop("repeat_penalty")) is not None and self.repetition_penalty is None:
            given["repetition_penalty"] = alias
        stop = given.get("stop")
        given["stop"] = [each for each in (stop if isinstance(stop, list) else [stop]) if each] or None
        return replace(served.sampling, **{name: value for name, value in given.items() if value is not None})


class ConversationBody(Body, ApiConversation):
    def served_chat(self, served: ServedModel) -> ChatRequest:
        """The conversation, without the hints that this model cannot follow."""
        chat = self.chat
        reasoning = chat.reasoning
        if reasoning and reasoning.option in self.reasoning_hints and not served.runner.prompts.can_reason:
            self.ignored_hints.add(reasoning.option)
            chat = replace(chat, reasoning=None)
        for name in self.ignored_hints:
            note_ignored(name)
        return chat

    def client_name(self, call: Part) -> ClientName:
        return self.toolbox.client_names.get(call.name) or ClientName(call.name)

    def call_input(self, call: Part, added: str | None = None) -> str:
        """A call's arguments, or a custom tool's free text. With `added`, what that last piece of JSON adds to them."""
        if self.client_name(call).kind != "custom":
            return call.text if added is None else added
        earlier = "" if added is None else free_text(call.text.removesuffix(added))
        return free_text(call.text).removeprefix(earlier)


def _drop(given: Json, option: str) -> bool:
    """Remove an option, and return whether it was there. Dots lead into objects, as in `text.verbosity`."""
    found = given.pop(option, None) is not None
    outer, _, inner = option.partition(".")
    return _drop(given[outer], inner) or found if inner and isinstance(given.get(outer), dict) else found


B = TypeVar("B", bound=Body, covariant=True)


class ResponseWriter(ABC, Generic[B]):
    """Writes a response whole, or as server-sent events: the opening, each delta's, then the closing or a failure."""

    def __init__(self, body: B, served: ServedModel, choices: Sequence[Choice]) -> None:
        self.body = body
        self.choices = choices
        self._served = served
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

    def keep_alive(self) -> Iterable[str]:
        """What a silent stream sends. Clients' timers miss a comment, so an API sends an event if it has one."""
        return [": working\n\n"]

    def closing(self) -> Iterable[str]:
        return ()

    def failure(self, error: ApiError) -> Iterable[str]:
        return [event(error.openai())]

    def _logprob_entries(self, logprobs: Iterable[TokenLogprob]) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            token_bytes = list(self._served.runner.vocabulary().token_bytes(token))
            return {"token": token_text(self._served, token), "logprob": logprob, "bytes": token_bytes}

        return [
            entry(each.token_id, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top_logprobs.items()]}
            for each in logprobs
        ]


def token_text(served: ServedModel, token: int) -> str:
    return served.runner.vocabulary().token_bytes(token).decode(errors="backslashreplace")


def event(data: Json) -> str:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


@cache
def note_ignored(name: str) -> None:
    """Warn once for each name. The names are this package's own, or were given to --ignore."""
    notices.warning("`%s` has no effect here, and is passed over in every request that has it.", name)
