"""What a request gets when it does not say, and what a reply or a cache gives away."""

import io
import json
import re
import shutil
import sys

import pytest
import torch
from helpers import gguf_files, tiny
from helpers.chat_formats import FAMILIES, HI
from helpers.serving import CHAT, REAL_TEMPLATES, Actor, serving
from safetensors.torch import save_file
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.api.prompt_files.prompts import user_turns
from dflash2.chat.tokenizer import Tokenizer
from dflash2.cli import main, stdin
from dflash2.loader.checkpoint import open_checkpoint
from dflash2.loader.identity import kv_identity
from dflash2.loader.plan import recommended_sampling
from dflash2.util.fields import Fields

LOOK = {"function": {"name": "look", "parameters": {"type": "object", "properties": {"at": {"type": "integer"}}}}}


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, {}),
        ({"do_sample": True}, {"temperature": 1}),
        ({"temperature": 0.6, "top_k": -1}, {"temperature": 0.6, "top_k": 0}),
        ({"do_sample": False, "temperature": 0.6, "top_p": 0.9}, {"temperature": 0, "top_p": 0.9}),
        ({"repetition_penalty": 1.1, "max_new_tokens": 5}, {"repetition_penalty": 1.1}),
        ({"do_sample": True, "temperature": 0.7, "top_p": "high"}, {"temperature": 0.7}),
    ],
)
def test_a_models_recommended_sampling(stated, expected):
    assert recommended_sampling(Fields(stated, "test")) == expected


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_sampling_comes_from_the_models_files_except_in_measurements(model_folder, tmp_path, capsys, form):
    greedy, expected = (
        LLM(model_folder, strategy="plain").chat(HI, SamplingParams(20, seed=1, **own)).token_ids
        for own in ({}, {"temperature": 1.7, "top_k": 9})
    )
    assert greedy != expected
    tiny.edit_json(model_folder / "generation_config.json", do_sample=True, temperature=1.7, top_k=9)
    model = model_folder
    if form == "gguf":
        contents = gguf_files.of_model(model_folder)
        contents.metadata |= {"general.sampling.temp": 1.7, "general.sampling.top_k": 9}
        model = contents.write(tmp_path / "model.gguf")
    llm = LLM(model, strategy="plain")
    assert llm.chat(HI, SamplingParams(20, seed=1)).token_ids == expected
    assert llm.chat(HI, SamplingParams(20, temperature=0)).token_ids == greedy
    assert main(["generate", "Hi", f"--model={model}", "--max-tokens=20", "--seed=1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["token_ids"] == expected
    with serving(llm) as client:
        assert (
            client.chat(max_tokens=20, seed=1).choices[0].message.content
            == llm.chat(HI, SamplingParams(20, seed=1)).text
        )
        assert "temperature 1.7, top_k 9, up to 256 tokens" in client.service.describe()
        assert re.search(r'id="temperature"[^>]*value="1.7"', client.send("/")[1])
    (tmp_path / "hi.txt").write_text("Hi")
    flags = [
        f"--model={model}",
        f"--dataset={tmp_path / 'hi.txt'}",
        f"--out={tmp_path / 'out.json'}",
        "--max-tokens=20",
    ]
    assert main(["bench", *flags, "--strategy=lookup"]) == 0
    assert json.loads((tmp_path / "out.json").read_text())["requests"][0]["token_ids"] == greedy


def test_a_reply_runs_until_the_model_stops(model_folder):
    llm = Actor(model_folder)
    llm.says = "x" * 700
    assert (llm.chat(HI).text, llm.chat(HI).finish_reason) == (llm.says, "stop")


def test_a_seed_of_minus_one_is_random(model_folder):
    with serving(LLM(model_folder, strategy="plain")) as client:
        ask = {"max_tokens": 12, "temperature": 2}
        assert client.chat(seed=-1, **ask).choices != client.chat(seed=-1, **ask).choices
        assert client.chat(seed=-2, n=2, **ask).choices == client.chat(seed=-2, n=2, **ask).choices


def test_special_tokens_stay_in_the_reply_and_match_stop_strings(model_folder):
    llm = Actor(model_folder)
    llm.says = "Rome.<start>user<end>More"
    assert llm.chat(HI).content == "Rome.<start>user"
    assert llm.chat(HI, SamplingParams(stop="<start>")).content == "Rome."
    assert llm.chat(HI, SamplingParams(40, stop="<end>", ignore_eos=True)).content == "Rome.<start>user"


def test_a_completion_keeps_its_first_space_and_a_new_message_does_not(model_folder):
    backend = Backend(models.WordLevel({"?": 0, "▁a": 1, "▁Rome": 2}, "?"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.save(str(model_folder / "tokenizer.json"))
    llm = LLM(model_folder, strategy="plain")
    params = SamplingParams(2, logit_bias={2: 100})
    assert (llm.generate("a", params).text, llm.chat(HI, params).text) == (" Rome Rome", "Rome Rome")


_LISTING = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS]"
_LISTING += "{{ m.tool_calls | tojson }}{% endif %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "says"),
    [
        ("mistral_medium_3_5", '[TOOL_CALLS]look[ARGS]{"at": 1}[TOOL_CALLS]look[CALL_ID]a1b2c3d4e[ARGS]{"at": 2}'),
        (None, '[TOOL_CALLS] [{"name": "look", "arguments": {"at": 1}}, {"name": "look", "arguments": {"at": 2}}]'),
    ],
)
def test_mistrals_reasoning_and_calls_are_parsed_and_can_be_forced(model_folder, template, says):
    source = (REAL_TEMPLATES / f"{template}.jinja").read_text() if template else _LISTING
    tiny.save_tokenizer(model_folder, template=source, special=["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"])
    llm = Actor(model_folder)
    llm.says = f"[THINK]Hm.[/THINK]Wait.{says}"
    reply = llm.chat(HI, tools=[LOOK])
    assert (reply.reasoning, reply.content) == ("Hm.", "Wait.")
    assert [call.arguments for call in reply.tool_calls] == [{"at": 1}, {"at": 2}]
    llm.says = says.replace("look", "other")
    assert llm.chat(HI, tools=[LOOK]).content == llm.says
    llm.says = "No."
    forced = llm.chat(
        HI,
        SamplingParams(200, logit_bias={llm.tokenizer.encode("}")[0]: 9}),
        tools=[LOOK],
        tool_choice=LOOK,
        reasoning_effort="none",
    )
    assert [call.name for call in forced.tool_calls] == ["look"]


def test_think_tags_that_only_the_tokenizer_knows_are_parsed(model_folder):
    tiny.save_tokenizer(model_folder, special=["<think>", "</think>"])
    llm = Actor(model_folder)
    llm.says = "<think>Hm.</think>Yes."
    assert (llm.chat(HI).reasoning, llm.chat(HI).content) == ("Hm.", "Yes.")


def test_reasoning_that_the_model_never_closes_is_also_its_answer(model_folder):
    llm = Actor(FAMILIES["qwen3"].save(model_folder))
    llm.says = "<think>\nIt is 17."
    assert (llm.chat(HI).reasoning, llm.chat(HI).content) == ("It is 17.", "It is 17.")
    assert llm.chat(HI, SamplingParams(5)).content == llm.chat(HI, SamplingParams(stop="17")).content == ""


@pytest.mark.parametrize("family", ["qwen3", "llama3", "taught"])
@pytest.mark.parametrize("quote", ["Never run:\n{}\nIt is bad.", "Say:\n```\n<tool_call>{}</tool_call>\n```"])
def test_a_quoted_call_is_text(model_folder, family, quote):
    llm = Actor(FAMILIES[family].save(model_folder))
    llm.says = quote.format('{"name": "look", "arguments": {"at": 1}}')
    reply = llm.chat(HI, tools=[LOOK])
    assert (reply.tool_calls, reply.content) == ([], llm.says)


def test_llamas_python_tag_marks_a_call_and_otherwise_stays(model_folder):
    llm = Actor(FAMILIES["llama3"].save(model_folder))
    llm.says = '<|python_tag|>{"name": "look", "parameters": {"at": 1}}'
    assert (llm.chat(HI, tools=[LOOK]).content, len(llm.chat(HI, tools=[LOOK]).tool_calls)) == ("", 1)
    llm.says = "<|python_tag|>print(1)"
    assert llm.chat(HI, tools=[LOOK]).content == llm.says


def test_tokens_that_only_the_config_lists_count(tmp_path):
    tiny.save_tokenizer(tmp_path)
    before = Tokenizer(tmp_path).fingerprint()
    listed = {"257": {"content": "<end>"}, "258": {"content": "<a>", "special": True}, "261": {"content": "<b>"}}
    tiny.edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed)
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.encode("<end><a><b>"), tokenizer.decode([258, 261])) == ([257, 258, 261], "<b>")
    assert tokenizer.fingerprint() == before


