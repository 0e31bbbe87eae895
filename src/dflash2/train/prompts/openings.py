"""Prompts that the model writes itself, by continuing an open user message (as in Magpie, arXiv 2406.08464)."""

import random
import re
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dflash2.api.prompt_files.prompts import Conversation, read_prompts
from dflash2.chat.request import ChatRequest
from dflash2.chat.tokenizer import Tokenizer
from dflash2.config.options import Effort, SamplingParams

# The shares of conversations that have a system prompt, and a second turn.
_WITH_SYSTEM_PROMPT = 0.1
_WITH_FOLLOW_UP = 0.12
_TO_LAST_SENTENCE_END = re.compile(r".*(?:[.?!](?=\s|$)|[\n\u3002\uff1f])", re.DOTALL)


def general_prompts() -> list[Conversation]:
    """A few complete prompts of the usual kinds."""
    return read_prompts(Path(__file__).with_name("general.txt"))


class Opening(NamedTuple):
    """A conversation whose last message is only begun. `params` sample the rest of it."""

    conversation: Conversation
    params: SamplingParams

    def as_input(self, tokenizer: Tokenizer) -> ChatRequest | str:
        """Without the tools, or the model may call one in the middle of the message."""
        given = self.conversation._replace(tools=None).as_input(tokenizer)
        return given if isinstance(given, str) else replace(given, ending="inside_message")

    def completed(self, rest: str, *, cut_short: bool) -> Conversation:
        if cut_short and (sentences := _TO_LAST_SENTENCE_END.match(rest)):
            rest = sentences[0]
        *earlier, last = self.conversation.messages
        text = (last["content"] + rest).rstrip() + ("\n```" if "```" in last["content"] else "")
        return self.conversation._replace(messages=[*earlier, {**last, "content": text}])


class Openings:
    """An endless supply. With `thinking_varies`, every other conversation has thinking on."""

    def __init__(self, held_out: int, *, chat: bool, thinking_varies: bool) -> None:
        self._lists = tomllib.loads(Path(__file__).with_name("openings.toml").read_text("utf-8"))
        self._chat = chat
        self._efforts: list[Effort | None] = ["none", "medium"] if thinking_varies else [None]
        general = general_prompts()
        spread = random.Random(0).sample(general, min(held_out, len(general)))
        self.held_out = [each._replace(effort=self._effort(index)) for index, each in enumerate(spread)]

    def take(self, start: int, count: int, seed: str) -> list[Opening]:
        return [self._opening(index, random.Random(f"{seed} {index}")) for index in range(start, start + count)]

    def _effort(self, index: int) -> Effort | None:
        return self._efforts[index % len(self._efforts)]

    def _opening(self, index: int, rng: random.Random) -> Opening:
        lists = self._lists

        def word(slot: re.Match[str]) -> str:
            return str(rng.randint(2, 60)) if slot[1] == "n" else rng.choice(lists["words"][slot[1]])

        def one_of(texts: list[str]) -> str:
            return re.sub(r"<(\w+)>", word, rng.choice(texts))

        kinds = [kind for kind in lists["kinds"].values() if kind["openings"] or self._chat]
        (kind,) = rng.choices(kinds, [kind["share"] for kind in kinds])
        tools = [] if kind["openings"] else rng.sample(lists["tools"], 2)
        messages = [{"role": "user", "content": one_of(kind["openings"] or rng.choice(tools)["openings"])}]
        follow_ups = []
        if self._chat and not tools:
            if rng.random() < _WITH_SYSTEM_PROMPT:
                messages.insert(0, {"role": "system", "content": one_of(lists["system_prompts"])})
            if rng.random() < _WITH_FOLLOW_UP:
                follow_ups.append(one_of(lists["follow_ups"]))
        params = SamplingParams(
            kind.get("most", 40),
            temperature=1.0,
            min_p=0.05,
            seed=rng.getrandbits(62),
            min_tokens=kind.get("least", 3),
            stop=kind.get("end", "\n"),
        )
        functions = list(map(_function, tools)) or None
        return Opening(Conversation([*messages], tuple(follow_ups), functions, effort=self._effort(index)), params)


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    """As in chat completions."""
    properties = {name: {"type": kind} for name, kind in tool["parameters"].items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": tool["name"], "description": tool["description"], "parameters": parameters}
    return {"type": "function", "function": function}
