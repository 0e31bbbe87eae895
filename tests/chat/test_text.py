"""Streamed text, stop strings and chat templates."""

import itertools
import random
import sys
import threading

import pytest
import torch
import transformers
from helpers import tiny
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models

from dflash2 import ContextLengthError, DFlash2Error
from dflash2.chat.detokenizer import Detokenizer
from dflash2.chat.tokenizer import Tokenizer

MESSAGES = [
    {"role": "system", "content": "Be <b>brief</b> & {{ kind }}."},
    {"role": "user", "content": "Où est 東京?"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "map", "arguments": {"q": "東京 <1>"}}}]},
    {"role": "tool", "content": " Japan "},
]
RICH_TEMPLATE = """\
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% generation %}{{ message.content | trim }}{% endgeneration %}
    {% for call in message.tool_calls %}{{ call.function | tojson }}{{ call | tojson(indent=2) }}{% endfor %}
{{ eos_token }}
{% endfor %}
{{ messages[0].content }} {{ state.turns }} {{ tools is none }} {{ strftime_now('%Y') }}
{% if add_generation_prompt %}Assistant:{% endif %}
"""


def streamed(decode, tokens, stops=()):
    stream = Detokenizer(decode, stops)
    pieces = []
    for token in tokens:
        pieces.append(stream.push(token))
        if stream.stop_string:
            break
    return [*pieces, stream.flush()]


@pytest.mark.parametrize("seed", range(60))
def test_pieces_join_to_the_text_before_the_first_stop(seed):
    rng = random.Random(seed)
    data = "".join(rng.choices("ab é東🙂", k=40)).encode()[: rng.randint(1, 90)]
    cuts = [0, *sorted(rng.sample(range(1, len(data)), len(data) // 3)), len(data)]
    parts = [data[start:end] for start, end in itertools.pairwise(cuts)]
    stop = "".join(rng.choices("ab é東", k=rng.randint(1, 3)))

    def decode(tokens):
        return b"".join(parts[token] for token in tokens).decode(errors="replace")

    pieces = streamed(decode, range(len(parts)), [stop])
    assert "".join(pieces) == data.decode(errors="replace").partition(stop)[0]
    ends = [count for count in range(1, len(parts) + 1) if stop in decode(range(count))]
    assert len(pieces) - 1 == min(ends, default=len(parts))


def test_text_is_held_only_while_it_may_be_a_stop():
    words = ["one E", "N", "x E", "ND!"]
    assert streamed(lambda ids: "".join(words[i] for i in ids), range(4), ["END"]) == ["one ", "", "ENx ", "", ""]


def test_spaces_survive_a_decoder_that_strips_the_first():
    backend = Backend(models.WordLevel({"▁a": 0, "▁b": 1, "c": 2}, "c"))
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens(["<s>"])
    assert "".join(streamed(backend.decode, [0, 3, 1, 2, 3, 3, 0])) == "a bc a"


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("sentencepiece", [False, True])
def test_runs_of_replacement_characters_stream_with_constant_work(seed, sentencepiece):
    rng = random.Random(seed)
    characters = ["\ufffd".encode()] * 30 + ["🙂".encode(), b"a"][: seed % 3]
    broken = [b"\xff", b"\x80", b"\xf0\x9f", b"\xe2"] * (seed % 2) * 4
    data = b"".join(rng.choices(characters if sentencepiece else characters + broken, k=200))
    if sentencepiece:  # a token for each byte, and a run of them that ends inside a character is all U+FFFD
        parts = [f"<0x{byte:02X}>" for byte in data]
        join = decoders.ByteFallback().decode
    else:  # in threes from the second byte, no token ends where a character does
        cuts = range(1, len(data), 3) if seed % 4 == 0 else sorted(rng.sample(range(1, len(data)), len(data) // 2))
        parts = [data[start:end] for start, end in itertools.pairwise([0, *cuts, len(data)])]

        def join(parts):
            return b"".join(parts).decode(errors="replace")

    def decode(tokens):
        assert len(tokens) <= 24
        return join([parts[token] for token in tokens])

    pieces = streamed(decode, range(len(parts)))
    assert "".join(pieces) == data.decode(errors="replace")
    assert all(any(pieces[start : start + 12]) for start in range(len(parts) - 12))


def test_hidden_tokens_take_constant_work_even_inside_a_character():
    parts = [b"", b"\xc3", b"\xa9"]

    def decode(tokens):
        assert len(tokens) <= 4
        return b"".join(parts[token] for token in tokens).decode(errors="replace")

    assert "".join(streamed(decode, [*[0] * 50, 1, *[0] * 50, 2, *[0] * 50])) == "é"


def test_a_prompt_far_past_the_context_is_refused_without_being_tokenized_whole(tmp_path, monkeypatch):
    tiny.save_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("<start>" * 9000, context=9000) == [256] * 9000
    lengths = []
    encode = tokenizer._encode
    monkeypatch.setattr(tokenizer, "_encode", lambda text, **how: lengths.append(len(text)) or encode(text, **how))
    for length in (900_000, 3_000_000):
        with pytest.raises(ContextLengthError):
            tokenizer.encode("x" * length, context=50_000)
    assert sum(lengths) < 100_000


def test_other_threads_run_during_tokenization(tmp_path):
    tiny.save_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    done = []
    thread = threading.Thread(target=lambda: done.extend(tokenizer.encode("x" * 50_000) for _ in range(8)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # so that the thread gives up the GIL only of its own accord
    try:
        thread.start()
        assert len(done) < 8
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.parametrize("place", ["config", "list", "file"])
def test_templates_render_as_in_transformers(tmp_path, place):
    listed = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": RICH_TEMPLATE}]
    tiny.save_tokenizer(tmp_path, template={"config": RICH_TEMPLATE, "list": listed, "file": "outdated"}[place])
    if place == "file":
        (tmp_path / "chat_template.jinja").write_text(RICH_TEMPLATE)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert Tokenizer(tmp_path).render(MESSAGES) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for %}", "not valid Jinja .line 1"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox(tmp_path, template, message):
    tiny.save_tokenizer(tmp_path, template=template)
    with pytest.raises(DFlash2Error, match=message):
        Tokenizer(tmp_path).render(MESSAGES)


def test_only_text_is_encoded_and_only_ids_are_decoded(tmp_path):
    tiny.save_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.special_tokens == {256, 257}
    assert tokenizer.decode(torch.tensor(tokenizer.encode("Hi<end>"))) == "Hi"
    for wrong in (None, b"Hi", ["Hi"]):
        with pytest.raises(DFlash2Error, match="Only a string"):
            tokenizer.encode(wrong)
    for wrong in (None, 5, "Hi", [1.5], [-1], [2**40], [[1, 2]]):
        with pytest.raises(DFlash2Error, match="Only token ids"):
            tokenizer.decode(wrong)
