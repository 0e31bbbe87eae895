"""What the page at / asks: a reply pass by pass, with or without speculation. It is no public API."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

from pydantic import Field

from dflash2.chat.request import ChatRequest
from dflash2.server.apis.base import Body, Count, ResponseWriter, event
from dflash2.server.apis.chat import Turn
from dflash2.server.choices import Choice, Delta
from dflash2.server.errors import Json
from dflash2.server.service import Order, Service


class PageBody(Body):
    stream: Literal[True] = True
    messages: Annotated[list[Turn], Field(min_length=1)]
    max_tokens: Count | None = None
    speculate: bool = True

    def order(self, service: Service) -> Order:
        prompt = service.prompter.prompt(ChatRequest([turn.message() for turn in self.messages]))
        return Order([prompt], self.sampling(service, self.max_tokens), speculate=self.speculate)

    def writer(self, service: Service, choices: Sequence[Choice]) -> "PageWriter":
        return PageWriter(self, service, choices)


class PageWriter(ResponseWriter[PageBody]):
    def whole(self) -> Json:
        return {"answer": self._choices[0].text(), "finish": self._choices[0].finish}

    def events(self, delta: Delta) -> Iterable[str]:
        for each in delta.passes:
            yield event({"time": each.time, "tokens": [[piece.text, piece.drafted] for piece in each.pieces]})

    def closing(self) -> Iterable[str]:
        return [event(self.whole())]
