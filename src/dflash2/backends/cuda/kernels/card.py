"""What the kernels do differently from card to card.

From Hopper on, a kernel starts while the one before it ends: CUDA's programmatic dependent launch.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq


@triton.jit
def wait_for_inputs():
    """Before this, a program may read only what was complete at the host's last upload, and may write nothing."""
    if cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(addresses):
    """Start to bring weights into the L2 cache, so that memory is busy during the wait."""
    if cuda_capability_geq(9):
        asm: tl.constexpr = "prefetch.global.L2 [$1]; // $0"
        tl.inline_asm_elementwise(asm, "=r,l", [addresses.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def dot(a, b, total):
    """`a @ b + total`. Where tensor cores take float32, "tf32x3" keeps nearly all of its precision."""
    return tl.dot(a, b, total, "tf32x3" if cuda_capability_geq(8) else "ieee")
