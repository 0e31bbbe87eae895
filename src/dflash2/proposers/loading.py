"""Load a drafter for a target, and build the proposer that a strategy calls for."""

from functools import cached_property

import torch

from dflash2.checkpoint.drafter import DrafterFiles
from dflash2.config.options import Speculation
from dflash2.core import Proposer, Target
from dflash2.errors import DFlash2Error
from dflash2.models.drafter import Drafter
from dflash2.models.parts import Linear
from dflash2.ops.choice import choose_ops
from dflash2.proposers.adaptive import AdaptiveProposer
from dflash2.proposers.block import BlockProposer
from dflash2.proposers.head import DraftHead, ShortHead, WholeHead


class LoadedDrafter:
    """A drafter's weights, bound to the target whose tables it borrows. Loading leaves the target untouched."""

    def __init__(self, files: DrafterFiles, target: Target) -> None:
        self.embedding, self.head = target.tables()
        self.files, self._target = files, target
        files.check_target(
            hidden_size=self.head.in_features, vocab_size=self.head.out_features, layers=target.layer_count
        )
        files.check(self._unloaded(int8=False).shapes())
        self._frequent_tokens = files.frequent_tokens()

    @cached_property
    def model(self) -> Drafter:
        """With its weights as stored."""
        return self._load(int8=False)

    def proposer(self, *, whole_head: bool, rejection: bool = False) -> BlockProposer:
        """With the `whole_head`, it drafts as published. Without, it cuts every corner that costs few drafts."""
        model, head = (self.model, self._whole_head(self.model)) if whole_head else self._quick
        return BlockProposer(model, self.embedding, head, rejection=rejection)

    @cached_property
    def _quick(self) -> tuple[Drafter, DraftHead]:
        model = self._load(int8=True)
        if self._frequent_tokens is None or self.head.bias is not None:
            return model, self._whole_head(model)
        return model, ShortHead(model, self.head, self._frequent_tokens)

    def _whole_head(self, model: Drafter) -> WholeHead:
        if own := self.files.own_head():
            weight, tokens = own
            table = Linear(model.ops, weight.shape[1], len(tokens))
            table.load(lambda _: weight)
            return WholeHead(model, table, tokens.to(model.ops.device))
        return WholeHead(model, self.head)

    def _unloaded(self, *, int8: bool) -> Drafter:
        # A drafter's activations can overflow float16.
        dtype = torch.float32 if self._target.dtype == torch.float16 else self._target.dtype
        ops = choose_ops(self._target.device, dtype, int8=int8)
        return Drafter(ops, self.files.config, self.embedding.rows if self.files.compact else None)

    def _load(self, *, int8: bool) -> Drafter:
        model = self._unloaded(int8=int8)
        model.load(self.files.read)
        return model


def build_proposer(speculation: Speculation, target: Target, drafter: LoadedDrafter | None) -> Proposer | None:
    strategy = speculation.strategy
    if strategy == "plain":
        return None
    if strategy in ("chain", "tree") and drafter is None:
        raise DFlash2Error(
            f"Strategy {strategy} needs a drafter, and none is known for this model. "
            "Pass one as the draft (`dflash2 train` makes one), or use strategy auto."
        )
    if drafter and strategy == "chain":
        return drafter.proposer(whole_head=True, rejection=speculation.verification == "rejection")
    blocks = drafter.proposer(whole_head=False) if drafter and speculation.drafting else None
    return AdaptiveProposer(blocks, lookup=strategy != "tree", branches=target.supports_trees, width=speculation.width)
