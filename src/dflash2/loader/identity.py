"""What a stored KV cache must have been computed with, to be used again."""

import hashlib
import json
import sys
from collections.abc import Iterator
from importlib.metadata import distributions
from operator import attrgetter
from pathlib import Path

import torch
from torch import Tensor, nn

from dflash2.config.options import Speculation
from dflash2.loader.model import LoadedModel
from dflash2.speculation.drafter.network import feeds_cache
from dflash2.weights.packed import PackedMatrix


def kv_identity(loaded: LoadedModel, speculation: Speculation) -> str:
    """The weights as they are in memory, the code that runs them, and every setting that changes a bit of a KV cache.

    The files cannot stand in for the weights: an adapter's config or its base may change, or a file during the load.
    """
    target = loaded.target
    weights: list[object] = [target.model]
    drafter = loaded.drafter
    if drafter and speculation.drafting:  # only the drafter's weights that feed its KV cache count
        served = drafter.served(as_published=speculation.strategy == "chain")
        weights += [attrgetter(name)(served) for name in drafter.shapes if feeds_cache(name)]
    elif loaded.drafter_or_mtp and speculation.drafting:
        weights.append(loaded.drafter_or_mtp.model)
    digest = hashlib.sha256()
    for tensor in _tensors(weights):
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return json.dumps(
        [
            [digest.hexdigest(), loaded.files.config.values, drafter and drafter.files.config],
            [_build(), torch.__version__, target.kernels],
            [type(loaded.drafter_or_mtp).__name__, speculation.strategy, loaded.options.weights],
            [type(target).__name__, target.device.type, target.dtype, target.storage.layout],
        ],
        default=str,
        sort_keys=True,
    )


def _tensors(value: object) -> Iterator[Tensor]:
    """All that a module, a packed matrix or a container holds, in whatever layout its backend chose."""
    if isinstance(value, Tensor) and not hasattr(value, "matrix"):
        yield value
    elif isinstance(value, Tensor | nn.Module | PackedMatrix):  # a tensor with a `matrix` only wraps that
        yield from _tensors(vars(value))
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _build() -> str:
    """A hash of this package's source and of its compiled kernels, and the versions of the libraries that compute."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    if extension := getattr(sys.modules.get("dflash2.backends.cpu._kernels"), "__file__", None):
        files.append(Path(extension))
    versions = [each.version for name in ("transformers", "triton") for each in distributions(name=name)]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest() + str(versions)
