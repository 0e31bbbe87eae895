"""Fit the initial weights of `auto`'s acceptance model, on the trees of a drafter for training prompts."""

from argparse import ArgumentParser
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dflash2 import SamplingParams
from dflash2.cli.arguments import add_flags, from_flags
from dflash2.config.options import ModelOptions, Speculation
from dflash2.engine.contracts import Request
from dflash2.engine.sampler import Floats
from dflash2.loader.model import load_model
from dflash2.measure.datasets import load_datasets
from dflash2.speculation.heads.candidates import Candidates
from dflash2.speculation.tree.candidates import find_candidates
from dflash2.speculation.tree.proposer import Sources, TreeProposer, TreeState
from dflash2.speculation.tree.tree import Tree

WIDTH = 8
WEIGHT_DECAY = 2e-4


class RecordingProposer(TreeProposer):
    """Beside each tree it builds one from lookup alone, and it judges both against the finished reply."""

    def __init__(self, sources: Sources) -> None:
        super().__init__(sources, WIDTH)
        self._trees: dict[Request, list[Tree]] = {}
        # For each node with a known outcome: the model's input, then whether it was scored and was accepted.
        self.examples: list[tuple[Floats, Floats]] = []

    def close(self, request: Request) -> None:
        for tree in self._trees.pop(request, []):
            nodes, accepted = tree.outcomes(request.tokens[tree.start :])
            evidence = tree.paths.evidence
            self.examples.append((evidence.columns[nodes], np.stack([evidence.scored[nodes], accepted], 1)))
        super().close(request)

    def _build_trees(self, states: Sequence[TreeState], heads: Sequence[Candidates | None]) -> None:
        super()._build_trees(states, heads)
        for state in states:
            trees = self._trees.setdefault(state.request, [])
            if isinstance(state.tree, Tree):
                trees.append(state.tree)
            if paths := find_candidates(state.request, state.index, None, state.max_nodes):
                trees.append(Tree(paths, state.acceptance, state.max_nodes, branches=True))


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


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="of prompts that neither the drafter's training nor a benchmark uses")
    parser.add_argument("--prompts", type=int, default=12, help="from each file")
    add_flags(parser, ModelOptions)
    options = parser.parse_args()
    loaded = load_model(from_flags(ModelOptions, options), Speculation())
    assert loaded.drafter
    prompts = [each for own in load_datasets(options.files, options.prompts).values() for each in own]
    for temperature in (0, 0.7):
        proposer = RecordingProposer(Sources(loaded.drafter.proposer(as_published=False), ngrams=loaded.drafter.ngrams))
        loaded.runner(Speculation(), proposer, max_requests=1).generate(prompts, SamplingParams(200, temperature))
        evidence, labels = (
            torch.tensor(np.concatenate(parts)).float() for parts in zip(*proposer.examples, strict=True)
        )
        weights = [fit(evidence[labels[:, 0] == scored], labels[labels[:, 0] == scored, 1]) for scored in (0, 1)]
        print(f"Temperature {temperature}, without and with a score from the drafter:", *weights, sep="\n")


if __name__ == "__main__":
    main()
