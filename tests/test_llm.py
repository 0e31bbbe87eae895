"""The public API."""

import asyncio
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import tiny
from helpers.scripted import FunctionTarget, right_for

from dflash2 import LLM, ContextLengthError, DFlash2Error, SamplingParams
from dflash2.engine.engine import Engine

HI = [{"role": "user", "content": "Hi"}]
SHORT = SamplingParams(max_tokens=20, seed=0, temperature=1.0)


@pytest.fixture
def llm(saved):
    return LLM(saved("llama")[1], strategy="lookup")


def reciting(llm, text, right=5):
    """Make `llm` answer the prompt [0] with `text`, `right` + 1 tokens a pass."""
    tokens = [0, *llm.tokenizer.encode(text)]
    llm._runner.engine = Engine(FunctionTarget.reciting(tokens, tiny.VOCAB), right_for(right, tokens), {tiny.END})
    return llm


def test_every_way_of_asking_gives_the_same_reply(llm):
    text = "<start>user\nHi<end><start>assistant\n"
    ids = llm.tokenizer.encode(text)
    pieces = list(llm.stream(HI, SHORT))
    replies = [llm.chat(HI, SHORT), llm.generate(text, SHORT), llm.generate(ids, SHORT), pieces[-1].reply]
    replies.append(llm.chat([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], SHORT))
    replies += llm.batch([HI, text, ids] * 7, SHORT)  # more than run at once
    for reply in replies:
        assert (reply.text, reply.token_ids) == ("".join(p.text for p in pieces), [p.token_id for p in pieces])
        assert reply.text == llm.tokenizer.decode(reply.token_ids)
        assert (reply.stats.kernels, reply.stats.prompt_tokens) == (tiny.BEST, len(ids))
    assert [piece.reply for piece in pieces[:-1]] == [None] * (len(pieces) - 1)


@pytest.mark.parametrize("right", range(6))
@pytest.mark.parametrize(
    ("says", "stop", "text", "tokens", "reason"),
    [
        ("think</think>answer", ["</think>"], "think", 13, "stop"),
        ("aé東🙂<end>more", None, "aé東🙂", 11, "stop"),
        ("ends on </thi<end>", "</think>", "ends on </thi", 14, "stop"),
        ("fifteen bytes</think>", "</think>", "fifteen bytes</", 15, "length"),
        ("thirteen byte東", (), "thirteen byte\N{REPLACEMENT CHARACTER}", 15, "length"),
        ("<end>", (), "", 1, "stop"),
    ],
)
def test_text_tokens_and_stats_describe_the_same_reply(llm, right, says, stop, text, tokens, reason):
    pieces = list(reciting(llm, says, right).stream([0], SamplingParams(max_tokens=15, stop=stop)))
    reply = pieces[-1].reply
    assert "".join(piece.text for piece in pieces) == reply.text == text
    assert (reply.token_ids, reply.finish_reason) == (llm.tokenizer.encode(says)[:tokens], reason)
    assert len(pieces) == tokens
    assert reply.stats.passes == -((1 - tokens) // (right + 1))
    assert reply.stats.acceptance_length == ((tokens - 1) / reply.stats.passes if tokens > 1 else 1)


def test_pieces_say_which_tokens_were_drafted(llm):
    pieces = reciting(llm, "abcdefghij", right=2).stream([0], SamplingParams(max_tokens=7))
    assert "".join(piece.text.upper() if piece.drafted else piece.text for piece in pieces) == "aBCdEFg"


def test_streams_and_threads_share_one_model(llm):
    prompts = [f"Prompt {i}" for i in range(6)]
    alone = [llm.generate(prompt, SHORT).text for prompt in prompts]
    unfinished = llm.stream(prompts[0], SHORT)
    abandoned = llm.stream("Never mind", SamplingParams(200))
    start = next(unfinished).text
    next(abandoned)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, SHORT).text, prompts)) == alone
    assert start + "".join(piece.text for piece in unfinished) == alone[0]
    abandoned.close()
    assert not llm._loaded.target.slots


