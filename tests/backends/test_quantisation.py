"""Quantised matrices: what their values are, and their matmuls on every backend against dequantise + F.linear."""

import re
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from helpers import tiny
from helpers.quantised import FORMATS, from_rows, random_matrix, random_rows
from torch.testing import assert_close

from dflash2.backends.cpu.ops import NativeOps
from dflash2.backends.eager.ops import EagerOps
from dflash2.errors import UnsupportedError
from dflash2.models.modules import Linear
from dflash2.weights import formats, matrix
from dflash2.weights.matrix import QuantisedMatrix, quantise

every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


@cache
def backend(name):
    return EagerOps() if name == "torch" else NativeOps(name)


@pytest.fixture(params=[*tiny.NATIVE, "torch"])
def ops(request):
    return backend(request.param)


@pytest.fixture(params=tiny.NATIVE)
def native(request):
    return backend(request.param)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(matrix, "_CHUNK_WEIGHTS", 1)


def linear(ops, weight, bias=None, *, exact=False):
    module = Linear(ops, weight.shape[1], weight.shape[0], bias=bias is not None, exact=exact)
    module.load({"weight": weight, "bias": bias}.get)
    return module


def whole_numbers(rows, inputs):
    """Activations that every format's rounding leaves as they are: in each 16, integers up to 127 times one step."""
    values = torch.randint(-63, 64, (rows, inputs)).float()
    values[:, 0::16] = 127 * (torch.randint(2, values[:, 0::16].shape) * 2 - 1)
    values[:, 1::16] = 0
    return values * (2.0 ** torch.randint(-9, -4, (rows, -(-inputs // 32)))).repeat_interleave(32, 1)[:, :inputs]


@every_format
def test_dequantise_follows_the_formula(format):
    rows = random_rows(format, 2, 300)
    values = from_rows(format, rows).dequantise()
    for column in range(0, 300, 7):
        code = int(rows.codes[1, column])
        level = format.table[code] if format.table else code - format.zero
        scale = float(rows.scales[1, column // format.block_size])
        offset = float(rows.offsets[1, column // format.block_size]) if format.offsets else 0
        if format.group_size:
            scale *= float(rows.group_scales[1, column // format.group_size])
            offset *= float(rows.group_offsets[1, column // format.group_size]) if format.offsets else 0
        expected = scale * (level - offset) if format.offsets == "zero points" else scale * level + offset
        assert float(values[1, column]) == pytest.approx(expected, rel=1e-6, abs=1e-7)


def test_rows_are_selected_as_in_a_tensor_and_only_when_read():
    whole = random_matrix(formats.Q4_K, 900, 256)
    reads = []
    weight = QuantisedMatrix(whole.format, whole.shape, lambda *span: reads.append(span) or whole.read(*span))
    ids = torch.tensor([899, 3, 2, 3, 500])
    columns = torch.randperm(256)
    selections = [
        lambda w: w[ids],
        lambda w: w[5:100:3][2:],
        lambda w: w.split([1, 800, 99])[1][torch.arange(800).view(-1, 2, 4).mT.flatten()],
    ]
    selected = [select(weight) for select in selections]
    assert not reads
    assert torch.equal(selected[0].dequantise(), whole.dequantise()[ids])
    assert reads == [(2, 4), (500, 501), (899, 900)]
    for select, each in zip(selections, selected, strict=True):
        assert torch.equal(each.dequantise(), select(whole.dequantise()))
    twice = weight.permute_inputs(columns)[ids].permute_inputs(columns)
    assert torch.equal(twice.dequantise(), whole.dequantise()[ids][:, columns][:, columns])


@every_format
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 1), (300, 45), (512, 64)])
def test_matmuls_and_rows_are_those_of_the_dequantised_weights(ops, format, inputs, outputs):
    weight = random_matrix(format, outputs, inputs)
    values = weight.dequantise()
    x = whole_numbers(13, inputs)
    bias = torch.randn(outputs)
    residual = torch.randn(13, outputs)
    table = linear(ops, weight, bias)
    assert_close(table(x, residual), F.linear(x, values, bias) + residual, rtol=1e-5, atol=1e-4)
    ids = torch.randint(outputs, (2, 20))
    assert torch.equal(table.rows(ids), values[ids])


@every_format
def test_the_largest_products_do_not_overflow(native, format):
    rows = random_rows(format, 4, 256)
    levels = torch.tensor(format.table or range(2**format.bits))
    rows.codes[:2] = levels.argmax()
    rows.codes[2:] = levels.argmin()
    weight = from_rows(format, rows)
    x = torch.tensor([[1.0, 1, 1, 1], [-1, -1, -1, -1], [1, -1, 1, -1], [1, 1, -1, -1]]).repeat(1, 64)
    values = weight.dequantise()
    # A pair of equal activations may round to 64 and 64, for 63.5.
    assert ((linear(native, weight)(x) - x @ values.T).abs() <= values.abs().sum(1) / 120).all()
    assert linear(native, weight)(x * torch.nan).isnan().all()


@pytest.mark.parametrize("name", ["Q4_K", "Q5_K", "Q6_K", "Q4_1"])
def test_neighbouring_blocks_may_have_any_scales(native, name):
    rows = random_rows(FORMATS[name], 40, 1024)
    extremes = torch.tensor([0, -0.0, 6e-8, -6e-8, 1, 65504]).half()
    rows.scales[:] = extremes[torch.randint(len(extremes), rows.scales.shape)]
    rows.scales[0] = 0
    weight = from_rows(FORMATS[name], rows)
    values = weight.dequantise().double()
    x = whole_numbers(3, 1024)
    error = (linear(native, weight)(x) - x.double() @ values.T).abs()
    assert (error <= x.double().abs() @ values.abs().T * 1e-6 + 1e-9).all()


@every_format
@pytest.mark.parametrize("exact", [False, True])
def test_a_row_is_the_same_to_the_bit_in_any_batch(native, format, exact):
    module = linear(native, random_matrix(format, 70, 288), exact=exact)
    x = torch.randn(27, 288)
    together = module(x)
    for rows in range(1, 15):
        assert torch.equal(module(x[-rows:]), together[-rows:])


@every_format
def test_an_exact_matrix_sees_small_channels_beside_huge_ones(native, format):
    weight = random_matrix(format, 40, 300)
    x = torch.randn(14, 300)
    x[:, ::16] *= 1000
    expected = F.linear(x.double(), weight.dequantise().double()).float()
    assert_close(linear(native, weight, exact=True)(x), expected, rtol=1e-5, atol=3e-3)


def test_fused_calls_take_mixed_formats_and_input_orders(ops):
    weights = [random_matrix(FORMATS[name], 50, 256) for name in ("Q4_K", "Q6_K", "fp8", "Q8_0", "Q3_K")]
    weights += [torch.randn(50, 256).bfloat16() / 16, random_matrix(formats.Q4_1, 50, 256, torch.randperm(256))]
    maps = [linear(ops, weight) for weight in weights]
    x = torch.randn(11, 256)
    for first in range(len(maps)):
        three = (maps * 2)[first : first + 3]
        alone = [each(x) for each in three]
        fused = ops.capture(lambda x, three=three: [*ops.linear(x, *three), ops.swiglu(x, *three[:2])])(x)
        assert_close(fused[:3], alone, rtol=0, atol=0)
        assert_close(fused[3], F.silu(alone[0]) * alone[1])


@pytest.mark.parametrize("exact", [False, True])
def test_inputs_may_be_stored_in_another_order(ops, exact):
    order = torch.randperm(96)
    weight = random_matrix(FORMATS["zero-point4"], 20, 96, order)
    table = linear(ops, weight, exact=exact)
    x = whole_numbers(5, 96)[:, order.argsort()]
    assert_close(table(x), F.linear(x, weight.dequantise()), rtol=1e-5, atol=1e-4)
    assert torch.equal(table.rows(torch.arange(20)), weight.dequantise())


@pytest.mark.parametrize("name", ["INT8", "Q4_0", "Q4_1", "affine6"])
@pytest.mark.parametrize(("first", "count"), [(0, 70), (15, 1), (30, 5), (66, 4)])
def test_rows_are_rounded_into_a_quantised_table(ops, name, first, count):
    format = FORMATS[name]
    weight = torch.randn(70, 128)
    table = linear(ops, quantise(weight, format))
    weight[first : first + count] = torch.randn(count, 128)
    ops.put_rows(table, first, weight[first : first + count])
    stored = table.rows(torch.arange(70))
    assert torch.equal(stored, quantise(weight, format).dequantise())
    assert ((stored - weight).abs() <= weight.abs().amax(1, keepdim=True) / (2**format.bits - 2) * 1.1).all()
    with pytest.raises(ValueError, match="do not fit"):
        ops.put_rows(table, 70 - count + 1, weight[:count])


@every_format
def test_a_loaded_matrix_keeps_its_size(ops, format):
    weight = random_matrix(format, 64, 1024)
    table = linear(ops, weight)
    assert 0.8 * weight.nbytes <= table.weight.nbytes <= weight.nbytes
    assert table.shapes() == {"weight": (64, 1024)}


def test_gradients_flow_through_a_quantised_matrix():
    weight = random_matrix(formats.Q6_K, 70, 256)
    x = torch.randn(3, 256, requires_grad=True)
    linear(EagerOps(), weight)(x).sum().backward()
    assert_close(x.grad, weight.dequantise().sum(0).expand(3, -1))


@pytest.mark.parametrize(
    ("field", "wrong"),
    [
        ("codes", lambda x: x[:, :-1]),
        ("scales", torch.Tensor.float),
        ("offsets", lambda x: None),
        ("group_scales", lambda x: x.view(torch.uint8)),
    ],
)
def test_a_readers_mistake_never_reaches_a_kernel(ops, field, wrong):
    rows = random_rows(formats.Q4_K, 4, 256)
    mistaken = rows._replace(**{field: wrong(getattr(rows, field))})
    weight = QuantisedMatrix(formats.Q4_K, (4, 256), lambda start, stop: mistaken.apply(lambda x: x[start:stop]))
    with pytest.raises(ValueError, match=f"The {field} of these q4_k rows"):
        ops.load_matrix(weight)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: formats.affine(7, 64), "7 bits. Use a copy with one of: 2, 3, 4, 5, 6, 8"),
        (lambda: formats.symmetric(4, 24), "groups of 24"),
        (lambda: formats.fp8(128, torch.int32), "scales of type torch.int32"),
    ],
)
def test_other_formats_are_refused_by_name(make, message):
    with pytest.raises(UnsupportedError, match=re.escape(message)):
        make()
