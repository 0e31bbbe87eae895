"""Run contenders on the same prompts, taking turns, so that a machine's changes of pace hit all alike."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dflash2.bench.answers import Answer
from dflash2.bench.clients import Client, Strategy
from dflash2.config.options import SamplingParams
from dflash2.data.prompts import Conversation, user_turns
from dflash2.errors import ContextLengthError, notices

_WARM_UP = user_turns("Write a long story about a lighthouse.")
_WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class Trial:
    """One request, as answered by every contender."""

    dataset: str
    prompt: int
    turn: int
    answers: dict[str, Answer]
    prompt_ids: Sequence[int] = ()


def seeded(params: SamplingParams) -> SamplingParams:
    """Sampled replies can be compared only under one seed."""
    return replace(params, seed=secrets.randbits(31)) if params.seed is None else params


def warm_up(contenders: Sequence[Client], params: SamplingParams) -> None:
    for contender in contenders:
        contender.answer(_WARM_UP, replace(params, max_tokens=_WARM_UP_TOKENS))


def run_trials(
    baseline: Strategy,
    others: Sequence[Client],
    datasets: Mapping[str, Sequence[Conversation]],
    params: SamplingParams,
) -> Iterator[Trial]:
    """Later turns of a conversation follow the baseline's replies. A prompt too long for it goes to nobody."""
    contenders = [baseline, *others]
    warm_up(contenders, params)
    trials = 0
    for dataset, conversations in datasets.items():
        for prompt, conversation in enumerate(conversations):
            asked = conversation
            for turn, follow_up in enumerate([*conversation.follow_ups, None]):
                try:
                    prompt_ids = baseline.encode(asked)
                except ContextLengthError as error:
                    notices.warning("Skipped a prompt of %s. %s", dataset, error)
                    break
                answers = _answer_all(contenders, trials, asked, params)
                trials += 1
                yield Trial(dataset, prompt, turn, answers, prompt_ids)
                reply = {"role": "assistant", "content": answers[baseline.name].text}
                asked = asked._replace(messages=[*asked.messages, reply, {"role": "user", "content": follow_up}])


def _answer_all(
    contenders: Sequence[Client], trial: int, asked: Conversation, params: SamplingParams
) -> dict[str, Answer]:
    first = trial % len(contenders)
    answers = {each.name: each.answer(asked, params) for each in [*contenders[first:], *contenders[:first]]}
    for each in contenders[1:]:
        answers[each.name].difference = each.compare(asked, params, answers[contenders[0].name], answers[each.name])
    return {each.name: answers[each.name] for each in contenders}
