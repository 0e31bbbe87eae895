"""Tables of which token follows the last few: against a count by brute force, in a tree, and as a file."""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest
from helpers.loading import with_speculation
from safetensors.numpy import save_file

from dflash2 import LLM, SamplingParams
from dflash2.config.options import Speculation
from dflash2.engine.contracts import Draft
from dflash2.loader.ngram_file import NGRAM_FILE, read_ngrams, write_ngrams
from dflash2.speculation.lookup.ngram import NO_TOKEN
from dflash2.speculation.lookup.successors import Successors, context_hashes


def table_of(*texts):
    table = Successors.empty(1 << 18)
    table.add_texts(texts)
    return table


@pytest.mark.parametrize("seed", range(3))
def test_the_table_holds_each_contexts_most_frequent_successor(seed):
    rng = random.Random(seed)
    words = rng.sample(range(250_000), 4)
    text = rng.choices(words, [8, 4, 2, 1], k=500)
    counts = defaultdict(Counter)
    for at in range(3, len(text)):
        for size in (1, 2, 3):
            counts[tuple(text[at - size : at])][text[at]] += 1
    table = table_of(text, text[:2])
    paths = np.array([table.continuation(text[:40], 6)])
    features = table.features(context_hashes(text[:40], paths), paths)[0]
    whole = text[:40] + paths[0].tolist()
    for depth, token in enumerate(paths[0]):
        own = counts[tuple(whole[37 + depth : 40 + depth])]
        assert own[token] == max(own.values())
        assert features[depth, [2, 5, 8]] == pytest.approx([1, own[token] / (own.total() + 1), 0], abs=1 / 255)


def test_a_continuation_falls_back_to_shorter_contexts_and_ends_where_none_is_known():
    assert table_of([1, 2, 3, 4, 5, 6]).continuation([9, 3], 5) == [4, 5, 6, NO_TOKEN, NO_TOKEN]


def test_only_rejected_rows_are_recycled():
    table = Successors.empty(1 << 13)
    table.add_rejected([1, 2, 3], Draft([10, 11, 12, 13], [-1, -1, 1, 2]), [0, 1], np.array([10, 50, 12, 13, 14]))
    assert table.continuation([7, 11], 4) == [12, 13, 14, NO_TOKEN]
    assert table.continuation([2, 3, 10], 1) == table.continuation([1, 2, 3], 1) == [NO_TOKEN]


def test_a_file_holds_the_table_without_the_tokens_that_the_model_lacks(tmp_path):
    assert read_ngrams(tmp_path, 100) is None
    write_ngrams(tmp_path, table_of([1, 2, 3, 4, 5, 99]))
    assert read_ngrams(tmp_path, 100).continuation([3], 3) == [4, 5, 99]
    assert read_ngrams(tmp_path, 99).continuation([3], 3) == [4, 5, NO_TOKEN]


def test_stored_tables_keep_their_slots():
    assert table_of([1, 2, 3, 4]).shares.nonzero()[0].tolist() == [38079, 51652, 173677]


@pytest.mark.parametrize("fault", ["cut", "version", "missing", "type", "empty"])
def test_a_damaged_file_is_passed_over_with_a_note(tmp_path, fault, caplog):
    path = tmp_path / NGRAM_FILE
    tensors = Successors.empty(0 if fault == "empty" else 64)._asdict()
    if fault == "missing":
        del tensors["shares"]
    if fault == "type":
        tensors["tokens"] = np.zeros(64, np.float32)
    save_file(tensors, path, {"format_version": "2" if fault == "version" else "1"})
    if fault == "cut":
        path.write_bytes(path.read_bytes()[:-9])
    assert read_ngrams(tmp_path, 100) is None
    assert "ngrams.safetensors cannot be read" in caplog.text


@pytest.mark.real
def test_the_tables_save_passes_and_change_no_token(monkeypatch):
    llm = LLM(device="cpu")
    prompts = [[{"role": "user", "content": f"Explain {topic}."}] for topic in ("tides", "inflation", "recursion")]

    def replies():
        return with_speculation(llm, Speculation(width=8)).batch(prompts, SamplingParams(64, 0))

    with_tables = replies()
    monkeypatch.setattr(Successors, "_write", lambda *_: None)
    llm._loaded.drafter.ngrams = None
    without = replies()
    assert [reply.token_ids for reply in with_tables] == [reply.token_ids for reply in without]
    assert sum(reply.stats.passes for reply in with_tables) < sum(reply.stats.passes for reply in without)
