"""`serve --learn`, on a tiny model whose next token depends mostly on the last."""

import itertools
import json
import random
import threading
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from helpers import tiny
from helpers.serving import serving, wait_until
from helpers.training import train

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.api.prompt_files.prompts import user_turns
from dflash2.config.options import ModelOptions, Speculation
from dflash2.config.serving import ServeSettings
from dflash2.config.training import DrafterSizes, Recipe, TrainSettings
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.drafter_files import DrafterFiles, write_drafter
from dflash2.loader.model import load_model
from dflash2.server import run, worker
from dflash2.server.service import Service
from dflash2.speculation.acceptance import simulate_chain
from dflash2.train.blocks import draw_anchors
from dflash2.train.default_config import default_config
from dflash2.train.idle import loop, rehearsal
from dflash2.train.idle.buffer import SampleBuffer
from dflash2.train.idle.folder import LearnFolder
from dflash2.train.learner import Learner
from dflash2.train.offline.rollouts import Rollouts
from dflash2.train.recorder import Sample
from dflash2.train.student import Student

PARAMS = SamplingParams(24, ignore_eos=True)
TRAFFIC = [f"Prompt {i * 7919}" for i in range(36)]
UNSEEN = [f"Another {i * 104729}" for i in range(6)]
CHAIN = Speculation("chain")


@pytest.fixture(autouse=True)
def _short_rounds(monkeypatch):
    monkeypatch.setattr(loop, "_ROUND_STEPS", [20])
    monkeypatch.setattr(loop, "_REUSE", 2)
    monkeypatch.setattr(Recipe, "default", lambda *_, **__: Recipe(0.03, step_sequences=4))
    monkeypatch.setattr(rehearsal, "REPLY_TOKENS", 16)
    monkeypatch.setattr(rehearsal, "general_prompts", lambda: [user_turns(f"General {i}") for i in range(5)])
    monkeypatch.setattr(worker, "_IDLE_SECONDS", 0.01)


@pytest.fixture(scope="module")
def drafter_folder(predictable, tmp_path_factory):
    """As `train` begins one."""
    folder = tmp_path_factory.mktemp("untrained")
    loaded = load_model(ModelOptions(predictable["llama"]), Speculation("plain"))
    config = default_config(loaded, DrafterSizes(layers=1, block_size=3, taps=(0, 2)))
    student = Student(loaded, config, torch.ones(3 * config["hidden_size"]))
    student.save(folder, torch.zeros(config["vocab_size"]))
    return folder


@pytest.fixture
def start(predictable, drafter_folder, tmp_path):
    """A service as the command makes it, with its folder in `learned`."""
    services = []

    def start(speculation=CHAIN, draft=drafter_folder, **settings):
        while services:
            services.pop().learning.close()
        loaded = load_model(ModelOptions(predictable["llama"], draft=draft), speculation)
        settings = ServeSettings(learn=tmp_path / "learned", lookup_history=0, **settings)
        services.append(Service(loaded, speculation, settings, loop.IdleLearning(loaded, speculation, settings)))
        services[0].loaded = loaded
        return services[0]

    yield start
    for service in services:
        service.learning.close()


def apart(service, prompts):
    """Replies that are not learned from."""
    generations = [service.runner.prepare(prompt, PARAMS, cache_salt="apart") for prompt in prompts]
    list(service.runner.complete(generations))
    return [generation.result() for generation in generations]


def rollouts(loaded, prompt, tokens):
    settings = TrainSettings("any", (), tokens=0, reply_tokens=tokens)
    return Rollouts(loaded, loaded.files.drafter_files.config.taps, settings, 1).generate([prompt], None, bool)[0]


def tokens_and_passes(replies):
    return [reply.token_ids for reply in replies], [reply.stats.passes for reply in replies]


def stored(folder):
    files = DrafterFiles(folder)
    return {name: files.read_floats(name).float() for name in ("fc.weight", "layers.0.mlp.up_proj.weight")}


