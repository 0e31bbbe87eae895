"""The selector's walk: one path through the lattice, a best step at a time."""

from typing import NamedTuple

from dflash2.core import Draft, Request
from dflash2.sampling import Distribution, Floats, Stream, Tokens, softmax


class Paths(NamedTuple):
    """One request's lattice, on the host."""

    candidates: Tokens  # [drafts, k]
    scores: Floats  # [drafts, k before, k]

    def best(self) -> list[int]:
        """The greedy walk."""
        tokens, taken = [], 0
        for offered, choices in zip(self.candidates.tolist(), self.scores.argmax(-1).tolist(), strict=True):
            taken = choices[taken]
            tokens.append(offered[taken])
        return tokens


def walk(request: Request, paths: Paths, *, rejection: bool) -> Draft:
    """A sampled walk adds the very noise that the target will add, and so tends to draw what it draws.

    For `rejection` sampling it draws on its own instead, and says from which distributions.
    """
    sampler, stream = request.sampler, Stream.PROPOSAL if rejection else Stream.TOKEN
    if sampler.greedy:
        return Draft.chain(paths.best(), drafter=True)
    tokens, drawn_from, taken = [], [], 0
    for position, (offered, pairs) in enumerate(zip(*paths, strict=True), len(request.tokens)):
        row = pairs[taken] / sampler.params.temperature
        taken = int((row + sampler.gumbel(stream, position, offered)).argmax())
        drawn_from.append(Distribution(offered, softmax(row)))
        tokens.append(int(offered[taken]))
    return Draft.chain(tokens, drawn_from if rejection else None, drafter=True)
