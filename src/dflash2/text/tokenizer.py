"""A model's tokenizer, read without transformers wherever it ships a tokenizer.json."""

import hashlib
import operator
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from dflash2.config.fields import Fields
from dflash2.errors import ContextLengthError, DFlash2Error, first_line
from dflash2.text.template import ChatTemplate, Message

# A prompt is tokenized whole, at about 300 bytes a token, only if it is at most this many tokens too long.
_MOST_EXCESS_TOKENS = 1 << 15
_CHUNK_CHARACTERS = 1 << 14


class TokenizerParts(NamedTuple):
    backend: Any  # a tokenizers.Tokenizer
    named_tokens: Mapping[str, str]  # the text of bos_token, eos_token and the like, which templates refer to
    template: str | None


class Tokenizer:
    """Turns text into token ids and back, and renders a conversation with the model's chat template."""

    def __init__(self, source: Path | TokenizerParts) -> None:
        parts = _read_folder(source) if isinstance(source, Path) else source
        self._backend = parts.backend
        self._backend.no_truncation()
        self._backend.no_padding()
        self.end_token: int | None = self._backend.token_to_id(parts.named_tokens.get("eos_token", ""))
        self.named_tokens = parts.named_tokens
        self.template = None if parts.template is None else ChatTemplate(parts.template, parts.named_tokens)
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {each.content: token for token, each in added.items()}
        self.special_tokens: set[int] = {token for token, each in added.items() if each.special}
        self.size: int = self._backend.get_vocab_size()

    def encode(self, text: str, *, framed: bool = True, context: int | None = None) -> list[int]:
        """With `framed`, the tokenizer adds its BOS token if it has one. Turn it off for a rendered chat.

        Text that is far too long for a `context` of that many tokens is refused without being tokenized whole.
        """
        if not isinstance(text, str):
            raise DFlash2Error(f"Only a string can be encoded, not {type(text).__name__}. Pass one text at a time.")
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise DFlash2Error(
                f"The prompt is not valid Unicode at character {error.start + 1}. Save or pass it as UTF-8."
            ) from None
        if context and (
            len(text) > _most_characters(context) or self._exceeds(text, size, context + _MOST_EXCESS_TOKENS)
        ):
            raise ContextLengthError(
                f"The prompt has {len(text):,} characters, and the model's context holds {context:,} tokens. "
                "Shorten the prompt."
            )
        return self._encode(text, framed=framed)

    def decode(self, tokens: Sequence[int], keep: Collection[int] = ()) -> str:
        """The text of `tokens`. Special tokens are left out, except those in `keep`."""
        try:
            ids = map(operator.index, tokens)
            shown = [token for token in ids if token in keep or token not in self.special_tokens]
            return self._backend.decode(shown, skip_special_tokens=False)
        except (TypeError, OverflowError):
            raise DFlash2Error("Only token ids can be decoded. Pass a list of whole numbers from 0 up.") from None

    def render(
        self, messages: Sequence[Message], tools: list[Any] | None = None, variables: Mapping[str, Any] | None = None
    ) -> str:
        if self.template is None:
            raise DFlash2Error("This model has no chat template. Give it raw text, or use its instruct version.")
        return self.template.render(messages, tools, variables)

    def idle_token(self, vocab_size: int) -> int:
        """A token that text hardly ever holds: a spare row of the embeddings, or else the last special one."""
        return (
            self.size if self.size < vocab_size else max(self.special_tokens - {self.end_token}, default=vocab_size - 1)
        )

    def to_json(self) -> str:
        return self._backend.to_str()

    def fingerprint(self) -> str:
        """Identifies the ordinary tokens and their ids. Added tokens, which fine-tunes change, do not count."""
        added = self._backend.get_added_tokens_decoder()
        digest = hashlib.sha256()
        for token in range(self._backend.get_vocab_size(with_added_tokens=False)):
            if token not in added:
                digest.update(f"{token} {self._backend.id_to_token(token)}\n".encode())
        return digest.hexdigest()[:16]

    def _encode(self, text: str, *, framed: bool) -> list[int]:
        """Unlike `encode`, the batch method releases the GIL."""
        return self._backend.encode_batch_fast([text], add_special_tokens=framed)[0].ids

    def _exceeds(self, text: str, size: int, limit: int) -> bool:
        """Whether text of `size` bytes has over `limit` tokens, counted in chunks only until the answer is known."""
        tokens = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            if tokens > limit or tokens + size <= limit:  # a token takes at least a byte
                break
            chunk = text[start : start + _CHUNK_CHARACTERS]
            tokens += len(self._encode(chunk, framed=False))
            size -= len(chunk.encode())
        return tokens > limit


def _most_characters(context: int) -> int:
    """Longer text is refused without being tokenized. Long text averages about four characters a token."""
    return min(64 * context, 8 * context + (1 << 19))


def _read_folder(folder: Path) -> TokenizerParts:
    backend = _read_backend(folder)
    config = Fields.read(folder / "tokenizer_config.json", required=False)
    settings = Fields.read(folder / "special_tokens_map.json", required=False).values | config.values
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    named = {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}
    return TokenizerParts(backend, named, _read_template(folder, config))


def _read_template(folder: Path, config: Fields) -> str | None:
    """The chat template in its own file, or else the one in the tokenizer's `config`."""
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8", "replace")
    source = config.values.get("chat_template")
    if isinstance(source, list):
        named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
        source = next(named, {}).get("template")
    return source if isinstance(source, str) else None


def _read_backend(folder: Path) -> Any:
    path = folder / "tokenizer.json"
    if not any((folder / name).exists() for name in (path.name, "tokenizer.model", "vocab.json", "vocab.txt")):
        raise DFlash2Error(f"{folder} has no tokenizer.json. Save the model's tokenizer into the same folder.")
    try:
        if path.exists():
            return tokenizers.Tokenizer.from_file(str(path))
        from transformers import AutoTokenizer  # it converts the older formats

        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    except Exception as error:  # tokenizers raises the base class itself
        problem = "cannot be read" if path.exists() else "is missing, and the other tokenizer files do not replace it"
        raise DFlash2Error(f"{path} {problem} ({first_line(error)}). Fetch or save it again.") from None
