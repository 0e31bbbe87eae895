"""Ridge regression, with which a drafter's linear maps are fitted."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from dflash2.train.matmul import linear

ROWS_AT_ONCE = 2048
_BAND = 1024  # rows of the Gram matrix. It is symmetric, so each band is computed only up to the diagonal


def ridge(inputs: Tensor, outputs: Tensor, weights: Tensor, penalty: float) -> Tensor:
    """[outputs, inputs]: weighted least squares over the rows."""
    root = weights.sqrt()[:, None]
    return ridge_over(zip(*((each * root).split(ROWS_AT_ONCE) for each in (inputs, outputs)), strict=True), penalty)


def ridge_over(
    batches: Iterable[tuple[Tensor, Tensor]], penalty: float, total: Callable[[Tensor], Tensor] = lambda x: x
) -> Tensor:
    """From batches of float32 inputs and outputs, on their device. `total` sums a tensor over several processes.

    The `penalty` is a share of each input channel's mean square.
    """
    gram = cross = torch.zeros(())
    for x, y in batches:
        x = x.T.contiguous()
        if not gram.ndim:
            gram, cross = x.new_zeros(len(x), len(x)), x.new_zeros(len(x), y.shape[1])
        for start in range(0, len(x), _BAND):
            gram[start : start + _BAND, : start + _BAND] += linear(x[start : start + _BAND], x[: start + _BAND])
        cross += linear(x, y.T.contiguous())
    scale = total(gram).diagonal().clamp_min(1e-20).sqrt()[:, None]
    gram.div_(scale).div_(scale.T).diagonal().add_(penalty)
    factor = torch.linalg.cholesky(gram)  # it reads the lower triangle alone
    return (torch.cholesky_solve(total(cross) / scale, factor) / scale).T.contiguous().cpu()
