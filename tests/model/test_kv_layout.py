"""That the back ends keep to the layout is checked by tests/backends/shared_pool.py."""

import random
from collections import Counter

import pytest

from tierserve.model.config import parse_spec
from tierserve.model.kv_layout import KVLayout


def spec(layers, kv_heads, head_dim):
    shape = {"n_layers": layers, "n_heads": kv_heads, "n_kv_heads": kv_heads, "head_dim": head_dim}
    return parse_spec(shape | {"type": "llama", "vocab_size": 272, "base_width": 32, "ffn_hidden": 32})


@pytest.mark.parametrize("seed", range(50))
def test_pages_lie_inside_their_own_frame_and_never_overlap(seed):
    rng = random.Random(seed)
    rungs = [
        (
            spec(rng.randint(1, 12), rng.randint(1, 9), rng.choice([16, 48, 64, 80, 128])),
            rng.choice(["float32", "bfloat16", "int8"]),
        )
        for _ in range(rng.randint(1, 5))
    ]
    layout = KVLayout.of(rungs, frames=rng.randint(1, 7))
    cell = layout.cell_bytes
    for (layers, tile), paging in zip(layout.page_sizes, layout.pagings, strict=True):
        uses = Counter()
        for frame in range(layout.frames):
            for page in paging.pages([frame], len(paging.offsets)):
                assert 0 <= page < paging.page_limit
                for layer in range(layers):
                    start = (layer * paging.layer_stride + page) * tile
                    uses[start] += 1
                    # Frames are disjoint, so rungs that hold different frames cannot meet.
                    assert start // cell == (start + tile - 1) // cell
                    assert start // cell % layout.frames == frame
        assert set(uses.values()) == {1}
        # A kernel may be given any page number below the limit.
        assert ((layers - 1) * paging.layer_stride + paging.page_limit) * tile <= layout.pool_bytes


@pytest.mark.parametrize("heads", [1, 2, 3, 32])
def test_a_lone_models_frames_are_its_pages(heads):
    layout = KVLayout.of([(spec(5, heads, 64), "int8")], frames=9)
    assert layout.frame_bytes == 5 * 2 * 16 * 64 * 2
    assert layout.pagings[0].pages([7, 2], 2) == [7, 2]
    assert layout.pagings[0].page_limit == layout.pagings[0].layer_stride == 9


def test_frames_for_gives_the_fewest_that_hold_the_heads():
    paging = KVLayout.of([(spec(2, 7, 16), "int8"), (spec(5, 2, 32), "int8")], frames=20).pagings[0]
    assert len(paging.offsets) > 1
    for heads in range(1, 20):
        count = paging.frames_for(heads)
        assert len(paging.pages(list(range(count - 1)), heads)) < len(paging.pages(list(range(count)), heads)) == heads
