"""Shares out memory: the weights, a step's activations, and the rest for the KV pool."""

from pathlib import Path

from tierserve.backends.base import DType, page_bytes
from tierserve.errors import TierserveError
from tierserve.model.blocks import Network
from tierserve.model.kv_layout import PAGE_TOKENS
from tierserve.model.spec import Spec

MB = 2**20
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "int8": 1}
USABLE_SHARE = 0.9  # the rest is for graphs, loaded kernels, the allocator's rounding and temporaries
LOGIT_COPIES = 4  # penalties, masks and log-probabilities each work on one
POOL_CONTEXTS = 256  # by default, a pool holds no more full contexts than this
CPU_POOL_BYTES = 1024 * MB
SMALLEST_CPU_POOL_BYTES = 32 * MB
PROCESS_BYTES = 640 * MB  # PyTorch, the tokenizer and the HTTP process


def weight_bytes(network: Network, dtype: DType) -> int:
    matrices = [matrix for layer in network.layers for matrix in (layer.qkv, layer.out, layer.up, layer.down)]
    blocks = [block for matrix in (*matrices, network.readout) for block in matrix.blocks]
    embedding = network.spec.vocab_size * network.spec.tiers[-1].width
    return (embedding + sum((block.stop - block.start) * block.inputs for block in blocks)) * ITEM_BYTES[dtype]


def activation_bytes(network: Network, dtype: DType, max_rows: int, max_outputs: int) -> int:
    layer, top = network.layers[0], network.spec.tiers[-1]
    features = 2 * top.width + layer.qkv.outputs + 2 * top.heads * network.spec.head_dim + top.ffn_width
    row = features * ITEM_BYTES[dtype] + 2 * top.width * 4  # the residual stream is float32, and is held twice
    return max_rows * row + LOGIT_COPIES * max_outputs * network.spec.vocab_size * 4


def given_pages(spec: Spec, dtype: DType, megabytes: float) -> int:
    size = page_bytes(spec, dtype)
    least = spec.tiers[-1].kv_heads * size
    if megabytes * MB < least:
        raise TierserveError(f"--kv-cache-mb {megabytes:g} holds no token: give {least / MB:.2f} or more.")
    return int(megabytes * MB // size)


def cpu_pages(network: Network, dtype: DType, limit: int | None) -> int:
    """A pool that overran a container's `limit` would get the server killed."""
    room = CPU_POOL_BYTES
    if limit is not None:
        spare = int(limit * USABLE_SHARE) - weight_bytes(network, dtype) - PROCESS_BYTES
        room = min(room, max(spare, SMALLEST_CPU_POOL_BYTES))
    pages = max(room // page_bytes(network.spec, dtype), network.spec.tiers[-1].kv_heads)
    return min(pages, _most_pages(network.spec))


def gpu_pages(network: Network, dtype: DType, activations: int, free: int, given: int | None) -> int:
    """The `given` pages, or by default as many as fit in `free` bytes."""
    weights, page = weight_bytes(network, dtype), page_bytes(network.spec, dtype)
    room = int(free * USABLE_SHARE) - weights - activations
    least = network.spec.tiers[-1].kv_heads * page
    needed = given * page if given else least
    if room >= needed:
        return given or min(room // page, _most_pages(network.spec))
    if room >= least:
        advice = f"Give --kv-cache-mb {room // MB} or less, or leave it out."
    elif dtype == "float32":
        advice = "Use --dtype bfloat16, which halves the weights."
    else:
        advice = "Free the GPU's memory, serve a lower tier alone (tierserve extract), or use --device cpu."
    raise TierserveError(
        f"The model does not fit the GPU. It needs {weights / MB:,.0f} MB for weights, {activations / MB:,.0f} MB for "
        f"activations and {needed / MB:,.0f} MB for the KV pool, and may use {free * USABLE_SHARE / MB:,.0f} of the "
        f"{free / MB:,.0f} MB that are free. {advice}"
    )


def memory_limit(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The container's limit in bytes, if it has one."""
    files = [cgroup / "memory.max", cgroup / "memory/memory.limit_in_bytes"]  # v2, then v1
    text = next((file.read_text().strip() for file in files if file.exists()), "")
    return int(text) if text.isdigit() else None


def _most_pages(spec: Spec) -> int:
    return POOL_CONTEXTS * spec.tiers[-1].kv_heads * -(-spec.seq_len // PAGE_TOKENS)
