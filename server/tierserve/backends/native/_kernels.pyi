from enum import Enum

import numpy as np
from numpy.typing import NDArray

from tierserve.backends.batch import Floats, Ints

def instruction_sets() -> list[str]: ...
def trim_heap() -> None: ...

class DType(Enum):
    float32 = 0
    bfloat16 = 1
    int8 = 2
    int4 = 3

class Epilogue(Enum):
    store = 0
    add = 1
    swiglu = 2
    geglu = 3

class Buffer: ...
class Norm: ...
class Product: ...

class Span:
    def __init__(self, stats_start: int, start: int, stop: int, /) -> None: ...

class Block:
    def __init__(
        self, first_tier: int, stop_tier: int, start: int, stop: int, inputs: int, scale: float, /
    ) -> None: ...

class Limits:
    def __init__(self, vocabulary: int, pages: int, rows: int, outputs: int, angles: int) -> None: ...

class Heads:
    def __init__(
        self,
        size: int,
        queries: int,
        gated: bool,
        centred: bool,
        epsilon: float,
        of_tier: list[int],
    ) -> None: ...

class Workspace:
    def __init__(self, threads: int, kv_bytes: int) -> None: ...
    def claim_memory(self) -> None: ...
    def kv(self) -> NDArray[np.uint8]: ...

class Program:
    def __init__(
        self,
        instruction_set: str,
        dtype: DType,
        workspace: Workspace,
        limits: Limits,
        widths: list[int],
        heads: Heads,
        /,
    ) -> None: ...
    def buffer(self, width: int, /) -> Buffer: ...
    def norm(self, spans: list[list[Span]], gains: list[Floats], /) -> Norm: ...
    def rotary_table(self, values: Floats, /) -> Buffer: ...
    def embed(self, y: Buffer, scale: float, /) -> None: ...
    def linear(
        self, blocks: list[Block], dtype: DType, epilogue: Epilogue, norm: Norm | None, x: Buffer, y: Buffer
    ) -> Product: ...
    def readout(self, blocks: list[Block], dtype: DType, norm: Norm, x: Buffer, /) -> Product: ...
    def add_norm(self, norm: Norm, x: Buffer, y: Buffer, /) -> None: ...
    def attend(
        self,
        first_tile: int,
        records: Buffer,
        y: Buffer,
        angles: Buffer,
        window: int,
        scale: float,
        query_gain: Floats,
        key_gain: Floats,
        /,
    ) -> None: ...
    def load_embedding(self, first: int, values: Floats, /) -> None: ...
    def load_block(self, product: Product, block: int, first: int, values: Floats, /) -> None: ...
    def load_bias(self, product: Product, block: int, values: Floats, /) -> None: ...
    def load_input_factors(self, product: Product, tier: int, values: Floats, /) -> None: ...
    def claim_memory(self) -> None: ...
    def forward(
        self,
        tiers: Ints,
        starts: Ints,
        angle_starts: Ints,
        lengths: Ints,
        pages: Ints,
        tokens: Ints,
        output_rows: Ints,
        output_tiers: Ints,
        /,
    ) -> None: ...
    def sample(
        self,
        logits: Floats,
        ids: int,
        temperature: Floats,
        top_k: Ints,
        top_p: Floats,
        min_p: Floats,
        keys: NDArray[np.uint64],
        sampled: NDArray[np.int64],
        /,
    ) -> None: ...
    def logits(self) -> Floats: ...
