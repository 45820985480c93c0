"""Shares out memory: the rungs' weights, a step's activations, and the rest for the KV pool."""

import os
import re
from dataclasses import replace
from pathlib import Path

from tierserve.backends import cgroups
from tierserve.errors import TierserveError
from tierserve.model.describe import describe
from tierserve.model.kv_layout import blocks_for, value_bytes
from tierserve.model.ladder import WEIGHT_BYTES, Ladder, Rung

MB = 2**20
USABLE_SHARE = 0.9  # the rest is for graphs, loaded kernels, the allocator's rounding and temporaries
LOGIT_COPIES = 4  # penalties, masks and log-probabilities each work on a copy of the logits
POOL_CONTEXTS = 256  # by default, a pool holds no more full contexts than this
CPU_POOL_BYTES = 1024 * MB
CPU_POOL_TOKENS = 4096  # the pool is enlarged to hold a request this long: 1 GB is only 2,720 tokens of Phi-3
SMALLEST_CPU_POOL_BYTES = 32 * MB
PROCESS_BYTES = 640 * MB  # PyTorch, the tokenizer and the HTTP process
USUAL_IDS = 51_200  # the size of vocabulary that PROCESS_BYTES allows for
ID_BYTES = 4096  # for each further id: its part of the logits, and of the tokenizer in both processes


def weight_bytes(rung: Rung, level: int | None = None) -> int:
    """The weights of all the rung's tiers, or of the one at `level`. The embedding is never tied or quantized."""
    network = describe(rung.model)
    weights = sum(
        block.size * WEIGHT_BYTES[matrix.held_as(rung.dtype)]
        for matrix in (*network.trunk, network.readout)
        for block in matrix.blocks
        if level is None or level in block.tiers
    )
    width = network.spec.tiers[-1 if level is None else level].width
    return int(weights) + network.spec.vocab_size * width * value_bytes(rung.dtype)


def activation_bytes(rung: Rung, max_rows: int, max_outputs: int) -> int:
    spec, top = rung.model.spec, rung.model.spec.tiers[-1]
    records = describe(rung.model).layers[0].qkv.outputs
    features = 2 * top.width + records + 2 * top.heads * spec.head_dim + top.ffn_width
    row = features * value_bytes(rung.dtype) + 2 * top.width * 4  # the residual stream is float32, and is held twice
    return max_rows * row + LOGIT_COPIES * max_outputs * spec.vocab_size * 4


def page_table_bytes(ladder: Ladder, frames: int, page_rows: int) -> int:
    """On a GPU each rung has a page table sized for its longest sequence: 70 MB or more at 131,072 tokens."""
    specs = zip((rung.model.spec for rung in ladder.rungs), ladder.kv_layout().pagings, strict=True)
    pages = (min(spec.tiers[-1].kv_heads * blocks_for(spec.seq_len), frames * len(p.offsets)) for spec, p in specs)
    return page_rows * sum(pages) * 4


def process_bytes(ladder: Ladder) -> int:
    return PROCESS_BYTES + max(ladder.top.spec.vocab_size - USUAL_IDS, 0) * ID_BYTES


def block_frames(ladder: Ladder) -> int:
    """The frames that hold one block of positions, at whichever tier needs most."""
    rungs = zip(ladder.rungs, ladder.kv_layout().pagings, strict=True)
    return max(paging.frames_for(rung.model.spec.tiers[-1].kv_heads) for rung, paging in rungs)


