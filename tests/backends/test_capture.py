"""Graph capture refuses whatever a replay would not repeat."""

import subprocess
import sys

import pytest
import torch
from helpers import tiny
from torch.testing import assert_close

from dflash2.backends.cpu.graph import CaptureError
from dflash2.backends.cpu.ops import NativeOps

WIDTH = 8
WEIGHT = torch.linspace(1, 2, WIDTH)
CODES = torch.ones(4, WIDTH), torch.ones(4, WIDTH)  # in float32, for which `pair_scores` falls back on torch


@pytest.fixture
def ops():
    return NativeOps(tiny.NATIVE[0])


def norm(ops, x, weight=WEIGHT):
    return ops.rms_norm(x, weight, 1e-5)


def scores_on_torch(ops, x):
    _, candidates = ops.top_k(x[:, None], 2)
    return ops.pair_scores(x[:, None], candidates[:, 0, 0], candidates, CODES)


# What the error must name, and a function that would replay wrongly.
FAULTS = {
    "arithmetic": ("aten.mul", lambda ops, x: norm(ops, x) * 2),
    "in place": ("aten.add_", lambda ops, x: norm(ops, x).add_(1)),
    "assignment": ("aten.copy_", lambda ops, x: norm(ops, x).__setitem__((..., 0), x[:, 1])),
    "contiguous": ("aten.contiguous.* copy", lambda ops, x: norm(ops, x)[:, ::2].contiguous()),
    "to": ("aten.to.* copy", lambda ops, x: norm(ops, x).to(torch.float16)),
    "reshape": ("aten.reshape.* copy", lambda ops, x: x.unflatten(1, (2, 4)).mT.reshape(-1, WIDTH)),
    "cat": ("aten.cat", lambda ops, x: torch.cat([x, x], 1)),
    "item": ("aten.item", lambda ops, x: x.item()),
    "branch": ("aten.is_nonzero", lambda ops, x: norm(ops, x) if x else x),
    "tolist": ("tolist", lambda ops, x: x.tolist()),
    "numpy": ("numpy", lambda ops, x: x.numpy()),
    "constant": ("aten.ones", lambda ops, x: norm(ops, x, torch.ones(WIDTH))),
    "literal": ("aten.lift_fresh", lambda ops, x: norm(ops, x, torch.tensor([1.0] * WIDTH))),
    "last row": ("aten.select.* first axis", lambda ops, x: norm(ops, x, x[-1])),
    "shifted rows": ("aten.slice.* first axis", lambda ops, x: norm(ops, x)[1:]),
    "other rows": ("rms_norm .* first axis", lambda ops, x: norm(ops, WEIGHT[None])),
    "not computed": ("did not compute", lambda ops, x: WEIGHT),
    "fallback": ("aten.cat", scores_on_torch),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_what_a_replay_would_skip_is_refused_by_name(ops, fault, inference):
    name, function = FAULTS[fault]
    x = torch.randn(3, WIDTH)
    with torch.inference_mode(inference), pytest.raises(CaptureError, match=name):
        ops.capture(lambda x: [function(ops, x)])(x)
    assert_close(norm(ops, x), WEIGHT * torch.rms_norm(x, [WIDTH], eps=1e-5))  # the backend still runs


def test_views_are_captured_and_a_replay_runs_no_python(ops):
    calls = []
    weights = torch.randn(2, WIDTH)

    def function(x):
        calls.append(len(x))
        heads = ops.cast(x).reshape(-1, 2, WIDTH)
        return norm(ops, heads, weights[1]).flatten(1).contiguous().chunk(2, 1)

    replay = ops.capture(function)
    inputs = [torch.randn(rows, 2 * WIDTH) for rows in (3, 1, 9)]
    replayed = [[half.clone() for half in replay(x)] for x in inputs]
    assert len(calls) == 1
    assert_close(replayed, [function(x) for x in inputs], rtol=0, atol=0)


def test_capture_does_not_import_the_compiler():
    """A dispatch mode does by default, which would add seconds to every start."""
    program = (
        "import sys, torch; from dflash2.backends.cpu.ops import NativeOps;"
        "NativeOps('portable').capture(lambda x: [x.flatten(1)])(torch.ones(1, 2, 2));"
        "sys.exit('torch._dynamo' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
