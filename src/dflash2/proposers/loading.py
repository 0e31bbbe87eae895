"""Load a drafter for a target, and build the proposer that a strategy calls for."""

from functools import cached_property

import torch

from dflash2.checkpoint.drafter import DrafterFiles
from dflash2.core import Proposer, Target
from dflash2.errors import DFlash2Error
from dflash2.models.drafter import Drafter
from dflash2.ops.choice import choose_ops
from dflash2.proposers.block import BlockProposer
from dflash2.proposers.head import DraftHead, ReducedHead, ShortHead, Shortlist, WholeHead
from dflash2.proposers.lookup import LookupProposer
from dflash2.proposers.merged import MergedProposer


class LoadedDrafter:
    """A drafter's weights, bound to the target whose tables it borrows. Loading leaves the target untouched."""

    def __init__(self, files: DrafterFiles, target: Target) -> None:
        self.embedding, self.head = target.tables()
        self.files, config = files, files.config
        files.check_target(
            hidden_size=self.head.in_features, vocab_size=self.head.out_features, layers=target.layer_count
        )
        # A drafter's activations can overflow float16.
        ops = choose_ops(target.device, torch.float32 if target.dtype == torch.float16 else target.dtype)
        self.model = Drafter(ops, config, self.embedding.rows if files.compact else None)
        files.check(self.model.shapes())
        self._frequent_tokens = files.frequent_tokens()
        self._own_head = ReducedHead(ops, *own) if (own := files.own_head()) else None
        self.model.load(files.read)

    @cached_property
    def _shortlist(self) -> Shortlist | None:
        if self._frequent_tokens is None or self.head.bias is not None:
            return None
        return Shortlist(self.model.ops, self.head, self._frequent_tokens)

    def proposer(self, *, whole_head: bool, rejection: bool = False) -> BlockProposer:
        ops, shortlist = self.model.ops, None if whole_head else self._shortlist
        head: DraftHead = ShortHead(ops, shortlist) if shortlist else WholeHead(ops, self.head)
        return BlockProposer(self.model, self.embedding, self._own_head or head, rejection=rejection)


def build_proposer(strategy: str, drafter: LoadedDrafter | None, *, rejection: bool = False) -> Proposer | None:
    if strategy == "plain":
        return None
    if strategy == "chain":
        if drafter is None:
            raise DFlash2Error(
                "Strategy chain needs a drafter, and none is known for this model. "
                "Pass one as the draft (`dflash2 train` makes one), or use strategy auto."
            )
        return drafter.proposer(whole_head=True, rejection=rejection)
    if strategy == "lookup" or drafter is None:
        return LookupProposer()
    return MergedProposer(drafter.proposer(whole_head=False), LookupProposer(drafter.model.config.block_size - 1))
