"""The half of check_mlx.py that runs in MLX's environment: greedy decoding in the DFlash authors' loop.

It reads a JSON request from standard input and prints a JSON result. It imports nothing of dflash2.
"""

import ctypes
import ctypes.util
import json
import sys
from contextlib import redirect_stdout
from importlib.metadata import version
from typing import Any
from unittest import mock


def decode(model: str, drafter: str, prompts: list[list[int]], max_tokens: int) -> dict[str, Any]:
    # MLX's Linux wheel comes with the reference BLAS. One that is loaded first takes its place.
    if sys.platform == "linux" and (openblas := ctypes.util.find_library("openblas")):
        ctypes.CDLL(openblas, ctypes.RTLD_GLOBAL)
    import mlx.core as mx
    from dflash import model_mlx

    target, tokenizer = model_mlx.load(model)
    with mock.patch.object(model_mlx, "snapshot_download", return_value=drafter):  # their loader takes only hub names
        draft = model_mlx.load_draft(drafter)
    if not mx.metal.is_available():  # on a CPU, MLX has fast matmuls only in float32
        target.set_dtype(mx.float32)
        draft.set_dtype(mx.float32)
    replies = []
    for prompt in prompts:
        steps = list(model_mlx.stream_generate(target, draft, tokenizer, prompt, max_tokens=max_tokens))
        tokens = [token for step in steps for token in step.tokens]
        replies.append({"tokens": tokens, "passes": sum(step.accepted is not None for step in steps)})
    return {"replies": replies, "versions": {name: version(name) for name in ("dflash", "mlx", "mlx-lm")}}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = decode(**json.load(sys.stdin))
    print(json.dumps(result))
