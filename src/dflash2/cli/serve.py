"""Serve the OpenAI and Anthropic APIs, and a page to chat on."""

import logging
import os
from argparse import ArgumentParser, Namespace

from dflash2.cli.arguments import add_flags, add_model_arguments, add_sampling_arguments, from_flags, sampling_params
from dflash2.config.options import ModelOptions, Speculation
from dflash2.config.serving import KEY_VARIABLE, ServeSettings
from dflash2.errors import DFlash2Error, notices


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, ServeSettings)
    add_model_arguments(parser, positional=True)
    add_sampling_arguments(parser, ServeSettings().sampling.max_tokens, title="sampling, where a request does not say")


def run(options: Namespace) -> int:
    keys = options.api_keys or _keys_of_environment()
    settings = from_flags(ServeSettings, options, api_keys=keys, sampling=sampling_params(options))
    model = from_flags(ModelOptions, options)
    speculation = from_flags(Speculation, options)
    notices.setLevel(logging.INFO)  # the plan, and a line for each request

    from dflash2.server.run import serve
    from dflash2.train.idle.loop import IdleLearning, with_learned_drafter

    if settings.learn:
        serve(settings, with_learned_drafter(model, settings.learn), speculation, IdleLearning)
    else:
        serve(settings, model, speculation)
    return 0


def _keys_of_environment() -> list[str]:
    key = os.environ.get(KEY_VARIABLE)
    if key and not key.strip():
        raise DFlash2Error(f"{KEY_VARIABLE} is blank. Give a key, or unset it.")
    return [key.strip()] if key else []
