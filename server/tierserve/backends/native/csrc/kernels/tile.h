// The register tile behind every product, attention's two included: some rows by two vectors of outputs.
//
// Outputs lie along the lanes, so each is summed by itself, in the order of its inputs. That is why a result
// does not depend on the rows that share its tile, or on the thread that computes it.
#pragma once

#include "formats.h"

namespace tierserve {
namespace {

// Two vectors make a narrow panel, so small matrices still divide evenly among threads, and a tall tile, so
// the few rows of a decoding step go through the weights once.
constexpr int kPanelOutputs = 2 * kLanes;

// Two places in memory that move on together.
struct Cursor {
  const char *left, *right;
  size_t pace;

  INLINE void advance() {
    left += pace;
    right += pace;
  }

  // Into L2, as what lies ahead is often larger than L1.
  INLINE void prefetch() {
    __builtin_prefetch(left, 0, 2);
    __builtin_prefetch(right, 0, 2);
    advance();
  }
};

template <class F, int rows>
struct Tile {
  typename F::Sum sums[rows][2];

  INLINE Tile() { UNROLL for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = typename F::Sum{}; }

  // Takes `inputs` values from each row of x, which are kGroupInputs apart. With each word it calls `prefetch`,
  // so that memory and arithmetic are busy at the same time.
  template <class Prefetch>
  INLINE void accumulate(const typename F::Input* x, int inputs, Cursor& weights, const Prefetch& prefetch) {
    _Pragma("GCC unroll 1") for (const auto* end = x + inputs; x < end; x += F::kDepth) {
      const Words left = read<Words>(weights.left), right = read<Words>(weights.right);
      prefetch();
      UNROLL for (int row = 0; row < rows; row++) {
        sums[row][0] = F::dot(sums[row][0], left, x + row * kGroupInputs);
        sums[row][1] = F::dot(sums[row][1], right, x + row * kGroupInputs);
      }
      weights.advance();
    }
  }

  INLINE void spill(float* to, size_t stride) const {
    UNROLL for (int row = 0; row < rows; row++) {
      store(to + row * stride, sums[row][0]);
      store(to + row * stride + kLanes, sums[row][1]);
    }
  }
};

// Calls body with `rows` as a constant of its type.
template <int most = kTileRows, class Body>
INLINE void with_rows(int rows, const Body& body) {
  if constexpr (most > 1)
    if (rows < most) return with_rows<most - 1>(rows, body);
  body(std::integral_constant<int, most>{});
}

}  // namespace
}  // namespace tierserve
