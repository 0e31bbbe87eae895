"""The native extension (csrc/module.cpp). Tensors are passed by address."""

from collections.abc import Sequence

PROBE_SIZE: int  # the bytes that a row of the `probe` kernel reads, or its multiply-adds

class Format: ...

class Kernels:
    name: str
    panel_width: int
    def format(self, name: str, /) -> Format: ...

class Matrix:
    panel_bytes: int
    activation_type: int  # 0 for floats. Matrices of one type and width read the same quantised activations
    activation_bytes: int  # of one row
    def __init__(
        self,
        format: Format,
        outputs: int,
        inputs: int,
        block_size: int = 0,
        scale_type: int = 0,
        zero_points: bool = False,
        exact: bool = False,
    ) -> None: ...
    def set_panels(self, address: int, /) -> None: ...

class Routes:
    def __init__(self, experts: int, k: int, choices: int, places: int, groups: int, group_count: int, /) -> None: ...

class BitField:
    def __init__(self, offset: int, size: int, width: int, span: int, /) -> None: ...

class Packing:
    def __init__(self, block_bytes: int, low: BitField, high: BitField, /) -> None: ...

class KVShape:
    def __init__(self, heads: int, head_dim: int, float16: bool, /) -> None: ...

class DeltaSizes:
    def __init__(
        self, layers: int, key_heads: int, value_heads: int, key_dim: int, value_dim: int, taps: int, mamba: bool, /
    ) -> None: ...

class Plan:
    address: int
    def set(self, segments: Sequence[tuple[int, int, int, int, Sequence[int] | None]], threads: int, /) -> None: ...

class Program:
    """Also has a method named after each kernel, which appends a call of it."""

    def __init__(self, kernels: Kernels, /) -> None: ...
    def run(self, count: int, threads: int, /) -> None: ...
    def time_items(self, count: int, /) -> list[list[float]]: ...

def available() -> list[Kernels]: ...
