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
from dflash2.errors import ContextLengthError, DFlash2Error
from dflash2.generation import Generation
from dflash2.loader.model import LoadedModel
from dflash2.replies import Reply
from dflash2.runner import Runner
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
        self.samples: list[Sample] = []
        self._open: dict[Request, tuple[int, list[Tensor]]] = {}

    def open(self, request: Request) -> None:
        self._open[request] = len(request.tokens), []

    def observe(self, request: Request, features: Tensor) -> None:
        self._open[request][1].append(features.to(torch.bfloat16))

    def close(self, request: Request) -> None:
        start, parts = self._open.pop(request)
        if len(request.tokens) > start + 1:
            states = torch.cat(parts).cpu()
            hidden = states.shape[1] // len(self.taps)
            features = states[:, :-hidden].contiguous()
            finals = states[start:, -hidden:].contiguous()
            self.samples.append(Sample(torch.tensor(request.tokens), start, features, finals))


class Rollouts:
    def __init__(
        self, loaded: LoadedModel, taps: tuple[int, ...], settings: TrainSettings, batch_requests: int
    ) -> None:
        self._settings = settings
        self._recorder = _Recorder((*taps, loaded.target.layer_count - 1))
        self._runner = Runner(
            loaded, self._recorder, max_requests=batch_requests, reasoning_effort=settings.reasoning_effort
        )

    def generate(
        self, conversations: Sequence[Conversation], seed: int | None, deadline: Callable[[], bool]
    ) -> tuple[list[Sample], Counter[str]]:
        """The samples, and a count by reason of the prompts that gave none. Without a `seed`, replies are greedy.

        Once there is one usable reply and the `deadline` has passed, the unfinished replies are cut short.
        """
        skipped: Counter[str] = Counter()
        running: dict[Generation, Conversation] = {}

        def submit(conversation: Conversation, seed_offset: int) -> None:
            try:
                generation = self._prepare(conversation, None if seed is None else seed + seed_offset)
            except ContextLengthError:
                skipped["are too long to get a reply within --max-length"] += 1
            except DFlash2Error as error:
                skipped[f"were refused ({error})"] += 1
            else:
                self._runner.submit(generation)
                running[generation] = conversation

        for index, conversation in enumerate(conversations):
            submit(conversation, index)
        usable = False
        while running and not (usable and deadline()):
            for generation in self._runner.step():
                usable |= len(generation.outputs) > 1  # nothing is drafted, so each output is one token
                if generation.finished:
                    conversation = running.pop(generation)
                    reply = generation.result()
                    skipped["got an empty reply"] += len(reply.token_ids) < 2
                    if conversation.follow_ups:
                        submit(_next_turn(conversation, reply), len(reply.token_ids))
        for generation in running:
            self._runner.cancel(generation)
        samples = self._recorder.samples
        self._recorder.samples = []
        return samples, +skipped

    def accepts(self, conversation: Conversation) -> bool:
        """Whether `generate` would answer it rather than skip it."""
        try:
            self._prepare(conversation, None)
        except DFlash2Error:
            return False
        return True

    def _prepare(self, conversation: Conversation, seed: int | None) -> Generation:
        settings = self._settings
        prompt = self._runner.prompt(conversation)
        max_tokens = min(settings.reply_tokens, settings.max_length - len(prompt.tokens))
        if max_tokens < 2:
            raise ContextLengthError
        temperature = 0 if seed is None else settings.temperature
        return self._runner.prepare(prompt, SamplingParams(max_tokens, temperature, seed=seed))


def _next_turn(conversation: Conversation, reply: Reply) -> Conversation:
    messages = [*conversation.messages, reply.message, {"role": "user", "content": conversation.follow_ups[0]}]
    return Conversation(messages, conversation.follow_ups[1:], conversation.tools)
