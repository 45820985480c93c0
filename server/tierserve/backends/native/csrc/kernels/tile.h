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

// Into L2, as what lies ahead is often larger than L1.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// `Weights` is a cursor: `word(index, column)` reads ahead of it, and `advance(words)` moves it on. That also
// prefetches, so that memory and arithmetic are busy at the same time.
template <class F, int rows, int columns = 2>
struct Tile {
  typename F::Sum sums[rows][columns];

  INLINE Tile() { UNROLL for (auto& row : sums) UNROLL for (auto& sum : row) sum = typename F::Sum{}; }

  // Takes `inputs` values, one at least, from each row of x. The rows are kGroupInputs apart.
  template <class Weights>
  INLINE void accumulate(const typename F::Input* x, int inputs, Weights& weights) {
    const auto part = [&](int index, int column) __attribute__((always_inline)) {
      return F::part(weights.word(index / F::kParts, column), index % F::kParts);
    };
    const auto* end = x + inputs;
    _Pragma("GCC unroll 1") do {
      F::template add<F::kStepInputs / F::kDepth>(sums, part, x);
      weights.advance(F::kStepInputs / F::kWordWeights);
      x += F::kStepInputs;
      asm("" : "+r"(x));  // or GCC keeps several counters, and runs out of registers
    }
    while (x < end);
  }

  INLINE void fill(const float* from, size_t stride) {
    UNROLL for (int row = 0; row < rows; row++) UNROLL for (int column = 0; column < columns; column++)
        sums[row][column] = load(from + row * stride + column * kLanes);
  }

  INLINE void spill(float* to, size_t stride) const {
    UNROLL for (int row = 0; row < rows; row++) UNROLL for (int column = 0; column < columns; column++)
        store(to + row * stride + column * kLanes, sums[row][column]);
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
