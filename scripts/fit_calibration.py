"""Fit the weights that `auto`'s calibration starts from, on a drafter's guesses at training prompts."""

from argparse import ArgumentParser
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from dflash2 import LLM, SamplingParams
from dflash2.bench.teacher_forcing import read
from dflash2.core import Request
from dflash2.data.benchmarks import load_datasets
from dflash2.loader.model import LoadedModel
from dflash2.sampling import Floats, Sampler
from dflash2.speculation.drafters.select_path import HostLattice
from dflash2.speculation.ngram import NgramIndex
from dflash2.speculation.replay import Transcript, replay
from dflash2.speculation.tree.acceptance_model import AcceptanceModel
from dflash2.speculation.tree.candidates import find_candidates
from dflash2.speculation.tree.tree import Tree

ROOM, SHRINKAGE = 8, 2e-4
Pass = tuple[list[int], HostLattice | None, list[int]]  # the text, the lattice after it, and the rest of the reply


def passes(loaded: LoadedModel, prompt: list[int], reply: list[int], params: SamplingParams) -> Iterator[Pass]:
    assert loaded.drafter
    proposer, text = loaded.drafter.proposer(published=False), prompt + reply
    parts = [output.features for output, _ in read(loaded.target, text[:-1], taps=proposer.taps)]
    transcript = Transcript(torch.tensor(text), len(prompt), torch.cat([part for part in parts if part is not None]))
    for trial in replay(proposer, [transcript], params):
        yield text[: -len(trial.truth)], trial.paths, trial.truth


def examples(every: Iterable[Pass], params: SamplingParams) -> Iterator[tuple[Floats, Floats]]:
    """Evidence, and then whether the drafter scored it and whether it was right, for each guess that was judged."""
    sampler = Sampler(params, (), 0)
    for text, lattice, truth in every:
        index, request = NgramIndex(), Request(text, len(text) + len(truth) + 1, sampler)
        index.extend(text)
        for paths in (None, lattice):
            if routes := find_candidates(request, index, paths, ROOM):
                guesses, right = Tree(routes, AcceptanceModel.prior(greedy=True), ROOM, branches=True).judged(truth)
                yield routes.evidence.columns[guesses], np.stack([routes.evidence.scored[guesses], right], 1)


def fit(evidence: Tensor, right: Tensor) -> list[float]:
    weights = torch.zeros(evidence.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = torch.nn.functional.binary_cross_entropy_with_logits(evidence @ weights, right)
        (value := value + SHRINKAGE * weights[1:].square().sum()).backward()
        return value

    optimiser.step(loss)
    return [round(weight, 2) for weight in weights.tolist()]


def weights_for(found: Iterable[tuple[Floats, Floats]]) -> list[list[float]]:
    evidence, labels = (torch.tensor(np.concatenate(parts)).float() for parts in zip(*found, strict=True))
    return [fit(evidence[labels[:, 0] == scored], labels[labels[:, 0] == scored, 1]) for scored in (0, 1)]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="of training prompts, never those of a benchmark")
    parser.add_argument("--prompts", type=int, default=12, help="from each file")
    parser.add_argument("--draft", default="bundled", help="a drafter for SmolLM2-135M-Instruct")
    options = parser.parse_args()
    llm, sets = LLM(draft=options.draft, device="cpu"), load_datasets(options.files, options.prompts)
    prompts = [llm._encode(each.messages) for own in sets.values() for each in own]
    for temperature in (0, 0.7):
        found: list[tuple[Floats, Floats]] = []
        each = [SamplingParams(temperature=temperature, seed=seed) for seed in range(len(prompts))]
        for prompt, params, reply in zip(prompts, each, llm.batch(prompts, each), strict=True):
            found += examples(passes(llm._loaded, prompt, reply.token_ids, params), params)
        print(f"Temperature {temperature}, without and with a score from the drafter:", *weights_for(found), sep="\n")


if __name__ == "__main__":
    main()
