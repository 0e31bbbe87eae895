"""The benchmark's protocol and arithmetic. No test here depends on how fast anything is."""

import json
import math
import os
import random
import signal
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
import torch
from helpers import gguf_files, tiny
from helpers.chat_formats import FAMILIES
from helpers.disk import full_disk
from helpers.scripted import FunctionTarget, Scripted
from helpers.serving import serving

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.api.prompt_files.prompts import user_turns
from dflash2.cli import main
from dflash2.cli.results import save
from dflash2.config.options import ModelOptions, Speculation
from dflash2.engine.contracts import Draft
from dflash2.errors import NumericalError
from dflash2.loader.checkpoint import open_checkpoint
from dflash2.loader.model import load_model
from dflash2.measure.bench.answers import Answer, Difference, explain_difference
from dflash2.measure.bench.benchmark import Benchmark, speculations
from dflash2.measure.bench.clients import Strategy
from dflash2.measure.bench.kl_divergence import kl_divergence, load_reference
from dflash2.measure.bench.remote import Server
from dflash2.measure.bench.summary import summarise
from dflash2.measure.bench.trials import Trial, run_trials
from dflash2.measure.datasets import load_datasets
from dflash2.models.targets.builtin import BuiltinTarget
from dflash2.util.chat_client import KEY_VARIABLE

HI = user_turns("Hi")


def answer(tokens=11, passes=10, first=0.1, seconds=1.0, ids=None):
    return Answer("text", ids or list(range(tokens)), tokens, passes, first, seconds)


def trial(dataset, answers):
    return Trial(dataset, 0, 0, answers, [0], HI)


def test_passes_of_1_4_and_7_tokens_are_an_acceptance_length_of_4(model_folder):
    text = list(range(30))
    accepted = iter([0, 3, 6])
    proposer = Scripted(lambda request: Draft.chain(text[len(request.tokens) :][: next(accepted)]))
    loaded = load_model(ModelOptions(model_folder), Speculation("plain"))
    loaded.target = FunctionTarget.reciting(text, 32)
    (reply,) = loaded.runner(Speculation("plain"), proposer).generate([[0]], SamplingParams(max_tokens=13))
    assert (reply.stats.passes, reply.stats.acceptance_length) == (3, 4)


def test_both_averages_are_given_and_loops_are_set_apart():
    loop = [1, 2, 3] * 7
    trials = [
        trial("a", {"plain": answer(), "auto": answer(passes=5, seconds=0.8)}),
        trial("b", {"plain": answer(21, 20, seconds=2, ids=loop), "auto": answer(21, 4, seconds=0.4, ids=loop)}),
    ]
    *_, row = summarise(trials)
    assert (row.dataset, row.contender, row.requests, row.equal, row.looping) == ("all", "auto", 2, 2, 1)
    assert (row.acceptance_length, row.acceptance_length_pooled) == pytest.approx((3.5, 30 / 9))
    assert (row.tokens_per_second, row.speedup, row.speedup_without_loops) == pytest.approx((20, 2, 1.25))


def test_a_slower_whole_wait_shows_beside_a_faster_decode():
    _, row = summarise([trial("a", {"plain": answer(first=2), "auto": answer(first=3.5, seconds=0.5)})])
    assert (row.speedup, row.time_to_first_token, row.total_seconds, row.total_speedup) == (2, 3.5, 4, 0.75)


def test_clients_get_the_same_warm_up_and_requests_and_take_turns():
    calls = []

    class Recorder:
        def __init__(self, name):
            self.name = name

        def encode(self, conversation): ...

        def answer(self, conversation, params):
            calls.append((self.name, [message["content"] for message in conversation.messages], params))
            return replace(answer(), message={"role": "assistant", "content": f"by {self.name}"})

        def compare(self, *_):
            return None

    datasets = {"set": [user_turns("one", "two"), user_turns("three")]}
    trials = list(run_trials(Recorder("plain"), [Recorder("auto")], datasets, SamplingParams(9, seed=1)))
    assert [(each.prompt, each.turn) for each in trials] == [(0, 0), (0, 1), (1, 0)]
    assert [call[0] for call in calls[2:]] == ["plain", "auto", "auto", "plain", "plain", "auto"]
    assert [call[1:] for call in calls[::2]] == [call[1:] for call in calls[1::2]]
    assert calls[4][1] == ["one", "by plain", "two"]


