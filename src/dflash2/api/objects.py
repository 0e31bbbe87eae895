"""Objects inside a request body: how all are validated, and the parts of content that the APIs share."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema

from dflash2.errors import FieldError

Json = dict[str, Any]

_UNION_MEMBER = re.compile(r"[A-Z]|.*\[|(str|int|bool)$")  # as pydantic names one, on the way to a field


def _fail_fast(schema: object) -> None:
    if isinstance(schema, dict) and schema.get("type") in ("list", "dict"):
        schema["fail_fast"] = True
    if isinstance(schema, dict | list | tuple):
        for child in schema.values() if isinstance(schema, dict) else schema:
            _fail_fast(child)


class ApiObject(BaseModel):
    """Clients send back what they were given, so other keys are ignored."""

    model_config = ConfigDict(strict=True)

    @classmethod
    def validated(cls, given: Json) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error) from None

    @model_validator(mode="before")
    @classmethod
    def _normalised(cls, given: object) -> object:
        """Null stands for an absent key, and some languages write 2 as 2.0."""
        if not isinstance(given, dict):
            return given
        return {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in given.items() if v is not None}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /) -> CoreSchema:
        """Stop at the first bad entry of every list and dict. An error for each entry would take a kilobyte."""
        schema = handler(source)
        _fail_fast(schema)
        return schema


class TextPart(ApiObject):
    """Codex's agents pass each other `encrypted_content`, which is plain text since this server encrypts nothing."""

    type: Literal["text", "input_text", "output_text", "reasoning_text", "refusal", "encrypted_content"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal", "encrypted_content"))


class MediaPart(ApiObject):
    """A picture, a sound or a file. The model reads a placeholder for it, unless it is a document of plain text."""

    type: Literal["image", "image_url", "input_image", "input_audio", "video_url", "file", "input_file", "document"]
    source_type: str = Field("", validation_alias=AliasPath("source", "type"))
    data: str = Field("", validation_alias=AliasPath("source", "data"))

    @property
    def is_text(self) -> bool:
        return self.source_type == "text"

    @property
    def kind(self) -> str:
        return self.type.removeprefix("input_").removesuffix("_url")

    @property
    def text(self) -> str:
        return self.data if self.is_text else f"[{self.kind} omitted: this model reads only text]"


def as_parts(content: object) -> object:
    if not isinstance(content, str | list):
        raise ValueError("give text, or a list of content parts")
    parts = (
        {"text": each} if isinstance(each, str) else each
        for each in ([content] if isinstance(content, str) else content)
    )
    return [{"type": "text"} | each if isinstance(each, dict) and "text" in each else each for each in parts]


Content = Annotated[list[Annotated[TextPart | MediaPart, Field(discriminator="type")]], BeforeValidator(as_parts)]


def joined(parts: Iterable[TextPart | MediaPart]) -> str:
    return "\n".join(part.text for part in parts)


# Options of vLLM and llama.cpp, with what serves here.
_EQUIVALENTS = {
    "guided_json": "`response_format`",
    "structured_outputs": "`response_format`",
    "json_schema": "`response_format`",
    "n_predict": "`max_tokens`",
    "prompt_logprobs": "`echo` with `logprobs`, in text completions",
}


def _refusal(error: ValidationError) -> FieldError:
    """Of a union's several complaints, the deepest is the one about the form that was meant."""
    faults = error.errors(include_url=False)
    fault = max((each for each in faults if each["loc"][:1] == faults[0]["loc"][:1]), key=lambda each: len(each["loc"]))
    steps = (step for step in fault["loc"] if isinstance(step, int) or not _UNION_MEMBER.match(step))
    name = ".".join(map(str, steps if len(fault["loc"]) > 1 else fault["loc"]))[:100]
    if fault["type"] == "extra_forbidden":
        names = [str(each["loc"][0])[:100] for each in faults if each["type"] == "extra_forbidden"][:16]
        verb, them = ("are", "them") if names[1:] else ("is", "it")
        message = f"`{'`, `'.join(names)}` {verb} not supported. Leave {them} out."
        message += "".join(f" For `{each}`, use {_EQUIVALENTS[each]}." for each in names if each in _EQUIVALENTS)
    elif fault["type"] == "none_required":
        message = f"`{name}` is not supported. Leave it out."
    elif fault["type"] == "missing":
        message = f"`{name}` is missing. Add it."
    elif fault["type"] == "union_tag_not_found":
        message = f"`{name}.type` is missing. Add it."
    elif fault["type"] == "too_short":
        message = f"`{name}` is empty. Give at least one entry."
    elif fault["type"] == "list_type":
        message = f"`{name}` must be a list, not {fault['input']!r:.60}."
    elif fault["type"] in ("model_type", "model_attributes_type", "dict_type"):
        message = f"`{name}` must be an object, not {fault['input']!r:.60}."
    elif fault["type"] == "literal_error":
        message = f"`{name}` cannot be {fault['input']!r:.60} here. Use {fault['ctx']['expected']}."
    elif fault["type"] == "union_tag_invalid":
        message = f"`{name}` cannot have type {fault['ctx']['tag']!r:.60} here. Use {fault['ctx']['expected_tags']}."
    else:
        message = f"`{name}` is wrong: {fault['msg'].removeprefix('Value error, ')}."
    return FieldError(message, name)
