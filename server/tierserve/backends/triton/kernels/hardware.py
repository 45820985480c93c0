"""The two operations that work differently on a GPU and in Triton's interpreter."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
PREFETCH_BYTES = tl.constexpr(16384)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Gives total + a @ b. float32 operands are not rounded to TF32."""
    if INTERPRETED:  # the interpreter would multiply the bit patterns of bfloat16 as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def prefetch(start: tl.tensor, stop: tl.tensor) -> None:
    """Asks Hopper's copy engine to bring the whole 16-byte words between two pointers into the L2 cache."""
    first, last = (start.to(tl.int64) + 15) & -16, stop.to(tl.int64) & -16
    size = (last - first).to(tl.int32)
    for done in range(0, size, PREFETCH_BYTES):
        tl.inline_asm_elementwise(
            """{
            .reg .pred leader;
            mov.u32 $0, %tid.x;
            setp.eq.u32 leader, $0, 0;
            @leader cp.async.bulk.prefetch.L2.global [$1], $2;
            }""",
            "=&r,l,r",
            [first + done, tl.minimum(size - done, PREFETCH_BYTES)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
