"""Targets against transformers, and the forward and commit contract."""

import random

import pytest
import torch
import transformers
from helpers import tiny
from helpers.targets import ROUNDING, TAPS, assert_matches, chain, check_every_rejection, prefill, random_tokens
from torch.testing import assert_close

from dflash2.backends.eager.attention import attention_mask
from dflash2.backends.kv_cache import Visibility
from dflash2.backends.segments import Segment, tree_mask
from dflash2.errors import DFlash2Error
from dflash2.loader.target import load_target
from dflash2.models.targets.builtin import BuiltinTarget
from dflash2.models.targets.hf import TransformersTarget

CPU = torch.device("cpu")


@pytest.mark.parametrize("kernels", tiny.KERNELS)
@pytest.mark.parametrize("family", [*tiny.BUILTIN_FAMILIES, *tiny.EXPERT_FAMILIES, *tiny.WITH_VISION])
def test_our_decoder_matches_transformers_after_any_rejection(saved, load, family, kernels):
    model, folder = saved(family)
    target = load(folder, kernels)
    assert target.kernels == kernels
    check_every_rejection(target, model)
    text = random_tokens(200)
    assert_close(prefill(target, text)[1].logits[0], model(torch.tensor([text])).logits[0, -1], **ROUNDING)


@pytest.mark.parametrize("family", ["llama", "qwen3-windowed", "hybrid", *tiny.OTHER_FAMILIES, *tiny.WITH_VISION])
def test_full_windowed_and_recurrent_caches_forget_rejected_tokens(saved, load, family, caplog):
    model, folder = saved(family)
    check_every_rejection(load(folder, "transformers"), model)
    assert "cannot be rolled back" not in caplog.text


@pytest.mark.parametrize("fault", ["raises", "silent"])
def test_a_cache_that_cannot_rewind_is_named_and_takes_the_exact_slow_path(saved, monkeypatch, caplog, fault):
    def crop(self, count):
        if fault == "raises":
            raise NotImplementedError("DynamicSlidingWindowLayer does not crop")

    monkeypatch.setattr(transformers.cache_utils.DynamicSlidingWindowLayer, "crop", crop)
    model = saved("phi3")[0]
    check_every_rejection(TransformersTarget(model), model)
    assert "Phi3ForCausalLM cannot be rolled back" in caplog.text
    assert "DynamicSlidingWindowLayer" in caplog.text


@pytest.mark.parametrize("kernels", tiny.KERNELS)
@pytest.mark.parametrize("family", ["llama", "qwen3-windowed", "hybrid", "qwen3-moe", "hybrid-experts", "muse"])
def test_every_path_of_a_tree_gives_the_logits_of_that_text_alone(saved, load, family, kernels):
    model, folder = saved(family)
    target = load(folder, kernels)
    rng = random.Random(0)
    text = random_tokens(27)
    slot, _ = prefill(target, text)
    for _ in range(6):
        tokens = random_tokens(14)
        parents = [-1, *(rng.randrange(max(0, row - 3), row) for row in range(1, 14))]
        (output,) = target.forward([Segment.of(slot, tokens, parents)], TAPS)
        paths = [[0]]
        for row in range(1, 14):
            paths.append([*paths[parents[row]], row])
            assert_matches(model, text + [tokens[i] for i in paths[row]], output, paths[row])
        path = rng.choice(paths)
        target.commit(slot, path)
        text += [tokens[i] for i in path]


@pytest.mark.parametrize("kernels", tiny.NATIVE)
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3-windowed", "hybrid-unusual", "hybrid-experts", "muse"])
def test_native_logits_are_batch_invariant(saved, load, family, kernels):
    target = load(saved(family)[1], kernels)
    rng = random.Random(0)
    text = random_tokens(120)
    slot = target.open(256)
    alone = []
    for token in text:
        alone.append(target.forward([chain(slot, [token])], ())[0].logits[0].clone())
        target.commit(slot, [0])
    assert torch.equal(prefill(target, text)[1].logits[0], alone[-1])

    slot = target.open(256)
    other = target.open(256)
    done = 0
    while done < len(text):
        # A tree with the text's next tokens on one path, and wrong draft tokens attached at random.
        tokens = [text[done]]
        parents = [-1]
        path = [0]
        for token in text[done + 1 : done + rng.randint(1, 9)]:
            for wrong_token in random_tokens(rng.randrange(3)):
                parents.append(rng.randrange(len(tokens)))
                tokens.append(wrong_token)
            parents.append(path[-1])
            path.append(len(tokens))
            tokens.append(token)
        other_request = Segment.of(other, random_tokens(rng.randint(1, 20)))
        output = target.forward([other_request, Segment.of(slot, tokens, parents)], TAPS)[1]
        assert torch.equal(output.logits[path], torch.stack(alone[done : done + len(path)]))
        target.commit(slot, path)
        target.commit(other, [0])
        done += len(path)


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_rows_outside_a_slot_are_refused_before_a_kernel_sees_them(saved, load, family):
    target = load(saved(family)[1])
    slot = target.open(8)
    with pytest.raises(ValueError, match="do not fit in"):
        target.forward([Segment.of(slot, random_tokens(200))], ())
    for parents in ([-1, 0], [0, 0, 1], [-1, 0, 2], [-1, -1, 0]):
        with pytest.raises(ValueError, match="parent"):
            target.forward([Segment.of(slot, [1, 2, 3], parents)], ())
    target.forward([chain(slot, [1, 2, 3])], ())
    for path in ([0, 200], [0, 200, 2], [-1, 2]):
        with pytest.raises(ValueError, match="no path"):
            target.commit(slot, path)