@pytest.mark.parametrize("speculation", [CHAIN, Speculation("tree", width=6)], ids=["chain", "tree"])
def test_acceptance_rises_in_place_and_on_disk_while_replies_and_caches_stay(start, tmp_path, speculation, caplog):
    folder = tmp_path / "learned"
    long_prompt = "A prompt of more than two blocks, so that the folder of --cache-dir has some of it."
    service = start(speculation, cache_dir=tmp_path / "cache")
    before = apart(service, UNSEEN)
    service.runner.generate(TRAFFIC, PARAMS)
    service.runner.generate([long_prompt], PARAMS)
    service.learning.run(bool)
    assert service.learning.swaps
    assert "The drafter has learned" in caplog.text
    after = service.runner.generate([long_prompt, *UNSEEN], PARAMS)
    assert [reply.token_ids for reply in after[1:]] == [reply.token_ids for reply in before]
    lengths = [fmean(reply.stats.acceptance_length for reply in replies) for replies in (before, after[1:])]
    assert lengths[1] > 1.2 * lengths[0]
    assert after[0].stats.cached_tokens == len(long_prompt) - 1

    # Fresh captures and a fresh KV cache, from the stored weights, draft exactly what the swapped ones did.
    restarted = start(speculation, folder, cache_dir=tmp_path / "cache")
    fresh = LLM(restarted.model.name, folder, strategy=speculation.strategy, width=speculation.width)
    if speculation == CHAIN:
        assert tokens_and_passes([fresh.generate(each, PARAMS) for each in (long_prompt, *UNSEEN)]) == (
            tokens_and_passes(after)
        )
    else:
        live = service.loaded.drafter._fast[1].vocabulary
        assert torch.equal(live.codes, fresh._loaded.drafter._fast[1].vocabulary.codes)
    assert restarted.runner.generate([long_prompt], PARAMS)[0].stats.cached_tokens >= 64
    assert restarted.learning._folder.retained == service.learning._folder.retained > 1
    assert {path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())} == {0o700, 0o600}


@pytest.mark.parametrize("speculation", [CHAIN, Speculation("tree", width=6)], ids=["chain", "tree"])
def test_a_carried_drafter_learns_too(start, predictable, drafter_folder, tmp_path, monkeypatch, speculation):
    monkeypatch.setattr(loop, "_REUSE", 4)
    model = str(predictable["llama"])
    (tmp_path / "prompts.txt").write_text("\n".join(TRAFFIC))
    settings = TrainSettings(model, (str(tmp_path / "prompts.txt"),), tokens=0, reply_tokens=24)
    train(replace(settings, init=str(drafter_folder), init_model=model), tmp_path / "carried")
    service = start(speculation, tmp_path / "carried")
    assert service.loaded.drafter.model.head_projection
    before = apart(service, UNSEEN)
    service.runner.generate(TRAFFIC, PARAMS)
    service.learning.run(bool)
    tokens, passes = tokens_and_passes(before)
    for learned in (service, start(speculation, tmp_path / "learned")):
        tokens_after, passes_after = tokens_and_passes(apart(learned, UNSEEN))
        assert tokens_after == tokens
        assert 1.2 * sum(passes_after) < sum(passes)


@pytest.mark.parametrize("bar", ["_MIN_GAIN", "_MIN_RETAINED"])
def test_weights_that_fail_either_test_are_neither_served_nor_saved(start, drafter_folder, tmp_path, monkeypatch, bar):
    monkeypatch.setattr(loop, bar, 100)
    monkeypatch.setattr(loop, "_TRIES", 1)
    service = start()
    before = service.runner.generate(TRAFFIC, PARAMS)
    service.learning.run(bool)
    assert service.learning._trained_anchors
    assert not service.learning.swaps
    assert tokens_and_passes(service.runner.generate(TRAFFIC[:8], PARAMS)) == tokens_and_passes(before[:8])
    torch.testing.assert_close(stored(tmp_path / "learned"), stored(drafter_folder), rtol=0, atol=0)


def test_samples_are_those_of_training_also_after_a_cache_hit_and_in_pieces(start, monkeypatch):
    monkeypatch.setattr(loop, "_MAX_REPLY", 10)
    monkeypatch.setattr("dflash2.train.idle.buffer._HELD_OUT_ONE_IN", 2**40)
    service = start()
    runner = service.runner
    buffer = service.learning._buffer
    private = [runner.prepare("Hi", PARAMS, cache_salt="mine"), runner.prepare("Hi", PARAMS)]
    private[1].benchmark = True
    list(runner.complete(private))
    assert not buffer.training
    runner.generate([user_turns("The same long opening of both, and one end")], PARAMS)
    buffer.training.clear()
    prompt = user_turns("The same long opening of both, and another")
    (reply,) = runner.generate([prompt], SamplingParams(24))
    assert reply.stats.cached_tokens > 20

    (whole,) = rollouts(service.loaded, prompt, 24)
    assert len(buffer.training) > 1
    assert torch.equal(buffer.training[-1].tokens, whole.tokens)
    assert torch.equal(buffer.training[-1].features, whole.features)
    assert torch.equal(torch.cat([sample.finals for sample in buffer.training]), whole.finals)


def test_the_buffer_keeps_the_newest_samples_within_its_limit():
    buffer = SampleBuffer(10_000, 100)
    for number in range(100):
        rows = 2 + number % 7
        sample = Sample.of(torch.full([rows + 1], number), 1, torch.zeros(rows, 32), 8)
        buffer.add(sample, [number])
        assert sum(each.nbytes for each in (*buffer.training, *buffer.held_out)) <= 10_000
    assert buffer.training[-1] is sample
    assert len(buffer.training) > 8 > len(buffer.held_out) > 2


