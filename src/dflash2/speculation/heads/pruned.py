"""A copy of the target's LM head with rows for the likely tokens only. It makes drafting much cheaper."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dflash2.backends.base import ROW_TILES, LinearMap, Ops
from dflash2.backends.transfer import upload
from dflash2.engine.contracts import Request
from dflash2.models.modules import Linear
from dflash2.speculation.heads.base import Head, Scorer
from dflash2.speculation.heads.walk import Lattice

Codes = Callable[[Tensor], Sequence[Tensor]]

_DYNAMIC_ENTRIES = 768
_LOAD_CHUNK = 512
_MIN_FREQUENT = 4096
_MAX_FREQUENT = 32768
_MAX_MISS_RATE = 0.15
_MISS_WINDOW = 64  # tokens


def default_frequent_tokens(vocab_size: int) -> Tensor | None:
    """The lowest ids, or None if the vocabulary is too small to prune.

    BPE and SentencePiece number their tokens roughly by frequency. Special tokens, which may come last, become
    dynamic entries as soon as a chat template uses them.
    """
    count = min(vocab_size // 6, _MAX_FREQUENT)
    return torch.arange(count) if count >= _MIN_FREQUENT else None


def pruned_entries(vocab_size: int) -> int:
    """The rows of a pruned head with the default frequent tokens."""
    frequent = default_frequent_tokens(vocab_size)
    return 0 if frequent is None else len(frequent) + _DYNAMIC_ENTRIES


def most_frequent_tokens(listed: Tensor, layer_parameters: int, hidden_size: int) -> Tensor:
    """The start of a drafter's own list, so that its head has about a third as many weights as its layers.

    A small drafter hardly ever predicts a rare token that is not in the text already.
    """
    return listed[: max(_MIN_FREQUENT, layer_parameters // hidden_size // 3)]


@dataclass
class _Coverage:
    scanned: int = 0  # of the request's tokens
    miss_rate: float = 0  # the share of its latest tokens that had no entry when they appeared


class PrunedVocabulary:
    """Entries for the `frequent` tokens, and a ring of dynamic entries for the latest other tokens of the requests.

    Attributes:
        tokens: [entries], each entry's token.
        head: The rows of `full_head` for those tokens, in int8 if `ops` rounds its matrices.
        codes: [2, entries, rank], the selector's `codes` for them.
    """

    def __init__(
        self, ops: Ops, full_head: LinearMap, frequent: Tensor, codes: Codes | None = None, rank: int = 0
    ) -> None:
        self._ops = ops
        self._full_head = full_head
        self._codes_of = codes
        self._first_dynamic = len(frequent)
        self._coverage: WeakKeyDictionary[Request, _Coverage] = WeakKeyDictionary()

        size = min(len(frequent) + _DYNAMIC_ENTRIES, full_head.out_features)
        self.tokens = torch.empty(size, dtype=torch.int64, device=ops.device)
        self.codes = torch.empty(2, size, rank, dtype=torch.bfloat16, device=ops.device)
        self.head = Linear(ops, full_head.in_features, size)
        self.head.load(lambda _: torch.zeros((), dtype=torch.bfloat16).expand(size, full_head.in_features))
        self.refill(frequent)
        for rows in ROW_TILES if ops.capabilities.graphs else ():  # so that no request waits for the compiler
            self.head(self.codes.new_zeros(rows, full_head.in_features))

    @torch.inference_mode()
    def refill(self, ranking: Tensor) -> None:
        """Compute every entry anew, in place. The frequent tokens are now the first of `ranking`."""
        frequent = ranking[: self._first_dynamic]
        rare = torch.ones(self._full_head.out_features, dtype=torch.bool).index_fill(0, frequent, False).nonzero()[:, 0]
        self.tokens.copy_(torch.cat([frequent, rare[:_DYNAMIC_ENTRIES]]))
        self._host_tokens: list[int] = self.tokens.tolist()
        self._entries = {token: entry for entry, token in enumerate(self._host_tokens)}
        self._next_dynamic = self._first_dynamic
        for first in range(0, len(self.tokens), _LOAD_CHUNK):
            self._fill(first, min(first + _LOAD_CHUNK, len(self.tokens)))

    def update(self, requests: Sequence[Request]) -> bool:
        """Add the requests' new tokens, and return whether the entries cover their text well enough to draft it.

        They do not for a language whose tokens have high ids, as Chinese has in Qwen's vocabulary.
        """
        return max(map(self._scan, requests)) <= _MAX_MISS_RATE

    def entry(self, token: int) -> int:
        """The token's entry, or 0 if other requests' tokens have just pushed it out."""
        return self._entries.get(token, 0)

    def _scan(self, request: Request) -> float:
        coverage = self._coverage.get(request) or self._coverage.setdefault(request, _Coverage())
        missing: dict[int, None] = {}
        for position, token in enumerate(request.tokens[coverage.scanned :], coverage.scanned + 1):
            missed = token not in self._entries and token not in missing
            if missed:
                missing[token] = None
            coverage.miss_rate += (missed - coverage.miss_rate) / min(position, _MISS_WINDOW)
        coverage.scanned = len(request.tokens)
        if missing:
            self._add(list(missing)[-_DYNAMIC_ENTRIES:])
        return coverage.miss_rate

    def _add(self, tokens: list[int]) -> None:
        fits = self._next_dynamic + len(tokens) <= len(self._entries)
        first = self._next_dynamic if fits else self._first_dynamic
        self._next_dynamic = end = first + len(tokens)
        for token in self._host_tokens[first:end]:
            del self._entries[token]
        self._entries.update(zip(tokens, range(first, end), strict=True))
        self._host_tokens[first:end] = tokens
        self.tokens[first:end] = upload(tokens, self._ops.device)
        self._fill(first, end)

    def _fill(self, first: int, end: int) -> None:
        tokens = self.tokens[first:end]
        self._ops.put_rows(self.head, first, self._full_head.rows(tokens))
        if self._codes_of and (codes := self._codes_of(tokens)):
            self.codes[:, first:end] = torch.stack(list(codes))


class PrunedScorer:
    """Scores only a pruned vocabulary, which gives nearly the same drafts for a fraction of the matmul.

    If there is a `fallback`, it scores the batches whose text that vocabulary covers badly.
    """

    def __init__(self, head: Head, lm_head: LinearMap, frequent: Tensor, fallback: Scorer | None = None) -> None:
        self._head = head
        self._fallback = fallback
        self.vocabulary = PrunedVocabulary(head.ops, lm_head, frequent, head.codes, head.config.rank)
        self._top_candidates = head.ops.capture(self._score)
        if head.ops.capabilities.graphs:  # so that no request waits for the compiler
            self._score(head.ops.cast(torch.zeros(1, 1, lm_head.in_features)), upload([0], head.ops.device))

    def __call__(self, requests: Sequence[Request], hidden: Tensor) -> Lattice:
        vocabulary = self.vocabulary
        if not vocabulary.update(requests) and self._fallback:
            return self._fallback(requests, hidden)
        anchors = upload([vocabulary.entry(request.tokens[-1]) for request in requests], hidden.device)
        entries, *scores = self._top_candidates(hidden, anchors)
        return self._head.lattice(vocabulary.tokens[entries], *scores)

    def _score(self, hidden: Tensor, anchors: Tensor) -> list[Tensor]:
        head = self._head
        logits, entries = head.ops.top_k(self.vocabulary.head(hidden), head.config.candidates)
        pairs = head.pair_scores(hidden, anchors, entries, self.vocabulary.codes.unbind())
        return [entries, logits] if pairs is None else [entries, logits, pairs]
