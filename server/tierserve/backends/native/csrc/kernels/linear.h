// Rows times a panel of weights.
#pragma once

#include "../kernels.h"
#include "tile.h"

namespace tierserve {
namespace {

// About what a core reads while one line comes from memory. From 4 to 8 KB is level on Zen 5, and makes a lone
// stream 8 to 15% faster than no prefetch.
constexpr size_t kPrefetchBytes = 6 << 10;

using Sums = float[kTileRows][kPanelOutputs];

template <class F, int rows>
__attribute__((noinline)) void multiply_tile(const Group* groups, int count, const char* words, const Operand& operand,
                                             int first_row, Cursor& upcoming, Sums& sums) {
  const auto* x = reinterpret_cast<const typename F::Input*>(operand.values) + size_t(first_row) * kGroupInputs;
  const size_t stride = operand.rows;
  Cursor weights{words, words + sizeof(Words), 2 * sizeof(Words)}, ahead = upcoming;
  Tile<F, rows> tile;
  if constexpr (F::kIntegerSums) {
    // The registers hold a group's integer sums, so the running totals stay in memory.
    Tile<Float32Format, rows>().spill(sums[0], kPanelOutputs);
    const Operand::Scale* scales = operand.scales + first_row;
    for (int group = 0; group < count; group++, x += stride * kGroupInputs, scales += stride) {
      UNROLL for (int row = 0; row < rows; row++) tile.sums[row][0] = tile.sums[row][1] = Ints{} + scales[row].bias;
      tile.accumulate(x, groups[group].size, weights, [&] { ahead.prefetch(); });
      asm volatile("" ::: "memory");  // or GCC keeps a second copy of the totals on the stack
      UNROLL for (int row = 0; row < rows; row++) {
        const Floats step = splat(scales[row].step);
        UNROLL for (int half = 0; half < 2; half++) {
          float* total = sums[row] + half * kLanes;
          store(total, multiply_add(to_floats(tile.sums[row][half]), step, load(total)));
        }
      }
    }
  } else {
    const auto* next_tile = x + rows * kGroupInputs;
    for (int group = 0; group < count; group++, x += stride * kGroupInputs) {
      // The hardware does not foresee the jump from group to group. This is worth 4% of a prefill.
      const auto* next = group + 1 < count ? x + stride * kGroupInputs : next_tile;
      tile.accumulate(x, groups[group].size, weights, [&] {
        ahead.prefetch();
        __builtin_prefetch(next);
        next += rows * F::kDepth;
      });
    }
    tile.spill(sums[0], kPanelOutputs);
  }
  upcoming = ahead;
}

// `output` is the panel's first, and `outputs` how many the block has from there on.
INLINE void finish(Epilogue epilogue, Floats left, Floats right, float* y, int output, int outputs) {
  if (epilogue == Epilogue::swiglu) return store(y + output / 2, left * sigmoid(left) * right, outputs / 2);
  if (epilogue == Epilogue::geglu) return store(y + output / 2, gelu(left) * right, outputs / 2);
  if (epilogue == Epilogue::add) {
    left += load(y + output, outputs);
    right += load(y + output + kLanes, outputs - kLanes);
  }
  store(y + output, left, outputs);
  store(y + output + kLanes, right, outputs - kLanes);
}

template <class F>
void multiply(const Matrix& matrix, const Patch& patch, const Operand& operand, const Buffer& y, const char* upcoming) {
  const Block& block = *patch.block;
  const char* panel = block.panel(patch.panel);
  const int output = block.start + patch.panel * kPanelOutputs;
  const int halved = pairs_outputs(matrix.epilogue);
  // Memory is read at a steady rate: tiles are of even height, and each prefetches its part of the upcoming panel.
  // A lone tile just reads ahead of itself, as that panel lies next.
  const int tiles = ceil_div(patch.rows, kTileRows);
  const size_t pace = 2 * ceil_div(sizeof(Words), tiles);
  if (tiles == 1) upcoming = panel + kPrefetchBytes;
  Cursor ahead{upcoming, upcoming + pace / 2, pace};
  const float* bias = block.bias ? block.bias + patch.panel * kPanelOutputs : nullptr;
  for (int tile = 0, first = patch.first_row; tile < tiles; tile++) {
    const int rows = (patch.first_row + patch.rows - first) / (tiles - tile);
    for (int row = first; row < first + rows; row++)
      for (int half = 0; half < 2; half++) __builtin_prefetch(y.row(row) + ((output + half * kLanes) >> halved), 1);
    alignas(kLineBytes) Sums sums;
    with_rows(rows, [&](auto height) {
      multiply_tile<F, height()>(matrix.groups.data(), block.groups, panel + 2 * sizeof(Floats), operand, first, ahead,
                                 sums);
    });
    const Floats left_scale = read<Floats>(panel), right_scale = read<Floats>(panel + sizeof(Floats));
    const Floats left_bias = bias ? load(bias) : Floats{}, right_bias = bias ? load(bias + kLanes) : Floats{};
    for (int row = 0; row < rows; row++)
      finish(matrix.epilogue, multiply_add(load(sums[row]), left_scale, left_bias),
             multiply_add(load(sums[row] + kLanes), right_scale, right_bias), y.row(first + row), output,
             block.stop - output);
    first += rows;
  }
}

}  // namespace
}  // namespace tierserve
