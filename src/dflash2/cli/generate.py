"""Stream one reply."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING

from dflash2.cli import stdin
from dflash2.cli.arguments import add_model_arguments, add_sampling_arguments, sampling_params
from dflash2.cli.printing import add_color_argument, load_llm, print_reply, stream_with_progress
from dflash2.errors import DFlash2Error, notices

if TYPE_CHECKING:
    from dflash2.llm import PromptLike

_JSON_KEYS = ("text", "token_ids", "finish_reason", "stats", "content", "reasoning")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "prompt", nargs=1, help='the user\'s message, or - for standard input; "TEXT" - joins both, in that order'
    )
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--raw", action="store_true", help="continue the text as it is, without the chat template")
    parser.add_argument(
        "--json",
        action="store_true",
        help="print one object: text, token_ids, finish_reason, stats, content and reasoning",
    )
    add_color_argument(parser)
    add_model_arguments(parser)
    add_sampling_arguments(parser)


def run(options: Namespace) -> int:
    params = sampling_params(options)
    text = "\n\n".join(stdin.read_all() if part == "-" else part for part in options.prompt)
    if "-" not in options.prompt and stdin.may_hold_text():
        notices.warning("The prompt does not include standard input. To add what is piped in, put - after the prompt.")
    if not text:
        raise DFlash2Error("The prompt is empty. Write a message between the quotes.")
    for flag, value in (("--reasoning-effort", options.reasoning_effort), ("--system", options.system)):
        if options.raw and value:
            raise DFlash2Error(f"{flag} works through the chat template, which --raw skips. Leave one out.")

    llm = load_llm(options)
    templated = llm.tokenizer.template is not None
    if not templated and not options.raw:
        notices.warning("This model has no chat template, so it continues the prompt as raw text.")
    messages = [{"role": "system", "content": options.system}] if options.system else []
    messages.append({"role": "user", "content": text})
    prompt: PromptLike = (
        messages if templated and not options.raw else "\n\n".join(each["content"] for each in messages)
    )
    if options.json:
        *_, last = stream_with_progress(llm, prompt, params)
        assert last.reply
        fields = asdict(last.reply)
        print(json.dumps({key: fields[key] for key in _JSON_KEYS}))
    else:
        print_reply(llm, stream_with_progress(llm, prompt, params), color=options.color)
    return 0
