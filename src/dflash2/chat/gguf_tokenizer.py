"""The tokenizer and chat template in a GGUF file's metadata.

The file has the vocabulary and the merges. For the rules that split text before merging, it has only a name, in
`tokenizer.ggml.pre`, so the table below repeats those rules from each model's tokenizer.json.
"""

import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from dflash2.chat.tokenizer import TokenizerParts
from dflash2.errors import UnsupportedError
from dflash2.util.fields import Fields, is_kind, quoted

_PREFIX = "tokenizer.ggml."
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's sign for a space
_MAX_ADDED_CHARACTERS = 1 << 20  # the tokenizer builds an automaton with a state for each
_MAX_PIECE_LENGTH = 64  # SentencePiece's own limit is 16
# A file names one end token, and a chat model often has several.
_END_TEXTS = (
    *("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<eos>", "<|tool_response>", "</s>"),
)
_MARKER = re.compile(r"<[^<>]*[A-Za-z][^<>]*>|\[/?[A-Z_]{3,}\]")


class _TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


@dataclass(frozen=True)
class _Splitting:
    """How a byte-level BPE tokenizer prepares text."""

    patterns: tuple[str, ...]  # each splits the pieces that the one before leaves
    nfc: bool = False
    ignore_merges: bool = False  # a piece that is in the vocabulary is taken whole
    adds_bos: bool = False  # if the file does not say


def _words(letter: str, digits: str) -> str:
    """The pattern that Llama 3 and Qwen share, for these classes of letters and this run of digits."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letter}]+|{digits}"
        rf"| ?[^\s{letter}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _cased_words(ending: str, digits: str) -> str:
    """The pattern that GPT-4o and Mistral's Tekken share, in which a capital letter may start a new word."""
    lead = r"[^\r\n\p{L}\p{N}]?"
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    return (
        rf"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_O200K = _cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}")
_LLAMA3 = _Splitting((_words(r"\p{L}", r"\p{N}{1,3}"),), ignore_merges=True, adds_bos=True)
_QWEN2 = _Splitting((_words(r"\p{L}", r"\p{N}"),), nfc=True)
_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2,)),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "smaug-bpe": _Splitting(_LLAMA3.patterns, ignore_merges=True),  # and SmolLM3
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": _Splitting((_words(r"\p{L}\p{M}", r"\p{N}"),), nfc=True),
    "tekken": _Splitting((_cased_words("", r"\p{N}"),), ignore_merges=True, adds_bos=True),
    "pixtral": _Splitting((_cased_words("", r"\p{N}"),), ignore_merges=True, adds_bos=True),  # and Nemotron
    "laguna": _Splitting((r"[^\n]+|\n+", *_QWEN2.patterns)),
    "gpt-4o": _Splitting((_O200K,), ignore_merges=True),
    "llama4": _Splitting((_O200K,), ignore_merges=True),  # and Muse Glimmer
}


