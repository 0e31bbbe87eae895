"""The benchmark's protocol and arithmetic. No test here depends on how fast anything is."""

import json
import random
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
import torch
from helpers import tiny
from helpers.scripted import FunctionTarget, Scripted, run
from helpers.serving import serving

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.bench import clients
from dflash2.bench.answers import Answer, Difference, explain
from dflash2.bench.benchmark import Benchmark
from dflash2.bench.clients import Server, Strategy
from dflash2.bench.kl_divergence import distance
from dflash2.bench.summary import summarise
from dflash2.bench.trials import Trial, run_trials
from dflash2.cli import main
from dflash2.cli.results import save
from dflash2.core import Draft
from dflash2.data.benchmarks import load_datasets
from dflash2.data.prompts import user_turns
from dflash2.replies import ReplyBuilder
from dflash2.targets.builtin import BuiltinTarget
from dflash2.text.detokenizer import Detokenizer

HI = user_turns("Hi")


def answer(tokens=11, passes=10, first=0.1, seconds=1.0, ids=None):
    return Answer("text", ids or list(range(tokens)), tokens, passes, first, seconds)


def test_passes_of_1_4_and_7_tokens_are_an_acceptance_length_of_4():
    text, rights = list(range(30)), iter([0, 3, 6])
    proposer = Scripted(lambda request: Draft.chain(text[len(request.tokens) :][: next(rights)]))
    builder = ReplyBuilder(Detokenizer(str, ()), 1, "torch", 0)
    for update in run(FunctionTarget.reciting(text, 32), proposer, [0], SamplingParams(max_tokens=13)):
        for token in update.tokens:
            builder.stops_at(token)
        builder.add(update)
    stats = builder.pieces[-1].reply.stats
    assert (stats.passes, stats.acceptance_length) == (3, 4)


def test_both_averages_are_given_and_loops_are_set_apart():
    loop = [1, 2, 3] * 7
    trials = [
        Trial("a", 0, 0, {"plain": answer(), "auto": answer(passes=5, seconds=0.8)}),
        Trial("b", 0, 0, {"plain": answer(21, 20, seconds=2, ids=loop), "auto": answer(21, 4, seconds=0.4, ids=loop)}),
    ]
    *_, row = summarise(trials)
    assert (row.dataset, row.contender, row.requests, row.equal, row.looping) == ("all", "auto", 2, 2, 1)
    assert (row.acceptance_length, row.acceptance_length_pooled) == pytest.approx((3.5, 30 / 9))
    assert (row.tokens_per_second, row.speedup, row.speedup_without_loops) == pytest.approx((20, 2, 1.25))


def test_a_slower_whole_wait_shows_beside_a_faster_decode():
    _, row = summarise([Trial("a", 0, 0, {"plain": answer(first=2), "auto": answer(first=3.5, seconds=0.5)})])
    assert (row.speedup, row.time_to_first_token, row.total_seconds, row.total_speedup) == (2, 3.5, 4, 0.75)


def test_contenders_get_the_same_warm_up_and_requests_and_take_turns():
    calls = []

    class Recorder:
        def __init__(self, name):
            self.name = name

        def encode(self, asked): ...

        def answer(self, asked, params):
            calls.append((self.name, [message["content"] for message in asked.messages], params))
            return replace(answer(), text=f"by {self.name}")

        def compare(self, *_):
            return None

    datasets = {"set": [user_turns("one", "two"), user_turns("three")]}
    trials = list(run_trials(Recorder("plain"), [Recorder("auto")], datasets, SamplingParams(9, seed=1)))
    assert [(trial.prompt, trial.turn) for trial in trials] == [(0, 0), (0, 1), (1, 0)]
    assert [call[0] for call in calls[2:]] == ["plain", "auto", "auto", "plain", "plain", "auto"]
    assert [call[1:] for call in calls[::2]] == [call[1:] for call in calls[1::2]]
    assert calls[4][1] == ["one", "by plain", "two"]


def test_the_baseline_does_no_drafter_work_and_no_request_finds_a_warm_cache(saved, drafter_folder, monkeypatch):
    benchmark = Benchmark(["auto"], SamplingParams(4), model=saved("llama")[1], draft=drafter_folder)
    forward, passes = BuiltinTarget.forward, []
    monkeypatch.setattr(BuiltinTarget, "forward", lambda *a: passes.append((len(a[1][0].tokens), a[2])) or forward(*a))
    plain = benchmark._plain
    for _ in range(2):
        plain.answer(HI, SamplingParams(4))
    assert passes == [(len(plain.encode(HI)), ()), (1, ()), (1, ()), (1, ())] * 2


@pytest.mark.parametrize(
    ("kernels", "dtype", "other", "kind"),
    [
        ("torch", torch.bfloat16, 1, "rounding"),
        ("torch", torch.bfloat16, 2, "fault"),
        ("torch", torch.float32, 1, "fault"),
        ("avx2", torch.bfloat16, 1, "fault"),
    ],
)
def test_a_near_tie_is_rounding_and_a_wide_gap_a_fault(kernels, dtype, other, kind):
    logits = torch.tensor([20.0, 19.875, 15.0])
    target = FunctionTarget(lambda _: logits, 3)
    target.kernels, target.dtype = kernels, dtype
    found = explain(target, [0], SamplingParams(), [0, 0, 0, 0], [0, 0, other, 0])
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
        mock.requests, mock.status, mock.url = [], 200, f"http://127.0.0.1:{mock.server_port}"
        mock.events = [{"choices": [{"delta": {"content": text}}]} for text in (None, "one two", " three")]
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        yield mock
        mock.shutdown()


