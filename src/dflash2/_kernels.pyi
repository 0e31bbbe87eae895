"""The native extension (csrc/module.cpp). Tensors are passed by address."""

from collections.abc import Sequence

class Kernels:
    name: str
    panel_width: int

class Matrix:
    def __init__(self, panels: int, storage: int, outputs: int, inputs: int, /) -> None: ...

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
