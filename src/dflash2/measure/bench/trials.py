"""Send the same requests to several clients in turns, so that drift in the machine's speed affects all alike."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dflash2.api.prompt_files.prompts import Conversation, user_turns
from dflash2.config.options import GREEDY, SamplingParams
from dflash2.errors import ContextLengthError, DFlash2Error, notices
from dflash2.measure.bench.answers import Answer
from dflash2.measure.bench.clients import Client, Strategy

WARM_UP = user_turns("Write a long story about a lighthouse.")
_WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class Trial:
    """One request, and every client's answer to it by the client's name. The baseline's comes first."""

    dataset: str
    prompt: int  # the conversation's index in its dataset
    turn: int
    answers: dict[str, Answer]
    prompt_ids: Sequence[int]
    conversation: Conversation  # as it was sent, with the turns before this one


def seeded(params: SamplingParams) -> SamplingParams:
    """The params with every setting stated, and with a seed, without which sampled replies cannot be compared."""
    params = params.with_defaults(GREEDY)
    return replace(params, seed=secrets.randbits(31)) if params.seed is None else params


def warm_up(clients: Sequence[Client], params: SamplingParams) -> None:
    params = replace(params, max_tokens=_WARM_UP_TOKENS, min_tokens=min(params.min_tokens, _WARM_UP_TOKENS))
    for client in clients:
        client.answer(WARM_UP, params)


def run_trials(
    baseline: Strategy,
    others: Sequence[Client],
    datasets: Mapping[str, Sequence[Conversation]],
    params: SamplingParams,
    *,
    warmed_up: bool = False,
) -> Iterator[Trial]:
    """Later turns continue from the baseline's replies. A prompt that is too long for the baseline is skipped."""
    clients = [baseline, *others]
    if not warmed_up:
        warm_up(clients, params)
    trials = 0
    for dataset, conversations in datasets.items():
        for index, opening in enumerate(conversations):
            conversation = opening
            for turn, follow_up in enumerate([*opening.follow_ups, None]):
                try:
                    prompt_ids = baseline.encode(conversation)
                except ContextLengthError as error:
                    notices.warning("Skipped a prompt of %s. %s", dataset, error)
                    break
                except DFlash2Error as error:
                    raise DFlash2Error(f"A prompt of {dataset} cannot be used. {error}") from None
                answers = _ask_each(clients, conversation, params, first=trials % len(clients))
                trials += 1
                yield Trial(dataset, index, turn, answers, prompt_ids, conversation)
                added = [answers[baseline.name].message, {"role": "user", "content": follow_up}]
                conversation = conversation._replace(messages=[*conversation.messages, *added])


def _ask_each(
    clients: Sequence[Client], conversation: Conversation, params: SamplingParams, *, first: int
) -> dict[str, Answer]:
    answers = {client.name: client.answer(conversation, params) for client in [*clients[first:], *clients[:first]]}
    baseline, *others = clients
    for client in others:
        answer = answers[client.name]
        answer.difference = client.compare(conversation, params, answers[baseline.name], answer)
    return {client.name: answers[client.name] for client in clients}
