"""Importing this skips a test module where Triton is absent. Without a GPU, kernels run in Triton's interpreter."""

import dataclasses
import os

import pytest

interpreter = pytest.importorskip("triton.runtime.interpreter")

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
on_device = [pytest.mark.gpu] if DEVICE == "cuda" else []  # a module's `pytestmark`

if DEVICE == "cpu":
    # It would repeat all integer arithmetic in 64 bits, for an assertion that it then skips.
    _builder = interpreter.interpreter_builder
    _builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)

    # Triton 3.6 makes a loop's bound from an array of one element, which recent NumPy refuses.
    def _patch_tensor(tensor, scope, usual=interpreter._patch_lang_tensor):
        usual(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = _patch_tensor
