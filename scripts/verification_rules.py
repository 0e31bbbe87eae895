"""Tokens a pass of a sampled chain under three exact rules, from every anchor of the same replies.

Shared noise is counted. For the other two, a draft is drawn and the target scores it. With r = p / q at each
draft, rejection sampling keeps it with chance c * min(1, r), where c is the chance of the draft before, and block
verification (Sun et al., arXiv 2403.10444) with chance min(1, c * r).
"""

from argparse import ArgumentParser
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import torch

from dflash2 import LLM, SamplingParams
from dflash2.cli.arguments import add_prompt_arguments
from dflash2.core import Request, Segment, common_length
from dflash2.data.benchmarks import KNOWN, load_datasets
from dflash2.sampling import Sampler, softmax
from dflash2.speculation.drafters.select_path import walk

RULES = ("shared noise", "rejection sampling", "block verification")


@torch.inference_mode()
def accepted(llm: LLM, prompt: list[int], params: SamplingParams) -> Iterator[tuple[float, float, float]]:
    target, drafter, reply = llm._loaded.target, llm._loaded.drafter, llm.generate(prompt, params).token_ids
    assert drafter
    proposer, length = drafter.proposer(published=True), len(prompt) + len(reply)
    request = Request(list(prompt), length, Sampler(params, prompt, target.vocab_size), target.open(length))
    proposer.open(request)
    segment = Segment.of(request.slot, prompt)
    (output,) = target.forward([segment], proposer.taps)
    for said in range(1, len(reply) - drafter.drafts):
        kept = 1 if segment.parents else len(prompt)
        assert output.features is not None
        target.commit(request.slot, range(kept))
        proposer.observe(request, output.features[:kept])
        request.tokens.append(reply[said - 1])
        (paths,) = proposer.paths([request])
        assert paths
        draft = walk(request, paths, rejection=True)
        segment = Segment.of(request.slot, [request.tokens[-1], *draft.tokens], range(-1, len(draft.tokens)))
        (output,) = target.forward([segment], proposer.taps)
        ratios = [
            softmax(logits / params.temperature)[token] / q.probabilities[q.tokens == token][0]
            for logits, token, q in zip(output.logits.numpy(), draft.tokens, draft.drawn_from or (), strict=False)
        ]
        yield (
            1 + common_length(walk(request, paths, rejection=False).tokens, reply[said:]),
            sum(accumulate(ratios, lambda chance, ratio: chance * min(1, ratio), initial=1.0)),
            sum(accumulate(ratios, lambda chance, ratio: min(1, chance * ratio), initial=1.0)),
        )
    target.close(request.slot)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_prompt_arguments(parser)
    parser.add_argument("--temperature", type=float, default=0.7)
    options = parser.parse_args()
    sets = load_datasets(options.dataset or list(KNOWN), options.prompts, folder=options.data_dir, field=options.field)
    llm, prompts = LLM(device="cpu"), [each.messages for conversations in sets.values() for each in conversations]
    rows = [
        row
        for seed, prompt in enumerate(prompts)
        for row in accepted(llm, llm._encode(prompt), SamplingParams(128, options.temperature, seed=seed))
    ]
    print(f"{len(rows):,} anchors:", *map("{}: {:.3f}".format, RULES, np.mean(rows, 0)), sep="\n")


if __name__ == "__main__":
    main()
