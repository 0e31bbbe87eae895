"""The native extension (csrc/module.cpp). Tensors are passed by address."""

from collections.abc import Sequence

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

class KVShape:
    def __init__(self, heads: int, head_dim: int, float16: bool, /) -> None: ...

class DeltaSizes:
    def __init__(
        self, layers: int, key_heads: int, value_heads: int, key_dim: int, value_dim: int, taps: int, /
    ) -> None: ...

class Plan:
    address: int
    def set(self, segments: Sequence[tuple[int, int, int, int, Sequence[int] | None]], /) -> None: ...

class Program:
    """Also has a method named after each kernel, which appends a call of it."""

    def __init__(self, kernels: Kernels, /) -> None: ...
    def run(self, count: int, threads: int, /) -> None: ...

def available() -> list[Kernels]: ...
