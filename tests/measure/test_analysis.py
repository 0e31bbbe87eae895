"""`analyze`: its figures against decoding itself, and its diagnosis of planted faults."""

import json
import math
import shlex
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from helpers import authors, gguf_files, tiny
from helpers.chat_formats import FAMILIES
from helpers.disk import full_disk
from helpers.serving import BROWSER
from helpers.training import train
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

from dflash2 import LLM, SamplingParams
from dflash2.api.prompt_files.prompts import user_turns
from dflash2.cli import main
from dflash2.cli.tables import print_analysis
from dflash2.config.options import ModelOptions
from dflash2.config.training import TrainSettings
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.drafter_files import BUNDLED, DrafterFiles
from dflash2.loader.model_files import ModelFiles
from dflash2.measure.analysis.diagnosis import diagnose
from dflash2.measure.analysis.recall import Record, block_shares, new_text_hits, recall, transcribe
from dflash2.measure.analysis.report import _cycles
from dflash2.measure.analysis.run import analyse


def save_predictable(folder, seed):
    model = tiny.random_model("llama", seed, tie_word_embeddings=False, intermediate_size=64)  # whole blocks of Q8_0
    model.get_input_embeddings().weight.mul_(40)
    return str(tiny.save_model(folder, model))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model, its drafter, and the prompts that it was trained on."""
    folder = tmp_path_factory.mktemp("trained")
    model = save_predictable(folder / "model", 0)
    prompts = folder / "prompts.txt"
    prompts.write_text("\n".join(f"Prompt {i * 7919}" for i in range(80)))
    train(TrainSettings(model, (str(prompts),), tokens=600, reply_tokens=20, reuse=3, learning_rate=0.03), folder / "d")
    return model, str(folder / "d"), str(prompts)


def causes(results):
    """Those that do not depend on the clock."""
    return [each["cause"] for each in results["diagnosis"] if not each["cause"].startswith(("costly", "nothing"))]


@pytest.mark.parametrize(
    ("sampling", "least"), [([], 1.3), (["--temperature", "0.08", "--seed", "4", "--stop", "e"], 1.05)]
)
def test_its_acceptance_is_what_bench_measures(trained, tmp_path, sampling, least):
    model, draft, _ = trained
    (tmp_path / "p.jsonl").write_text('{"turns": ["One", "Two"]}\n{"prompt": "Three"}\n')
    common = ["--model", model, "--draft", draft, "--dataset", str(tmp_path / "p.jsonl"), "--max-tokens", "30"]
    assert main(["analyze", *common, *sampling, "--out", str(tmp_path / "a")]) == 0
    assert main(["bench", *common, *sampling, "--strategy", "chain", "--out", str(tmp_path / "b.json")]) == 0
    ours, bench = (json.loads((tmp_path / name).read_text()) for name in ("a.json", "b.json"))
    overall = ours["overall"]
    assert overall["selector"] == pytest.approx(bench["summary"][1]["acceptance_length"])
    assert least < overall["selector"] <= overall["perfect"]
    assert ours["by_context"][0]["acceptance"] == pytest.approx(bench["summary"][1]["acceptance_length_pooled"])
    assert [(row["prompt"], row["turn"]) for row in ours["by_prompt"]] == [(0, 0), (1, 0), (1, 1)]


def test_recall_counts_a_position_only_after_right_ones_and_within_the_reply():
    record = Record(10, {"selector": [2, 1, 0, 2, 1]}, [True, False, True, True, False])
    assert [recall([record], "selector", position) for position in (1, 2, 3, 4)] == [4 / 5, 2 / 3, 0, None]
    assert list(record.passes()) == [(10, 3), (13, 2)]
    assert (new_text_hits([record]), new_text_hits([record], range(12, 13))) == ([True, False, True], [False])


def test_replies_in_a_batch_are_recorded_as_each_is_alone(trained, load):
    llm = LLM(trained[0], strategy="plain")
    target = load(Path(trained[0]))
    proposer = LoadedDrafter(DrafterFiles(Path(trained[1])), target).proposer(as_published=True)
    transcripts = []
    for prompt, length in [([5, 6, 7], 25), (list(range(40, 110)), 4), ([9], 12)]:
        reply = llm.generate(prompt, SamplingParams(length, ignore_eos=True)).token_ids
        transcripts.append(transcribe(target, prompt, reply, proposer.taps))
    together = Record.of(proposer, transcripts, SamplingParams())
    assert together == [Record.of(proposer, [each], SamplingParams())[0] for each in transcripts]
    assert max(together[0].accepted["selector"]) > 0


def test_a_folder_of_prompts_is_named_and_counted_beyond_those_that_run(trained, tmp_path):
    (folder := tmp_path / "prompts").mkdir()
    shutil.copy(trained[2], folder)
    options = ["--dataset", str(folder), "--prompts", "1", "--max-tokens", "4", "--out", str(tmp_path / "a")]
    assert main(["analyze", "--model", trained[0], "--draft", trained[1], *options]) == 0
    results = json.loads((tmp_path / "a.json").read_text())
    assert (results["prompt_files"], results["prompts_in_files"], len(results["by_prompt"])) == ([str(folder)], 80, 1)


def test_the_share_inside_the_block_is_that_of_the_authors_attention_weights(saved, load, drafter_folder, monkeypatch):
    (model, folder) = saved("qwen2")
    tokens = torch.randint(tiny.VOCAB, (23,)).tolist()
    target = load(folder)
    theirs = authors.load(drafter_folder)
    shares = []
    transcript = transcribe(target, tokens[:20], tokens[20:], (0, 2))

    def attention(query, key, value, *arguments, **options):
        key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        shares.append((query @ key.mT / 4).softmax(-1)[0, :, 1:, -5:].sum(-1).mean(-1))
        return usual(query, key, value.repeat_interleave(query.shape[1] // value.shape[1], 1))

    usual = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    with torch.inference_mode():
        for anchor in (20, 21):
            block = model.get_input_embeddings().weight[torch.tensor([[tokens[anchor], *[259] * 4]])]
            features = transcript.features[None, :anchor]
            positions = torch.arange(anchor + 5)[None]
            theirs(target_hidden=features, noise_embedding=block, position_ids=positions)
    ours = block_shares(LoadedDrafter(DrafterFiles(drafter_folder), target), transcript)
    torch.testing.assert_close(ours, torch.stack(shares).view(2, 2, 6).mean(0), rtol=1e-3, atol=1e-4)


def test_a_drafter_for_another_model_is_named_with_or_without_its_fingerprints(trained, tmp_path):
    other = save_predictable(tmp_path / "other", 1)
    draft = shutil.copytree(trained[1], tmp_path / "draft")
    for matched in (False, None):
        results = analyse(ModelOptions(other, draft=draft), {"own": [user_turns("Hi")]}, SamplingParams(20), len)
        assert (results["matched"], causes(results)) == (matched, ["wrong pair"])
        tiny.edit_json(draft / "config.json", dflash2=None)


def made_up(contexts, chain=None, temperature=0, auto=1):
    """Results whose recall on new text is `contexts[start]` from each context length on."""

    def figures(share, **more):
        return {
            "new_tokens": 200,
            "new_text_recall": share,
            "selector": 1 + 2 * share,
            "perfect": 3,
            "requests": 1,
        } | more

    mean = sum(contexts.values()) / len(contexts)
    plain = {"target": 1, "speedup": 1}
    return {
        "model": "my model",
        "draft": "runs/d",
        "attention_in_block": [[0.5]] * 4,
        "matched": True,
        "trained_without_thinking": False,
        **dict.fromkeys(["prompt_files", "field", "revision", "reasoning_effort"]),
        "prompts_in_files": 1000,
        "sampling": {"temperature": temperature},
        "controls": [{"shift": 0, "acceptance": 2, "new_text_recall": 0.4}],
        "overall": figures(mean),
        "by_set": [figures(mean, dataset="own")],
        "by_context": [figures(share, **{"from": start, "to": 2 * start + 255}) for start, share in contexts.items()],
        "cycles": [
            plain,
            {"speedup": 1.5, "tokens": 2, "rows": 8, "target": 1, "drafting": 0.2} | (chain or {}),
            {"speedup": auto},
        ],
    }


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        (made_up({0: 0.38, 2048: 0.35}), ["nothing wrong"]),
        (made_up({0: 0.1}), ["unfamiliar domain"]),
        (made_up({0: 0.38, 2048: 0.1}), ["long context"]),
        (made_up({4096: 0.1}), ["long context"]),
        (made_up({0: 0.2, 2048: 0.05}), ["long context", "unfamiliar domain"]),
        (made_up({0: 0.1}, temperature=1.2), ["high temperature"]),
        (made_up({0: 0.4}, {"speedup": 0.8, "target": 2.3}), ["costly verification"]),
        (made_up({0: 0.4}, {"speedup": 0.8, "drafting": 1.4}), ["costly drafter"]),
        (made_up({0: 0.4}, {"speedup": 0.8, "drafting": 1.4}, auto=1.6), ["nothing wrong"]),
        (made_up({0: 0.4}) | {"matched": False}, ["wrong pair"]),
        (
            made_up({0: 0.1}) | {"trained_without_thinking": True, "replies_with_reasoning": 1},
            ["trained without thinking"],
        ),
        (made_up({0: 0.4}) | {"trained_without_thinking": True, "replies_with_reasoning": 0}, ["nothing wrong"]),
        (made_up({0: 0.4}) | {"trained_without_thinking": False, "replies_with_reasoning": 1}, ["nothing wrong"]),
    ],
)
def test_figures_lead_to_their_cause(results, expected):
    assert [finding.cause for finding in diagnose(results)] == expected


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        (made_up({0: 0.4}), {"init": "runs/d", "out": None, "data": ["prompts.jsonl"]}),
        (
            made_up({0: 0.1}) | {"prompt_files": ["it's.csv", "$b"], "field": "q", "revision": "v2"},
            {"model": "my model", "data": ["it's.csv", "$b"], "field": "q", "revision": "v2"},
        ),
        (made_up({0: 0.4}) | {"prompt_files": ["two.txt"], "prompts_in_files": 2}, {"data": ["prompts.jsonl"]}),
        (made_up({4096: 0.1}) | {"reasoning_effort": "low"}, {"max_length": 8448, "reasoning_effort": "low"}),
        (made_up({0: 0.4}) | {"draft": "mtp"}, {"init": None}),
        (made_up({0: 0.4}, {"speedup": 0.8, "drafting": 1.4}), {"init": "none", "layers": 2}),
    ],
)
def test_the_next_command_can_be_pasted(results, expected, monkeypatch):
    parsed = []
    monkeypatch.setattr("dflash2.cli.train.run", lambda options: parsed.append(vars(options)) or 0)
    program, *arguments = shlex.split(diagnose(results)[0].next_step.split("`")[1])
    assert (program, main(arguments)) == ("dflash2", 0)
    assert expected.items() <= parsed[0].items()


def test_the_fastest_strategy_has_the_shortest_bar():
    plain = {"strategy": "plain", "target": 0.009, "drafting": 0, "rest": 0.001, "tokens": 1, "speedup": 1}
    auto = {"strategy": "auto", "target": 0.012, "drafting": 0.002, "rest": 0.001, "tokens": 3, "speedup": 2}
    _cycles(axes := Figure().subplots(), {"cycles": [plain, auto]})
    assert [bar.get_x() + bar.get_width() for bar in axes.containers[-1]] == pytest.approx([10, 5])


def test_the_report_stands_alone_keeps_text_as_text_and_overwrites_nothing(trained, tmp_path, capsys):
    (prompts := tmp_path / "<b>\x1b[2J.txt").write_text("<script>alert(1)</script> [red]\x1b[2J")
    command = ["analyze", "--model", trained[0], "--draft", trained[1], "--dataset", str(prompts), "--max-tokens", "9"]
    assert main([*command, "--out", str(tmp_path / "a.html")]) == 0
    printed = "".join(capsys.readouterr())
    assert all(words in printed for words in ("Recall@16", "<script>alert(1)</script> [red]", "Diagnosis:", "Next:"))
    assert "\x1b" not in printed
    assert json.loads((tmp_path / "a.json").read_text())["prompt_files"] == [str(prompts)]
    assert "put at least 200 prompts" in " ".join(printed.split())

    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed((tmp_path / "a.html").read_text())
    assert not {tag for tag, _ in tags} & {"script", "b", "link"}
    assert [own["src"][:10] for _, own in tags if "src" in own] == ["data:image"] * 5

    if BROWSER:
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=BROWSER).new_page(viewport={"width": 360, "height": 640})
            page.goto((tmp_path / "a.html").as_uri())
            assert not page.eval_on_selector_all(".scroll", "all => all.some(it => it.scrollWidth > it.clientWidth)")
            shown = page.locator("th:visible").all_text_contents()
            assert {"Selector", "Tokens a pass", "Speedup"} <= set(shown)

    assert main([*command, "--out", str(tmp_path / "a")]) == 1
    assert "exists already" in capsys.readouterr().err
    assert main(["analyze", "--model", trained[0], "--out", str(tmp_path / "c")]) == 1
    assert "needs a drafter" in capsys.readouterr().err


def test_a_full_disk_gives_one_message_and_keeps_the_tables_and_the_results(trained, tmp_path, capsys):
    command = ["analyze", "--model", trained[0], "--draft", trained[1], "--prompts=1", "--max-tokens=4"]
    with full_disk(tmp_path / "a.html"):
        assert main([*command, f"--out={tmp_path / 'a'}"]) == 1
    printed = capsys.readouterr()
    assert "Diagnosis:" in printed.out
    assert printed.err.count("error:") == 1
    assert "Could not save the report" in printed.err
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_nan_logits_give_the_engines_error_and_no_figures(model_folder, drafter_folder, tmp_path, capsys):
    tiny.edit_tensors(model_folder / "model.safetensors", lambda tensors: tensors["model.norm.weight"].fill_(math.nan))
    assert main(["analyze", f"--model={model_folder}", f"--draft={drafter_folder}", f"--out={tmp_path / 'a'}"]) == 1
    printed = capsys.readouterr()
    assert (printed.out, "NaN or infinite" in printed.err) == ("", True)


@pytest.mark.parametrize("effort", ["low", "none"])
def test_a_drafter_trained_without_thinking_is_named_if_replies_reason(
    model_folder, drafter_folder, tmp_path, monkeypatch, effort
):
    FAMILIES["qwen3.5"].save(model_folder)
    monkeypatch.setattr(ModelFiles, "drafter_trained_without_thinking", True)
    command = ["analyze", f"--model={model_folder}", f"--draft={drafter_folder}", f"--out={tmp_path / 'a'}"]
    assert main([*command, "--prompts=1", "--max-tokens=100", "--min-tokens=100", "--reasoning-effort", effort]) == 0
    results = json.loads((tmp_path / "a.json").read_text())
    assert (results["reasoning_effort"], results["revision"], results["by_prompt"][0]["tokens"]) == (effort, None, 100)
    assert ("trained without thinking" in causes(results)) == (effort == "low")


def test_names_cannot_steer_the_terminal(trained, tmp_path, capsys):
    model, draft, _ = trained
    assert main(["analyze", f"--model={model}", f"--draft={draft}", "--prompts=1", f"--out={tmp_path / 'a'}"]) == 0
    results = json.loads((tmp_path / "a.json").read_text())
    results["diagnosis"] = [{"cause": "a", "evidence": "b", "next_step": "c"}]
    results["by_set"][0]["dataset"] = results["diagnosis"][0]["evidence"] = results["model"] = "name\x1b[2J"
    print_analysis(results)
    assert capsys.readouterr().out.count(r"name\x1b[2J") == 3


def test_a_gguf_model_and_drafter_are_analysed_as_their_originals_are(trained, tmp_path):
    model = Path(trained[0])
    draft = tmp_path / "exported"
    assert main(["export", f"--draft={trained[1]}", f"--out={draft}"]) == 0
    model_file = gguf_files.of_model(model).quantise(["Q8_0"]).write(tmp_path / "model.gguf")
    draft_file = gguf_files.of_drafter(draft, model).quantise(["Q8_0"]).write(tmp_path / "draft.gguf")
    datasets = {"own": [user_turns("One")]}
    original = analyse(ModelOptions(model, draft=draft), datasets, SamplingParams(30), len)
    results = analyse(ModelOptions(model_file, draft=draft_file), datasets, SamplingParams(30), len)
    assert (original["quantised"], results["quantised"]) == (False, True)
    assert 1.3 < results["overall"]["selector"] == pytest.approx(original["overall"]["selector"], rel=0.2)


@pytest.mark.real
def test_shifted_taps_and_another_language_are_named_for_the_real_model(tmp_path, monkeypatch):
    monkeypatch.setattr("dflash2.measure.analysis.cycle._REPLY_TOKENS", 4)  # no timing is asserted
    asked = ("请介绍一下中国的四大发明。", "Расскажи, почему небо голубое.", "日本の四季について説明してください。")
    options = {"datasets": {"own": list(map(user_turns, asked))}, "progress": len}
    params = SamplingParams(80, repetition_penalty=1.1)
    assert causes(analyse(ModelOptions(device="cpu"), params=params, **options)) == ["unfamiliar domain"]

    draft = shutil.copytree(BUNDLED.parent, tmp_path / "bundled") / BUNDLED.name
    taps = list(DrafterFiles(BUNDLED).config.taps)
    own = json.loads((draft / "config.json").read_text())["dflash_config"]
    tiny.edit_json(draft / "config.json", dflash_config=own | {"target_layer_ids": [tap + 1 for tap in taps]})
    results = analyse(ModelOptions(draft=draft, device="cpu"), params=replace(params, max_tokens=8), **options)
    assert causes(results) == ["shifted taps"]
    assert str(taps) in results["diagnosis"][0]["next_step"]
