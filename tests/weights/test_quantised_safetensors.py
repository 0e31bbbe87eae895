"""Quantised safetensors checkpoints, against the formats' definitions and transformers on the dequantised weights."""

import json
import re

import pytest
import torch
import transformers
from helpers import quantised_files as files
from helpers import tiny
from helpers.drafting import block_proposer, primed
from helpers.loading import refused
from helpers.quantised_files import SCHEMES, declared, quantise_folder, save_layer
from helpers.requests import text
from helpers.targets import check_every_rejection
from torch.testing import assert_close

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.backends.segments import Segment
from dflash2.errors import UnsupportedError
from dflash2.loader.checkpoint import open_checkpoint
from dflash2.loader.target import load_target
from dflash2.models.targets.hf import TransformersTarget
from dflash2.weights.packed import PackedMatrix

BEST = tiny.BEST
EXPERT_SIZES = {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}


@pytest.mark.parametrize("name", SCHEMES)
def test_every_range_of_rows_has_the_values_of_the_formats_definition(tmp_path, name):
    stored, expected = SCHEMES[name].quantise(torch.randn(144, 192))
    weights = open_checkpoint(save_layer(tmp_path, stored, SCHEMES[name].config)).weights
    assert list(weights.names) == ["layer.weight"]
    assert weights.shape("layer.weight") == (144, 192)
    matrix = weights.read("layer.weight")
    tolerance = 2e-7 if name == "ct-nvfp4" else 0  # it divides by the global scale, where we multiply
    for rows in (slice(None), slice(3, 5), slice(7, 137), slice(143, 144)):
        assert_close(matrix[rows].dequantise(), expected[rows], rtol=tolerance, atol=0)
    assert matrix.nbytes <= weights.size


@pytest.mark.parametrize(
    ("name", "bits"),
    [("ct-int4-group", 4.25), ("gptq4-symmetric", 4.25), ("awq", 4.5), ("mlx3", 3.5), ("fp8-block", 8.125)],
)
def test_a_matrix_takes_its_codes_and_scales_and_no_more(tmp_path, name, bits):
    stored, _ = SCHEMES[name].quantise(torch.randn(32, 256))
    weights = open_checkpoint(save_layer(tmp_path, stored, SCHEMES[name].config)).weights
    assert weights.read("layer.weight").nbytes == 32 * 256 * bits / 8


def by_layer(default, **by_suffix):
    """Quantises linear layers with `default`, and those whose names end in a keyword with that scheme."""

    def choose(layer):
        name = by_suffix.get(layer.rpartition(".")[2], None if layer.endswith(("embed_tokens", "lm_head")) else default)
        return name and SCHEMES[name].quantise

    return choose


def as_mlx_lm_converts_it(tensors):
    for name in list(tensors):
        tensor = tensors.pop(name)
        if name.endswith("conv1d.weight"):
            tensor = tensor.mT.contiguous()
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            tensor = tensor + 1
        if "visual" not in name:
            tensors["language_model." + name.replace("model.language_model.", "model.")] = tensor


def weights_of(*names):
    groups = (SCHEMES[name].config["quantization_config"]["config_groups"] for name in names)
    return [group["group_0"]["weights"] for group in groups]


_MLX_OVERRIDES = {
    f"language_model.model.layers.{layer}.mlp.down_proj": {"bits": 6, "group_size": 32} for layer in range(tiny.LAYERS)
} | {"language_model.model.layers.0.linear_attn.in_proj_a": False}
_MIXED = ("ct-int4-actorder", "ct-int8-group", "ct-fp8-block", "ct-nvfp4", "ct-w8a8-channel")

