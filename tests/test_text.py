"""Streamed text, stop strings and chat templates."""

import itertools
import random

import pytest
import torch
import transformers
from helpers import tiny
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models

from dflash2 import DFlash2Error
from dflash2.text.detokenizer import Detokenizer
from dflash2.text.tokenizer import Tokenizer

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
        ("{% for %}", "template failed"),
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
