"""The forward pass in eager PyTorch, on any device: the reference for the fast back ends, and their fallback."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tierserve.backends import sampling
from tierserve.backends.base import Backends, Setup, single_model_layout
from tierserve.backends.batch import Batch, Ints, SamplingBatch, stairs
from tierserve.backends.forward import forward
from tierserve.backends.kv_pool import KVPool
from tierserve.backends.loading import PackedBlock, fill, float_type
from tierserve.backends.quantize import boosted_blocks, group_sizes
from tierserve.model.blocks import Angles, Attention, Block, Matrix, Network, Norm, Read
from tierserve.model.kv_layout import PAGE_TOKENS, KVLayout, blocks_for
from tierserve.model.spec import Activation, Spec

LARGEST_KV = 1e18  # a larger key or value is treated as not finite, since it could overflow even a masked score
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def load_torch(rungs: Sequence[tuple[Network, Setup]], layout: KVLayout) -> Backends:
    pool = KVPool.zeros(layout, rungs[0][1].device)
    return Backends([TorchBackend(*rung, pool, index) for index, rung in enumerate(rungs)], layout, pool.clear)


class TorchBackend:
    name = "torch"

    def __init__(self, network: Network, setup: Setup, pool: KVPool | None = None, rung: int = 0) -> None:
        self.network, self.setup = network, setup
        spec, dtype = network.spec, float_type(setup.dtype)
        self.embedding = _load(network.embedding(), dtype, setup.device)
        self.gain: Callable[[Read], Tensor] = cache(lambda read: _load(read(), torch.float32, setup.device))
        self.table: Callable[[Angles], Tensor] = cache(lambda angles: angles(setup.context(spec)).to(setup.device))
        self.cache = (pool or KVPool.zeros(single_model_layout(spec, setup), setup.device)).layers(rung, dtype)
        self.products = dict(each for matrix in (*network.trunk, network.readout) for each in _products(matrix, setup))

    @torch.no_grad()
    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        return forward(self.network, _EagerOperations(self, batch, previous))

    def sample(self, logits: Tensor, draws: SamplingBatch) -> Tensor:
        return sampling.sample(logits[:, : self.setup.sampled_ids], draws)


def _load(source: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    return fill(torch.empty(source.shape, dtype=dtype, device=device), source)


def _products(matrix: Matrix, setup: Setup) -> Iterator[tuple[Block, Callable[[Tensor], Tensor]]]:
    """Each block, with the function that multiplies by its weights and its scale."""
    sizes = group_sizes(matrix)
    for boosted in boosted_blocks(matrix, setup.dtype):
        block, weight, boosts = boosted
        if boosts is None:
            yield block, partial(_scaled_product, _load(weight, float_type(setup.dtype), setup.device), block.scale)
        else:
            packed = PackedBlock.empty(block, matrix.held_as(setup.dtype), sizes, setup.device).fill(boosted, sizes)
            yield block, partial(packed.product, places=packed.input_places(sizes))


def _scaled_product(weight: Tensor, scale: float, x: Tensor) -> Tensor:
    return F.linear(x, weight).float() * scale


def _normalise(spec: Spec, x: Tensor, stats: Tensor) -> Tensor:
    if spec.norm == "layer":
        mean = stats.mean(-1, keepdim=True)
        x, stats = x - mean, stats - mean
    return x * torch.rsqrt(stats.square().mean(-1, keepdim=True) + spec.norm_eps)


class _RunGroup(NamedTuple):
    """Runs of one tier and length, which attend in one call."""

    rows: Tensor  # [runs, length]
    kv_heads: int
    written: tuple[Tensor, Tensor]  # pages and offsets in them, [runs, kv_heads, length]
    read: tuple[Tensor, Tensor]  # likewise, [runs, kv_heads, context]
    visible: Tensor  # [runs, 1, length, context]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Stores the rows' keys and values, and attends.

        An attention mask does not hide NaN. A position whose KV is not finite would therefore spoil the positions
        before it, whose KV may be cached for other requests. So it is stored as zero for this call, and the outputs
        from that position on are set to NaN. Its value is then stored as NaN, so that later steps fail too.
        """
        k, v, group = k.transpose(1, 2), v.transpose(1, 2), q.shape[3]
        broken = ~(k.abs().maximum(v.abs()).amax(-1, keepdim=True) < LARGEST_KV)
        keys[self.written], values[self.written] = k.masked_fill(broken, 0), v.masked_fill(broken, 0)
        queries = q.flatten(2, 3).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(
            queries, keys[self.read], values[self.read], self.visible, scale=scale, enable_gqa=group > 1
        )
        values[self.written] = v.masked_fill(broken, torch.nan)
        tainted = (broken.cumsum(2) > 0)[:, :, None]
        return torch.unflatten(mixed, 1, (-1, group)).masked_fill(tainted, torch.nan).permute(0, 3, 1, 2, 4)