class GgufVocabulary:
    def __init__(self, metadata: Fields, vocab_size: int) -> None:
        self._metadata = metadata
        texts = self._list("tokens", str)
        types = self._list("token_type", int, len(texts))
        if len(texts) > vocab_size:
            metadata.fail(_PREFIX + "tokens", f"has {len(texts)} entries, and the model only {vocab_size} embeddings")
        # The converter pads the vocabulary to the size of the embedding table.
        size = max((token + 1 for token, kind in enumerate(types) if kind != _TokenType.UNUSED), default=0)
        self._texts: list[str] = texts[:size]
        self._types: list[int] = types[:size]
        self._ids: dict[str, int] = {}
        for token, text in enumerate(self._texts):
            if not text or text in self._ids:  # no text encodes to this id, which still needs an entry
                self._texts[token] = text = f"[PAD{token}]"
                self._types[token] = _TokenType.UNUSED
            self._ids[text] = token
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        self._templates = {name: metadata.get(key, str) for name, key in keys.items() if metadata.values.get(key)}
        self._mistyped = self._mistyped_markers()

    def end_tokens(self) -> set[int]:
        stated = [self._token(name) for name in ("eos", "eot", "eom")] + self._list(
            "eos_token_ids", int, required=False
        )
        usual = {
            text: token
            for text in _END_TEXTS
            if (token := self._ids.get(text)) is not None
            and (self._types[token] == _TokenType.CONTROL or text in self._mistyped or text.startswith("<|"))
        }
        if "<|return|>" in usual:  # in gpt-oss's format, <|end|> only separates the messages of a reply
            usual.pop("<|end|>", None)
        return {*usual.values(), *(token for token in stated if token is not None)}

    def _mistyped_markers(self) -> set[str]:
        """Markers that the converter typed as ordinary tokens, as it does for many fine-tunes.

        Text would never be tokenised into them. They are those that a template writes, and any of the form <|name|>.
        """
        in_use = {text for template in self._templates.values() for text in _MARKER.findall(template)}
        in_use |= {self._texts[token] for name in ("bos", "eos") if (token := self._token(name)) is not None}
        in_use |= {text for text in self._texts if text.startswith("<|") and text.endswith("|>")}
        ordinary = (text for text in in_use if text in self._ids and self._types[self._ids[text]] == _TokenType.NORMAL)
        return set(filter(_MARKER.fullmatch, ordinary))

    def tokenizer_parts(self) -> TokenizerParts:
        metadata = self._metadata
        model = metadata.get(_PREFIX + "model", str)
        if model == "gpt2":
            splitting = self._splitting()
            backend = self._byte_level_bpe(splitting)
            adds_bos = splitting.adds_bos
        elif model in ("llama", "gemma4"):
            backend = self._sentencepiece_bpe(self._merges() if model == "gemma4" else self._scored_merges())
            adds_bos = True
        else:
            problem = f"is {quoted(model)}; only gpt2, llama and gemma4 are implemented"
            metadata.fail(_PREFIX + "model", problem, UnsupportedError)
        self._add_tokens(backend)

        names = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
        named = {key: token for key, name in names.items() if (token := self._token(name)) is not None}
        pieces = ["$A"]
        if metadata.get(_PREFIX + "add_bos_token", bool, adds_bos) and "bos_token" in named:
            pieces.insert(0, "bos_token")
        if metadata.get(_PREFIX + "add_eos_token", bool, False) and "eos_token" in named:
            pieces.append("eos_token")
        backend.post_processor = processors.TemplateProcessing(single=pieces, special_tokens=list(named.items()))
        texts = {key: self._texts[token] for key, token in named.items()}
        markers = [AddedToken(text, normalized=False, special=True) for text in sorted(self._mistyped)]
        bos = named["bos_token"] if "bos_token" in pieces else None
        return TokenizerParts(backend, texts, self._templates, markers, bos)

    def _splitting(self) -> _Splitting:
        name = self._metadata.get(_PREFIX + "pre", str, "default")
        if name not in _SPLITTINGS:
            problem = (
                f"is {quoted(name)}, so the text would not be split as the model expects; only "
                f"{', '.join(_SPLITTINGS)} are implemented"
            )
            self._metadata.fail(_PREFIX + "pre", problem, UnsupportedError)
        return _SPLITTINGS[name]

    def _merges(self) -> list[tuple[str, str]]:
        ids = self._ids
        merges = []
        for merge in self._list("merges", str, required=False):
            left, _, right = merge.partition(" ")
            if left not in ids or right not in ids or left + right not in ids:
                self._metadata.fail(_PREFIX + "merges", f"has {quoted(merge)}, which is not in the vocabulary")
            merges.append((left, right))
        return merges

    def _byte_level_bpe(self, splitting: _Splitting) -> Any:
        backend = Tokenizer(models.BPE(self._ids, self._merges(), ignore_merges=splitting.ignore_merges))
        if splitting.nfc:
            backend.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        backend.decoder = decoders.ByteLevel()
        return backend

    def _scored_merges(self) -> list[tuple[str, str]]:
        """SentencePiece has no list of merges: it joins the two neighbours whose union has the best score."""
        ids = self._ids
        scores = self._list("scores", float, len(self._metadata.get(_PREFIX + "tokens", list)))
        pieces = [token for token, kind in enumerate(self._types) if kind == _TokenType.NORMAL]
        best_first = [self._texts[token] for token in sorted(pieces, key=lambda token: -scores[token])]
        return [
            (text[:cut], text[cut:])
            for text in best_first
            for cut in range(1, min(len(text), _MAX_PIECE_LENGTH))
            if text[:cut] in ids and text[cut:] in ids
        ]

    def _sentencepiece_bpe(self, merges: list[tuple[str, str]]) -> Any:
        unknown = self._token("unknown")
        unknown_text = None if unknown is None else self._texts[unknown]
        backend = Tokenizer(models.BPE(self._ids, merges, unk_token=unknown_text, fuse_unk=True, byte_fallback=True))
        encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
        decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._metadata.get(_PREFIX + "add_space_prefix", bool, True):
            encoding.insert(0, normalizers.Prepend(_SPACE))
            decoding.append(decoders.Strip(" ", left=1))
        backend.normalizer = normalizers.Sequence(encoding)
        backend.decoder = decoders.Sequence(decoding)
        return backend

    def _add_tokens(self, backend: Any) -> None:
        """Control and user-defined tokens are matched whole in the text. Only control tokens count as special."""
        kinds = (_TokenType.UNKNOWN, _TokenType.CONTROL, _TokenType.USER_DEFINED)
        added = [(text, kind) for text, kind in zip(self._texts, self._types, strict=True) if kind in kinds]
        if sum(len(text) for text, _ in added) > _MAX_ADDED_CHARACTERS:
            self._metadata.fail(_PREFIX + "tokens", f"has over {_MAX_ADDED_CHARACTERS:,} characters in special tokens")
        backend.add_tokens(
            [AddedToken(text, normalized=False, special=kind != _TokenType.USER_DEFINED) for text, kind in added]
        )

    def _token(self, name: str) -> int | None:
        """The token with a role, such as eos. Some files mark an absent one with -1."""
        token = self._metadata.optional(f"{_PREFIX}{name}_token_id", int)
        return token if token is not None and 0 <= token < len(self._texts) else None

    def _list(self, name: str, kind: type, length: int | None = None, *, required: bool = True) -> list[Any]:
        key = _PREFIX + name
        items = self._metadata.get(key, list, None if required else [])
        if (required and not items) or (items and not is_kind(items[0], kind)):  # all items have one type
            self._metadata.fail(key, f"must be a list of {kind.__name__}, not {quoted(items)}")
        if length is not None and len(items) != length:
            self._metadata.fail(key, f"has {len(items)} entries for {length} tokens")
        return items