def test_the_baseline_does_no_drafter_work_and_no_request_finds_a_warm_cache(saved, drafter_folder, monkeypatch):
    benchmark = Benchmark(
        ModelOptions(saved("llama")[1], draft=drafter_folder),
        speculations(["auto"]),
        SamplingParams(4),
    )
    forward = BuiltinTarget.forward
    passes = []
    monkeypatch.setattr(BuiltinTarget, "forward", lambda *a: passes.append((len(a[1][0].tokens), a[2])) or forward(*a))
    plain = benchmark._plain
    for _ in range(2):
        plain.answer(HI, SamplingParams(4))
    assert passes == [(len(plain.encode(HI)), ()), (1, ()), (1, ()), (1, ())] * 2


@pytest.mark.parametrize(
    ("batch_invariant", "dtype", "other", "kind"),
    [
        (False, torch.bfloat16, 1, "rounding"),
        (False, torch.bfloat16, 2, "fault"),
        (False, torch.float32, 1, "fault"),
        (True, torch.bfloat16, 1, "fault"),
    ],
)
def test_a_near_tie_is_rounding_and_a_wide_gap_a_fault(batch_invariant, dtype, other, kind):
    logits = torch.tensor([20.0, 19.875, 15.0, -math.inf])
    target = FunctionTarget(lambda _: logits, 4)
    target.capabilities = target.capabilities._replace(batch_invariant=batch_invariant)
    target.dtype = dtype
    found = explain_difference(target, [0], SamplingParams(), [0, 0, 0, 0], [0, 0, other, 0])
    assert found == Difference(kind, 2, 20 - logits[other])


def test_known_sets_follow_the_authors_protocol(tmp_path):
    rows = {
        "gsm8k": [{"question": f"Q{i}", "answer": "A"} for i in range(9)],
        "math500": [{"problem": "P {x}"}],
        "humaneval": [{"prompt": "def f():\n"}],
        "mbpp": [{"prompt": "Add."}],
        "mt-bench": [{"prompt": ["First", "Second"]}],
    }
    for name, items in rows.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, items)))
    order = list(range(9))
    random.Random(42).shuffle(order)
    steps = "\nPlease reason step by step, and put your final answer within \\boxed{}."
    code = (
        "Write a solution to the following problem and make sure that it passes the tests:\n```python\ndef f():\n\n```"
    )
    assert load_datasets(["GSM8K", "MATH-500", "HumanEval", "mbpp", "mt_bench"], 3, folder=tmp_path) == {
        "gsm8k": [user_turns(f"Q{i}{steps}") for i in order[:3]],
        "math500": [user_turns("P {x}" + steps)],
        "humaneval": [user_turns(code)],
        "mbpp": [user_turns("Add.")],
        "mt-bench": [user_turns("First", "Second")],
    }


def test_known_sets_come_from_the_hub_without_a_folder(tmp_path, monkeypatch):
    (tmp_path / "sanitized").mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["Add."]}), tmp_path / "sanitized/test-00000-of-00001.parquet")
    repositories = {("google-research-datasets/mbpp", "dataset"): tmp_path}
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, repo_type, **_: repositories[name, repo_type]
    )
    assert load_datasets(["mbpp"], 5) == {"mbpp": [user_turns("Add.")]}
    with pytest.raises(DFlash2Error, match=r"openai/gsm8k.*--data-dir"):
        load_datasets(["gsm8k"], 5)