def test_learning_stops_at_any_point_and_goes_on_after_a_request(start):
    service = start()
    expected = service.runner.generate(TRAFFIC, PARAMS)[0].token_ids
    for stop in itertools.count(0, 397):
        checks = itertools.count()
        service.learning.run(lambda: next(checks) >= stop)  # noqa: B023
        assert next(checks) <= stop + 2
        assert apart(service, TRAFFIC[:1])[0].token_ids == expected
        if service.learning.swaps:
            break
        assert stop < 20_000


def test_a_server_learns_only_while_idle_and_survives_a_failure(predictable, drafter_folder, tmp_path, caplog):
    llm = LLM(predictable["llama"], drafter_folder, strategy="chain")
    with serving(llm, learn=tmp_path / "learned") as client:
        learning = client.service.learning
        began = threading.Event()

        def endless():
            while "fail now" not in caplog.text:
                assert not client.service.runner.engine.running
                began.set()
                yield
            raise MemoryError("no room")

        learning._work = endless()
        assert began.wait(60)
        reply = client.chat(max_tokens=8, temperature=0)
        loop.notices.warning("fail now")
        wait_until(lambda: "Learning has stopped (MemoryError" in caplog.text)
        assert client.chat(max_tokens=8, temperature=0).choices == reply.choices
        assert "for learning" in str(client.service.plan)


def test_a_kill_while_saving_leaves_the_drafter_and_a_restart_goes_on_from_it(start, tmp_path, monkeypatch):
    folder = tmp_path / "learned"
    service = start()
    service.learning.close()
    (folder / ".compact.safetensors.partial").write_bytes(b"half")

    class Loaded(Exception):
        pass

    def stop(loaded, *_):
        raise Loaded(loaded.drafter.files.path)

    monkeypatch.setattr(run, "Service", stop)
    options = loop.with_learned_drafter(ModelOptions(service.model.name), folder)
    with pytest.raises(Loaded, match="learned"):
        run.serve(ServeSettings(port=0, learn=folder), options, CHAIN)


def test_refusals(start, drafter_folder, tmp_path):
    folder = tmp_path / "learned"
    with pytest.raises(DFlash2Error, match="needs a drafter"):
        start(Speculation("lookup"), None)
    start()
    with pytest.raises(DFlash2Error, match="Another server"):
        LearnFolder(folder).claim()
    with pytest.raises(DFlash2Error, match="new or empty"):
        LearnFolder(drafter_folder)
    (folder / "learn.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(DFlash2Error, match="upgrade"):
        LearnFolder(folder)


@pytest.mark.parametrize("kernels", [tiny.NATIVE[0], "torch"])
@pytest.mark.parametrize("architecture", ["dflash", "dflash2", "dspark", "domino"])
def test_each_kind_of_drafter_takes_a_step_and_a_swap(predictable, tmp_path, monkeypatch, architecture, kernels):
    """DFlash 2 has the authors' codebooks here."""
    monkeypatch.setenv("DFLASH2_KERNELS", kernels)
    config = default_config(
        load_model(ModelOptions(predictable["llama"]), Speculation("plain")), DrafterSizes(architecture, 1)
    )
    loaded = load_model(
        ModelOptions(predictable["llama"], draft=tiny.save_drafter(tmp_path / "drafter", config)), CHAIN
    )
    drafter = loaded.drafter
    samples = rollouts(loaded, user_turns("Hi"), 8)
    student = Student(loaded, config, torch.ones((len(drafter.files.config.taps) + 1) * tiny.HIDDEN), drafter.files)
    learner = Learner(student, loaded.target, Recipe(0.03))
    assert learner.step(draw_anchors(samples, 4, 24, random.Random(0)), torch.ones(tiny.VOCAB), torch.Generator(), 1)
    weights = {name: weight.detach().bfloat16() for name, weight in learner.parameters.items()}
    proposer = drafter.proposer(as_published=True)

    def scores(proposer):
        return torch.stack(
            [
                torch.from_numpy(step.candidates.scores.copy())
                for step in simulate_chain(proposer, samples, PARAMS, every_anchor=True)
            ]
        )

    before = scores(proposer)
    list(drafter.overwrite(weights, torch.arange(tiny.VOCAB), as_published=True))
    write_drafter(tmp_path, config, weights, torch.arange(tiny.VOCAB), student.trained_for)
    reloaded = LoadedDrafter(DrafterFiles(tmp_path), loaded.target).proposer(as_published=True)
    assert torch.equal(scores(proposer), scores(reloaded))
    assert not torch.equal(scores(proposer), before)
