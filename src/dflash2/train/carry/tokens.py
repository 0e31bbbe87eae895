"""How two models' tokens correspond: in their vocabularies, and along a text that both read."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from dflash2.chat.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Reading(NamedTuple):
    """The old model's `tokens` for a text, and the positions at which both models have read the same part of it."""

    tokens: list[int]
    new_positions: list[int]
    old_positions: list[int]


class TokenMap:
    """From the tokens of a `new` model to those of an `old` one, whether they are byte-level or SentencePiece."""

    def __init__(self, new: Tokenizer, old: Tokenizer) -> None:
        self._new = new
        self._old = old
        self.same = new.fingerprint() == old.fingerprint()
        markers = [] if self.same else zip(_turn_markers(new), _turn_markers(old), strict=True)
        # The new template's markers become the old one's, and the other control tokens mean nothing to the old model.
        controls = (text for text, token in new.added_tokens.items() if token in new.special_tokens)
        self._replacements = dict.fromkeys(controls, "") | {ours: theirs for ours, theirs in markers if ours.strip()}
        longest_first = sorted(self._replacements, key=len, reverse=True)
        self._markers = re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")

    def shared(self, new_size: int, old_size: int) -> Tensor:
        """[new_size]: for each new token, the old one with the same text, or -1."""
        if self.same:
            tokens = torch.arange(new_size)
        else:
            by_text = {text: token for token, text in enumerate(_texts(self._old, old_size))}
            tokens = torch.tensor([by_text.get(text, -1) if text else -1 for text in _texts(self._new, new_size)])
            if self._new.end_token is not None and self._old.end_token is not None:
                tokens[self._new.end_token] = self._old.end_token
        return tokens.where(tokens < old_size, -1)

    def read(self, tokens: Sequence[int]) -> Reading:
        """A chat in the new model's `tokens`, as the old model's template and tokenizer would give it."""
        if self.same:
            return Reading(list(tokens), list(range(len(tokens))), list(range(len(tokens))))
        stream = DecodeStream(skip_special_tokens=False)
        text = ""
        new_ends = {}  # by the offset in the text at which a token ends; none does inside a character
        for position, token in enumerate(tokens):
            if piece := stream.step(self._new.backend, token):
                text += piece
                new_ends[len(text)] = position
        old_text = ""
        offsets: dict[int, int] = {}  # from the old text to the new. Two markers are aligned at their ends
        end = 0
        for index, piece in enumerate(self._markers.split(text)):
            replacement = self._replacements[piece] if index % 2 else piece
            old_text += replacement
            end += len(piece)
            offsets |= {len(old_text) - back: end - back for back in range(min(len(piece), len(replacement)))}
        encoded = self._old.backend.encode(old_text, add_special_tokens=False)
        start = self._old.encode("")[:1]  # a BOS token, if the model has one
        old_ends = {offsets.get(end): position for position, (_, end) in enumerate(encoded.offsets, len(start))}
        both = [offset for offset in new_ends if offset in old_ends]
        return Reading(start + encoded.ids, [new_ends[each] for each in both], [old_ends[each] for each in both])


def _texts(tokenizer: Tokenizer, size: int) -> list[str]:
    """Each token's text, or "" for a part of a character. SentencePiece shows a leading space only after a token."""
    lead = tokenizer.encode("a", add_special_tokens=False)
    skipped = len(tokenizer.backend.decode(lead, skip_special_tokens=False))
    texts = tokenizer.backend.decode_batch([[*lead, token] for token in range(size)], skip_special_tokens=False)
    return ["" if _INCOMPLETE in text else text[skipped:] for text in texts]


def _turn_markers(tokenizer: Tokenizer) -> tuple[str, str, str]:
    """What a chat template writes before a user's first message, before the reply, and before the next message."""
    turns = [{"role": role, "content": f"dflash2-{n}"} for n, role in enumerate(["user", "assistant", "user"])]
    parts = re.split(r"dflash2-\d", tokenizer.template.probe(turns)) if tokenizer.template else []
    if len(parts) != 4:
        return "", "\n\n", "\n\n"
    # The last part opens a new reply. It differs from an earlier reply's start in how it switches reasoning on or off.
    return parts[0], os.path.commonprefix([parts[1], parts[3]]), parts[2]  # noqa: RUF071 (no paths)


def in_new_vocabulary(old_tokens: Tensor, shared: Tensor) -> Tensor:
    """Those of the `old_tokens` that the new vocabulary has, in their order. `shared` is from `TokenMap.shared`."""
    new_tokens = torch.full([max(int(old_tokens.max()), int(shared.max())) + 1], -1)
    new_tokens[shared[shared >= 0]] = (shared >= 0).nonzero()[:, 0]
    found = new_tokens[old_tokens]
    return found[found >= 0]
