"""Run the parts one after another, each in its own process, so that no part's memory or failure reaches the next."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import store
from headline import DRAFT_MODEL
from inputs import Inputs
from parts import Part
from store import Origin, Result

from dflash2.cli.terminal import print_error, run_command
from dflash2.errors import DFlash2Error

_GRACE_SECONDS = 300  # a part that takes twice its time, and this much more, is stopped


def pending(
    parts: Mapping[str, Part], saved: Mapping[str, Result], origin: Origin, *, redo: bool, mix: bool
) -> list[str]:
    """The parts to measure. What is kept of the `saved` results must be from this `origin`, unless they may `mix`."""
    names = [name for name in parts if redo or name not in saved or not saved[name].complete]
    for name, result in saved.items():
        if name not in names and result.origin != origin and not mix:
            raise DFlash2Error(
                f"Part {name} was measured {result.origin}, and this run is {origin}. Measure every part again with "
                "--redo, give --results a new folder, or pass --mix: the docs then say which part is from where."
            )
    return names


def prepare(parts: Mapping[str, Part], inputs: Inputs) -> None:
    """A model that cannot be had is reported, and fails only the parts that need it."""
    models = [part.model for part in parts.values()]
    if inputs.llama_cpp and "headline" in parts:
        models.append(DRAFT_MODEL)
    for model in dict.fromkeys(models):
        try:
            print(f"{model}: {inputs.path(model)}", file=sys.stderr)
        except (DFlash2Error, OSError) as error:
            print_error(DFlash2Error(f"{model}: {error}"))


def measure(parts: Mapping[str, Part], inputs: Inputs, origin: Origin, folder: Path, share_seconds: float) -> list[str]:
    """Returns the parts that failed. Time that one part leaves over, or overruns, goes to the next one's account."""
    failed = []
    deadline = time.time()
    for name, part in parts.items():
        started = time.time()
        seconds = part.share * share_seconds
        deadline += seconds
        arguments = name, part, replace(inputs, deadline=deadline), origin, folder
        process = multiprocessing.get_context("spawn").Process(target=_run_part, args=arguments)
        process.start()
        try:
            process.join(2 * max(seconds, deadline - started) + _GRACE_SECONDS)
            outcome = {0: "done", None: "FAILED: stopped, since it took far too long"}.get(process.exitcode, "FAILED")
        finally:
            assert process.pid
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any server that it left running
            process.kill()
            process.join()
        if outcome != "done":
            failed.append(name)
        print(f"{name}: {outcome} ({time.time() - started:.0f} s of {seconds:.0f})", file=sys.stderr)
    return failed


def _run_part(name: str, part: Part, inputs: Inputs, origin: Origin, folder: Path) -> None:
    def run() -> int:
        started = time.time()
        for data in part.measure(inputs):
            store.save(folder, name, Result(origin, data, time.time() - started, complete=False))
        store.save(folder, name, Result(origin, data, time.time() - started, complete=True))
        return 0

    os.setsid()
    sys.exit(run_command(run))