def given_frames(ladder: Ladder, megabytes: float) -> int:
    frame = ladder.kv_layout().frame_bytes
    least = block_frames(ladder) * frame
    if megabytes * MB < least:
        enough = -(-least * 100 // MB) / 100
        raise TierserveError(f"--kv-cache-mb {megabytes:g} holds no token: give {enough:.2f} or more.")
    return int(megabytes * MB // frame)


def cpu_frames(ladder: Ladder, limit: int, swap: int | None, given: int | None) -> int:
    """The `given` frames, or by default as many as are safe: a process that overruns `limit` is killed.

    A ladder that does not fit is refused, since the user can leave out a rung. A single model is refused only if
    memory and swap together cannot hold it.
    """
    weights, frame = sum(map(weight_bytes, ladder.rungs)), ladder.kv_layout().frame_bytes
    process = process_bytes(ladder)
    request = blocks_for(min(ladder.lineup.seq_len, CPU_POOL_TOKENS)) * block_frames(ladder) * frame
    spare = max(int(limit * USABLE_SHARE) - weights - process, SMALLEST_CPU_POOL_BYTES)
    spare = min(spare, max(CPU_POOL_BYTES, request))
    frames = given or min(max(spare // frame, block_frames(ladder)), _most_frames(ladder))
    pool = frames * frame
    if len(ladder.rungs) > 1:
        fits = weights + pool + process <= limit
    else:
        fits = swap is None or weights + pool <= limit + swap
    if fits:
        return frames
    advice = _advice(ladder, limit - weights - process, on_gpu=False)
    raise TierserveError(
        f"{_subject(ladder)} does not fit in memory. It needs {_weights(ladder)}, {pool / MB:,.0f} MB for the KV pool "
        f"and {process / MB:,.0f} MB for the server itself, and there are {limit / MB:,.0f} MB. {advice}"
    )


def gpu_frames(ladder: Ladder, max_rows: int, max_outputs: int, page_rows: int, free: int, given: int | None) -> int:
    """The `given` frames, or by default as many as fit in `free` bytes."""
    activations = sum(activation_bytes(rung, max_rows, max_outputs) for rung in ladder.rungs)
    room = int(free * USABLE_SHARE) - sum(map(weight_bytes, ladder.rungs)) - activations
    frame = ladder.kv_layout().frame_bytes
    most = max(room, 0) // frame
    tables = page_table_bytes(ladder, min(given or most, most), page_rows)
    activations, room = activations + tables, room - tables
    needed = (given or block_frames(ladder)) * frame
    if room >= needed:
        return given or min(room // frame, _most_frames(ladder))
    raise TierserveError(
        f"{_subject(ladder)} does not fit the GPU. It needs {_weights(ladder)}, {activations / MB:,.0f} MB for "
        f"activations and {needed / MB:,.0f} MB for the KV pool, and may use {free * USABLE_SHARE / MB:,.0f} of the "
        f"{free / MB:,.0f} MB that are free. {_advice(ladder, room, on_gpu=True)}"
    )


def memory_limit(root: Path = cgroups.ROOT) -> int:
    """The container's limit in bytes, or the machine's memory if that is less."""
    return int(min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), cgroups.memory_limit(root)))


def swap_bytes(meminfo: Path = Path("/proc/meminfo")) -> int | None:
    """None where the system does not say: macOS adds swap as it needs it."""
    found = re.search(r"^SwapTotal:\s*(\d+) kB", meminfo.read_text(), re.MULTILINE) if meminfo.exists() else None
    return int(found[1]) * 1024 if found else None


def _most_frames(ladder: Ladder) -> int:
    return POOL_CONTEXTS * block_frames(ladder) * blocks_for(ladder.lineup.seq_len)


def _subject(ladder: Ladder) -> str:
    return "The ladder" if len(ladder.rungs) > 1 else "The model"


def _weights(ladder: Ladder) -> str:
    sizes = [weight_bytes(rung) / MB for rung in ladder.rungs]
    parts = [f"{rung.model.name}:{rung.dtype} {size:,.0f}" for rung, size in zip(ladder.rungs, sizes, strict=True)]
    return f"{sum(sizes):,.0f} MB for weights ({', '.join(parts)})"


def _advice(ladder: Ladder, room: int, on_gpu: bool) -> str:
    """`room` is what the weights and the rest leave for the KV pool."""
    if room // MB * MB >= block_frames(ladder) * ladder.kv_layout().frame_bytes:
        return f"Give --kv-cache-mb {room // MB} or less."
    fixes, weights = [], sum(map(weight_bytes, ladder.rungs))
    for dtype in ("bfloat16", "int8", "int4"):
        fewer = [replace(rung, dtype=min(rung.dtype, dtype, key=WEIGHT_BYTES.__getitem__)) for rung in ladder.rungs]
        size = sum(map(weight_bytes, fewer))
        distinct = len({(rung.origin or id(rung.model), rung.dtype) for rung in fewer}) == len(fewer)
        if distinct and size < weights and room + weights - size >= SMALLEST_CPU_POOL_BYTES:
            fixes.append(f"use --dtype {dtype} ({size / MB:,.0f} MB of weights)")
            break
    if len(ladder.rungs) > 1:
        fixes.append("leave out a rung")
    elif len(ladder.top.spec.tiers) > 1:
        fixes.append("serve a lower tier alone (tierserve extract)")
    else:
        fixes.append("serve a smaller model")
    last = "use --device cpu" if on_gpu else "give the server more memory"
    advice = f"{', '.join(fixes)}, or {last}."
    return advice[0].upper() + advice[1:]
