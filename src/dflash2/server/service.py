"""What the APIs share: one model, its runner and the runner's thread."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dflash2.config.options import SamplingParams, Speculation
from dflash2.config.serving import ServeSettings
from dflash2.generation import Generation
from dflash2.kv_cache.budget import MemoryPlan
from dflash2.kv_cache.disk import DiskCache
from dflash2.loader.drafter import build_proposer
from dflash2.loader.identity import kv_identity
from dflash2.loader.model import LoadedModel
from dflash2.runner import Input, Runner
from dflash2.server.guard import AdmissionLimit
from dflash2.server.metrics import Metrics
from dflash2.server.worker import Worker


@dataclass(frozen=True)
class GenerationRequest:
    """`n` replies to each of the inputs."""

    inputs: Sequence[Input]
    params: SamplingParams
    n: int = 1
    speculate: bool = True
    cache_salt: str = ""


class Service:
    def __init__(self, loaded: LoadedModel, speculation: Speculation, settings: ServeSettings) -> None:
        self.settings = settings
        self.model = loaded.name
        self.started = int(time.time())
        self.plan = MemoryPlan.make(loaded, build_proposer(speculation, loaded.target, loaded.drafter_or_mtp), settings)
        disk = None
        if settings.cache_dir:
            limit = int(settings.cache_dir_gb * 1e9)
            disk = DiskCache(settings.cache_dir, limit, kv_identity(loaded, speculation), loaded.target)
        self.metrics = Metrics()
        self.runner = Runner.of(
            loaded,
            speculation,
            budget=replace(self.plan.budget, disk=disk),
            max_requests=settings.max_requests,
            reasoning_effort=settings.reasoning_effort,
        )
        self.worker = Worker(self.runner, self.metrics)
        self.admission = AdmissionLimit(settings.max_requests + settings.max_queue)

    def prepare(self, request: GenerationRequest) -> list[Generation]:
        """Everything that can be refused is refused here, before a response begins."""
        params = request.params
        if params.logprobs is not None:
            self.runner.vocabulary()  # logprobs need each token's bytes, which not every tokenizer has
        generations = []
        for given in request.inputs:
            prompt = self.runner.prompt(given, params)
            for choice in range(request.n):
                seeded = params if params.seed is None else replace(params, seed=params.seed + choice)
                generations.append(
                    self.runner.prepare(prompt, seeded, speculate=request.speculate, cache_salt=request.cache_salt)
                )
        return generations
