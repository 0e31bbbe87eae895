"""Checks on what loading says, and shortcuts for a loaded model."""

import copy

import pytest

from dflash2 import LLM, DFlash2Error
from dflash2.runner.runner import Runner


def refused(message, *arguments, **options):
    with pytest.raises(DFlash2Error, match=message) as caught:
        LLM(*arguments, **options)
    assert "\n" not in str(caught.value)


def prompt_ids(llm, messages):
    return llm.tokenizer.encode(llm.tokenizer.render(messages), framed=False)


def with_speculation(llm, speculation):
    """Another `LLM` on the same weights."""
    other = copy.copy(llm)
    other._speculation = speculation
    other._open_runner = Runner.of(llm._loaded, speculation)
    return other
