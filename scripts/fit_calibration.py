"""Fit the initial weights of `auto`'s acceptance model, on a drafter's candidates for training prompts."""

from argparse import ArgumentParser
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from dflash2 import SamplingParams
from dflash2.config.options import ModelOptions, Speculation
from dflash2.engine.contracts import Request
from dflash2.engine.sampler import Floats, Sampler
from dflash2.loader.model import LoadedModel, load_model
from dflash2.measure.bench.teacher_forcing import hidden_states
from dflash2.measure.datasets import load_datasets
from dflash2.speculation.acceptance import Transcript, simulate_chain
from dflash2.speculation.heads.candidates import Candidates
from dflash2.speculation.lookup.ngram import NgramIndex
from dflash2.speculation.tree.acceptance_model import AcceptanceModel
from dflash2.speculation.tree.candidates import find_candidates
from dflash2.speculation.tree.tree import Tree

MAX_NODES = 8
WEIGHT_DECAY = 2e-4
Pass = tuple[list[int], Candidates | None, list[int]]  # the text, the candidates after it, and the rest of the reply


def passes(loaded: LoadedModel, prompt: list[int], reply: list[int], params: SamplingParams) -> Iterator[Pass]:
    assert loaded.drafter
    proposer = loaded.drafter.proposer(as_published=False)
    text = prompt + reply
    transcript = Transcript(torch.tensor(text), len(prompt), hidden_states(loaded.target, text[:-1], proposer.taps))
    for step in simulate_chain(proposer, [transcript], params):
        yield text[: -len(step.truth)], step.candidates, step.truth


def examples(every: Iterable[Pass], params: SamplingParams) -> Iterator[tuple[Floats, Floats]]:
    """For each node with a known outcome: the model's input, then whether the drafter scored it and it was accepted."""
    sampler = Sampler(params, (), 0)
    for text, candidates, truth in every:
        index = NgramIndex()
        request = Request(text, len(text) + len(truth) + 1, sampler)
        index.extend(text)
        for source in (None, candidates):
            if paths := find_candidates(request, index, source, MAX_NODES):
                tree = Tree(paths, AcceptanceModel.prior(greedy=True), MAX_NODES, branches=True)
                nodes, accepted = tree.outcomes(truth)
                yield paths.evidence.columns[nodes], np.stack([paths.evidence.scored[nodes], accepted], 1)


def fit(evidence: Tensor, accepted: Tensor) -> list[float]:
    weights = torch.zeros(evidence.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = torch.nn.functional.binary_cross_entropy_with_logits(evidence @ weights, accepted)
        (value := value + WEIGHT_DECAY * weights[1:].square().sum()).backward()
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
    loaded = load_model(ModelOptions(draft=options.draft, device="cpu"), Speculation())
    runner = loaded.runner(Speculation())
    sets = load_datasets(options.files, options.prompts)
    prompts = [runner.prompt(each).tokens for own in sets.values() for each in own]
    for temperature in (0, 0.7):
        found: list[tuple[Floats, Floats]] = []
        generations = [
            runner.prepare(prompt, SamplingParams(512, temperature=temperature, seed=seed))
            for seed, prompt in enumerate(prompts)
        ]
        list(runner.complete(generations))
        for prompt, generation in zip(prompts, generations, strict=True):
            params = generation.params
            found += examples(passes(loaded, list(prompt), generation.result().token_ids, params), params)
        print(f"Temperature {temperature}, without and with a score from the drafter:", *weights_for(found), sep="\n")


if __name__ == "__main__":
    main()
