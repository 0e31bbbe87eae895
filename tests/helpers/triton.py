"""Importing this skips a test module where Triton is absent. Without a GPU, kernels run in Triton's interpreter."""

import os

import pytest

pytest.importorskip("triton")

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
on_device = [pytest.mark.gpu] if DEVICE == "cuda" else []  # a module's `pytestmark`
