"""Load a drafter for a target, and build the proposer that a strategy calls for."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property

import torch
from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.backends.select import choose_ops, has_bfloat16
from dflash2.config.options import Speculation
from dflash2.engine.contracts import Proposer, Target
from dflash2.errors import DFlash2Error
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.mtp_files import MtpFiles
from dflash2.loader.ngram_file import read_ngrams
from dflash2.loader.self_check import checked_drafter, checked_mtp
from dflash2.models.modules import Linear
from dflash2.models.mtp import Mtp
from dflash2.speculation.drafter.network import Drafter
from dflash2.speculation.heads.base import Scorer
from dflash2.speculation.heads.pruned import (
    PrunedScorer,
    PrunedVocabulary,
    default_frequent_tokens,
    most_frequent_tokens,
)
from dflash2.speculation.lookup.history import ReplyHistory
from dflash2.speculation.policy.auto import AutoProposer
from dflash2.speculation.proposers.dflash import DFlashProposer
from dflash2.speculation.proposers.mtp import MtpProposer
from dflash2.speculation.tree.proposer import Sources, TreeProposer


class LoadedDrafter:
    """A drafter's weights, bound to the target whose embedding and LM head it shares. The target is left untouched."""

    def __init__(self, files: DrafterFiles, target: Target) -> None:
        self.embedding, self.head = target.embedding_and_head()
        self.files = files
        self._target = target
        self.backbone = files.config.backbone
        self.drafts = files.config.drafts
        # Some families' configs have other keys for these sizes, so they can be checked only now.
        sizes = {"hidden_size": self.head.in_features, "vocab_size": self.head.out_features}
        files.check_target(sizes | {"num_hidden_layers": target.layer_count})
        self.shapes = self._unloaded(int8=False).shapes()
        files.check(self.shapes)
        self._frequent_tokens = files.frequent_tokens()
        self.ngrams = read_ngrams(files.path, self.head.out_features) if files.compact else None

    @cached_property
    def model(self) -> Drafter:
        """The drafter with its weights as they are stored."""
        return self._load(int8=False)

    def proposer(self, *, as_published: bool, rejection: bool = False) -> DFlashProposer:
        """With `as_published` it runs the stored weights and the whole LM head.

        Without, the head is pruned and float matrices are rounded to int8. Quantised ones always run as stored.
        """
        model, scorer = (self.model, self._full_scorer(self.model, rejection)) if as_published else self._fast
        return DFlashProposer(model, self.embedding, scorer, rejection=rejection)

    def served(self, *, as_published: bool) -> Drafter:
        """The drafter that `proposer` runs."""
        return self.model if as_published else self._fast[0]

    def overwrite(self, weights: Mapping[str, Tensor], ranking: Tensor, *, as_published: bool) -> Iterator[None]:
        """Give `proposer`'s drafter new weights, and a pruned head a new `ranking`. Yields after each tensor."""
        model, scorer = (self.model, None) if as_published else self._fast
        for name, weight in weights.items():
            model.overwrite(name, weight)
            yield
        if isinstance(scorer, PrunedScorer):
            scorer.vocabulary.refill(ranking)

    @cached_property
    def _fast(self) -> tuple[Drafter, Scorer]:
        model = self._load(int8=True)
        if self.head.bias is not None:  # a pruned LM head cannot add a bias
            return model, self._full_scorer(model)
        if self._frequent_tokens is not None:
            parameters = sum(math.prod(shape) for name, shape in model.shapes().items() if name.startswith("layers."))
            listed = most_frequent_tokens(self._frequent_tokens, parameters, self.backbone.hidden_size)
            return model, PrunedScorer(model.head, model.lm_head(self.head), listed)
        frequent = default_frequent_tokens(self.head.out_features)
        if frequent is None or not model.head.prunable or self.files.reduced_vocabulary:
            return model, self._full_scorer(model)
        return model, PrunedScorer(model.head, model.lm_head(self.head), frequent, fallback=self._full_scorer(model))

    def _full_scorer(self, model: Drafter, rejection: bool = False) -> Scorer:
        table = model.lm_head(self.head)
        tokens = None
        if own := self.files.own_head():
            weight = own[0]
            tokens = own[1].to(model.ops.device)
            table = Linear(model.ops, weight.shape[1], len(tokens))
            table.load(lambda _: weight)
        return model.head.scorer(table, tokens, rejection=rejection)

    def _unloaded(self, *, int8: bool) -> Drafter:
        ops = _drafting_ops(self._target, int8=int8)
        config = self.files.config
        embeds = self.files.compact or config.head_type.reads_embeddings
        return Drafter(ops, config, self.embedding.rows if embeds else None)

    def _load(self, *, int8: bool) -> Drafter:
        model = self._unloaded(int8=int8)
        model.load(self.files.read)
        return checked_drafter(model)


class LoadedMtp:
    """The target's own MTP head, in a drafter's place."""

    drafts = 7  # as many as the published comparisons verify
    ngrams = None
    _FAST_DRAFTS = 3  # each draft token takes a pass of its own

    def __init__(self, files: MtpFiles, target: Target) -> None:
        model = Mtp(_drafting_ops(target), files.target)
        model.load(files.read)
        self.model = checked_mtp(model)
        self.backbone = model.backbone
        self._target = target

    def proposer(self, *, as_published: bool, rejection: bool = False) -> MtpProposer:
        target = self._target
        drafts = self.drafts if as_published else self._FAST_DRAFTS
        pruned = None if as_published else self._pruned
        return MtpProposer(
            self.model, target.embedding_and_head(), target.layer_count - 1, drafts, rejection=rejection, pruned=pruned
        )

    @cached_property
    def _pruned(self) -> PrunedVocabulary | None:
        _, head = self._target.embedding_and_head()
        frequent = default_frequent_tokens(head.out_features)
        if frequent is None or head.bias is not None:
            return None
        return PrunedVocabulary(_drafting_ops(self._target, int8=True), head, frequent)


def build_proposer(
    speculation: Speculation,
    target: Target,
    drafter: LoadedDrafter | LoadedMtp | None,
    history: ReplyHistory | None = None,
) -> Proposer | None:
    strategy = speculation.strategy
    if strategy == "plain":
        return None
    if strategy in ("chain", "tree") and drafter is None:
        raise DFlash2Error(
            f"Strategy {strategy} needs a drafter, and none is known for this model. "
            "Pass one as the draft (`dflash2 train --model MODEL` makes one), or use strategy auto."
        )
    if drafter and strategy == "chain":
        return drafter.proposer(as_published=True, rejection=speculation.verification == "rejection")
    fast = drafter.proposer(as_published=False) if drafter and speculation.drafting else None
    ngrams = drafter.ngrams if drafter else None
    sources = Sources(fast, lookup=strategy != "tree", history=history, branches=target.supports_trees, ngrams=ngrams)
    if speculation.width:
        return TreeProposer(sources, speculation.width)
    return AutoProposer(sources, sparsity=target.sparsity, on_gpu=target.capabilities.asynchronous)


def _drafting_ops(target: Target, *, int8: bool = False) -> Ops:
    """A drafter's activations can overflow float16. It then takes bfloat16, or float32 at twice the size."""
    dtype = target.dtype
    if dtype == torch.float16:
        dtype = torch.bfloat16 if has_bfloat16(target.device) else torch.float32
    return choose_ops(target.device, dtype, int8=int8, kv_dtype=target.kv_dtype, graphs=target.capabilities.graphs)
