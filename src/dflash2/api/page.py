"""What the page at / asks: a reply pass by pass, with or without speculation. It is no public API."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

from pydantic import Field

from dflash2.api.base import Body, Count, GenerationRequest, ResponseWriter, ServedModel, event
from dflash2.api.choices import Choice, Delta
from dflash2.api.objects import Json
from dflash2.api.openai_chat import ApiMessage, ChatConversation


class PageBody(Body):
    stream: Literal[True] = True
    messages: Annotated[list[ApiMessage], Field(min_length=1)]
    max_tokens: Count | None = None
    speculate: bool = True

    def request(self, served: ServedModel) -> GenerationRequest:
        params = self.sampling(served, max_tokens=self.max_tokens)
        return GenerationRequest([ChatConversation(messages=self.messages).chat], params, speculate=self.speculate)

    def writer(self, served: ServedModel, choices: Sequence[Choice]) -> "PageWriter":
        return PageWriter(self, served, choices)


class PageWriter(ResponseWriter[PageBody]):
    def whole(self) -> Json:
        return {"finish": self.choices[0].finish}

    def events(self, delta: Delta) -> Iterable[str]:
        for output in delta.outputs:
            drafted = [piece for piece in output.pieces if piece.drafted]
            sampled = output.pieces[len(drafted) :]
            yield event(
                {
                    "time": output.time,
                    "tokens": len(output.pieces),
                    "reasoning": ["".join(piece.reasoning for piece in pieces) for pieces in (drafted, sampled)],
                    "drafted": "".join(piece.content for piece in drafted),
                    "sampled": "".join(piece.content for piece in sampled),
                }
            )

    def closing(self) -> Iterable[str]:
        return [event(self.whole())]