class _EagerOperations:
    """The operations for one batch. Activations are float32 and of the top tier's width. Lower tiers use a prefix."""

    def __init__(self, backend: TorchBackend, batch: Batch, previous: Tensor | None) -> None:
        self.backend, self.batch, self.spec = backend, batch, backend.network.spec
        self.stairs = stairs(batch.row_tiers, len(self.spec.tiers))
        self.tokens = self._indices(batch.tokens)
        if previous is not None:
            carried = self._indices(batch.carried)
            self.tokens = torch.where(carried >= 0, previous[carried].clamp(min=0), self.tokens)  # NOT_FINITE is id 0
        self.angle_rows = self._indices(batch.angle_rows(self.spec.short_context))
        alike = defaultdict(list)
        for run, shape in enumerate(zip(batch.tiers.tolist(), batch.lengths.tolist(), strict=True)):
            alike[shape].append(run)
        self.run_groups = {
            window: [self._run_group(runs, tier, length, window) for (tier, length), runs in alike.items()]
            for window in {layer.attention.window for layer in backend.network.layers}
        }

    def embed(self, table: Read, scale: float) -> Tensor:
        return self.backend.embedding[self.tokens].float() * scale

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._norm(x, norm, self.stairs)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._linear(x, matrix, self.stairs)

    def glu(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        y = self.linear(x, matrix)
        return ACTIVATIONS[activation](y[:, 0::2]) * y[:, 1::2]

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix, norm: Norm | None) -> Tensor:
        branch = self.linear(x, matrix)
        return residual + (self.norm(branch, norm) if norm else branch)

    def readout(self, x: Tensor, norm: Norm, matrix: Matrix) -> Tensor:
        outputs = stairs(self.batch.output_tiers, len(self.spec.tiers))
        return self._linear(self._norm(x[self._indices(self.batch.output_rows)], norm, outputs), matrix, outputs)

    def attend(self, records: Tensor, attention: Attention) -> Tensor:
        top = self.spec.tiers[-1]
        group = top.heads // top.kv_heads
        heads = records.view(len(records), top.kv_heads, -1, self.spec.head_dim)
        keys, values = self.backend.cache[attention.layer].unbind(1)
        angles = self.backend.table(attention.angles)[self.angle_rows, None, None]
        q = self._rotate(heads[:, :, :group], attention.q_gain, angles).to(keys.dtype)
        k = self._rotate(heads[:, :, group : group + 1], attention.k_gain, angles)[:, :, 0].to(keys.dtype)
        v = heads[:, :, group + 1].to(keys.dtype)
        y = torch.zeros_like(q)
        for run_group in self.run_groups[attention.window]:
            own = run_group.rows, slice(run_group.kv_heads)
            y[own] = run_group.attend(q[own], k[own], v[own], keys, values, attention.scale)
        return (y * heads[:, :, group + 2 :].sigmoid() if self.spec.gated_attention else y).flatten(1)

    def _run_group(self, runs: list[int], tier: int, length: int, window: int) -> _RunGroup:
        """Each run reads from the first page in its window."""
        skipped = np.maximum(self.batch.starts[runs] + 1 - window, 0) // PAGE_TOKENS
        starts = self.batch.starts[runs] - skipped * PAGE_TOKENS
        kv_heads = self.spec.tiers[tier].kv_heads
        table, firsts = (
            self._indices(self.batch.pages[self.batch.run_rows[runs], :kv_heads]),
            self._indices(skipped)[:, None, None],
        )

        def slots(positions: Tensor) -> tuple[Tensor, Tensor]:
            return table.take_along_dim(firsts + positions[:, None] // PAGE_TOKENS, 2), positions[:, None] % PAGE_TOKENS

        along = torch.arange(length, device=table.device)
        context = torch.arange(blocks_for(int(starts.max()) + length) * PAGE_TOKENS, device=table.device)
        rows = self._indices(self.batch.first_rows[runs])[:, None] + along
        positions = self._indices(starts)[:, None] + along
        distances = positions[:, None, :, None] - context
        # Slots past a run's end hold stale data, which may be NaN. The run's last position is read in their place.
        read = slots(context.minimum(positions[:, -1:]))
        return _RunGroup(rows, kv_heads, slots(positions), read, (distances >= 0) & (distances < window))

    def _rotate(self, heads: Tensor, gain: Read | None, angles: Tensor) -> Tensor:
        if gain is not None:
            heads = _normalise(self.spec, heads, heads) * self.backend.gain(gain).view(heads.shape[1:])
        (first, second), (cos, sin) = heads.chunk(2, -1), angles.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def _norm(self, x: Tensor, norm: Norm, counts: Ints) -> Tensor:
        y = torch.zeros_like(x)
        for tier, (spans, gain) in enumerate(zip(norm.spans, norm.gains, strict=True)):
            rows = slice(counts[tier + 1], counts[tier])
            if rows.start < rows.stop:
                parts = [
                    _normalise(self.spec, x[rows, s.start : s.stop], x[rows, s.stats_start : s.stop]) for s in spans
                ]
                y[rows, : spans[-1].stop] = torch.cat(parts, -1) * self.backend.gain(gain)
        return y

    def _linear(self, x: Tensor, matrix: Matrix, counts: Ints) -> Tensor:
        y = torch.zeros(len(x), matrix.outputs, device=x.device)
        x = x.to(self.backend.cache.dtype)
        for block in matrix.blocks:
            rows = slice(counts[block.tiers.stop], counts[block.tiers.start])
            if rows.start < rows.stop:
                y[rows, block.start : block.stop] = self.backend.products[block](x[rows, : block.inputs])
                if block.bias:
                    y[rows, block.start : block.stop] += self.backend.gain(block.bias)
        return y

    def _indices(self, array: Ints) -> Tensor:
        return torch.tensor(array, dtype=torch.long, device=self.backend.setup.device)