# The family, what the config declares, the scheme of each layer, and the name that the checkpoint reports.
MODELS = {
    "awq": ("qwen3.5", SCHEMES["awq"].config, by_layer("awq", in_proj_a=None, in_proj_b=None), "AWQ"),
    "gptq": (
        "qwen2",
        SCHEMES["gptq4-actorder"].config,
        by_layer("gptq4-actorder", down_proj="gptq8-channel", k_proj="gptq2", o_proj="gptq4-symmetric"),
        "GPTQ",
    ),
    "compressed-tensors": (
        "hybrid",
        files.compressed("mixed-precision", *weights_of(*_MIXED)),
        by_layer(_MIXED[0], gate_proj=_MIXED[1], in_proj_z=_MIXED[2], up_proj=_MIXED[3], lm_head=_MIXED[4]),
        "FP8 + INT4 + INT8 + NVFP4",
    ),
    "fp8": ("qwen3", SCHEMES["fp8-block"].config, by_layer("fp8-block"), "FP8"),
    "modelopt": ("llama", {}, by_layer("modelopt-nvfp4", q_proj="modelopt-fp8", up_proj="modelopt-fp8"), "FP8 + NVFP4"),
    "mlx": (
        "qwen3.5",
        {"quantization": {"bits": 4, "group_size": 64} | _MLX_OVERRIDES},
        by_layer("mlx4", embed_tokens="mlx4", lm_head="mlx4", down_proj="mlx6", in_proj_a=None),
        "MLX 4-bit + MLX 6-bit",
    ),
}


def random_model(family, **overrides):
    sizes = files.HYBRID_SIZES if family in ("qwen3.5", "hybrid") else files.SIZES
    return tiny.random_model(family, **sizes, **overrides)


def save_pair(tmp_path, name, model=None):
    """A quantised checkpoint, and one with the same values as floats."""
    family, config, choose, _ = MODELS[name]
    floats = tmp_path / "floats"
    if not floats.exists():
        tiny.save_model(floats, model or random_model(family))
    folder = quantise_folder(floats, tmp_path / "quantised", config, choose)
    if name == "mlx":
        tiny.edit_tensors(folder / "model.safetensors", as_mlx_lm_converts_it)
    if name == "modelopt":  # which older versions declare only in this file
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "MIXED_PRECISION"}}))
        add_tensors(folder, {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())})
    if name == "gptq":  # AutoGPTQ gives every layer a bias
        add_tensors(folder, {"model.layers.0.mlp.down_proj.bias": torch.zeros(128)})
    return folder, floats


def rounded_to_bytes(x):
    """With one scale for each row."""
    step = x.abs().amax(-1, keepdim=True) / 127
    return (x / step).round() * step


def add_tensors(folder, tensors):
    tiny.edit_tensors(folder / "model.safetensors", lambda stored: stored.update(tensors))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_transformers_on_its_dequantised_weights_and_stays_quantised(tmp_path, load, name):
    original = random_model(MODELS[name][0])
    for parameter in original.parameters():
        if parameter.ndim == 2:
            parameter.mul_(0.3)  # for their width, the usual weights would magnify every rounding
    folder, floats = save_pair(tmp_path, name, original)
    model = type(original).from_pretrained(floats).requires_grad_(False)
    weights = open_checkpoint(folder).weights
    assert weights.quantisation == MODELS[name][3]
    assert weights.size == pytest.approx((folder / "model.safetensors").stat().st_size, rel=0.1)

    check_every_rejection(eager := load(folder, "torch"), model)

    # The kernels round the inputs of quantised layers to 8 bits, and how much that costs depends on the model.
    native = load(folder, BEST)
    tokens = text(12)
    (output,) = native.forward([Segment.of(native.open(12), tokens, range(-1, 11))], ())
    expected = model(torch.tensor([tokens])).logits[0]
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and MODELS[name][2](path):
            module.register_forward_pre_hook(lambda _, inputs: rounded_to_bytes(*inputs))
    rounded = model(torch.tensor([tokens])).logits[0]
    assert (output.logits - expected).norm() < 1.5 * (rounded - expected).norm()

    for target in (eager, native):
        matrices = [getattr(module, "weight", None) for module in target.model.modules()]
        held = sum(each.nbytes for each in matrices if isinstance(each, PackedMatrix | torch.Tensor))
        assert held < 1.25 * weights.text_size()


def quantise_experts(tmp_path, scheme, **by_suffix):
    """A hybrid with experts, quantised as it is published, and transformers' model of the same values."""
    original = tiny.random_model("qwen3.5-experts", **files.HYBRID_SIZES, **EXPERT_SIZES)
    for parameter in original.parameters():
        parameter.mul_(0.3 if parameter.ndim > 1 else 1)
    floats = tiny.save_model(tmp_path / "floats", original)
    unquantised = dict.fromkeys(["gate", "shared_expert_gate", "in_proj_a", "in_proj_b"])
    choose = by_layer(scheme, **unquantised | by_suffix)
    folder = quantise_folder(floats, tmp_path / "quantised", SCHEMES[scheme].config, choose)
    return folder, type(original).from_pretrained(floats).requires_grad_(False)


