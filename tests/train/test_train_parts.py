"""What a training step is made of: prompts, samples, blocks and the first weights."""

import json
import re
from dataclasses import replace

import pytest
import torch
from helpers import tiny
from helpers.chat_formats import FAMILIES
from helpers.loading import load_on_cpu
from helpers.scripted import run, tokens_of
from helpers.training import THINKING_TEMPLATE, serve_from_hub
from torch.testing import assert_close

from dflash2 import DFlash2Error, SamplingParams
from dflash2.api.prompt_files.prompts import Conversation, user_turns
from dflash2.config.training import DrafterSizes, TrainSettings
from dflash2.engine.contracts import Request
from dflash2.engine.sampler import Sampler
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.train.blocks import DraftBlocks, run_blocks
from dflash2.train.default_config import default_config
from dflash2.train.loss import copy_sources
from dflash2.train.matmul import linear
from dflash2.train.offline.rollouts import Rollouts
from dflash2.train.prompts.data import Prompts, read_data, turns
from dflash2.train.student import Student

SETTINGS = TrainSettings("model", ("prompts",), tokens=0, reply_tokens=24, max_length=250)
CPU = torch.device("cpu")


def generate(loaded, conversations, taps=(0, 2)):
    return Rollouts(loaded, taps, SETTINGS, 4).generate(conversations, None, lambda: False)


def student_of(loaded):
    config = default_config(loaded, DrafterSizes(), loaded.files.drafter_files)
    sizes = torch.rand((len(config["dflash_config"]["target_layer_ids"]) + 1) * tiny.HIDDEN) * 40 + 0.1
    return Student(loaded, config, sizes, loaded.files.drafter_files)


def lattice(drafter, sample, anchor):
    """Through the decoding path."""
    proposer = drafter.proposer(as_published=True)
    request = Request(sample.tokens[: anchor + 1].tolist(), 300, Sampler(SamplingParams(), (), tiny.VOCAB), 0)
    request.blocks = list(range(12))
    proposer.open(request)
    proposer.observe(request, sample.features[:anchor])
    return proposer.lattice([request])


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_one_pass_gives_the_reply_its_features_and_its_soft_labels(saved, family):
    model, folder = saved(family)
    loaded = load_on_cpu(folder)
    ((sample,), _) = generate(loaded, [user_turns("Hello")])
    prompt = loaded.tokenizer.encode("<start>user\nHello<end><start>assistant\n")
    assert sample.tokens.tolist() == prompt + tokens_of(
        run(loaded.target, None, prompt, SamplingParams(24), {tiny.END})
    )
    fresh = model(sample.tokens[None, :-1], output_hidden_states=True)
    expected = torch.cat([fresh.hidden_states[1][0], fresh.hidden_states[3][0]], 1)
    assert_close(sample.features.float(), expected, rtol=0.01, atol=0.01)
    assert_close(model.lm_head(sample.finals.float()), fresh.logits[0, len(prompt) :], rtol=0, atol=0.05)


def test_each_turn_of_an_agent_log_sees_what_a_server_would_give_it(model_folder, tmp_path):
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "content": "42"},
        {"role": "assistant", "content": "Done"},
    ]
    (tmp_path / "log.jsonl").write_text(
        json.dumps({"messages": messages, "tools": [{"type": "function", "function": {"name": "f"}}]})
    )
    tiny.save_tokenizer(model_folder, template=FAMILIES["qwen3"].template)
    tiny.edit_json(model_folder / "config.json", max_position_embeddings=512)
    loaded = load_on_cpu(model_folder)
    (conversation,) = read_data([str(tmp_path / "log.jsonl")], None)
    samples = sorted(generate(loaded, list(turns(conversation)))[0], key=lambda sample: sample.reply_start)
    first, second = (loaded.tokenizer.decode(each.tokens[: each.reply_start].tolist()) for each in samples)
    assert re.fullmatch(r'tools\n.*"name": "f".*user\nGoassistant\n', first)
    assert second == first + 'hm<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>tool\n42assistant\n'

    # The last anchor predicts the reply's last token, an end token if it has one, and nothing after it.
    sample = samples[1]
    config = student_of(loaded).model.config
    blocks = DraftBlocks.of([(sample, [sample.reply_start, len(sample.tokens) - 2])], config, CPU)
    assert blocks.tokens[1, :2].tolist() == sample.tokens[-2:].tolist()
    assert blocks.valid[1].tolist() == [True] + [False] * 6
    assert torch.equal(blocks.finals[blocks.final_rows[:, 0]], sample.finals[[0, -1]])


