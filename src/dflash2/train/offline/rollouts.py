"""Rollouts: the target generates replies, and the hidden states of the same passes become training samples."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.config.options import SamplingParams, Speculation
from dflash2.config.training import TrainSettings
from dflash2.engine.contracts import common_length
from dflash2.engine.kv_cache.prefix_cache import KVLimits
from dflash2.errors import ContextLengthError, DFlash2Error
from dflash2.loader.model import LoadedModel
from dflash2.replies import Reply
from dflash2.runner.generation import Generation
from dflash2.train.prompts.openings import Opening
from dflash2.train.recorder import Collector, Recorder, Sample

_CACHED_PROMPTS = 8
_UNBATCHED_REQUESTS = 2
_NOT_RECORDED = "opening"  # as a `cache_salt`, which the recorder passes over
_TOKENS_PER_REQUEST = 2048  # of KV cache, on average: fewer requests run at once if their prompts are longer


class Rollouts:
    """`window` is how far back the drafter attends."""

    def __init__(
        self,
        loaded: LoadedModel,
        taps: tuple[int, ...],
        settings: TrainSettings,
        batch_requests: int,
        window: int | None = None,
    ) -> None:
        target = loaded.target
        self._settings = settings
        self._max_length = min(settings.max_length or loaded.context_length, loaded.context_length)
        # The transformers backend runs one request after another, so a batch would only leave more replies unfinished.
        self._batch_requests = batch_requests if loaded.plan.builtin else _UNBATCHED_REQUESTS
        self._most_tokens = batch_requests * _TOKENS_PER_REQUEST
        self._samples = Collector()
        self._recorder = Recorder(target, taps, self._samples, window)
        limits = KVLimits(prefix_entries=_CACHED_PROMPTS)
        self._runner = loaded.runner(
            Speculation("plain"), observers=[self._recorder], limits=limits, max_requests=batch_requests
        )

    @property
    def can_reason(self) -> bool:
        return self._runner.prompts.can_reason

    def generate(
        self,
        prompts: Sequence[Conversation | Opening],
        seed: int | None,
        deadline: Callable[[], bool],
        between_passes: Callable[[], None] = lambda: None,
    ) -> tuple[list[Sample], Counter[str]]:
        """The samples, and a count by reason of the prompts that gave none. Without a `seed`, replies are greedy.

        With one, a conversation's existing reply is prefilled instead, if the settings say so.
        Once there is one usable reply and the `deadline` has passed, the unfinished replies are cut short.
        """
        skipped: Counter[str] = Counter()
        waiting: deque[tuple[Generation, Conversation | Opening]] = deque()
        running: dict[Generation, Conversation | Opening] = {}

        def prepared(prompt: Conversation | Opening, offset: int) -> list[tuple[Generation, Conversation | Opening]]:
            try:
                return [(self._prepare(prompt, None if seed is None else seed + offset), prompt)]
            except ContextLengthError:
                skipped["are too long to get a reply within --max-length"] += 1
            except DFlash2Error as error:
                skipped[f"were refused ({error})"] += 1
            return []

        def admit() -> None:
            while waiting and len(running) < self._batch_requests:
                if running and _distinct_tokens([waiting[0][0], *running]) > self._most_tokens:
                    return
                generation, prompt = waiting.popleft()
                running[generation] = prompt
                self._runner.submit(generation)

        for index, prompt in enumerate(prompts):
            waiting += prepared(prompt, index)
        admit()
        usable = False
        while running and not (usable and deadline()):
            for generation in self._runner.step():
                prompt = running[generation]
                prefilled = generation.params.max_tokens == 1
                # Nothing is drafted, so each output is one token.
                usable |= isinstance(prompt, Conversation) and (prefilled or len(generation.outputs) > 1)
                if not generation.finished:
                    continue
                del running[generation]
                reply = generation.result()
                if isinstance(prompt, Conversation):
                    skipped["got an empty reply"] += not prefilled and len(reply.token_ids) < 2
                if following := _next_prompt(prompt, reply):  # it goes first, while its prefix is cached
                    waiting.extendleft(prepared(following, len(reply.token_ids)))
            admit()
            between_passes()
        for generation in running:
            self._runner.cancel(generation)
        self._recorder.existing.clear()
        return self._samples.take(), +skipped

    def so_far(self) -> list[Sample]:
        """During `generate`: the samples of the finished replies, and of the others as they stand."""
        return [sample for _, sample in self._samples] + self._recorder.unfinished()

    def accepts(self, conversation: Conversation) -> bool:
        """Whether `generate` would answer it rather than skip it."""
        try:
            self._prepare(conversation, None)
        except DFlash2Error:
            return False
        return True

    def _prepare(self, conversation: Conversation | Opening, seed: int | None) -> Generation:
        settings = self._settings
        if isinstance(conversation, Opening):
            tokens = self._runner.prompt(conversation).tokens
            return self._runner.prepare(tokens, conversation.params, cache_salt=_NOT_RECORDED)
        prompt = self._runner.prompt(conversation)
        max_tokens = min(settings.reply_tokens, self._max_length - len(prompt.tokens))
        if max_tokens < 2:
            raise ContextLengthError
        if settings.existing_replies and seed is not None and (whole := self._with_reply(conversation)):
            start = common_length(prompt.tokens, whole)
            ends = (at + 1 for at in range(start, len(whole)) if whole[at] in self._runner.end_tokens)
            tokens = whole[: min(next(ends, len(whole)), start + max_tokens)]
            if len(tokens) > start + 1:
                self._recorder.expect(tokens, start)
                return self._runner.prepare(tokens[:-1], SamplingParams(1))
        temperature = 0 if seed is None else settings.temperature
        return self._runner.prepare(prompt, SamplingParams(max_tokens, temperature, seed=seed))

    def _with_reply(self, conversation: Conversation) -> list[int] | None:
        """The tokens of the conversation and its existing reply, as the chat template writes them."""
        if not (conversation.reply and self._runner.tokenizer.template):
            return None
        request = conversation._replace(messages=[*conversation.messages, conversation.reply]).request()
        return self._runner.prompts.tokens(replace(request, ending="after_message"))


def _distinct_tokens(generations: Iterable[Generation]) -> int:
    """The tokens of their prompts, with each shared prefix counted once."""
    prompts = sorted(generation.prompt.tokens for generation in generations)
    return sum(map(len, prompts)) - sum(common_length(*pair) for pair in pairwise(prompts))


def _next_prompt(prompt: Conversation | Opening, reply: Reply) -> Conversation | None:
    if isinstance(prompt, Opening):
        return prompt.completed(reply.text, cut_short=reply.finish_reason == "length")
    if not prompt.follow_ups:
        return None
    messages = [*prompt.messages, reply.message, {"role": "user", "content": prompt.follow_ups[0]}]
    return prompt._replace(messages=messages, follow_ups=prompt.follow_ups[1:], reply=None)
