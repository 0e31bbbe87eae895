"""`--cache-dir`: prefixes that outlive the server."""

import random
import shutil

import pytest
from helpers import tiny
from helpers.requests import answer, text
from helpers.scripted import run, tokens_of
from helpers.traffic import OPENING, cached_engine, checksum_target, turn

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.cli import main
from dflash2.config.serving import ServeSettings
from dflash2.engine.kv_cache.disk import DiskCache
from dflash2.server.service import Service

PROMPT = [*turn(200, 0), *turn(100, 1), *OPENING]
PARAMS = SamplingParams(3)
BLOCK_FILE = 16 + 8 * 32


def after_restart(folder, prompt=PROMPT, *, recurrent=False, limit=10**6, **options):
    """The cached tokens of a new engine's first request, whose reply must be right."""
    target = checksum_target(recurrent)
    updates = answer(cached_engine(target, disk=DiskCache(folder, limit, "", target)), prompt, PARAMS, **options)
    assert tokens_of(updates) == tokens_of(run(target, None, prompt, PARAMS))
    return updates[0].cached


@pytest.mark.parametrize(("recurrent", "expected"), [(False, [0, 288, 192, 0]), (True, [0, 302, 201, 0])])
def test_a_restart_goes_on_from_files_that_only_their_owner_can_read(tmp_path, recurrent, expected):
    folder = tmp_path / "new" / "cache"
    requests = [(PROMPT, ""), (PROMPT, ""), ([*turn(200, 0), *turn(9, 2), *OPENING], ""), (PROMPT, "salt")]
    assert [
        after_restart(folder, prompt, recurrent=recurrent, cache_salt=salt) for prompt, salt in requests
    ] == expected
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*")))


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("damage", ["bit", "cut", "swap", "version", "gone"])
def test_a_damaged_entry_is_recomputed_and_replaced(tmp_path, recurrent, damage):
    after_restart(tmp_path, recurrent=recurrent)
    whole = after_restart(tmp_path, recurrent=recurrent)
    paths = sorted((tmp_path / "kv").iterdir())
    hits = []
    for path, other in zip(paths, [*paths[1:], paths[0]], strict=True):
        content = bytearray(path.read_bytes())
        if damage == "bit":
            content[random.Random(path.name).randrange(len(content))] ^= 1
        content[10] += damage == "version"
        path.write_bytes({"cut": content[:-1], "swap": other.read_bytes()}.get(damage, content))
        if damage == "gone":
            path.unlink()
        hits.append(after_restart(tmp_path, recurrent=recurrent))
        assert after_restart(tmp_path, recurrent=recurrent) == whole
    assert min(hits) == 0
    assert len(set(hits)) > 3  # what lies before the damage is still used


def test_past_the_limit_the_ends_of_the_oldest_prompts_go_and_other_files_stay(tmp_path):
    (tmp_path / "kv").mkdir()
    (tmp_path / "kv" / "notes.txt").write_text("Mine")
    first = text(200, 1)
    second = text(200, 2)
    hits = [after_restart(tmp_path, prompt, limit=8 * BLOCK_FILE) for prompt in (first, second, second, first)]
    assert hits == [0, 0, 192, 64]
    assert [after_restart(tmp_path, text(999), limit=3 * BLOCK_FILE) for _ in range(2)] == [0, 96]
    assert sum(path.stat().st_size for path in (tmp_path / "kv").iterdir()) == 3 * BLOCK_FILE + len("Mine")


def test_a_folder_that_is_deleted_in_use_fills_again(tmp_path):
    target = checksum_target()
    folder = tmp_path / "cache"
    engine = cached_engine(target, disk=DiskCache(folder, 10**6, "", target))
    answer(engine, PROMPT, PARAMS)
    shutil.rmtree(folder)
    answer(engine, PROMPT, PARAMS)
    assert (folder / "kv").stat().st_mode & 0o777 == 0o700
    assert after_restart(folder) == 288


def test_a_folder_that_cannot_be_written_costs_one_note_and_no_reply(tmp_path, caplog):
    target = checksum_target()
    engine = cached_engine(target, disk=DiskCache(tmp_path, 10**6, "", target))
    shutil.rmtree(tmp_path / "kv")
    (tmp_path / "kv").touch()
    assert [answer(engine, PROMPT, PARAMS)[0].cached for _ in range(2)] == [0, len(PROMPT) - 1]
    assert caplog.text.count("cannot be written") == 1


def test_only_the_same_model_drafter_and_settings_read_an_entry(model_folder, drafter_folder, tmp_path):
    def cached(*draft, **options):
        llm = LLM(model_folder, *draft, **{"strategy": "chain" if draft else "plain"} | options)
        service = Service(llm._loaded, llm._speculation, ServeSettings(cache_dir=tmp_path / "cache"))
        (reply,) = service.runner.generate([text(70)], PARAMS)
        assert reply.token_ids == llm.generate(text(70), PARAMS).token_ids
        return reply.stats.cached_tokens

    def change_last_row(tensors):
        tensors[next(name for name in tensors if name.endswith("k_proj.weight"))][-1] += 1

    for options in ({}, {"weights": "int8"}, {"kv_cache_dtype": "float32"}, {"backend": "transformers"}):
        assert [cached(**options), cached(**options)] == [0, 64]
    assert [cached(drafter_folder), cached(drafter_folder)] == [0, 64]
    tiny.edit_tensors(drafter_folder / "model.safetensors", change_last_row)
    assert [cached(drafter_folder), cached()] == [0, 64]
    tiny.edit_json(model_folder / "config.json", rms_norm_eps=0.1)
    assert cached() == 0
    tiny.edit_tensors(model_folder / "model.safetensors", change_last_row)
    assert cached() == 0


def test_what_cannot_be_stored_is_refused_at_the_start(saved, load, tmp_path, capsys):
    assert main(["serve", "--cache-dir", str(tmp_path), "--max-idle", "0"]) == 1
    assert "--max-idle 0 turns off" in capsys.readouterr().err
    (tmp_path / "file").touch()
    with pytest.raises(DFlash2Error, match=r"cannot be used \(File exists\)"):
        DiskCache(tmp_path / "file", 1, "", checksum_target())
    with pytest.raises(DFlash2Error, match="sliding-window layers of a model that runs through transformers"):
        DiskCache(tmp_path, 1, "", load(saved("phi3")[1], "transformers"))