@pytest.mark.parametrize("kernels", [tiny.NATIVE[0], "torch"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_half_precision_files(tmp_path, load, dtype, kernels):
    folder = tiny.save_model(tmp_path, tiny.random_model("qwen3").to(dtype), max_shard_size="60KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    check_every_rejection(load(folder, kernels), model)


def test_older_rope_config_keys_and_a_stored_copy_of_a_tied_head(tmp_path, load):
    model = tiny.random_model("qwen3-yarn", tie_word_embeddings=True)
    folder = tiny.save_model(tmp_path, model)
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    tiny.edit_json(folder / "config.json", rope_parameters=None, rope_theta=5000, rope_scaling=scaling)
    tiny.edit_tensors(folder / "model.safetensors", lambda t: t.update({"lm_head.weight": model.lm_head.weight}))
    target = load(folder)
    check_every_rejection(target, model)
    assert target.embedding_and_head()[0] is target.embedding_and_head()[1]


def test_weights_are_held_once_in_their_stored_type(tmp_path, load):
    sizes = {"vocab_size": 1024, "hidden_size": 192, "intermediate_size": 256}
    folder = tiny.save_model(tmp_path, tiny.random_model("llama", **sizes).bfloat16())
    held = sum(module.weight.nbytes for module in load(folder).model.modules() if hasattr(module, "weight"))
    assert held == pytest.approx((folder / "model.safetensors").stat().st_size, rel=0.01)


@pytest.mark.parametrize(("family", "field"), [("gpt2", "model_type"), ("llama-dynamic-rope", "rope_type")])
def test_the_builtin_backend_refuses_what_it_does_not_implement(saved, family, field):
    assert isinstance(load_target(saved("llama")[1], "auto", CPU), BuiltinTarget)
    assert isinstance(load_target(saved(family)[1], "auto", CPU), TransformersTarget)
    with pytest.raises(DFlash2Error, match=f"{field}.*backend transformers"):
        load_target(saved(family)[1], "builtin", CPU)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 3])
def test_the_attention_mask_is_its_definition_for_trees_and_for_blocks_over_a_longer_context(causal, window):
    def in_reach(query, key):
        return (key <= query or not causal) and (window is None or abs(query - key) < window)

    context = range(2, 9)
    blocks = [[3, 4, 5, 6], [8, 9, 10, 11]]
    expected = [
        [
            [key < block[0] and in_reach(query, key) for key in context] + [in_reach(query, key) for key in block]
            for query in block
        ]
        for block in blocks
    ]
    assert attention_mask(Visibility(causal, window), torch.tensor(blocks), torch.tensor(context)).tolist() == expected

    parents = [-1, 0, 0, 2, 3]
    positions = [9, 10, 10, 11, 12]
    paths = [{0}, {0, 1}, {0, 2}, {0, 2, 3}, {0, 2, 3, 4}]
    expected = [
        [in_reach(query, key) for key in context]
        + [row in path and in_reach(query, key) for row, key in enumerate(positions)]
        for query, path in zip(positions, paths, strict=True)
    ]
    mask = attention_mask(
        Visibility(causal, window), torch.tensor(positions), torch.tensor(context), tree_mask(parents)
    )
    assert mask.tolist() == expected


@pytest.mark.parametrize("family", ["llama-biases", "llama", "gemma2", "hybrid"])
def test_the_transformers_backend_computes_in_float32_without_widening_the_weights(family, tmp_path):
    model = tiny.random_model(family, hidden_size=144, intermediate_size=256).bfloat16()
    folder = tiny.save_model(tmp_path, model)
    target = load_target(folder, "transformers", torch.device("cpu"))
    held = [each.matrix.weight if hasattr(each, "matrix") else each for each in target.model.parameters()]
    assert sum(each.nbytes for each in held) < 1.3 * (folder / "model.safetensors").stat().st_size
    tokens = list(range(5, 25))
    expected = type(model).from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens])).logits[0]
    with torch.inference_mode():
        (output,) = target.forward([Segment.of(target.open(20), tokens, range(-1, 19))], ())
    assert_close(output.logits, expected, rtol=1e-3, atol=1e-3)
    embedding, head = target.embedding_and_head()
    assert torch.equal(embedding.rows(torch.arange(4)), model.get_input_embeddings().weight[:4].float())
    assert torch.equal(head.weight + 0, model.get_output_embeddings().weight.float())


def test_fused_experts_stay_in_their_stored_type_on_the_transformers_backend(tmp_path, caplog):
    folder = tiny.save_model(tmp_path, tiny.random_model("mixtral").bfloat16())
    assert load_target(folder, "auto", torch.device("cpu")).dtype == torch.bfloat16
    assert "`model_type` is 'mixtral'" in caplog.text
    assert "runs on the transformers backend" in caplog.text