@pytest.mark.parametrize("written", ["", "{{ bos_token }}", "{{ bos_token }}{{ bos_token }}"])
def test_a_gguf_gets_exactly_one_bos(model_folder, tmp_path, written):
    tiny.save_tokenizer(model_folder, template=written + tiny.TEMPLATE, special=["<s>"])
    contents = gguf_files.of_model(model_folder)
    contents.metadata |= {"tokenizer.ggml.bos_token_id": 258, "tokenizer.ggml.add_bos_token": True}
    runner = LLM(contents.write(tmp_path / "model.gguf"), strategy="plain")._runner
    for given in (user_turns("Hi"), "<start>", "<s><start>"):
        assert runner.prompt(given).tokens[:2] == [258, 256]


def test_a_fine_tunes_turn_marker_ends_a_reply_whatever_its_files_call_it(model_folder, tmp_path):
    tiny.save_tokenizer(model_folder, special=["<base>"])
    tiny.edit_json(model_folder / "tokenizer_config.json", eos_token="<base>")
    tiny.edit_json(model_folder / "generation_config.json", eos_token_id=258)
    contents = gguf_files.of_model(model_folder)
    contents.metadata["tokenizer.ggml.token_type"][tiny.END] = 1
    contents.metadata["tokenizer.ggml.eos_token_id"] = 258
    for model in (model_folder, contents.write(tmp_path / "model.gguf")):
        llm = LLM(model, strategy="plain")
        assert (llm._loaded.end_tokens, llm.tokenizer.encode("<end>")) == ({tiny.END, 258}, [tiny.END])


