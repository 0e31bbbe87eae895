"""A model's tokenizer, read without transformers wherever it ships a tokenizer.json."""

import hashlib
import itertools
import operator
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from dflash2.chat.template import ChatTemplate, Message
from dflash2.errors import ContextLengthError, DFlash2Error, first_line
from dflash2.util.fields import Fields, is_kind
from dflash2.util.files import read_text

# A prompt is tokenized whole, at about 300 bytes a token, only if it is at most this many tokens too long.
_MOST_EXCESS_TOKENS = 1 << 15
_CHUNK_CHARACTERS = 1 << 14
_MAX_UNUSED_IDS = 1 << 16  # between the last token of tokenizer.json and one that only the config lists


class TokenizerParts(NamedTuple):
    backend: Any  # a tokenizers.Tokenizer
    named_tokens: Mapping[str, str]  # the text of bos_token, eos_token and the like, which templates refer to
    templates: Mapping[str, str]  # by name, such as "default" and "tool_use"
    more_tokens: Sequence[Any] = ()  # each a tokenizers.AddedToken that the backend does not list as one
    bos_token: int | None = None  # if every prompt must begin with exactly one


class Tokenizer:
    """Turns text into token ids and back, and renders a conversation with the model's chat template."""

    def __init__(self, source: Path | TokenizerParts) -> None:
        parts = _read_folder(source) if isinstance(source, Path) else source
        self.backend = parts.backend
        self.backend.no_truncation()
        self.backend.no_padding()
        self._listed_as_added = set(self.backend.get_added_tokens_decoder())
        self.backend.add_tokens(list(parts.more_tokens))
        self._bos_token = parts.bos_token
        self.end_token: int | None = self.backend.token_to_id(parts.named_tokens.get("eos_token", ""))
        self.named_tokens = parts.named_tokens
        templates = {name: ChatTemplate(text, parts.named_tokens) for name, text in parts.templates.items()}
        self.template = templates.get("default") or templates.get("tool_use")
        self.tool_template = templates.get("tool_use") or self.template  # for requests that offer tools
        added = self.backend.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {each.content: token for token, each in added.items()}
        self.special_tokens: set[int] = {token for token, each in added.items() if each.special}
        self.size: int = self.backend.get_vocab_size()

    def use_template(self, path: Path) -> None:
        """Replace the model's templates by the one in a Jinja file, or under `chat_template` in a JSON file."""
        source = Fields.read(path).get("chat_template", str) if path.suffix == ".json" else read_text(path)
        self.template = self.tool_template = ChatTemplate(source, self.named_tokens, f"The chat template in {path}")
        self.template.probe([{"role": "user", "content": "Hi"}])  # so that a syntax error comes before the weights load

    def encode(self, text: str, *, add_special_tokens: bool = True, context: int | None = None) -> list[int]:
        """With `add_special_tokens`, the tokenizer adds its BOS token if it has one. Turn it off for a rendered chat.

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
                f"The prompt has {len(text):,} characters, and the context holds {context:,} tokens. "
                "Shorten the prompt."
            )
        tokens = self._encode(text, add_special_tokens=add_special_tokens)
        return self.with_bos(tokens) if add_special_tokens else tokens

    def with_bos(self, tokens: list[int]) -> list[int]:
        """If the model's files ask for a BOS token: with exactly one, whether or not a template wrote it."""
        if self._bos_token is None:
            return tokens
        return [self._bos_token, *itertools.dropwhile(lambda token: token == self._bos_token, tokens)]

    def decode(self, tokens: Sequence[int], keep: Collection[int] = ()) -> str:
        """The text of `tokens`. Special tokens are left out, except those in `keep`."""
        try:
            ids = map(operator.index, tokens)
            shown = [token for token in ids if token in keep or token not in self.special_tokens]
            return self.backend.decode(shown, skip_special_tokens=False)
        except (TypeError, OverflowError):
            raise DFlash2Error("Only token ids can be decoded. Pass a list of whole numbers from 0 up.") from None

    def render(
        self, messages: Sequence[Message], tools: list[Any] | None = None, variables: Mapping[str, Any] | None = None
    ) -> str:
        return self.template_for(tools).render(messages, tools, variables)

    def template_for(self, tools: Sequence[object] | None) -> ChatTemplate:
        if template := self.tool_template if tools else self.template:
            return template
        raise DFlash2Error(
            "This model has no chat template. Give it raw text, use its instruct version, or give --chat-template."
        )

    def turn_end(self, end_tokens: Collection[int]) -> set[int]:
        """The special token with which the template ends a reply, if it writes none of the `end_tokens` there.

        A fine-tune often keeps the EOS token of its base model, and ends its replies with another.
        """
        exchange = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A reply"}]
        try:
            text = self.template_for(None).probe(exchange, None, {"add_generation_prompt": False})
        except DFlash2Error:  # a chat will say so, and raw prompts need no template
            return set()
        ending = [
            each
            for each in self._encode(text.partition("A reply")[2], add_special_tokens=False)
            if each in self.special_tokens
        ]
        return set(ending[:1]) if set(ending).isdisjoint(end_tokens) else set()

    def unused_token(self, vocab_size: int) -> int:
        """A token that text hardly ever holds: a spare row of the embeddings, or else the last special one."""
        return (
            self.size if self.size < vocab_size else max(self.special_tokens - {self.end_token}, default=vocab_size - 1)
        )

    def to_json(self) -> str:
        return self.backend.to_str()

    def fingerprint(self) -> str:
        """Identifies the ordinary tokens and their ids. Added tokens, which fine-tunes change, do not count."""
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256()
        for token in range(self.backend.get_vocab_size(with_added_tokens=False)):
            if token not in self._listed_as_added:
                digest.update(f"{token} {self.backend.id_to_token(token)}\n".encode())
        return digest.hexdigest()[:16]

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Unlike `encode`, the batch method releases the GIL."""
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def _exceeds(self, text: str, size: int, limit: int) -> bool:
        """Whether text of `size` bytes has over `limit` tokens, counted in chunks only until the answer is known."""
        tokens = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            if tokens > limit or tokens + size <= limit:  # a token takes at least a byte
                break
            chunk = text[start : start + _CHUNK_CHARACTERS]
            tokens += len(self._encode(chunk, add_special_tokens=False))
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
    return TokenizerParts(backend, named, _read_templates(folder, config), _unlisted_tokens(backend, config, named))


def _read_templates(folder: Path, config: Fields) -> dict[str, str]:
    """By name. A template in a file of its own comes before one in the tokenizer's `config`."""
    stated = (config.values | Fields.read(folder / "chat_template.json", required=False).values).get("chat_template")
    entries = stated if isinstance(stated, list) else [{"name": "default", "template": stated}]
    templates = {str(each.get("name")): each.get("template") for each in entries if isinstance(each, dict)}
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    templates |= {name: read_text(folder / file) for name, file in files.items() if (folder / file).exists()}
    return {name: source for name, source in templates.items() if isinstance(source, str)}


