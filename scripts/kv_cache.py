"""Measure the cases of docs/kv-cache.md on a server's engine, without HTTP. Texts are Python's own source."""

import argparse
import inspect
import itertools
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from dflash2.bench.agent import session
from dflash2.chat.request import ChatRequest
from dflash2.config.options import DEFAULT_MODEL, SamplingParams, Speculation
from dflash2.config.serving import ServeSettings
from dflash2.core import BLOCK_SIZE
from dflash2.data.prompts import Conversation
from dflash2.replies import Stats
from dflash2.runner import Runner, load_model
from dflash2.server.service import Service
from dflash2.system import resident_bytes

SHORT = SamplingParams(8, ignore_eos=True)


def start(model: str, **settings: Any) -> Service:
    """A new model each time, so that none of its pool is resident yet."""
    speculation = Speculation("auto")
    service = Service(load_model(speculation, model), speculation, ServeSettings(**settings))
    service.runner.generate(["Warm up."], SHORT)
    return service


def chat(runner: Runner, tokens: int, question: str, seed: int = 0) -> Conversation:
    system = session(runner.loaded.tokenizer, tokens, seed).messages[0]
    return Conversation([system, {"role": "user", "content": question}])


def conversations(model: str) -> None:
    """Eight under one system prompt: four arrive together, and then four more one by one."""
    runner = start(model).runner
    chats = [chat(runner, 4000, f"What does line {11 * user} of the file do?") for user in range(1, 9)]
    replies = runner.generate(chats[:4], SHORT) + [runner.generate([each], SHORT)[0] for each in chats[4:]]
    stats = [reply.stats for reply in replies]
    print(f"Prompt tokens: {sum(each.prompt_tokens for each in stats):,}")
    print(f"Prefilled: {sum(each.prompt_tokens - each.cached_tokens for each in stats):,}")
    print(f"Held: {runner.engine.used_blocks * BLOCK_SIZE:,}")
    print("First tokens:", ", ".join(f"{each.time_to_first_token:.3f} s" for each in stats))


def tool_chain(model: str) -> None:
    """Qwen's templates drop the reasoning of all these calls when the user speaks again."""
    runner = start(model).runner
    history = list(chat(runner, 4000, "List the files.").messages)

    def ask() -> Stats:
        return runner.generate([ChatRequest.from_openai(history)], SHORT)[0].stats

    opening = ask().prompt_tokens
    for step in range(8):
        call = {"id": f"c{step}", "type": "function", "function": {"name": "run", "arguments": '{"cmd": "ls"}'}}
        history.append({"role": "assistant", "reasoning_content": "Look further.", "tool_calls": [call]})
        history.append({"role": "tool", "tool_call_id": call["id"], "content": f"file{step}.txt " * 15})
        ask()
    history += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Thanks. Next?"}]
    print(f"Cached: {ask().cached_tokens:,} of the opening's {opening:,} tokens")


def restart(model: str) -> None:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for name in ("Cold", "From the page cache", "From the disk"):
            if name == "From the disk":
                for path in Path(folder).glob("kv/*"):
                    with path.open() as file:
                        os.fsync(file.fileno())
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            runner = start(model, cache_dir=Path(folder)).runner
            stats = runner.generate([chat(runner, 4000, f"{name}: what does the file do?")], SHORT)[0].stats
            print(
                f"{name}: {stats.time_to_first_token:.3f} s, with {stats.cached_tokens:,} of {stats.prompt_tokens:,} "
                f"tokens cached. The rest of the reply, and storing it: {stats.decode_seconds:.3f} s"
            )


def memory(model: str) -> None:
    """More requests than run at once, each near the context, which together overflow the pool."""
    service = start(model, context=2048, cache_gb=0.35)
    runner = service.runner
    before = resident_bytes() or 0
    source = inspect.getsource(os)
    chats = [chat(runner, 1600, source[800 * user :][:800]) for user in range(20)]
    generations = [runner.prepare(each, SamplingParams(64, ignore_eos=True)) for each in chats]
    for generation in generations:
        runner.submit(generation)
    held = 0
    while not all(generation.finished for generation in generations):
        runner.step()
        held = max(held, (resident_bytes() or 0) - before)
    print(service.plan)
    print(f"Held: {held / 1e9:.3g} GB, or {held / service.plan.total_bytes:.0%} of the plan")


def fairness(model: str) -> None:
    """A long prompt alone, and beside three clients that send one short prompt after another."""
    runner = start(model).runner
    seeds = itertools.count()
    for clients in (0, 3):
        long = runner.prepare(chat(runner, 2500, "Hi", next(seeds)), SamplingParams(1))
        short = [runner.prepare(chat(runner, 200, "Hi", next(seeds)), SHORT) for _ in range(clients)]
        for generation in (*short, long):
            runner.submit(generation)
        waits = []
        started = time.perf_counter()
        while not long.finished:
            for generation in runner.step():
                if generation.finished and generation is not long:
                    waits.append(generation.result().stats.time_to_first_token)
                    runner.submit(runner.prepare(chat(runner, 200, "Hi", next(seeds)), SHORT))
        print(
            f"Beside {clients} clients: {time.perf_counter() - started:.1f} s. "
            f"They got {len(waits)} replies, and waited at most {max(waits, default=0):.1f} s for one."
        )


if __name__ == "__main__":
    cases = {case.__name__: case for case in (conversations, tool_chain, restart, memory, fairness)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="+", choices=cases)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options = parser.parse_args()
    for name in options.case:
        cases[name](options.model)
