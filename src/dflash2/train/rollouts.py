"""Rollouts: the target generates replies, and the hidden states of the same passes become training samples."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash2.config.options import SamplingParams
from dflash2.config.training import TrainSettings
from dflash2.core import Request
from dflash2.data.prompts import Conversation
from dflash2.engine.engine import Engine
from dflash2.errors import ContextLengthError, DFlash2Error
from dflash2.loader.model import LoadedModel
from dflash2.speculation.null import NullProposer
from dflash2.speculation.replay import Transcript


@dataclass(frozen=True)
class Sample(Transcript):
    """A prompt and its reply. The loss covers only the reply, with its end token."""

    # The target's final states, [reply tokens - 1, hidden], from the reply's first token on. Through the
    # LM head they give the soft label of each next token, and they take far less memory than logits would.
    finals: Tensor


class _Recorder(NullProposer):
    """A proposer that drafts nothing, and records each request's hidden states. The last tap is the final state."""

    def __init__(self, taps: tuple[int, ...]) -> None:
        self.taps = taps
        self.closed: list[Sample] = []
        self._open: dict[Request, tuple[int, list[Tensor]]] = {}

    def open(self, request: Request) -> None:
        self._open[request] = len(request.tokens), []

    def rewind(self, request: Request, length: int) -> None:
        raise AssertionError("A sample needs the features of its whole prompt.")

    def observe(self, request: Request, features: Tensor) -> None:
        self._open[request][1].append(features.to(torch.bfloat16))

    def close(self, request: Request) -> None:
        start, parts = self._open.pop(request)
        if len(request.tokens) > start + 1:
            states = torch.cat(parts).cpu()
            hidden = states.shape[1] // len(self.taps)
            features = states[:, :-hidden].contiguous()
            finals = states[start:, -hidden:].contiguous()
            self.closed.append(Sample(torch.tensor(request.tokens), start, features, finals))


class Rollouts:
    def __init__(
        self, loaded: LoadedModel, taps: tuple[int, ...], settings: TrainSettings, batch_requests: int
    ) -> None:
        self._loaded = loaded
        self._settings = settings
        self._recorder = _Recorder((*taps, loaded.target.layer_count - 1))
        self._engine = Engine(loaded.target, self._recorder, loaded.end_tokens, max_requests=batch_requests)

    def generate(
        self, conversations: Sequence[Conversation], seed: int | None, deadline: Callable[[], bool]
    ) -> tuple[list[Sample], Counter[str]]:
        """The samples, and the prompts that gave none, by reason. Without a `seed`, replies are greedy.

        Once there is something to learn from and the `deadline` has passed, the unfinished replies are cut short.
        """
        skipped: Counter[str] = Counter()
        running: dict[int, tuple[Conversation, list[int]]] = {}

        def submit(conversation: Conversation, number: int) -> None:
            try:
                running[self._submit(conversation, None if seed is None else seed + number)] = conversation, []
            except ContextLengthError:
                skipped["leave no room for a reply within the longest length"] += 1
            except DFlash2Error as error:
                skipped[f"were refused ({error})"] += 1

        for number, conversation in enumerate(conversations):
            submit(conversation, number)
        usable = False
        while running and not (usable and deadline()):
            for update in self._engine.step():
                conversation, reply = running[update.request_id]
                reply += update.tokens
                usable |= len(reply) > 1
                if update.finish_reason:
                    del running[update.request_id]
                    skipped["got an empty reply"] += len(reply) < 2
                    if conversation.follow_ups:
                        submit(self._next_turn(conversation, reply), len(reply))
        for request_id in running:
            self._engine.cancel(request_id)
        samples = self._recorder.closed
        self._recorder.closed = []
        return samples, +skipped

    def _submit(self, conversation: Conversation, seed: int | None) -> int:
        settings = self._settings
        prompt = self._loaded.tokenizer.encode_conversation(
            conversation.messages, conversation.tools, context=settings.max_length
        )
        max_tokens = min(settings.reply_tokens, settings.max_length - len(prompt))
        if max_tokens < 2:
            raise ContextLengthError
        return self._engine.submit(
            prompt, SamplingParams(max_tokens, 0 if seed is None else settings.temperature, seed=seed)
        )

    def _next_turn(self, conversation: Conversation, reply: list[int]) -> Conversation:
        said = {"role": "assistant", "content": self._loaded.tokenizer.decode(reply)}
        asked = {"role": "user", "content": conversation.follow_ups[0]}
        return Conversation([*conversation.messages, said, asked], conversation.follow_ups[1:], conversation.tools)
