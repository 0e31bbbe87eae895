"""Stream one reply."""

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from dflash2.cli.arguments import add_model_arguments, add_sampling_arguments, model_options, sampling_params
from dflash2.cli.printing import add_color_argument, print_reply
from dflash2.errors import DFlash2Error, notices


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("prompt", help="the user's message, or - to read it from standard input")
    parser.add_argument("--raw", action="store_true", help="continue the text as it is, without the chat template")
    parser.add_argument(
        "--json", action="store_true", help="print one object: text, token_ids, finish_reason and stats"
    )
    add_color_argument(parser)
    add_model_arguments(parser)
    add_sampling_arguments(parser)


def run(options: Namespace) -> int:
    params = sampling_params(options)
    text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if options.prompt == "-" else options.prompt
    if not text:
        raise DFlash2Error("The prompt is empty. Write a message between the quotes.")

    from dflash2.llm import LLM, Prompt

    llm = LLM(**model_options(options))
    templated = llm._loaded.tokenizer.template is not None
    if not templated and not options.raw:
        notices.warning("This model has no chat template, so it continues the prompt as raw text.")
    prompt: Prompt = [{"role": "user", "content": text}] if templated and not options.raw else text
    if options.json:
        print(json.dumps(asdict(llm.batch([prompt], params)[0])))
    else:
        print_reply(llm.stream(prompt, params), color=options.color)
    return 0