def test_a_stream_that_is_collected_in_the_middle_of_a_pass_harms_no_other(llm, monkeypatch):
    alone = llm.chat(HI, SHORT)
    streams = [llm.stream("Never mind", SamplingParams(200))]
    next(streams[0])
    forward = llm._loaded.target.forward
    monkeypatch.setattr(llm._loaded.target, "forward", lambda *arguments: streams.clear() or forward(*arguments))
    assert llm.chat(HI, SHORT).token_ids == alone.token_ids
    assert llm._runner.engine.running == 0


def test_a_next_turn_prefills_only_what_is_new(llm):
    first = llm.chat(HI, SHORT)
    second = llm.chat([*HI, {"role": "assistant", "content": first.text}, *HI], SHORT)
    assert first.stats.cached_tokens == 0 < first.stats.prompt_tokens <= second.stats.cached_tokens


def test_an_unknown_model_gets_a_notice_and_lookup(saved, caplog):
    reply = LLM(saved("llama")[1]).generate("Hi", SamplingParams(60, frequency_penalty=-2))
    assert reply.stats.acceptance_length > 2
    assert "dflash2 train" in caplog.text


def test_all_end_tokens_of_the_model_and_the_tokenizer_count(model_folder):
    tiny.edit_json(model_folder / "generation_config.json", eos_token_id=[3, 4])
    assert LLM(model_folder, strategy="plain")._loaded.end_tokens == {3, 4, tiny.END}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "fast"}, "strategy cannot be 'fast'.*auto, chain, tree, lookup, plain"),
        ({"backend": "vllm"}, "backend cannot be"),
        ({"device": "tpu"}, "device cannot be"),
        ({"weights": "int4"}, "weights cannot be"),
        ({"strategy": "chain"}, "needs a drafter"),
        ({"verification": "rejection"}, "needs strategy chain"),
        ({"draft": "bundled"}, "trained for HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_bad_options(saved, options, message):
    with pytest.raises(DFlash2Error, match=message):
        LLM(saved("llama")[1], **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda llm: llm.generate("x" * 300), ContextLengthError, "300 tokens"),
        (lambda llm: llm.generate("x" * 10**7), ContextLengthError, "10,000,000 characters"),
        (lambda llm: llm.batch(["fine", "x" * 300]), ContextLengthError, "300 tokens"),
        (lambda llm: llm.generate(""), DFlash2Error, "empty"),
        (lambda llm: llm.generate("a\udcff"), DFlash2Error, "character 2"),
        (lambda llm: llm.generate(["one", "two"]), DFlash2Error, "use batch"),
        (lambda llm: llm.generate(None), DFlash2Error, "not NoneType"),
        (lambda llm: llm.generate("Hi", {"max_tokens": 3}), DFlash2Error, "SamplingParams"),
        (lambda llm: llm.chat("Hi"), DFlash2Error, "`messages` must be a list"),
        (lambda llm: llm.chat([]), DFlash2Error, "`messages` is empty"),
        (lambda llm: llm.chat([*HI, {"role": "user"}]), DFlash2Error, "`messages.1`.*`content`"),
        (lambda llm: llm.chat([{"role": "user", "content": "Hi", "name": {1}}]), DFlash2Error, "A set cannot"),
        (lambda llm: llm.batch(["a", "b"], [SHORT]), DFlash2Error, "2 prompts and 1 params"),
    ],
)
def test_a_bad_request_is_refused_and_harms_no_other(llm, call, error, message):
    before = llm.chat(HI, SHORT).token_ids
    with pytest.raises(error, match=message):
        call(llm)
    assert llm._runner.engine.step() == []
    assert llm.chat(HI, SHORT).token_ids == before


