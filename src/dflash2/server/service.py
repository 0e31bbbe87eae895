"""What the APIs share: one model, its runner and the runner's thread."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dflash2.api.prompt_files.traffic import TrafficLog
from dflash2.chat.request import ChatRequest
from dflash2.config.options import GREEDY, SamplingParams, Speculation
from dflash2.config.serving import ServeSettings
from dflash2.engine.kv_cache.disk import DiskCache
from dflash2.errors import DFlash2Error, notices
from dflash2.loader.drafter import build_proposer
from dflash2.loader.identity import kv_identity
from dflash2.loader.model import LoadedModel
from dflash2.runner.generation import Generation
from dflash2.runner.runner import Input, Runner
from dflash2.server.guard import AdmissionLimit
from dflash2.server.memory_plan import MemoryPlan
from dflash2.server.metrics import Metrics
from dflash2.server.worker import Worker
from dflash2.speculation.lookup.history import ReplyHistory
from dflash2.train.idle.loop import IdleLearning


@dataclass(frozen=True)
class GenerationRequest:
    """`n` replies to each of the inputs."""

    inputs: Sequence[Input]
    params: SamplingParams
    n: int = 1
    speculate: bool = True
    cache_salt: str = ""
    benchmark: bool = False


class Service:
    def __init__(self, loaded: LoadedModel, speculation: Speculation, settings: ServeSettings) -> None:
        self.settings = settings
        self.model = loaded.name
        self.sampling = settings.sampling.with_defaults({**GREEDY, **loaded.sampling})
        self.started = int(time.time())
        self.learning = IdleLearning(loaded, speculation, settings) if settings.learn else None
        self.traffic = TrafficLog(settings.record, int(settings.record_gb * 1e9)) if settings.record else None
        other_bytes = {}
        history = None
        if settings.lookup_history and speculation.strategy in ("auto", "lookup"):
            history = ReplyHistory(settings.lookup_history)
            other_bytes["earlier replies"] = history.nbytes
        proposer = build_proposer(speculation, loaded.target, loaded.drafter_or_mtp, history)
        if proposer and self.learning:
            proposer = self.learning.observing(proposer)
            other_bytes["learning (--learn-gb limits its samples)"] = self.learning.peak_bytes()
        self.plan = MemoryPlan.make(loaded, proposer, settings, other_bytes)
        disk = None
        if settings.cache_dir:
            limit = int(settings.cache_dir_gb * 1e9)
            disk = DiskCache(settings.cache_dir, limit, kv_identity(loaded, speculation), loaded.target)
        self.metrics = Metrics()
        self.runner = Runner.of(
            loaded,
            speculation,
            proposer,
            budget=replace(self.plan.budget, disk=disk),
            max_requests=settings.max_requests,
            reasoning_effort=settings.reasoning_effort,
        )
        self.worker = Worker(self.runner, self.metrics, self._learn if self.learning else None)
        self.admission = AdmissionLimit(settings.max_requests + settings.max_queue)

    def describe(self) -> str:
        """What a request gets if it does not say, for the start of the log."""
        values = {name: getattr(self.sampling, name) for name in GREEDY}
        changed = [f"{name} {value:g}" for name, value in values.items() if value != GREEDY[name]]
        settings = ", ".join(changed if values["temperature"] else ["greedy", *changed])
        limit = min(self.sampling.max_tokens or self.plan.context, self.plan.context)
        try:
            tools = f"Tool calls: {self.runner.prompts.describe_tool_format()}."
        except DFlash2Error as error:
            notices.warning("%s", error)
            tools = "Chats will be refused."
        return (
            f"{self.plan} Drafter: {self.runner.loaded.draft_name or 'none'}.\n"
            f"Sampling, unless a request says otherwise: {settings}, up to {limit:,} tokens.\n{tools}"
        )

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
                text = self.runner.loaded.tokenizer.decode(generation.prompt.tokens)
                given = ChatRequest([{"role": "user", "content": text}])
            if generation.reply:
                tools = [tool.described() for tool in given.listed_tools]
                self.traffic.add(self.model, [*given.messages, generation.reply.message], tools)