@pytest.fixture
def server():
    """Streams its `events` for any request, and keeps the requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            mock.requests.append((self.path, self.headers["Authorization"], body))
            self.send_response(mock.status)
            self.end_headers()
            self.wfile.write("".join(f"data: {json.dumps(e)}\n\n" for e in mock.events).encode() + b"data: [DONE]\n\n")

        def log_message(self, *_): ...

    with HTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.requests = []
        mock.status = 200
        mock.url = f"http://127.0.0.1:{mock.server_port}"
        mock.events = [{"choices": [{"delta": {"content": text}}]} for text in (None, "one two", " three")]
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        yield mock
        mock.shutdown()


def test_a_servers_chunks_are_never_counted_as_tokens(server, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "key")
    remote = Server(server.url, "name", lambda text: list(text.encode()))
    assert remote.answer(HI, SamplingParams(7)).tokens == len("one two three")
    server.events.append({"choices": [], "usage": {"completion_tokens": 9}, "timings": {"draft_n_accepted": 6}})
    reply = remote.answer(HI, SamplingParams(7, 0.5, seed=3))
    assert (reply.text, reply.tokens, reply.passes) == ("one two three", 9, 2)
    path, key, body = server.requests[-1]
    assert (path, key) == ("/v1/chat/completions", "Bearer key")
    assert {"model": "name", "max_tokens": 7, "temperature": 0.5, "seed": 3}.items() <= body.items()
    assert body["messages"] == HI.messages


@pytest.mark.parametrize(
    ("status", "events", "message"),
    [
        (404, [], "answered 404"),
        (200, [], "streamed no reply"),
        (200, [{"error": "full"}], "full"),
        (200, [3], "no reply"),
        (200, [{"choices": [{"delta": {"content": "a"}}], "usage": {"completion_tokens": "x"}}], "no reply"),
    ],
)
def test_a_server_that_fails(server, status, events, message):
    server.status = status
    server.events = events
    with pytest.raises(DFlash2Error, match=message):
        Server(server.url, "name", list).answer(HI, SamplingParams())


@pytest.fixture
def bench(saved, drafter_folder, tmp_path):
    """Run the command on two prompts and one that is too long; get its status and what it saved."""
    prompts = tmp_path / "[bold]mine.txt"
    out = tmp_path / "out.json"
    prompts.write_text(f"First\nAnother one\n{'x' * 300}\n")
    model = ["--model", saved("llama")[1], "--draft", drafter_folder]

    def bench(*more):
        status = main([*map(str, ["bench", *model, "--dataset", prompts, "--out", out, "--max-tokens", 12, *more])])
        return status, json.loads(out.read_text())

    return bench


def test_the_command_prints_and_saves_and_never_overwrites(bench, server, capsys):
    status, results = bench("--strategy", "auto", "chain", "--temperature", 1, "--url", server.url, "--costs")
    printed = capsys.readouterr()
    assert (status, results["format_version"], results["complete"]) == (0, 1, True)
    rows = [(row["contender"], row["requests"], row["equal"]) for row in results["summary"]]
    assert rows == [("plain", 2, 2), ("auto", 2, 2), ("chain", 2, 2), (f"127.0.0.1:{server.server_port}", 2, 0)]
    assert results["summary"][0]["tokens"] > 12
    assert [cost["tokens"] for cost in results["pass_costs"]] == [1, 2, 4, 6, 8, 12, 16, 32]
    assert results["memory"]["peak_bytes"] > 10**8
    assert results["kernels"] == tiny.BEST
    assert all(words in printed.out for words in ("[bold]mine.txt", "Peak memory", "Loops", "mean over requests"))
    assert "Skipped a prompt" in printed.err
    assert bench() == (1, results)
    assert "exists already" in capsys.readouterr().err


def test_runs_that_chose_one_name_all_keep_their_results(tmp_path, capsys):
    for content in "abc":
        save(tmp_path / "bench.json", content, "the results")
    saved = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert saved == {"bench.json": "a", "bench-2.json": "b", "bench-3.json": "c"}
    assert capsys.readouterr().err.endswith("bench-3.json\n")


def test_a_server_gets_the_tools_and_no_prompt_that_is_too_long(saved, server, caplog):
    tools = [{"type": "function", "function": {"name": "f"}}]
    benchmark = Benchmark(
        ModelOptions(saved("llama")[1]),
        speculations([]),
        SamplingParams(4),
        urls=[server.url],
    )
    trials = list(
        benchmark.run({"set": [HI, user_turns("x" * 300), user_turns("x" * 10**6), HI._replace(tools=tools)]})
    )
    assert [each.prompt for each in trials] == [0, 3]
    assert [body.get("tools") for *_, body in server.requests] == [None, None, tools]
    assert "characters" in caplog.text


def test_concurrency_runs_that_many_at_once_and_compares_with_solo_replies(bench, saved, monkeypatch, capsys):
    forward = BuiltinTarget.forward
    widths = []
    monkeypatch.setattr(BuiltinTarget, "forward", lambda *a: widths.append(len(a[1])) or forward(*a))
    with serving(LLM(saved("llama")[1], strategy="lookup"), max_idle=0) as client:
        status, results = bench("--concurrency", 1, 2, "--url", client.url)
    names = ["plain", "auto", client.url.removeprefix("http://")]
    rows = [(row["concurrency"], row["contender"], row["equal"], row["tokens"]) for row in results["concurrency"]]
    assert (status, rows) == (0, [(level, name, 2, 24) for level in (1, 2) for name in names])
    assert (max(widths[:30]), max(widths)) == (1, 2)
    assert "Concurrency" in capsys.readouterr().out


def test_repeats_take_turns_and_are_added_up(bench, monkeypatch):
    answer_all = Strategy.answer_all
    order = []
    monkeypatch.setattr(Strategy, "answer_all", lambda *a: order.append(a[0].name) or answer_all(*a))
    status, results = bench("--concurrency", 2, "--repeats", 3)
    assert order == ["plain", "auto", "auto", "plain", "plain", "auto"]
    assert [(row["requests"], row["equal"], row["tokens"]) for row in results["concurrency"]] == [(6, 6, 72)] * 2
    assert status == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--repeats 2", "is for --concurrency"),
        ("--distance --weights int8 --concurrency 2", "no --concurrency"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, message, capsys):
    assert main(["bench", "--dataset", "gsm8k", *options.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_replay_reuses_each_turn_and_equals_cold_plain_decoding(model_folder, tmp_path, capsys):
    tiny.edit_json(model_folder / "config.json", max_position_embeddings=1024)
    with serving(LLM(model_folder, strategy="lookup")) as client:
        options = ["--model", model_folder, "--url", client.url, "--out", tmp_path / "out.json", "--max-tokens", 8]
        assert main(["bench", "--replay", "200", *map(str, options)]) == 0
    rows = json.loads((tmp_path / "out.json").read_text())["replay"]
    assert [row["cached_tokens"] > 300 for row in rows] == [False] * 3 + [False, True, True] * 2
    assert all(row["equal"] for row in rows)
    assert "Against" in capsys.readouterr().out


def test_fixed_widths_run_beside_auto_and_int8_reports_its_kl_divergence(bench, capsys):
    status, results = bench("--weights", "int8", "--distance", "--width", 3, 5)
    assert [(row["contender"], row["equal"]) for row in results["summary"][1:]] == [
        ("auto", 2),
        ("auto/3", 2),
        ("auto/5", 2),
    ]
    assert (status, results["weights"], results["distance"]["tokens"]) == (0, "int8", 24)
    assert 0 < results["distance"]["kl_divergence"] < 0.05
    assert "KL divergence" in capsys.readouterr().out


def test_kl_divergence_and_agreement_are_those_of_transformers_own_logits(saved, load):
    first, one = saved("llama")
    second, other = saved("qwen2")
    text = torch.randint(tiny.VOCAB, (1, 130))
    p, q = (model(text).logits[0, 59:-1].log_softmax(-1) for model in (first, second))
    found = kl_divergence(load(one), load(other), [(text[0, :60].tolist(), text[0, 60:].tolist())])
    expected = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean")
    assert (found.tokens, found.kl_divergence) == (70, pytest.approx(float(expected), rel=1e-3))
    assert found.top_token_agreement == pytest.approx(float((p.argmax(1) == q.argmax(1)).float().mean()))


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """A GGUF file with 4-bit weights, and one with the same values in float32."""
    folder = tmp_path_factory.mktemp("quantised")
    model = tiny.save_model(folder / "model", tiny.random_model("llama", **gguf_files.WIDE))
    contents = gguf_files.of_model(model).quantise(["Q4_K", "Q6_K", "Q4_0"], random=True)
    return contents.write(folder / "model.gguf"), contents.dequantised().write(folder / "float32.gguf")


def test_a_quantised_models_reference_is_its_dequantised_weights_in_float32(quantised, load):
    reference = load_reference(open_checkpoint(quantised[0]), torch.device("cpu"))
    texts = [(list(range(20)), list(range(20, 50)))]
    assert kl_divergence(load(quantised[1], "torch"), reference, texts).kl_divergence < 1e-9


def test_a_gguf_model_is_benchmarked_with_its_kl_divergence(bench, quantised, capsys):
    status, results = bench("--model", quantised[0], "--strategy", "lookup", "--distance", "--ignore-eos")
    assert (status, results["quantised"], results["summary"][1]["equal"]) == (0, True, 2)
    assert results["distance"]["tokens"] == 24
    assert 0 <= results["distance"]["kl_divergence"] < 0.05
    assert "Against the dequantised weights" in capsys.readouterr().out


def test_a_quantised_pass_is_compared_with_the_machines_limit(bench, quantised, capsys):
    _, results = bench("--model", quantised[0], "--strategy", "lookup", "--costs")
    limits = [cost["limit"] for cost in results["pass_costs"]]
    assert limits == sorted(limits)
    assert 0 < limits[0] < limits[-1] <= 32.01 * limits[0]
    assert "the limit" in capsys.readouterr().out


def test_a_kl_divergence_that_cannot_be_measured_is_refused_before_the_run(bench, quantised, monkeypatch, capsys):
    monkeypatch.setattr("dflash2.measure.bench.kl_divergence.memory_limit", lambda _: quantised[1].stat().st_size)
    for options, message in [
        (["--backend", "transformers"], "is for the builtin backend"),
        (["--model", quantised[0]], "needs a float32 copy"),
    ]:
        with pytest.raises(FileNotFoundError):  # nothing was saved
            bench("--distance", "--strategy", "lookup", *options)
        assert message in capsys.readouterr().err


def test_a_reply_that_differs_fails_the_command(bench, monkeypatch, capsys):
    def sloppy(sampler, logits, position, draft, node):
        return int(logits.argmin() if draft.tokens else logits.argmax())

    monkeypatch.setattr("dflash2.engine.verify.next_token", sloppy)
    status, results = bench("--strategy", "chain")
    assert (status, results["summary"][1]["equal"]) == (1, 0)
    assert "differs from plain at token 1, with a logit gap of" in capsys.readouterr().out


def test_an_interrupted_run_keeps_what_it_measured(bench, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Benchmark, "measure_costs", interrupt)
    status, results = bench("--costs")
    assert (status, results["complete"], len(results["requests"])) == (130, False, 4)


def test_sigterm_keeps_what_was_measured_even_if_it_comes_twice(bench, tmp_path, monkeypatch):
    def terminate(*_):
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Benchmark, "measure_costs", terminate)
    monkeypatch.setattr("dflash2.cli.tables.print_results", terminate)
    previous = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("The command left SIGTERM to kill it."))
    try:
        with pytest.raises(SystemExit, match="143"):
            bench("--costs")
    finally:
        signal.signal(signal.SIGTERM, previous)
    results = json.loads((tmp_path / "out.json").read_text())
    assert (results["complete"], len(results["requests"])) == (False, 4)


def test_a_full_disk_gives_one_message_and_leaves_the_tables_but_no_half_file(model_folder, tmp_path, capsys):
    out = tmp_path / "out.json"
    with full_disk(out):
        assert main(["bench", "--model", str(model_folder), "--costs", "--out", str(out)]) == 1
    printed = capsys.readouterr()
    assert "Tokens in a pass" in printed.out
    assert printed.err.count("error:") == 1
    assert f"Could not save the results to {out} (No space left on device)" in printed.err
    assert not out.exists()


def test_results_are_saved_even_if_they_cannot_be_printed(bench, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed_pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed_pipe)
        status, results = bench("--json")
    assert (status, results["complete"]) == (141, True)


def test_escape_codes_in_names_never_reach_the_terminal(model_folder, tmp_path, server, capsys):
    model = model_folder.rename(tmp_path / "model\x1b[2J")
    prompts = tmp_path / "prompts\x1b]0;title\x07.txt"
    prompts.write_text("Hi")
    command = ["bench", "--model", model, "--dataset", prompts, "--max-tokens", 4, "--url", server.url]
    assert main([*map(str, command), "--out", str(tmp_path / "out\x9b.json")]) == 0
    server.events = [{"error": "full\x1b[2J"}]
    assert main([*map(str, command), "--out", str(tmp_path / "other.json")]) == 1
    printed = "".join(capsys.readouterr())
    assert all(name in printed for name in (r"model\x1b[2J", r"prompts\x1b]0", r"out\x9b.json", r"full\x1b"))
    assert not set(printed) & set("\x1b\x07\x9b")


@pytest.mark.parametrize("measure", ["--replay=20", "--costs"])
def test_nan_logits_give_the_engines_error_and_no_figures(model_folder, tmp_path, measure, capsys):
    tiny.edit_tensors(model_folder / "model.safetensors", lambda tensors: tensors["model.norm.weight"].fill_(math.nan))
    assert main(["bench", "--model", str(model_folder), measure, "--out", str(tmp_path / "out.json")]) == 1
    printed = capsys.readouterr()
    assert (printed.out, "NaN or infinite" in printed.err) == ("", True)


def test_kl_divergence_refuses_nan_logits_and_allows_banned_tokens():
    def constant(*logits):
        return FunctionTarget(lambda _: torch.tensor(logits), 3)

    texts = [([0], [1, 1])]
    found = kl_divergence(constant(0.0, 0.0, -math.inf), constant(0.0, 0.0, 0.0), texts)
    assert found.kl_divergence == pytest.approx(math.log(1.5))
    with pytest.raises(NumericalError):
        kl_divergence(constant(0.0, math.nan, 0.0), constant(0.0, 0.0, 0.0), texts)


@pytest.fixture
def reasoner(tmp_path):
    """A model whose template opens <think> unless thinking is off, so that its whole reply is reasoning."""
    model = tiny.random_model("llama", vocab_size=tiny.VOCAB + 4, max_position_embeddings=1024)
    return FAMILIES["qwen3.5"].save(tiny.save_model(tmp_path / "reasoner", model))


@pytest.mark.parametrize("effort", [None, "none"])
def test_reasoning_stays_out_of_a_historys_content_and_the_effort_reaches_every_client(reasoner, server, effort):
    params = SamplingParams(6, seed=0, logit_bias=dict.fromkeys(range(256, tiny.VOCAB + 4), -100))
    benchmark = Benchmark(
        ModelOptions(reasoner, reasoning_effort=effort),
        speculations(["lookup"]),
        params,
        urls=[server.url],
    )
    first, _ = benchmark.run({"set": [user_turns("One", "Two")]})
    list(benchmark.run_concurrently({"set": [user_turns("One")]}, [1]))
    replayed = list(benchmark.run_agent_session(20))

    expected = LLM(reasoner, strategy="plain").chat(user_turns("One").messages, params, reasoning_effort=effort)
    assert bool(expected.reasoning) == (effort is None)
    assert first.answers["plain"].token_ids == expected.token_ids
    bodies = [body for *_, body in server.requests]
    assert bodies[2]["messages"][1] == expected.message
    assert bodies[-1]["messages"][2] == replayed[0].answers["plain"].message
    assert {body.get("reasoning_effort") for body in bodies} == {effort}
    results = benchmark.results()
    assert results["reasoning_effort"] == effort
    assert [row["equal"] for row in results["replay"] if row["contender"] == "lookup"] == [True] * 3
    assert [row["tokens"] for row in results["concurrency"][:2]] == [6, 6]


def test_a_server_gets_the_effort_that_the_template_knows(model_folder, server):
    levels = "{% if reasoning_effort not in ('low', 'xhigh') %}{{ raise_exception('No.') }}{% endif %}"
    tiny.save_tokenizer(model_folder, template=levels + tiny.TEMPLATE)
    benchmark = Benchmark(
        ModelOptions(model_folder, reasoning_effort="high"),
        speculations([]),
        SamplingParams(2),
        urls=[server.url],
    )
    list(benchmark.run({"set": [HI]}))
    assert server.requests[-1][2]["reasoning_effort"] == "xhigh"


def test_a_tools_grammar_applies_as_in_the_library(reasoner):
    tools = [{"type": "function", "function": {"name": "f", "strict": True}}]
    call_start = LLM(reasoner, strategy="plain").tokenizer.added_tokens["<tool_call>"]
    params = SamplingParams(12, logit_bias={call_start: 100})
    benchmark = Benchmark(
        ModelOptions(reasoner, reasoning_effort="none"),
        speculations([]),
        params,
    )
    (found,) = benchmark.run({"set": [HI._replace(tools=tools)]})
    assert found.answers["plain"].text.startswith("<tool_call>\n<function=")
    with pytest.raises(DFlash2Error, match=r"A prompt of broken cannot be used\. `tools.0.type` is missing"):
        list(benchmark.run({"broken": [HI._replace(tools=[{}])]}))


def test_a_servers_parsed_reasoning_and_tool_calls_equal_the_raw_reply(server):
    deltas = [
        {"reasoning_content": "Far."},
        {"content": "Look."},
        {"tool_calls": [{"index": 0, "function": {"name": "f", "arguments": '{"a"'}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": ":1}"}}]},
    ]
    server.events = [{"choices": [{"delta": delta}]} for delta in deltas]
    remote = Server(server.url, "name", list)
    past_call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 0}}}]}
    found = remote.answer(HI._replace(messages=[past_call, *HI.messages]), SamplingParams())
    assert server.requests[0][2]["messages"][0]["tool_calls"][0]["function"]["arguments"] == '{"a": 0}'

    def plain(arguments):
        calls = [{"function": {"name": "f", "arguments": arguments}}]
        return replace(answer(), message={"reasoning_content": "Far.", "content": "Look.", "tool_calls": calls})

    assert remote.compare(HI, SamplingParams(), plain('{"a": 1}'), found) is None
    assert remote.compare(HI, SamplingParams(), plain('{"a": 2}'), found).kind == "text"


def test_min_tokens_and_ignore_eos_reach_servers_only_when_set(bench, server, tmp_path):
    bench("--url", server.url)
    assert not server.requests[-1][2].keys() & {"min_tokens", "ignore_eos", "reasoning_effort"}
    (tmp_path / "out.json").unlink()
    status, results = bench("--url", server.url, "--max-tokens", 70, "--min-tokens", 70, "--ignore-eos")
    assert {"min_tokens": 70, "ignore_eos": True}.items() <= server.requests[-1][2].items()
    assert (status, results["summary"][0]["tokens"]) == (0, 140)


def test_the_revision_is_fetched_and_recorded(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("dflash2.loader.preflight.announced_folder", lambda *_: None)
    monkeypatch.setattr("dflash2.loader.model_files.locate", lambda *_, revision, **__: {"v2": model_folder}[revision])
    out = tmp_path / "out.json"
    assert main(["bench", "--model=owner/name", "--revision=v2", "--strategy=plain", "--costs", f"--out={out}"]) == 0
    assert json.loads(out.read_text())["revision"] == "v2"
    assert "owner/name at v2" in capsys.readouterr().out
