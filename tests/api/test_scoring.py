"""What evaluation harnesses use: prompt logprobs, the tokenizer's routes, and replies of a set length."""

import json
import random

import pytest
import torch
from helpers import tiny
from helpers.serving import CHAT, HI, Actor, serving

from dflash2 import LLM, SamplingParams
from dflash2.api import completions

COMPLETIONS = "/v1/completions"


@pytest.fixture(scope="module")
def client(saved):
    with serving(LLM(saved("llama")[1], strategy="lookup", device="cpu", kv_cache_dtype="float32")) as client:
        yield client


def post(client, path, **body):
    status, answer = client.send(path, body)
    assert status == 200, answer
    return json.loads(answer)


def random_prompts(*lengths):
    rng = random.Random(0)
    return [[rng.randrange(tiny.END) for _ in range(length)] for length in lengths]


def log_softmax(model, tokens):
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def test_echo_scores_each_prompt_as_transformers_does_even_after_it_was_cached(client, saved):
    prompts = random_prompts(1, 2, 200, 70)
    post(client, COMPLETIONS, prompt=prompts, max_tokens=1)
    answer = post(client, COMPLETIONS, prompt=prompts, max_tokens=1, logprobs=1, echo=True, temperature=0, seed=1234)
    for prompt, choice in zip(prompts, answer["choices"], strict=True):
        expected = log_softmax(saved("llama")[0], prompt)
        table = choice["logprobs"]
        assert (table["token_logprobs"][0], table["top_logprobs"][0]) == (None, None)
        scores = expected[range(len(prompt)), [*prompt[1:], expected[-1].argmax()]]
        assert table["token_logprobs"][1:] == pytest.approx(scores.tolist(), abs=1e-4)
        best = [logprob for top in table["top_logprobs"][1:] for logprob in top.values()]
        assert best == pytest.approx(expected.max(-1).values.tolist(), abs=1e-4)


@pytest.mark.parametrize(("family", "backend"), [("hybrid", "builtin"), ("llama", "transformers")])
def test_the_library_scores_a_prompt_of_several_chunks(saved, family, backend):
    model, folder = saved(family)
    llm = LLM(folder, strategy="lookup", backend=backend, device="cpu")
    (prompt,) = random_prompts(230)
    scored = llm.generate(prompt, SamplingParams(2, prompt_logprobs=2)).prompt_logprobs
    expected = log_softmax(model, prompt)[:-1]
    assert [each.token_id for each in scored] == prompt[1:]
    assert [each.logprob for each in scored] == pytest.approx(expected[range(229), prompt[1:]].tolist(), abs=1e-3)
    assert [list(each.top_logprobs) for each in scored] == expected.topk(2).indices.tolist()
    assert llm.generate(prompt, SamplingParams(2)).prompt_logprobs is None


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_echo_begins_with_the_prompt_streamed_or_not(client, max_tokens):
    ask = {"prompt": "a東b", "max_tokens": max_tokens, "echo": True, "logprobs": 0, "logit_bias": {"64": 100}}
    answer = post(client, COMPLETIONS, **ask)
    (choice,) = answer["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("a東b" + "a" * max_tokens, "length")
    assert choice["logprobs"]["text_offset"] == [0, 1, 2, 2, 2, *range(3, 3 + max_tokens)]
    assert answer["usage"]["completion_tokens"] == max_tokens
    lines = client.send(COMPLETIONS, ask | {"stream": True})[1].splitlines()
    chunks = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
    for key, whole in choice["logprobs"].items():
        assert [entry for chunk in chunks[:-1] for entry in chunk["logprobs"][key]] == whole
    assert post(client, COMPLETIONS, **ask | {"logprobs": None})["choices"][0]["text"] == choice["text"]


def test_too_many_logprobs_and_no_tokens_without_echo_are_refused(client, monkeypatch):
    monkeypatch.setattr(completions, "MAX_PROMPT_LOGPROBS", 100)
    assert "asks for 105 logprobs" in client.send(COMPLETIONS, {"prompt": "12345", "echo": True, "logprobs": 20})[1]
    assert "only with `echo`" in client.send(COMPLETIONS, {"prompt": "1", "max_tokens": 0})[1]
    assert "fewer prompts" in client.send(COMPLETIONS, {"prompt": ["1"] * 1000})[1]


def test_tokenize_and_detokenize_take_the_bodies_of_vllm_and_llama_cpp(client):
    text = "<start>a東"
    tokens = client.llm.tokenizer.encode(text)
    answer = post(client, "/tokenize", model="any", prompt=text, return_token_strs=True)
    assert (answer["tokens"], answer["count"], answer["max_model_len"]) == (tokens, 5, 256)
    assert answer["token_strs"][:3] == ["<start>", "a", "\\xe6"]
    assert post(client, "/tokenize", content=text, add_special=False)["tokens"] == tokens
    assert post(client, "/detokenize", tokens=tokens) == {"prompt": text, "content": text}
    chat = post(client, "/tokenize", messages=HI)
    assert chat["count"] == post(client, CHAT, messages=HI, max_tokens=1)["usage"]["prompt_tokens"]
    assert post(client, "/detokenize", tokens=chat["tokens"])["prompt"] == client.llm.tokenizer.render(HI)
    assert json.loads(client.send("/tokenizer_info")[1]) == {"eos_token": "<end>", "chat_template": tiny.TEMPLATE}
    for path, body in [("/tokenize", {}), ("/tokenize", {"prompt": [1]}), ("/detokenize", {"tokens": [-1, 10**30]})]:
        assert client.send(path, body)[0] == 400


def test_min_tokens_and_ignore_eos_hold_in_every_api(saved):
    actor = Actor(saved("llama")[1])
    actor.says = "Hi"
    apis = [
        (CHAT, {"messages": HI, "max_tokens": 9}, "completion_tokens"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 9}, "completion_tokens"),
        ("/v1/messages", {"messages": HI, "max_tokens": 9}, "output_tokens"),
        ("/v1/responses", {"input": HI, "max_output_tokens": 9}, "output_tokens"),
    ]
    with serving(actor) as client:
        for path, body, key in apis:
            usages = [
                post(client, path, **body, **more)["usage"] for more in ({}, {"min_tokens": 6}, {"ignore_eos": True})
            ]
            assert [usage[key] for usage in usages] == [3, 7, 9]
