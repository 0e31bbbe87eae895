"""Checks on what loading says, and shortcuts for a loaded model."""

import copy
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from dflash2 import LLM, DFlash2Error
from dflash2.config.options import ModelOptions
from dflash2.loader.model import LoadedModel
from dflash2.loader.plan import resolve


def refused(message, *arguments, **options):
    with pytest.raises(DFlash2Error, match=message) as caught:
        LLM(*arguments, **options)
    assert "\n" not in str(caught.value)


def prompt_ids(llm, messages):
    return llm.tokenizer.encode(llm.tokenizer.render(messages), add_special_tokens=False)


def with_speculation(llm, speculation):
    """Another `LLM` on the same weights."""
    other = copy.copy(llm)
    other._speculation = speculation
    other._open_runner = llm._loaded.runner(speculation)
    return other


def load_on_cpu(model, draft=None, *, drafting=None, **options):
    options = ModelOptions(model, draft=draft, device="cpu", **options)
    return LoadedModel(resolve(options, drafting=bool(draft) if drafting is None else drafting))


def with_cards(monkeypatch, built, **properties):
    answers = {"is_available": True, "device_count": 2, "current_device": 0, "get_arch_list": built}
    for name, answer in (answers | {"get_device_properties": SimpleNamespace(name="Card", **properties)}).items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=answer))
