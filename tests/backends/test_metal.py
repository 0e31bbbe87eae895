"""What can be shown of the Metal (MPS) path without a Mac."""

import functools
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from helpers.drafting import make_drafter
from helpers.loading import with_cards
from helpers.quantised import FORMATS, random_matrix
from helpers.requests import text
from torch.utils._python_dispatch import TorchDispatchMode

from dflash2 import LLM, SamplingParams
from dflash2.backends.base import Capabilities
from dflash2.backends.eager.ops import EagerOps
from dflash2.backends.select import choose_device
from dflash2.models.modules import Linear

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


@functools.cache
def declarations():
    """Every aten op as the installed torch declares it, by its name and overload."""
    path = Path(torchgen.__file__).parent / "packaged" / "ATen" / "native" / "native_functions.yaml"
    entries = yaml.load(path.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {entry["func"].partition("(")[0]: entry for entry in entries}


def runs_on_metal(name):
    entry = declarations()[name]
    keys = {key.strip() for keys in entry.get("dispatch", ()) for key in keys.split(",")}
    if "MPS" in keys or any(key.startswith("Composite") and "Nested" not in key for key in keys):
        return True
    if "structured_delegate" in entry:
        return runs_on_metal(entry["structured_delegate"])
    return not keys and not entry.get("structured")  # with no dispatch table, an op is a composite


@functools.cache
def expands(op):
    """Attention is left whole, because it expands to another kernel on each device. Views need no kernel."""
    return op.has_kernel_for_dispatch_key(COMPOSITE) and not op.is_view and op is not ATTENTION


class OpLog(TorchDispatchMode):
    """Logs ops with their composites expanded. On a CPU, that is the device's ops and the host's as well."""

    def __init__(self):
        super().__init__()
        self.ops = set()
        self.in_float64 = set()
        self.in_float8 = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if expands(func):
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        result = func(*args, **kwargs)
        self.ops.add(func)
        for output in result if isinstance(result, tuple | list) else [result]:
            if isinstance(output, torch.Tensor) and output.dtype == torch.float64:
                self.in_float64.add(func)
            if isinstance(output, torch.Tensor) and output.dtype == torch.float8_e4m3fn:
                self.in_float8.add(func)
        return result

    def missing(self):
        names = (op.name().removeprefix("aten::") for op in self.ops)
        return sorted(name for name in names if not runs_on_metal(name))


def test_the_log_finds_ops_that_metal_lacks_even_inside_a_composite():
    x = torch.eye(3)
    with torch.inference_mode(), OpLog() as log:
        torch.linalg.eigvals(x + x @ x)
        x.double()
    assert [name for name in log.missing() if "eig" in name] == log.missing() != []
    assert log.in_float64 == {torch.ops.aten.to.dtype}


DRAFTING = [
    {"strategy": "chain"},
    {"strategy": "chain", "verification": "rejection"},
    {"strategy": "tree", "width": 6},
    {"strategy": "auto"},
]


@pytest.mark.parametrize(
    ("family", "drafter"),
    [
        ("qwen3-windowed", None),
        ("hybrid", None),
        ("qwen3-yarn", "compact"),  # with a pruned LM head
        ("llama3", "dflash2"),
        ("llama-biases", "dflash"),
        ("qwen2", "dspark"),
        ("hybrid", "mtp"),
    ],
)
def test_every_op_of_a_run_has_a_metal_kernel_and_none_is_float64(saved, tmp_path, monkeypatch, family, drafter):
    monkeypatch.setenv("DFLASH2_KERNELS", "torch")
    monkeypatch.setattr(
        "dflash2.backends.eager.ops.Capabilities", lambda **_: Capabilities(asynchronous=True)
    )  # as on Metal
    model = shutil.copytree(saved(family)[1], tmp_path / "model")
    draft = drafter and make_drafter(drafter, model, tmp_path / "drafter")
    prompt = text(4) * 2  # a repeat, which n-gram lookup drafts from
    greedy = SamplingParams(3)
    sampled = SamplingParams(3, temperature=0.8, top_k=20, top_p=0.9, seed=1)
    with OpLog() as log:
        for options in DRAFTING if drafter else [{"strategy": "plain"}, {"strategy": "lookup", "width": 4}]:
            llm = LLM(model, draft, **options)
            reply = llm.generate(prompt, greedy)
            # Through the prefix cache, and in a batch.
            llm.batch([[*prompt, *reply.token_ids, 1], text(3, 1)], [sampled, greedy])
    assert ATTENTION in log.ops
    assert log.missing() == []
    assert log.in_float64 == set()


@pytest.mark.parametrize("format", ["Q4_K", "IQ4_XS", "affine3", "zero-point4", "fp8", "nvfp4"])
def test_quantised_weights_need_no_op_and_no_type_that_metal_lacks(format):
    layer = Linear(EagerOps(), 256, 8)
    layer.load(lambda _: random_matrix(FORMATS[format], 8, 256, torch.randperm(256)))
    with torch.inference_mode(), OpLog() as log:
        layer(layer.rows(torch.tensor([1, 5])))
    assert log.missing() == []
    assert log.in_float64 == log.in_float8 == set()


def test_on_a_mac_auto_prefers_the_native_kernels_where_they_can_run_the_model(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device("auto").type == "cpu"
    assert choose_device("mps").type == "mps"
    assert choose_device("auto", native=False).type == "mps"
    with monkeypatch.context() as patch:
        patch.setenv("DFLASH2_KERNELS", "torch")
        assert choose_device("auto").type == "mps"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "dflash2.backends.cpu._kernels", None)  # as if they had not been built
        assert choose_device("auto").type == "mps"
    with_cards(monkeypatch, ["sm_86"], major=8, minor=6)
    assert choose_device("auto").type == "cuda"
