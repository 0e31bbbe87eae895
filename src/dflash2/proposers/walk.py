"""The selector's walk: one path through the lattice, a best step at a time."""

from dflash2.core import Draft, Request
from dflash2.sampling import Distribution, Floats, Stream, Tokens, softmax


def walk(request: Request, candidates: Tokens, scores: Floats, *, rejection: bool) -> Draft:
    """Choose among [drafts, k] candidates by their [drafts, k before, k] scores.

    A sampled walk adds the very noise that the target will add, and so tends to draw what it draws.
    For `rejection` sampling it draws on its own instead, and says from which distributions.
    """
    sampler, stream = request.sampler, Stream.PROPOSAL if rejection else Stream.TOKEN
    tokens, chances, drawn_from, taken = [], [], [], 0
    for position, (offered, pairs) in enumerate(zip(candidates, scores, strict=True), len(request.tokens)):
        row = pairs[taken] if sampler.greedy else pairs[taken] / sampler.params.temperature
        taken = int((row if sampler.greedy else row + sampler.gumbel(stream, position, offered)).argmax())
        drawn_from.append(Distribution(offered, softmax(row)))
        tokens.append(int(offered[taken]))
        chances.append(float(drawn_from[-1].probabilities[taken]))
    return Draft.chain(tokens, chances, drawn_from if rejection and not sampler.greedy else None)
