"""The options that commands share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from typing import Any, Literal

from dflash2.config.options import CHOICES, DEFAULT_MODEL, EFFORTS, GREEDY, SamplingParams
from dflash2.weights.hub import expanded

_MODEL_HELP = {
    "strategy": "auto verifies a draft tree from the drafter and n-gram lookup; tree uses only the drafter, and lookup "
    "only n-grams; chain is the published algorithm; plain does not speculate",
    "backend": "builtin runs Llama, SmolLM3, Qwen2 to Qwen3.8 and Muse Glimmer; transformers runs any "
    "causal language model, more slowly; auto takes builtin where it can",
    "device": "auto takes CUDA if there is one; N is a CUDA device's number, as in cuda:1",
    "weights": "auto runs the weights exactly as stored; int8 quantises them at load, which is faster and changes the "
    "output slightly",
    "kv_cache_dtype": "auto is 16 bits for a quantised checkpoint and on a GPU, and otherwise float32",
    "verification": "noise gives plain decoding's tokens for the same seed; rejection is the published rejection "
    "sampling, for --strategy chain only",
}
_SAMPLING_HELP = {
    "temperature": "0 takes the likeliest token",
    "top_p": "keep the likeliest tokens up to this total probability",
    "top_k": "keep this many of the likeliest tokens; 0 keeps all",
    "min_p": "drop tokens less likely than this fraction of the likeliest",
    "repetition_penalty": "above 1 discourages tokens of the prompt and the reply",
    "presence_penalty": "subtracted from the logits of tokens in the reply",
    "frequency_penalty": "subtracted once for each time a token is in the reply",
}


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def add_prompt_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--dataset",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME_OR_FILE",
        help="gsm8k, math500, humaneval, mbpp, mt-bench, or a JSONL, JSON, CSV, Parquet or text file of prompts",
    )
    add(
        "--data-dir",
        type=expanded,
        metavar="FOLDER",
        help="read the named sets from here (gsm8k.jsonl, ...), not the hub",
    )
    add("--field", metavar="NAME", help="the column or key of the prompts in your files, if it is an unusual one")
    add("--prompts", type=count, default=24, metavar="N", help="the most prompts to take from each set (default: 24)")


def add_model_arguments(parser: ArgumentParser, *, draft: bool = True, strategies: Literal[0, 1, "+"] = 1) -> None:
    """`strategies` says how many the command takes."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help="a hub name, a folder, a .gguf file or owner/name:Q4_K_M (default: %(default)s)",
    )
    group.add_argument("--revision", metavar="REF", help="a hub branch, tag or commit of the model (default: main)")
    group.add_argument("--chat-template", metavar="FILE", help="a Jinja file, in place of the model's chat template")
    if draft:
        group.add_argument(
            "--draft",
            help="a drafter's hub name, folder or .gguf file; `bundled` for the one shipped for a SmolLM2 model; `mtp` "
            "for the model's MTP head (default: the bundled or published drafter, or else the MTP head)",
        )
    for name, choices in CHOICES.items():
        if not strategies and name in ("strategy", "verification"):
            continue
        several = strategies == "+" and name == "strategy"
        group.add_argument(
            f"--{name.replace('_', '-')}",
            choices=choices,
            nargs="+" if several else None,
            default=[choices[0]] if several else choices[0],
            help=f"{_MODEL_HELP[name]} (default: {choices[0]})",
        )
    if strategies == "+":
        group.add_argument(
            "--width", type=count, nargs="+", default=[], metavar="N", help="also run auto at these fixed widths"
        )
    elif strategies:
        group.add_argument(
            "--width",
            type=count,
            metavar="N",
            help="the most tokens that a pass verifies for each request (default: what measures fastest)",
        )


def add_reasoning_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--reasoning-effort",
        choices=EFFORTS,
        help="how much the model reasons, mapped to the nearest level that its chat template knows; "
        "none turns thinking off (default: the template's own)",
    )


def add_sampling_arguments(
    parser: ArgumentParser, max_tokens: int | None = None, *, title: str = "sampling", greedy: bool = False
) -> None:
    """With `greedy` the defaults are fixed, as a measurement needs. Without, they are the model's own."""
    group = parser.add_argument_group(title)
    group.add_argument(
        "--max-tokens",
        type=count,
        default=max_tokens,
        metavar="N",
        help=f"the longest reply (default: {max_tokens or 'until the model stops or its context is full'})",
    )
    group.add_argument("--min-tokens", type=int, default=0, metavar="N", help="the shortest reply (default: 0)")
    group.add_argument("--ignore-eos", action="store_true", help="go on after an end token, up to --max-tokens")
    for name, text in _SAMPLING_HELP.items():
        neutral = GREEDY[name]
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=type(neutral),
            default=neutral if greedy else None,
            metavar="N" if isinstance(neutral, int) else "X",
            help=f"{text} (default: {neutral:g})" if greedy else f"{text} (default: the model's own, or {neutral:g})",
        )
    group.add_argument("--seed", type=int, metavar="N", help="make a sampled reply repeatable; -1 is a random seed")
    group.add_argument(
        "--stop",
        action="append",
        metavar="TEXT",
        help="end the reply before this text ($'\\n' in a shell for a new line); may be repeated",
    )


def model_options(options: Namespace) -> dict[str, Any]:
    names = ("model", "revision", "draft", "width", "reasoning_effort", "chat_template", *CHOICES)
    return {name: getattr(options, name) for name in names if name in options}


def sampling_params(options: Namespace) -> SamplingParams:
    names = [field.name for field in fields(SamplingParams) if field.name in options]
    return SamplingParams(**{name: getattr(options, name) for name in names})