def test_a_batch_reports_progress_and_names_a_bad_prompt_before_any_work(llm, monkeypatch, capsys):
    reports = []
    llm.batch(["a", "b", "c"], SHORT, progress=lambda *counts: reports.append(counts))
    assert reports == [(1, 3), (2, 3), (3, 3)]
    llm.batch(["a", "b"], SHORT, progress=True)
    assert "Replies: 2 of 2" in capsys.readouterr().err
    monkeypatch.setattr(llm._loaded.target, "forward", None)
    with pytest.raises(ContextLengthError, match=r"^Prompt 2 of 3 \(index 1\): The prompt has 300 tokens"):
        llm.batch(["fine", "x" * 300, "fine"])


def test_async_calls_share_passes_and_match_the_blocking_ones(llm, monkeypatch):
    params = SamplingParams(max_tokens=100, seed=0, temperature=1.0)
    expected = [llm.chat(HI, params).text, llm.generate("One", params).text, llm.generate("Two", params).text]
    forward = llm._loaded.target.forward
    sizes = []
    monkeypatch.setattr(llm._loaded.target, "forward", lambda *a: sizes.append(len(a[0])) or forward(*a))

    async def streamed():
        return "".join([piece.text async for piece in llm.astream("Two", params)])

    async def together():
        chatted, generated, text = await asyncio.gather(llm.achat(HI, params), llm.agenerate("One", params), streamed())
        return [chatted.text, generated.text, text]

    assert asyncio.run(together()) == expected
    assert max(sizes) > 1


def test_cancelling_an_async_call_stops_its_work_while_the_event_loop_runs_on(llm, monkeypatch):
    in_pass = threading.Event()
    gate = threading.Event()
    forward = llm._loaded.target.forward
    monkeypatch.setattr(llm._loaded.target, "forward", lambda *a: (in_pass.set(), gate.wait(60), forward(*a))[-1])

    async def cancel_one():
        task = asyncio.create_task(llm.achat(HI, SamplingParams(200)))
        await asyncio.to_thread(in_pass.wait, 60)
        task.cancel()
        await asyncio.wait([task])
        gate.set()
        await llm.achat(HI, SamplingParams(1))

    asyncio.run(cancel_one())
    assert llm._runner.engine.running == 0


def test_closing_frees_the_model_and_ends_open_streams(saved):
    with LLM(saved("llama")[1], strategy="lookup") as llm:
        target = weakref.ref(llm._loaded.target)
        llm.chat(HI, SHORT)
    assert target() is None
    assert llm.tokenizer.decode(llm.tokenizer.encode("Hi")) == "Hi"
    with pytest.raises(DFlash2Error, match="closed"):
        llm.chat(HI)
    llm.close()

    llm = LLM(saved("llama")[1], strategy="plain")
    stream = llm.stream(HI, SHORT)
    next(stream)
    llm.close()
    with pytest.raises(DFlash2Error, match="closed"):
        list(stream)


def test_a_child_forked_during_another_threads_pass_gets_an_error_and_does_not_hang(llm, monkeypatch):
    in_pass = threading.Event()
    gate = threading.Event()
    forward = llm._loaded.target.forward
    monkeypatch.setattr(llm._loaded.target, "forward", lambda *a: (in_pass.set(), gate.wait(60), forward(*a))[-1])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(llm.generate, "Hi", SamplingParams(1))
        in_pass.wait(60)
        with monkeypatch.context() as child:
            child.setattr(os, "getpid", lambda: -1)
            with pytest.raises(DFlash2Error, match="forked while another thread"):
                llm.generate("Hi")
        gate.set()


@pytest.mark.parametrize("backend", ["builtin", "transformers"])
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_logits_that_are_not_finite_are_an_error(model_folder, backend, temperature, value):
    tiny.edit_tensors(model_folder / "model.safetensors", lambda tensors: tensors["model.norm.weight"][3].fill_(value))
    with pytest.raises(DFlash2Error, match="NaN or infinite at token 1"):
        LLM(model_folder, strategy="lookup", backend=backend).generate("Hi", SamplingParams(5, temperature))
