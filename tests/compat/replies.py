"""The requests whose tokens are recorded."""

import os
from unittest import mock

from dflash2 import LLM, DFlash2Error, SamplingParams

from .common import RECORDINGS

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NATIVE_KERNELS = ("avx512", "avx512bw", "avx2", "neon", "portable")

SAMPLING = {
    "greedy": {},
    "greedy with penalties": {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2},
    "seeded": {"temperature": 1.0, "seed": 1},
    "negative seed": {"temperature": 0.5, "seed": -(2**70)},
    "top-k": {"temperature": 1.2, "top_k": 5, "seed": 2},
    "top-p": {"temperature": 0.8, "top_p": 0.7, "seed": 3},
    "min-p": {"temperature": 1.5, "min_p": 0.2, "seed": 4},
    "everything": {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.02, "seed": 5}
    | {
        "repetition_penalty": 1.1,
        "presence_penalty": 0.3,
        "frequency_penalty": -0.1,
        "logit_bias": {68: 2.0, 72: -3.0},
    },
}
TINY_PROMPTS = [
    "Größe: 東",
    [{"role": "user", "content": "Count: one, two, one, two, one"}],
    list(range(3, 250, 3)),
]
REAL_CASES = {
    "greedy": [{"role": "user", "content": "Write a Python function that adds two numbers."}],
    "seeded": "The capital of France is",
    "everything": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name three rivers."}],
}


def requests(model):
    """By name, a prompt and the fields of its `SamplingParams`."""
    if model == "real":
        return {name: (prompt, SAMPLING[name]) for name, prompt in REAL_CASES.items()}
    return {
        f"{name}, prompt {index}": (prompt, fields)
        for name, fields in SAMPLING.items()
        for index, prompt in enumerate(TINY_PROMPTS)
    }


def load(model, kernels=None, **options):
    """Load "dense", "hybrid" or "real" with its drafter. None if this processor cannot run those kernels."""
    if model == "real":
        arguments = [REAL_MODEL]
    elif options["strategy"] in ("plain", "lookup"):
        arguments = [RECORDINGS / model]
    else:
        arguments = [RECORDINGS / model, RECORDINGS / f"{model}-drafter"]
    with mock.patch.dict(os.environ, {"DFLASH2_KERNELS": kernels} if kernels else {}):
        try:
            return LLM(*arguments, device="cpu", **options)
        except DFlash2Error as error:
            if kernels in NATIVE_KERNELS and kernels != "portable" and "DFLASH2_KERNELS" in str(error):
                return None
            raise


def answer(llm, cases, lengths):
    """By name, the replies to those of `cases` that have a length, decoded as one batch."""
    prompts = [cases[name][0] for name in lengths]
    params = [SamplingParams(length, **cases[name][1]) for name, length in lengths.items()]
    return dict(zip(lengths, llm.batch(prompts, params), strict=True))
