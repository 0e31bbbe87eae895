"""Two tokenizers are matched token by token, and along a chat."""

import json
import random

import pytest
import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers, trainers

from dflash2.chat.tokenizer import Tokenizer
from dflash2.train.carry.tokens import TokenMap, in_new_vocabulary

WORDS = ["the", "cat", "sat", "on", "mat", "2048", "naïve", "猫", "def", "f(x):", "\n", "return"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
TURNS = "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}</turn>{% endfor %}<turn>assistant: "


def words(seed, count=30):
    return " ".join(random.Random(seed).choices(WORDS, k=count)).strip()


def trained(folder, *, sentencepiece, template, special):
    backend = tokenizers.Tokenizer(models.BPE(byte_fallback=sentencepiece))
    if sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        spaces = decoders.Replace("\N{LOWER ONE EIGHTH BLOCK}", " ")
        backend.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)])
        alphabet = [*map(chr, range(33, 127)), "\n"]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    size = len(alphabet) + (24 if sentencepiece else 16)
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    backend.train_from_iterator([words(seed) for seed in range(20)], trainer)
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": special[1], "chat_template": template}))
    return Tokenizer(folder)


@pytest.fixture(params=[1, -1], ids=["to SentencePiece", "to byte-level"])
def pair(request, tmp_path):
    """The new tokenizer and the old."""
    return [
        trained(tmp_path / "a", sentencepiece=True, template=TURNS, special=["<turn>", "</turn>"]),
        trained(tmp_path / "b", sentencepiece=False, template=CHATML, special=["<|im_start|>", "<|im_end|>"]),
    ][:: request.param]


def test_shared_tokens_add_the_same_text(pair):
    new, old = pair
    shared = TokenMap(new, old).shared(new.size, old.size)
    assert shared[new.end_token] == old.end_token
    matched = [(token, other) for token, other in enumerate(shared.tolist()) if other >= 0 and token != new.end_token]
    texts = [new.decode([*new.encode("x"), token]) for token, _ in matched]
    assert texts == [old.decode([*old.encode("x"), other]) for _, other in matched]
    assert len(set(texts)) > 95
    assert any(text.startswith("x ") and len(text) > 2 for text in texts)
    ranked = torch.tensor([matched[5][1], old.size + 3, matched[2][1]])
    assert in_new_vocabulary(ranked, shared).tolist() == [matched[5][0], matched[2][0]]


@pytest.mark.parametrize("seed", range(3))
def test_the_old_model_reads_the_chat_in_its_own_template_and_pairs_have_read_the_same(pair, seed):
    new, old = pair
    question, reply = words(seed), words(seed + 9)
    tokens = new.encode(new.render([{"role": "user", "content": question}]) + reply)
    reading = TokenMap(new, old).read(tokens)
    text = old.backend.decode(reading.tokens, skip_special_tokens=False)
    assert text.endswith(question + old.render([{"role": "user", "content": "@"}]).partition("@")[2] + reply)
    in_reply = 0
    for position, old_position in zip(reading.new_positions, reading.old_positions, strict=True):
        if len(rest := new.backend.decode(tokens)[len(new.backend.decode(tokens[: position + 1])) :]) < len(reply):
            assert old.backend.decode(reading.tokens[: old_position + 1], skip_special_tokens=False) + rest == text
            in_reply += 1
    assert in_reply >= 25