def test_a_servers_chunks_are_never_counted_as_tokens(server, monkeypatch):
    monkeypatch.setenv(clients.KEY_VARIABLE, "key")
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
    ],
)
def test_a_server_that_fails(server, status, events, message):
    server.status, server.events = status, events
    with pytest.raises(DFlash2Error, match=message):
        Server(server.url, "name", list).answer(HI, SamplingParams())


@pytest.fixture
def bench(saved, drafter_folder, tmp_path):
    """Run the command on two prompts and one that is too long; get its status and what it saved."""
    prompts, out = tmp_path / "[bold]mine.txt", tmp_path / "out.json"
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
    assert [cost["tokens"] for cost in results["pass_costs"]] == [1, 2, 4, 6, 8, 12, 16]
    assert results["memory"]["peak_bytes"] > 10**8
    assert results["kernels"] == tiny.NATIVE[0]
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
    benchmark = Benchmark([], SamplingParams(4), urls=[server.url], model=saved("llama")[1])
    trials = list(
        benchmark.run({"set": [HI, user_turns("x" * 300), user_turns("x" * 10**6), HI._replace(tools=tools)]})
    )
    assert [trial.prompt for trial in trials] == [0, 3]
    assert [body.get("tools") for *_, body in server.requests] == [None, None, tools]
    assert "characters" in caplog.text


def test_concurrency_runs_that_many_at_once_and_compares_with_solo_replies(bench, saved, monkeypatch, capsys):
    forward, widths = BuiltinTarget.forward, []
    monkeypatch.setattr(BuiltinTarget, "forward", lambda *a: widths.append(len(a[1])) or forward(*a))
    with serving(LLM(saved("llama")[1], strategy="lookup"), max_idle=0) as client:
        status, results = bench("--concurrency", 1, 2, "--url", client.url)
    names = ["plain", "auto", client.url.removeprefix("http://")]
    rows = [(row["concurrency"], row["contender"], row["equal"], row["tokens"]) for row in results["concurrency"]]
    assert (status, rows) == (0, [(level, name, 2, 24) for level in (1, 2) for name in names])
    assert (max(widths[:30]), max(widths)) == (1, 2)
    assert "At once" in capsys.readouterr().out


def test_repeats_take_turns_and_are_added_up(bench, monkeypatch):
    answer_all, order = Strategy.answer_all, []
    monkeypatch.setattr(Strategy, "answer_all", lambda *a: order.append(a[0].name) or answer_all(*a))
    status, results = bench("--concurrency", 2, "--repeats", 3)
    assert order == ["plain", "auto", "auto", "plain", "plain", "auto"]
    assert [(row["requests"], row["equal"], row["tokens"]) for row in results["concurrency"]] == [(6, 6, 72)] * 2
    assert status == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--repeats 2", "is for --concurrency"),
        ("--distance", "Add --weights int8"),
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


def test_fixed_widths_race_auto_and_int8_reports_its_distance(bench, capsys):
    status, results = bench("--weights", "int8", "--distance", "--width", 3, 5)
    assert [(row["contender"], row["equal"]) for row in results["summary"][1:]] == [
        ("auto", 2),
        ("auto/3", 2),
        ("auto/5", 2),
    ]
    assert (status, results["weights"], results["distance"]["tokens"]) == (0, "int8", 24)
    assert 0 < results["distance"]["kl_divergence"] < 0.05
    assert "KL divergence" in capsys.readouterr().out


def test_distance_is_the_kl_divergence_and_agreement_of_transformers_own_logits(saved, load):
    (first, one), (second, other) = saved("llama"), saved("qwen2")
    text = torch.randint(tiny.VOCAB, (1, 130))
    p, q = (model(text).logits[0, 59:-1].log_softmax(-1) for model in (first, second))
    found = distance(load(one), load(other), [(text[0, :60].tolist(), text[0, 60:].tolist())])
    expected = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean")
    assert (found.tokens, found.kl_divergence) == (70, pytest.approx(float(expected), rel=1e-3))
    assert found.top_token_agreement == pytest.approx(float((p.argmax(1) == q.argmax(1)).float().mean()))


def test_a_reply_that_differs_fails_the_command(bench, monkeypatch, capsys):
    def sloppy(sampler, logits, position, draft, node):
        return int(logits.argmin() if draft.tokens else logits.argmax())

    monkeypatch.setattr("dflash2.engine.verify.next_token", sloppy)
    status, results = bench("--strategy", "chain")
    assert (status, results["summary"][1]["equal"]) == (1, 0)
    assert "leaves plain at token 1, with a logit gap of" in capsys.readouterr().out


def test_an_interrupted_run_keeps_what_it_measured(bench, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Benchmark, "measure_costs", interrupt)
    status, results = bench("--costs")
    assert (status, results["complete"], len(results["requests"])) == (130, False, 4)