def as_switch_mlp(tensors):
    for name in [name for name in tensors if ".experts.0." in name]:
        parts = [tensors.pop(name.replace("experts.0", f"experts.{i}")) for i in range(4)]
        tensors[name.replace("experts.0", "switch_mlp")] = torch.stack(parts)
    as_mlx_lm_converts_it(tensors)


@pytest.mark.parametrize("scheme", ["awq", "gptq4", "fp8-block", "ct-int4-group", "modelopt-nvfp4", "mlx4"])
def test_quantised_experts_match_transformers_on_their_dequantised_weights(tmp_path, load, scheme):
    routers = {"gate": "mlx4", "shared_expert_gate": "mlx4"} if scheme == "mlx4" else {}
    folder, model = quantise_experts(tmp_path, scheme, **routers)
    if scheme == "mlx4":
        tiny.edit_tensors(folder / "model.safetensors", as_switch_mlp)
    tokens = text(12)
    expected = model(torch.tensor([tokens])).logits[0]

    def error(logits):
        """The median, since rounding may send a row to another expert."""
        return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()

    # The kernels round the inputs of quantised layers to 8 bits, and how much that costs depends on the model.
    for path, module in model.named_modules():
        if path.endswith(("_proj", "_qkv", "_z", ".experts")):
            module.register_forward_pre_hook(lambda _, inputs: (rounded_to_bytes(inputs[0]), *inputs[1:]))
    rounding = error(model(torch.tensor([tokens])).logits[0])
    for kernels, tolerance in (("torch", 1e-4), (BEST, 1.5 * rounding)):
        target = load(folder, kernels)
        (output,) = target.forward([Segment.of(target.open(12), tokens, range(-1, 11))], ())
        assert error(output.logits) < tolerance
        assert isinstance(target.model.model.layers[0].mlp.experts.down_proj.weight, PackedMatrix)


def test_experts_that_each_reorder_their_inputs_are_refused_by_name(tmp_path):
    folder, _ = quantise_experts(tmp_path, "ct-int4-actorder")
    refused(r"experts.gate_proj.weight cannot be loaded", folder, backend="builtin")


@pytest.mark.parametrize("name", MODELS)
def test_speculation_on_a_quantised_model_gives_plain_tokens(tmp_path, name):
    """The next token depends mostly on the last, so replies soon repeat and n-gram lookup drafts them."""
    model = random_model(MODELS[name][0], tie_word_embeddings=False)
    model.get_input_embeddings().weight.mul_(400)
    folder, _ = save_pair(tmp_path, name, model)
    prompts = [text(5), text(40, 1)]
    params = [SamplingParams(80), SamplingParams(80, 0.05, seed=1)]
    plain = LLM(folder, strategy="plain").batch(prompts, params)
    drafted = LLM(folder, strategy="lookup", width=6).batch(prompts, params)
    assert [reply.token_ids for reply in drafted] == [reply.token_ids for reply in plain]
    assert drafted[0].stats.acceptance_length > 1.5


@pytest.mark.parametrize("kernels", [BEST, "torch"])
def test_a_quantised_drafter_on_a_quantised_embedding_scores_as_its_float_values_do(tmp_path, monkeypatch, kernels):
    monkeypatch.setenv("DFLASH2_KERNELS", kernels)
    model = random_model("qwen3")
    floats = tiny.save_model(tmp_path / "floats", model)
    folder = quantise_folder(floats, tmp_path / "model", SCHEMES["mlx8"].config, lambda layer: SCHEMES["mlx8"].quantise)
    float_drafter = tiny.save_drafter(tmp_path / "float-drafter", tiny.drafter_config(second=False, **files.SIZES))
    scheme = SCHEMES["ct-int4-group"]
    drafter = quantise_folder(float_drafter, tmp_path / "drafter", scheme.config, by_layer("ct-int4-group"))
    scores = []
    for model_folder, drafter_folder in ((folder, drafter), (floats, float_drafter)):
        target = load_target(model_folder, "builtin", torch.device("cpu"), kv_cache_dtype="float32")
        proposer = block_proposer(drafter_folder, target)
        lattice = proposer.lattice([primed(target, proposer, text(3))])
        scores.append(lattice.scores[0, :, 0])
    assert (scores[0] - scores[1]).norm() < (1e-4 if kernels == "torch" else 0.1) * scores[1].norm()