def test_a_gguf_that_is_replaced_during_the_load_is_refused(model_folder, tmp_path):
    path = gguf_files.of_model(model_folder).write(tmp_path / "model.gguf")
    weights = open_checkpoint(path).weights
    shutil.copy(path, tmp_path / "new").replace(path)
    with pytest.raises(DFlash2Error, match="changed while it was being loaded"):
        weights.read("model.norm.weight")


@pytest.mark.parametrize("backend", ["builtin", "transformers"])
def test_the_disk_cache_is_keyed_on_the_weights_as_loaded(model_folder, tmp_path, backend):
    def identity(model):
        llm = LLM(model, strategy="plain", backend=backend)
        return kv_identity(llm._loaded, llm._speculation)

    adapter = tmp_path / "adapter"
    adapter.mkdir()
    stem = "base_model.model.model.layers.0.self_attn.k_proj"
    tensors = {f"{stem}.lora_A.weight": torch.randn(2, tiny.HIDDEN), f"{stem}.lora_B.weight": torch.randn(16, 2)}
    save_file(tensors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 2, "base_model_name_or_path": str(model_folder)}))
    first = identity(adapter)
    (model_folder / "model.safetensors").touch()
    assert identity(adapter) == first
    tiny.edit_json(adapter / "adapter_config.json", lora_alpha=4)
    second = identity(adapter)
    last_weight = lambda stored: stored["model.layers.1.mlp.up_proj.weight"][-1, -1].add_(1)  # noqa: E731
    tiny.edit_tensors(model_folder / "model.safetensors", last_weight)
    assert len({first, second, identity(adapter)}) == 3


def test_clients_learn_little_from_each_others_requests(model_folder):
    def usage(key, text, **more):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 40, "repetition_penalty": 2} | more
        details = json.loads(client.send(CHAT, body, {"x-api-key": key})[1])["usage"]
        return details["prompt_tokens_details"]["cached_tokens"], details["completion_tokens_details"][
            "accepted_prediction_tokens"
        ]

    secret = "The code of the north office is 7391552800461937."
    with serving(LLM(model_folder, strategy="lookup", width=8), api_keys=["a", "b"]) as client:
        cached, accepted = usage("a", secret)
        assert (cached, usage("b", secret)[0]) == (0, 0)
        assert usage("a", secret) == (len(secret) + 17, accepted)  # and nothing was drafted from the first reply
        assert {usage("a", f"{secret[:length]}?")[0] for length in range(32, 48)} == {32}
        assert client.send(CHAT, {"messages": HI}, {"x-api-key": "c"})[0] == 401


@pytest.mark.parametrize("words", [["Sum up:", "-"], ["Sum up:", "--json", "-"]])
def test_a_prompt_and_standard_input_are_joined(model_folder, monkeypatch, words):
    llm = Actor(model_folder)
    monkeypatch.setattr("dflash2.llm.LLM", lambda **_: llm)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Notes é".encode("utf-16"))))
    assert main(["generate", *words]) == 0
    assert "Sum up:\n\nNotes é" in llm.heard


def test_piped_text_is_never_dropped_unsaid_and_has_a_limit(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(stdin, "MAX_BYTES", 1 << 20)
    (tmp_path / "notes").write_text("x" * ((1 << 20) + 1))
    for words, status, message in [
        (["generate", "Hi"], 0, "does not include standard input"),
        (["generate", "-"], 1, "over 1 MiB"),
        (["chat"], 1, "over 1 MiB"),
    ]:
        with (tmp_path / "notes").open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            assert main([*words, f"--model={model_folder}", "--max-tokens=1"]) == status
        assert message in capsys.readouterr().err


def test_a_prompt_file_with_the_models_own_markers_is_not_wrapped_again(model_folder):
    with pytest.raises(DFlash2Error, match="applied to it already"):
        LLM(model_folder, strategy="plain")._runner.prompt(user_turns("<start>user\nHi<end>"))
