"""Fill-in-the-middle: prompts that ask a code model for the text between a prefix and a suffix."""

from collections.abc import Sequence
from dataclasses import replace

from dflash2.chat.controls import ControlTokens
from dflash2.chat.tokenizer import Tokenizer
from dflash2.config.options import SamplingParams
from dflash2.errors import DFlash2Error

# The tokens before the prefix, before the suffix and before the middle.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek, with full-width bars
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
)
_FILE_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDINGS = (*_FILE_SEPARATORS, "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|repo_name|>", "<|endoftext|>", "▁<EOT>")


class Infill:
    def __init__(self, tokenizer: Tokenizer, context_length: int) -> None:
        added = tokenizer.added_tokens
        if not (markers := next((each for each in _MARKERS if added.keys() >= set(each)), None)):
            raise DFlash2Error(
                "This model has no fill-in-the-middle tokens, which /infill and `suffix` need. Serve a code "
                "model such as Qwen2.5-Coder."
            )
        self._tokenizer = tokenizer
        self._context_length = context_length
        self._markers = markers
        self._separator = next((each for each in _FILE_SEPARATORS if each in added), "")
        self._controls = ControlTokens(tokenizer, (*markers, *_ENDINGS))
        self._end_tokens = [added[each] for each in (*markers, *_ENDINGS) if each in added]

    def tokens(self, prefix: str, suffix: str, files: Sequence[tuple[str, str]] = ()) -> list[int]:
        """`files` has the name and the text of other files, for the model to read first."""
        prefix, suffix, files = self._controls.escaped([prefix, suffix, files])
        others = "".join(f"{self._separator}{name}\n{text}\n" for name, text in files)
        before_prefix, before_suffix, before_middle = self._markers
        text = f"{others}{others and self._separator}{before_prefix}{prefix}{before_suffix}{suffix}{before_middle}"
        return self._tokenizer.encode("") + self._controls.encode(text, self._context_length)  # after a BOS token

    def stopping(self, params: SamplingParams) -> SamplingParams:
        """A chat model's files do not list the tokens with which it ends a middle."""
        return replace(params, stop_token_ids=[*params.stop_token_ids, *self._end_tokens])
