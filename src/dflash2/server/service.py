"""What the APIs share: one model, its runner and the runner's thread."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from dflash2.api.base import GenerationRequest, ServedModel
from dflash2.api.prompt_files.traffic import TrafficLog
from dflash2.chat.request import ChatRequest
from dflash2.config.options import GREEDY, Speculation
from dflash2.config.serving import ServeSettings
from dflash2.engine.contracts import Observer
from dflash2.engine.kv_cache.disk import DiskCache
from dflash2.errors import DFlash2Error, notices
from dflash2.loader.drafter import build_proposer
from dflash2.loader.identity import kv_identity
from dflash2.loader.model import LoadedModel
from dflash2.runner.generation import Generation
from dflash2.server.guard import AdmissionLimit
from dflash2.server.memory_plan import MemoryPlan
from dflash2.server.metrics import Metrics
from dflash2.server.worker import Worker
from dflash2.speculation.lookup.history import ReplyHistory


class Learning(Protocol):
    """The work of `--learn`, which `dflash2.train` does."""

    @property
    def recorder(self) -> Observer: ...
    def peak_bytes(self) -> int: ...
    def run(self, interrupted: Callable[[], bool]) -> None: ...
    def close(self) -> None: ...


class Service:
    def __init__(
        self, loaded: LoadedModel, speculation: Speculation, settings: ServeSettings, learning: Learning | None = None
    ) -> None:
        self.settings = settings
        self.started = int(time.time())
        self.learning = learning
        self.traffic = TrafficLog(settings.record, int(settings.record_gb * 1e9)) if settings.record else None
        other_bytes = {}
        history = None
        if settings.lookup_history and speculation.strategy in ("auto", "lookup"):
            history = ReplyHistory(settings.lookup_history)
            if loaded.target.device.type != "cuda":
                other_bytes["earlier replies"] = history.nbytes
        proposer = build_proposer(speculation, loaded.target, loaded.drafter_or_mtp, history)
        observers = [learning.recorder] if learning else []
        if learning:
            other_bytes["learning (--learn-gb limits its samples)"] = learning.peak_bytes()
        self.plan = MemoryPlan.make(loaded.target, proposer, settings, loaded.options.context, other_bytes, observers)
        disk = None
        if settings.cache_dir:
            limit = int(settings.cache_dir_gb * 1e9)
            disk = DiskCache(settings.cache_dir, limit, kv_identity(loaded, speculation), loaded.target)
        self.metrics = Metrics()
        limits = replace(self.plan.limits, disk=disk)
        self.runner = loaded.runner(
            speculation, proposer, observers=observers, limits=limits, max_requests=settings.max_requests
        )
        sampling = settings.sampling.with_defaults({**GREEDY, **loaded.plan.sampling})
        self.model = ServedModel(loaded.files.name, self.runner, sampling, settings.ignored)
        self.worker = Worker(self.runner, self.metrics, self._learn if self.learning else None)
        self.admission = AdmissionLimit(settings.max_requests + settings.max_queue)

    def describe(self) -> str:
        """What a request gets if it does not say, for the start of the log."""
        values = {name: getattr(self.model.sampling, name) for name in GREEDY}
        changed = [f"{name} {value:g}" for name, value in values.items() if value != GREEDY[name]]
        settings = ", ".join(changed if values["temperature"] else ["greedy", *changed])
        limit = min(self.model.sampling.max_tokens or self.plan.context, self.plan.context)
        try:
            tools = f"Tool calls: {self.runner.prompts.describe_tool_format()}."
        except DFlash2Error as error:
            notices.warning("%s", error)
            tools = "Chats will be refused."
        return f"{self.plan}\nSampling, unless a request says otherwise: {settings}, up to {limit:,} tokens.\n{tools}"

    def prepare(self, request: GenerationRequest) -> list[Generation]:
        """Everything that can be refused is refused here, before a response begins."""
        params = request.params
        if params.logprobs is not None:
            self.runner.vocabulary()  # logprobs need each token's bytes, which not every tokenizer has
        generations = []
        for given in request.inputs:
            prompt = self.runner.prompt(given, params)
            for choice in range(request.n):
                seeded = params if params.seed is None else replace(params, seed=(params.seed + choice) % 2**64)
                generations.append(
                    self.runner.prepare(prompt, seeded, speculate=request.speculate, cache_salt=request.cache_salt)
                )
                generations[-1].benchmark = request.benchmark
        return generations

    def _learn(self, has_task: Callable[[], bool]) -> None:
        """A request counts from its first byte on, so that learning does not hold up tokenizing it either."""
        assert self.learning
        self.learning.run(lambda: self.admission.taken > 0 or has_task())

    def record(self, request: GenerationRequest, generations: Sequence[Generation]) -> None:
        """Write the finished replies among those that `prepare` made. A raw prompt counts as a user's message."""
        assert self.traffic
        for index, generation in enumerate(generations):
            given = request.inputs[index // request.n]
            if not isinstance(given, ChatRequest):
                text = self.runner.tokenizer.decode(generation.prompt.tokens)
                given = ChatRequest([{"role": "user", "content": text}])
            if generation.reply:
                tools = [tool.described() for tool in given.listed_tools]
                self.traffic.add(self.model.name, [*given.messages, generation.reply.message], tools)
