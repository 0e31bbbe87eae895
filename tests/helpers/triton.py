"""Importing this skips a test module where Triton is absent. Without a GPU, kernels run in Triton's interpreter."""

import dataclasses
import os
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language
interpreter = pytest.importorskip("triton.runtime.interpreter")

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
on_device = [pytest.mark.gpu] if DEVICE == "cuda" else []  # a module's `pytestmark`


def _permute(low, high, selector):
    """PTX's `prmt.b32`."""
    source = np.stack([low, high], -1).view(np.int8)
    nibbles = selector[..., None] >> np.arange(0, 16, 4) & 15
    picked = np.take_along_axis(source, nibbles & 7, -1)
    return np.where(nibbles & 8, picked >> 7, picked).view(np.int32)[..., 0]


def _paired_fma(dtype, *operands):
    a, b, c = (torch.from_numpy(each.view(np.int16)).view(dtype).double() for each in operands)
    return (a * b + c).to(dtype).view(torch.int32).numpy()


_PTX = {
    "prmt.b32": _permute,
    "fma.rn.f16x2": partial(_paired_fma, torch.float16),
    "fma.rn.bf16x2": partial(_paired_fma, torch.bfloat16),
}


def _inline_asm(asm, constraints, values, types, is_pure, pack):
    result = _PTX[asm.split()[0]](*(each.data.astype(np.int32, order="C") for each in values))
    return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(result, tl.int32))


if DEVICE == "cpu":
    interpreter.interpreter_builder.create_inline_asm = _inline_asm

    # It would repeat all integer arithmetic in 64 bits, for an assertion that it then skips.
    _builder = interpreter.interpreter_builder
    _builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)

    # Triton 3.6 makes a loop's bound from an array of one element, which recent NumPy refuses.
    def _patch_tensor(tensor, scope, usual=interpreter._patch_lang_tensor):
        usual(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = _patch_tensor

    # It would patch triton.language anew for every call of one kernel function by another, which takes half its time.
    _patched = set()

    def _launch(executor, *args, usual=interpreter.GridExecutor.__call__, **kwargs):
        _patched.clear()
        return usual(executor, *args, **kwargs)

    def _patch_once(function, usual=interpreter._patch_lang):
        if function.__module__ not in _patched:
            _patched.add(function.__module__)
            return usual(function)
        return None

    interpreter.GridExecutor.__call__ = _launch
    interpreter._patch_lang = _patch_once
