"""Checks on what loading says."""

import pytest

from dflash2 import LLM, DFlash2Error


def refused(message, *arguments, **options):
    with pytest.raises(DFlash2Error, match=message) as caught:
        LLM(*arguments, **options)
    assert "\n" not in str(caught.value)