def test_later_turns_follow_the_targets_own_reply_and_long_prompts_are_counted(saved):
    loaded = load_on_cpu(saved("llama")[1])
    (first, second), skipped = generate(loaded, [user_turns("Hello", "More"), user_turns("x" * 240)])
    assert loaded.tokenizer.decode(first.tokens.tolist()) in loaded.tokenizer.decode(second.tokens.tolist())
    assert list(skipped.values()) == [1]


def test_raw_reasoning_never_goes_back_into_the_history(model_folder):
    tiny.save_tokenizer(model_folder, template=THINKING_TEMPLATE)
    loaded = load_on_cpu(model_folder)
    (first, second), _ = generate(loaded, [user_turns("Hello", "More")])
    assert loaded.tokenizer.decode(first.tokens[first.reply_start :].tolist())  # all of it reasoning
    expected = "<start>user\nHello<end><start>assistant\n<end><start>user\nMore<end><start>assistant\n<think>"
    assert second.tokens[: second.reply_start].tolist() == loaded.tokenizer.encode(expected)


def test_bad_rows_are_counted_and_named_by_line(tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text('{"prompt": "one"}\n{"prompt": "cut\n{"task": 1}\n{"prompt": "two"}\n')
    (tmp_path / "b.csv").write_text("id,prompt\n1,a, b\n2,three\n")
    assert read_data([str(tmp_path)], None) == [user_turns("one"), user_turns("two"), user_turns("three")]
    assert all(
        words in caplog.text for words in ("Bad rows skipped: 2", "a.jsonl, line 2", "a.jsonl, line 3", "csv, line 2")
    )
    with pytest.raises(DFlash2Error, match="no file"):
        read_data(["data/absent.jsonl"], None)


def test_only_the_training_split_of_a_data_set_is_read(tmp_path, monkeypatch, caplog):
    for name in ("main/train-00.txt", "main/test-00.txt", "constrained/validation.txt", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    serve_from_hub(monkeypatch, tmp_path, None)
    assert read_data(["owner/cached"], None) == [user_turns("main/train-00.txt")]
    assert read_data([str(tmp_path)], None) == [user_turns("main/train-00.txt"), user_turns("notes.txt")]
    assert "left out: 2" in caplog.text


def test_held_out_prompts_are_never_trained_on_and_do_not_depend_on_order():
    conversations = [user_turns(f"p{i % 40}") for i in range(60)]
    prompts = Prompts(conversations, 5)
    assert prompts.held_out == Prompts(conversations[::-1], 5).held_out
    count = len(prompts.training)
    taken = prompts.take(0, 7, "seed") + prompts.take(7, 2 * count - 7, "seed")
    assert not [each for each in taken if each in prompts.held_out]
    assert sorted(map(str, taken[:count])) == sorted(map(str, taken[count:])) == sorted(map(str, prompts.training))
    assert taken[:count] != taken[count:]


def chat(*texts):
    return Conversation([{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)])


def test_conversations_that_open_alike_are_different_but_a_sessions_requests_are_one():
    prompts = Prompts([chat("Hi", "Hello", f"Task {i}") for i in range(30)], 5)
    assert (len(prompts.held_out), len(prompts.training)) == (5, 25 + 1)
    log = [chat(*[f"Task {i}", "a", "b", "c", "d"][:length]) for i in range(10) for length in (1, 3, 5)]
    prompts = Prompts(log, 5)
    assert (len(prompts.held_out), len(prompts.training)) == (2, 8 * 3)
    assert not {each.messages[0]["content"] for each in prompts.held_out} & {
        each.messages[0]["content"] for each in prompts.training
    }


def test_a_reply_after_a_system_reminder_is_a_turn():
    messages = chat("Go", "Call", "Result", "Done", "Thanks").messages
    messages.insert(3, {"role": "system", "content": "Budget left: 900"})
    assert [len(turn.messages) for turn in turns(Conversation(messages))] == [1, 4, 6]


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_long_prompts_share_their_prefill_and_existing_replies_need_nothing_more(saved, monkeypatch, family):
    model, folder = saved(family)
    loaded = load_on_cpu(folder)
    rows = []
    forward = loaded.target.forward
    monkeypatch.setattr(
        loaded.target,
        "forward",
        lambda segments, taps: rows.extend(each.rows for each in segments) or forward(segments, taps),
    )
    system = {"role": "system", "content": "Rules. " * 24}
    reply = {"role": "assistant", "content": "Written before"}
    conversations = [Conversation([system, *chat(text).messages], reply=reply) for text in "abcd"]
    rollouts = Rollouts(loaded, (0, 2), replace(SETTINGS, existing_replies=True), 4, window=60)
    samples, _ = rollouts.generate(conversations, 0, lambda: False)
    assert len(rows) < 20  # generating would take 56
    assert sum(rows) < 2 * 225
    for text, sample in zip("abcd", samples, strict=True):
        prompt = f"<start>system\n{system['content']}<end><start>user\n{text}<end><start>assistant\n"
        tokens = loaded.tokenizer.encode(f"{prompt}Written before<end>")
        assert (sample.reply_start, sample.tokens.tolist()) == (60, tokens[-75:])
        fresh = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        assert_close(sample.features.float(), torch.cat([fresh[1][0], fresh[3][0]], 1)[-74:], rtol=0.01, atol=0.01)
        assert_close(sample.finals.float(), fresh[-1][0, -14:], rtol=0.01, atol=0.01)


WINDOWED = tiny.drafter_config(
    layer_types=["sliding_attention"] * 2, use_sliding_window=True, sliding_window=4, own={"input_embedding_scale": 2}
)


@pytest.mark.parametrize("config", [tiny.drafter_config(), WINDOWED, WINDOWED | {"is_causal": False}])
def test_the_training_path_equals_the_decoding_path_and_never_peeks(saved, tmp_path, config, monkeypatch):
    monkeypatch.setenv("DFLASH2_KERNELS", tiny.NATIVE[0])
    loaded = load_on_cpu(saved("llama")[1], tiny.save_drafter(tmp_path, config), kv_cache_dtype="float32")
    student = student_of(loaded)
    (embedding, head) = loaded.target.embedding_and_head()
    (first, second), _ = generate(loaded, [user_turns("Hello"), user_turns("Another one")])
    anchors = [first.reply_start + offset for offset in (0, 7, 9)]

    @torch.no_grad()
    def logits(first, second):
        blocks = DraftBlocks.of([(second, [second.reply_start + 3]), (first, anchors)], student.model.config, CPU)
        return head(run_blocks(student.model, embedding, blocks, student.feature_scale).hidden[1:].contiguous())

    trained = logits(first, second)
    for anchor, own in zip(anchors, trained, strict=True):
        assert torch.equal(own.topk(16).indices, lattice(loaded.drafter, first, anchor).candidates[0])

    # Change the other sequence, and all that lies from the middle anchor on but that anchor's own token.
    features = first.features.clone()
    tokens = first.tokens.clone()
    features[anchors[1] :] += 5
    tokens[anchors[1] + 1 :] ^= 1
    moved = logits(replace(first, features=features, tokens=tokens), replace(second, features=second.features * 2))
    assert torch.equal(moved[:2], trained[:2])
    assert not torch.allclose(moved[2], trained[2])


@pytest.mark.parametrize("second", [True, False], ids=["dflash2", "dflash"])
def test_continuing_for_no_steps_changes_no_proposal(saved, tmp_path, second):
    loaded = load_on_cpu(saved("llama")[1], tiny.save_drafter(tmp_path / "old", tiny.drafter_config(second=second)))
    student_of(loaded).save(tmp_path, torch.zeros(tiny.VOCAB))
    continued = LoadedDrafter(DrafterFiles(tmp_path), loaded.target)
    ((sample,), _) = generate(loaded, [user_turns("Hello")])
    assert continued.model.config.convolution
    assert_close(lattice(continued, sample, 20), lattice(loaded.drafter, sample, 20), rtol=0, atol=0)


def test_a_new_drafter_follows_the_rules_of_other_engines(saved):
    config = default_config(load_on_cpu(saved("gemma2")[1]), DrafterSizes())
    own = config["dflash_config"]
    assert own["target_layer_ids"] == [1, 2]
    assert (own["mask_token_id"], own["block_size"], own["final_logit_softcapping"]) == (258, 8, 30)
    assert {"conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"} <= own.keys()
    assert {"is_causal", "layer_types", "use_sliding_window", "head_dim", "num_target_layers"} <= config.keys()
    assert "input_embedding_scale" not in own


def test_a_source_repeats_the_block_from_its_anchor_on():
    tokens = torch.randint(2, (9, 4))
    context = torch.randint(2, (30,))
    expected = [
        [
            [end >= row and torch.equal(context[end - row : end + 1], block[: row + 1]) for end in range(30)]
            for row in (1, 2, 3)
        ]
        for block in tokens
    ]
    assert copy_sources(tokens, context).tolist() == expected


def test_the_training_matmul_has_the_values_and_gradients_of_torchs():
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 5, 7), (4, 7), (4,))]
    ours = linear(*inputs)
    theirs = torch.nn.functional.linear(*inputs)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (ours, theirs)))