def changed(name, settings=None, **parts):
    """A scheme's layer with other settings, and with parts replaced, or removed by None."""
    torch.manual_seed(0)
    stored, _ = SCHEMES[name].quantise(torch.randn(32, 128))
    stored |= {part: change(stored.get(part)) if callable(change) else change for part, change in parts.items()}
    key = "quantization" if name.startswith("mlx") else "quantization_config"
    config = SCHEMES[name].config | {key: SCHEMES[name].config[key] | (settings or {})}
    return {part: tensor for part, tensor in stored.items() if tensor is not None}, config


def in_groups_of_16():
    stored, _ = files.awq(torch.randn(32, 128), 16)
    return stored, declared("awq", group_size=16)


def at_three_bits():
    stored, _ = files.gptq(torch.randn(32, 128), 3, 64)
    return stored, declared("gptq", bits=3, group_size=64)


def nan_codes(codes):
    return torch.full_like(codes.float(), torch.nan).to(codes.dtype)


NOT_IMPLEMENTED = {
    "'gemv'": lambda: changed("awq", {"version": "gemv"}),
    "`bits` is 8": lambda: changed("awq", {"bits": 8}),
    "groups of 16": in_groups_of_16,
    "'marlin'": lambda: changed("gptq4", {"checkpoint_format": "marlin"}),
    "at 3 bits": at_three_bits,
    "qweight of type I16": lambda: changed("gptq4", qweight=lambda words: words.short()),
    "g_idx that does not give": lambda: changed("gptq4", g_idx=torch.zeros_like),
    "'mxfp8'": lambda: changed("mlx4", {"mode": "mxfp8"}),
    "7 bits": lambda: changed("mlx4", {"bits": 7}),
    "'mxfp8-quantized'": lambda: changed("ct-nvfp4", {"format": "mxfp8-quantized"}),
    "'sparse-24-bitmask'": lambda: changed("ct-fp8-channel", {"sparsity_config": {"format": "sparse-24-bitmask"}}),
    "transform_config": lambda: changed("ct-int4-group", {"transform_config": {"config_groups": {"u": {}}}}),
    "weight_zero_point": lambda: changed("ct-fp8-channel", weight_zero_point=torch.ones(32, 1)),
    "F8_E5M2": lambda: changed("fp8-tensor", weight=lambda codes: codes.to(torch.float8_e5m2)),
    "weight_scale_inv of type U8": lambda: changed("fp8-block", weight_scale_inv=lambda scales: scales.byte()),
    "'W4A16_AWQ'": lambda: changed("modelopt-nvfp4", {"quant_algo": "W4A16_AWQ"}),
    "'MXFP8'": lambda: changed("modelopt-fp8", {"quantized_layers": {"layer": {"quant_algo": "MXFP8"}}}),
    "pre_quant_scale": lambda: changed("modelopt-nvfp4", pre_quant_scale=torch.ones(128)),
}
DAMAGED = {
    "has no qzeros": lambda: changed("awq", qzeros=None),
    "scales of shape [2, 31]": lambda: changed("gptq4", scales=lambda scales: scales[:, 1:]),
    "weight of shape [32, 16]": lambda: changed("mlx4", {"bits": 8}),
    "has no weight_scale_inv": lambda: changed("fp8-block", weight_scale_inv=None),
    "weight_block_size": lambda: changed("fp8-block", {"weight_block_size": [0, 128]}),
    "weight_scale of shape [32, 4]": lambda: changed("ct-int4-group", weight_scale=torch.ones(32, 4)),
    "has no weight_zero_point": lambda: changed("ct-int4-group-zeros", weight_zero_point=None),
    "num_bits do not explain": lambda: changed("ct-int4-group", weight_shape=torch.tensor([32, 1 << 40])),
    "has no weight_scale_2": lambda: changed("modelopt-nvfp4", weight_scale_2=None),
    "NaN in its weight.": lambda: changed("fp8-tensor", weight=nan_codes),
    "NaN in its weight_scale": lambda: changed("ct-nvfp4", weight_scale=nan_codes),
}


