"""Every part of a run, in order."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import decoding
import passes
import serving
from acceptance import acceptance
from divergence import divergence
from experts import experts
from exported import mlx_loop
from headline import beside_llama_cpp
from inputs import EXPERTS, HEADLINE, RANDOM_LAYERS, Inputs


class Part(NamedTuple):
    measure: Callable[[Inputs], Iterator[Any]]  # yields JSON data: all that it has measured so far
    share: float  # of the run's time
    model: str = "135M"  # fetched or made before the clock starts


def _on(model: str, measure: Callable[..., Iterator[Any]], share: float, **options: object) -> Part:
    return Part(partial(measure, model=model, **options), share, model)


PARTS = {
    "headline": Part(beside_llama_cpp, 580, HEADLINE),
    "decoding-1.7B": _on("1.7B", decoding.against_plain, 220),
    "decoding-360M": _on("360M", decoding.against_plain, 120),
    "decoding-135M": _on("135M", decoding.against_plain, 70, names=("lookup", "chain", "tree", "auto")),
    **{model: _on(model, passes.costs, 80) for model in RANDOM_LAYERS},
    "experts": Part(experts, 90, EXPERTS),
    "gguf": _on(HEADLINE, passes.costs, 30),
    "concurrency": Part(serving.concurrency, 60),
    "prefix-caching": Part(serving.prefix_caching, 25),
    "temperature-0.7": _on("135M", decoding.against_plain, 25, temperature=0.7),
    "temperature-1.5": _on("135M", decoding.against_plain, 25, temperature=1.5),
    "special-cases": Part(decoding.special_cases, 20),
    "int8": Part(decoding.int8, 40),
    "long-context": Part(passes.long_context, 70, HEADLINE),
    # The rest time nothing.
    "divergence": Part(divergence, 50, HEADLINE),
    "mlx": Part(mlx_loop, 60),
    "acceptance-135M": _on("135M", acceptance, 90),
    "acceptance-360M": _on("360M", acceptance, 170),
    "acceptance-1.7B": _on(HEADLINE, acceptance, 245),
}