def _unlisted_tokens(backend: Any, config: Fields, named: Mapping[str, str]) -> list[Any]:
    """The added and special tokens that the `config` has and tokenizer.json lacks, in the order of their ids."""
    known = {each.content for each in backend.get_added_tokens_decoder().values()}
    tokens = []
    size = backend.get_vocab_size()
    listed = config.section("added_tokens_decoder")
    for token, key in sorted((int(key), key) for key in listed.values if key.isdecimal() and len(key) < 10):
        entry = listed.section(key)
        content = entry.get("content", str)
        is_new = backend.token_to_id(content) is None and size <= token < size + _MAX_UNUSED_IDS
        if is_new:  # new tokens are numbered in turn, so unused ids need a token too
            tokens += [tokenizers.AddedToken(f"[PAD{unused}]", special=True) for unused in range(size, token)]
            size = token + 1
        if is_new or (content not in known and backend.token_to_id(content) == token):
            flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
            tokens.append(tokenizers.AddedToken(content, **{flag: entry.get(flag, bool, False) for flag in flags}))
            known.add(content)
    more = [config.values.get(key) for key in ("additional_special_tokens", "extra_special_tokens")]
    special = [
        *named.values(),
        *(text for each in more if isinstance(each, list) for text in each if is_kind(text, str)),
    ]
    unmarked = (text for text in special if text not in known and backend.token_to_id(text) is not None)
    return tokens + [tokenizers.AddedToken(text, special=True, normalized=False) for text in unmarked]


def _read_backend(folder: Path) -> Any:
    path = folder / "tokenizer.json"
    if not any((folder / name).exists() for name in (path.name, "tokenizer.model", "vocab.json", "vocab.txt")):
        raise DFlash2Error(f"{folder} has no tokenizer.json. Save the model's tokenizer into the same folder.")
    text = read_text(path) if path.exists() else None
    try:
        if text is not None:
            return tokenizers.Tokenizer.from_str(text)
        from transformers import AutoTokenizer  # it converts the older formats

        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    except Exception as error:  # tokenizers raises the base class itself
        problem = "cannot be read" if path.exists() else "is missing, and the other tokenizer files do not replace it"
        raise DFlash2Error(f"{path} {problem} ({first_line(error)}). Fetch or save it again.") from None
