"""Keeps text in messages from becoming control tokens, such as `<|im_end|>`.

Before a template runs, a random string is put inside everything in the messages that could spell a control token. So
the control tokens in its output are the template's own, whatever it cut or joined. That string is then removed again.
"""

import itertools
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

import tokenizers

from dflash2.chat.tokenizer import Tokenizer

_BREAK = f"~{secrets.randbelow(10**8):08}^"  # JSON, HTML, Python's repr and a change of case all leave it as it is
_BRACKETS = "<["


def unescaped(text: str) -> str:
    return text.replace(_BREAK, "")


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str]) -> None:
        """The special tokens are control tokens, and so are those of the `markers` that are tokens."""
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens
        special = (text for text, token in added.items() if token in tokenizer.special_tokens)
        self._ids = {text: added[text] for text in (*special, *markers) if text in added and len(text.strip()) > 1}
        self._pattern = _any_of(self._ids)
        self._unbracketed = _any_of(text for text in self._ids if text[0] not in _BRACKETS)
        # A template that writes an argument's name as <NAME> would complete these to control tokens.
        self._stems = {stem for text in self._ids for stem in (text[1:-1], text[1:-1].removeprefix("/"))} - {""}

    def escaped(self, value: Any, allowed: Collection[str] = ()) -> Any:
        """A copy of a JSON value in which only the `allowed` control tokens are whole."""
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(item, allowed) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped(item, allowed) for item in value]
        if not isinstance(value, str):
            return value
        text = self._unbracketed.sub(lambda found: _BREAK.join(found[0]), value)
        for bracket in _BRACKETS:
            text = text.replace(bracket, bracket + _BREAK)
        for marker in allowed:
            text = text.replace(self.escaped(marker), marker)
        return _BREAK + text if re.split(r"[>\]]", value[:100])[0] in self._stems else text

    def encode(self, rendered: str, context: int) -> list[int]:
        """The tokens of a template's output. Unless a message spelled a control token, they are the tokenizer's own."""
        tokens = self._tokenizer.encode(unescaped(rendered), add_special_tokens=False, context=context)
        controls = set(self._ids.values())
        intended = [self._ids[text] for text in self._pattern.findall(rendered)]
        if [token for token in tokens if token in controls] == intended:
            return tokens
        parts = self._pattern.split(rendered)  # text and control tokens, in turn
        marked = "".join(_BREAK + part if index % 2 else unescaped(part) for index, part in enumerate(parts))
        backend, original_ids = self._marked_backend
        tokens = []
        for token in backend.encode_batch_fast([marked], add_special_tokens=False)[0].ids:
            if token in original_ids:
                tokens.append(original_ids[token])
            elif token in controls and backend.id_to_token(token) != self._tokenizer.named_tokens.get("unk_token"):
                # The model's own vocabulary has it too, as a Unigram model's does, so it is spelled out.
                tokens += [each.id for letter in backend.id_to_token(token) for each in backend.model.tokenize(letter)]
            else:
                tokens.append(token)
        return tokens

    @cached_property
    def _marked_backend(self) -> tuple[Any, dict[int | None, int]]:
        """A tokenizer that takes a control token only after `_BREAK`, and the real id of each of its added tokens."""
        original = self._tokenizer.backend
        backend = tokenizers.Tokenizer(original.model)
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(original, step) is not None:
                setattr(backend, step, getattr(original, step))
        added = {
            token: tokenizers.AddedToken(
                _BREAK * (each.content in self._ids) + each.content,
                lstrip=each.lstrip,
                rstrip=each.rstrip,
                normalized=each.normalized,
            )
            for token, each in original.get_added_tokens_decoder().items()
        }
        backend.add_tokens(list(added.values()))
        return backend, {backend.token_to_id(each.content): token for token, each in added.items()}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of them. It gives up at once on a broken one, since there may be thousands to try."""
    choices = [
        f"{re.escape(first)}(?!{re.escape(_BREAK)})(?:{'|'.join(re.escape(text[1:]) for text in group)})"
        for first, group in itertools.groupby(sorted(texts, reverse=True), lambda text: text[0])
    ]
    return re.compile(f"({'|'.join(choices) or '(?!)'})")