@pytest.mark.parametrize("cause", [*NOT_IMPLEMENTED, *DAMAGED])
def test_what_is_not_understood_is_refused_by_name(tmp_path, cause):
    folder = save_layer(tmp_path, *(NOT_IMPLEMENTED | DAMAGED)[cause]())
    with pytest.raises(DFlash2Error, match=re.escape(cause)) as caught:
        open_checkpoint(folder).weights.read("layer.weight").dequantise()
    assert isinstance(caught.value, UnsupportedError) == (cause in NOT_IMPLEMENTED)


def test_a_quantisers_name_may_be_in_capitals(tmp_path):
    stored, expected = SCHEMES["awq"].quantise(torch.randn(16, 64))
    weights = open_checkpoint(save_layer(tmp_path, stored, declared("AWQ", bits=4, group_size=64))).weights
    assert torch.equal(weights.read("layer.weight").dequantise(), expected)


def test_a_group_size_beyond_the_row_means_the_whole_row(tmp_path):
    stored, expected = SCHEMES["gptq8-channel"].quantise(torch.randn(8, 64))
    weights = open_checkpoint(save_layer(tmp_path, stored, declared("gptq", bits=8, group_size=2**70))).weights
    assert torch.equal(weights.read("layer.weight").dequantise(), expected)


def test_tensors_that_no_reader_claims_are_refused_unless_the_model_runs_without_them(tmp_path):
    folder, _ = save_pair(tmp_path, "gptq")
    add_tensors(folder, {"model.visual.merger.qweight": torch.zeros(3, 5, dtype=torch.int16)})
    LLM(folder, strategy="plain")
    add_tensors(folder, {"model.layers.0.mlp.down_proj.bias": torch.ones(128), "lm_head.scales": torch.ones(1)})
    refused("unexpected: .*lm_head.scales.*down_proj.bias", folder, strategy="plain")


def test_transformers_never_widens_a_model_or_drops_its_scales_in_silence(tmp_path, monkeypatch, caplog):
    folder, floats = save_pair(tmp_path, "fp8")
    cpu = torch.device("cpu")
    TransformersTarget.load(floats, cpu, torch.float32)
    assert "dequantised" not in caplog.text

    # What it does with FP8 on a CPU, if accelerate is installed.
    from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
    with monkeypatch.context() as patch:
        patch.setattr(
            transformers.AutoModelForCausalLM, "from_pretrained", lambda _, **more: from_pretrained(floats, **more)
        )
        TransformersTarget.load(folder, cpu, torch.float32)
    assert "transformers dequantised the weights" in caplog.text

    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "unheard-of"})
    with pytest.raises(UnsupportedError, match=r"without their scales.*weight_scale_inv"):
        TransformersTarget.load(folder, cpu, torch.float32)


def test_a_quantised_mtp_head_drafts_for_its_quantised_model(tmp_path):
    """The model's next token depends on the last alone, and the head passes that token's embedding straight on."""
    model = random_model("hybrid", tie_word_embeddings=False)
    for name, parameter in model.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            parameter.mul_(0.0003)
    head = {f"mtp.layers.0.{name}": value for name, value in model.model.layers[-1].state_dict().items()}
    head |= {f"mtp.pre_fc_norm_{side}.weight": torch.zeros(128) for side in ("embedding", "hidden")}
    head |= {"mtp.fc.weight": torch.eye(128, 256) + 1e-4, "mtp.norm.weight": model.model.norm.weight}
    add_tensors(tiny.save_model(tmp_path / "floats", model), head)
    folder, _ = save_pair(tmp_path, "fp8")
    plain = LLM(folder, strategy="plain").generate(text(5), SamplingParams(30))
    drafted = LLM(folder, "mtp", strategy="chain").generate(text(5), SamplingParams(30))
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.acceptance_length > 4
