"""Acceptance length of a sampled chain under three exact rules, from every anchor of the same replies.

Shared noise is counted directly. For the other two, a draft is drawn and the target scores it. Let r = p / q for a
draft token, and c be the acceptance probability of the token before. Rejection sampling accepts it with probability
c * min(1, r), and block verification (Sun et al., arXiv 2403.10444) with probability min(1, c * r).
"""

from argparse import ArgumentParser
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import torch

from dflash2 import SamplingParams
from dflash2.cli.arguments import add_prompt_arguments
from dflash2.config.options import Speculation
from dflash2.core import MAX_DRAFT_NODES, Request, Segment, blocks_for, common_length
from dflash2.data.benchmarks import KNOWN, load_datasets
from dflash2.runner import Runner, load_model
from dflash2.sampling import Sampler, softmax
from dflash2.speculation.drafters.select_path import walk

RULES = ("shared noise", "rejection sampling", "block verification")


@torch.inference_mode()
def accepted(runner: Runner, prompt: list[int], params: SamplingParams) -> Iterator[tuple[float, float, float]]:
    target = runner.loaded.target
    drafter = runner.loaded.drafter
    reply = runner.generate([prompt], params)[0].token_ids
    assert drafter
    proposer = drafter.proposer(published=True)
    length = len(prompt) + len(reply)
    request = Request(list(prompt), length, Sampler(params, prompt, target.vocab_size), target.open(length))
    request.blocks = list(range(blocks_for(length + MAX_DRAFT_NODES)))  # the drafter's
    proposer.open(request)
    segment = Segment.of(request.slot, prompt)
    (output,) = target.forward([segment], proposer.taps)
    for generated in range(1, len(reply) - drafter.drafts):
        kept = 1 if segment.parents else len(prompt)
        assert output.features is not None
        target.commit(request.slot, range(kept))
        proposer.observe(request, output.features[:kept])
        request.tokens.append(reply[generated - 1])
        (lattice,) = proposer.paths([request])
        assert lattice
        draft = walk(request, lattice, rejection=True)
        segment = Segment.of(request.slot, [request.tokens[-1], *draft.tokens], range(-1, len(draft.tokens)))
        (output,) = target.forward([segment], proposer.taps)
        ratios = [
            softmax(logits / params.temperature)[token] / q.probabilities[q.tokens == token][0]
            for logits, token, q in zip(output.logits.numpy(), draft.tokens, draft.drawn_from or (), strict=False)
        ]
        yield (
            1 + common_length(walk(request, lattice, rejection=False).tokens, reply[generated:]),
            sum(accumulate(ratios, lambda probability, ratio: probability * min(1, ratio), initial=1.0)),
            sum(accumulate(ratios, lambda probability, ratio: min(1, probability * ratio), initial=1.0)),
        )
    target.close(request.slot)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_prompt_arguments(parser)
    parser.add_argument("--temperature", type=float, default=0.7)
    options = parser.parse_args()
    sets = load_datasets(options.dataset or list(KNOWN), options.prompts, folder=options.data_dir, field=options.field)
    runner = Runner.of(load_model(Speculation(), device="cpu"), Speculation())
    prompts = [list(runner.prompt(each).tokens) for conversations in sets.values() for each in conversations]
    rows = [
        row
        for seed, prompt in enumerate(prompts)
        for row in accepted(runner, prompt, SamplingParams(128, options.temperature, seed=seed))
    ]
    print(f"{len(rows):,} anchors:", *map("{}: {:.3f}".format, RULES, np.mean(rows, 0)), sep="\n")


if __name__ == "__main__":
    main()
