"""Fill-in-the-middle, through `suffix` and /infill, and `stop_token_ids`."""

import json
import shutil

import pytest
from helpers import tiny
from helpers.serving import Actor, serving

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


@pytest.fixture(scope="module")
def client(saved, tmp_path_factory):
    folder = shutil.copytree(saved("llama")[1], tmp_path_factory.mktemp("coder") / "model")
    tiny.save_tokenizer(folder, added=MARKERS)
    actor = Actor(folder)
    actor.says = "a + b<|file_sep|>another file"
    with serving(actor) as client:
        yield client


def test_a_suffix_makes_the_models_prompt_and_markers_in_the_code_stay_text(client):
    answer = client.openai.completions.create(model="any", prompt="return ", suffix="  # <|fim_middle|>")
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("a + b", "stop")
    assert client.llm.heard == "<|fim_prefix|>return <|fim_suffix|>  # <|fim_middle|><|fim_middle|>"
    assert client.llm._prompt.count(client.llm.tokenizer.added_tokens["<|fim_middle|>"]) == 1


def test_infill_answers_an_editor_whole_or_streamed(client):
    body = {
        "input_prefix": "def f():\n",
        "prompt": "  return ",
        "input_suffix": "\n",
        "input_extra": [{"filename": "x.py", "text": "X = 1", "time": 5}],
        "samplers": ["top_k", "infill"],
        "t_max_predict_ms": 500,
    }
    assert {"content": "a + b", "stop_type": "eos"}.items() <= json.loads(client.send("/infill", body)[1]).items()
    assert client.llm.heard == (
        "<|file_sep|>x.py\nX = 1\n<|file_sep|><|fim_prefix|>def f():\n  return <|fim_suffix|>\n<|fim_middle|>"
    )
    lines = client.send("/infill", body | {"stream": True, "n_predict": 3})[1].split("data: ")[1:]
    events = list(map(json.loads, lines))
    assert ("".join(each["content"] for each in events), events[-1]["stop_type"]) == ("a +", "limit")
    assert json.loads(client.send("/infill", body | {"n_predict": 0})[1])["content"] == ""


def test_a_stop_token_ends_the_reply_inside_an_accepted_draft(client):
    options = {"stop_token_ids": client.llm.tokenizer.encode("+"), "ignore_eos": True}
    (choice,) = client.chat(extra_body=options).choices
    assert (choice.message.content.strip(), choice.finish_reason) == ("a", "stop")
