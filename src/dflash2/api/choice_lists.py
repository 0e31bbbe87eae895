"""The frame that OpenAI's chat and text completions share: a list of choices, and their usage."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import ClassVar, TypeVar

from pydantic import Field

from dflash2.api.base import Body, Choices, Count, ResponseWriter, event
from dflash2.api.choices import Choice, Delta
from dflash2.api.objects import ApiObject, Json

OPENAI_HINTS = (
    *("user", "metadata", "store", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt"),
)


class StreamOptions(ApiObject):
    include_usage: bool = False


class ListBody(Body):
    n: Choices = 1
    max_tokens: Count | None = None
    stop: str | list[str] | None = None
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


B = TypeVar("B", bound=ListBody)


class ListWriter(ResponseWriter[B]):
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # what the answer and a chunk are called
    empty_chunk: ClassVar[Json]

    @abstractmethod
    def _whole_choice(self, choice: Choice) -> Json: ...

    @abstractmethod
    def _chunk_choice(self, delta: Delta) -> Json | None:
        """What a chunk says of the choice, if anything has changed."""

    def whole(self) -> Json:
        entries = [self._choice_fields(choice) | self._whole_choice(choice) for choice in self.choices]
        return self._envelope(self.objects[0], entries) | {"usage": self._usage()}

    def events(self, delta: Delta) -> Iterable[str]:
        if change := self._chunk_choice(delta):
            yield self._chunk(delta.choice, change | {"finish_reason": None})
        if delta.choice.finish:  # in a chunk of its own, as clients are used to
            yield self._chunk(delta.choice, self.empty_chunk)

    def closing(self) -> Iterable[str]:
        if self.body.stream_options.include_usage:
            yield event(self._envelope(self.objects[1], []) | {"usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _chunk(self, choice: Choice, change: Json) -> str:
        return event(self._envelope(self.objects[1], [self._choice_fields(choice) | change]))

    def _choice_fields(self, choice: Choice) -> Json:
        return {"index": choice.index, "finish_reason": choice.finish}

    def _envelope(self, name: str, entries: list[Json]) -> Json:
        head = {"id": self.id_prefix + self._id, "object": name, "created": self._created}
        return head | {"model": self._served.name, "choices": entries}

    def _usage(self) -> Json:
        choices = self.choices
        firsts = self.choices[:: self.body.n]
        prompt = sum(choice.prompt_tokens for choice in firsts)
        completion = sum(choice.usage.tokens for choice in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.usage.cached for choice in firsts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(choice.usage.reasoning for choice in choices),
                "accepted_prediction_tokens": sum(choice.usage.accepted for choice in choices),
                "rejected_prediction_tokens": sum(choice.usage.drafted - choice.usage.accepted for choice in choices),
            },
        }
