// Rows times a panel of weights.
#pragma once

#include "../kernels.h"
#include "pack.h"

namespace tierserve {
namespace {

// About what a core reads while one line comes from memory. On Zen 5, anything from 4 to 8 KB makes a single
// stream 8 to 15% faster than no prefetch.
constexpr size_t kPrefetchBytes = 6 << 10;

// With this many tiles, it pays to unpack each weight once for all of them, a stretch at a time that stays in L1.
constexpr int kTilesToUnpack = 6;
constexpr size_t kUnpackedBytes = 256 * sizeof(Words);

using Totals = float[kPanelOutputs];

// Consecutive groups of a panel.
struct Stretch {
  const Group* groups;
  int first, count;
  const Words* words;
};

// Where the tiles of a patch are in their prefetching, and how far it moves with each step.
struct Lookahead {
  const char* at;
  size_t pace;
};

struct PanelCursor {
  const Words* at;
  Lookahead ahead;

  INLINE Words word(int index, int column) const { return at[2 * index + column]; }

  INLINE void advance(int words) {
    at += 2 * words;
    prefetch(ahead.at);
    if (2 * sizeof(Words) > kLineBytes) prefetch(ahead.at + ahead.pace / 2);
    ahead.at += ahead.pace;
  }

  INLINE const Words* take_scales() {
    prefetch(ahead.at);
    ahead.at += ahead.pace / 2;
    return at++;
  }
};

// The hardware prefetcher does not predict the jump from group to group.
template <int rows, class Input>
INLINE void prefetch_inputs(const Input* x) {
  UNROLL for (int i = 0; i < rows * kGroupInputs; i += kLineBytes / sizeof(Input)) __builtin_prefetch(x + i);
}

// Adds a stretch's products to the rows' totals.
template <class F, int rows>
__attribute__((noinline)) void multiply_tile(const Stretch& stretch, const Operand& operand, int first_row,
                                             Lookahead& ahead, Totals* totals) {
  const size_t stride = operand.rows, slot = stretch.first * stride + first_row;
  const auto* x = reinterpret_cast<const typename F::Input*>(operand.values) + slot * kGroupInputs;
  const Group *group = stretch.groups + stretch.first, *end = group + stretch.count;
  PanelCursor weights{stretch.words, ahead};
  Tile<F, rows> tile;
  if constexpr (F::kIntegerSums || F::kGroupScales) {
    // The registers hold a group's sums, so the running totals stay in memory.
    const Operand::Scale* scales = operand.scales + slot;
    for (; group < end; group++, x += stride * kGroupInputs, scales += stride) {
      const Words* group_scales = F::kGroupScales ? weights.take_scales() : weights.at;
      UNROLL for (int row = 0; row < rows; row++) tile.sums[row][0] = tile.sums[row][1] =
          typename F::Sum(Ints{} + scales[row].bias);
      prefetch_inputs<rows>(x + stride * kGroupInputs);
      F::open(tile.sums);
      tile.accumulate(x, group->size, weights);
      F::close(tile.sums);
      asm volatile("" ::: "memory");  // or GCC keeps a second copy of the totals on the stack
      const Floats factors[] = {widen_half(*group_scales, 0), widen_half(*group_scales, 1)};
      UNROLL for (int row = 0; row < rows; row++) {
        const Floats step = splat(scales[row].step);
        UNROLL for (int column = 0; column < 2; column++) {
          const Floats sum = __builtin_convertvector(tile.sums[row][column], Floats);
          float* total = totals[row] + column * kLanes;
          store(total, multiply_add(sum, F::kGroupScales ? step * factors[column] : step, load(total)));
        }
      }
    }
  } else {
    tile.fill(totals[0], kPanelOutputs);
    for (; group < end; group++, x += stride * kGroupInputs) {
      prefetch_inputs<rows>(x + stride * kGroupInputs);
      tile.accumulate(x, group->size, weights);
    }
    tile.spill(totals[0], kPanelOutputs);
  }
  ahead = weights.ahead;
}

// Gives the end of what it read.
template <class F>
INLINE const Words* unpack(const Stretch& stretch, Words* to) {
  const Words* from = stretch.words;
  for (int group = stretch.first; group < stretch.first + stretch.count; group++) {
    if constexpr (F::kGroupScales) *to++ = *from++;
    for (int i = 0, size = stretch.groups[group].size; i < size; i += F::kWordWeights, from += 2) {
      const Words left = from[0], right = from[1];
      UNROLL for (int part = 0; part < F::kParts; part++) *to++ = F::part(left, part), *to++ = F::part(right, part);
    }
  }
  return from;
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

// Takes every row of the patch through a stretch, in tiles of even height, and finishes them if it is the last.
template <class F>
INLINE void sweep(const Matrix& matrix, const Patch& patch, const Stretch& stretch, const Operand& operand,
                  const Buffer& y, Lookahead& ahead, Totals* totals) {
  const Block& block = *patch.block;
  const bool first = stretch.first == 0, last = stretch.first + stretch.count == block.groups;
  const int output = block.start + patch.panel * kPanelOutputs, halved = pairs_outputs(matrix.epilogue);
  for (int tiles = ceil_div(patch.rows, kTileRows), done = 0, rows; tiles > 0; tiles--, done += rows, totals += rows) {
    rows = (patch.rows - done) / tiles;
    const int first_row = patch.first_row + done;
    for (int row = 0; row < rows; row++)
      for (int column = 0; column < 2; column++) {
        if (first) store(totals[row] + column * kLanes, Floats{});
        if (last) __builtin_prefetch(y.row(first_row + row) + ((output + column * kLanes) >> halved), 1);
      }
    with_rows(rows, [&](auto height) { multiply_tile<F, height()>(stretch, operand, first_row, ahead, totals); });
    if (!last) continue;
    const Floats* scales = reinterpret_cast<const Floats*>(block.panel(patch.panel));
    const float* bias = block.bias ? block.bias + patch.panel * kPanelOutputs : nullptr;
    const Floats left_bias = bias ? load(bias) : Floats{}, right_bias = bias ? load(bias + kLanes) : Floats{};
    for (int row = 0; row < rows; row++)
      finish(matrix.epilogue, multiply_add(load(totals[row]), scales[0], left_bias),
             multiply_add(load(totals[row] + kLanes), scales[1], right_bias), y.row(first_row + row), output,
             block.stop - output);
  }
}

// Memory is read at a steady rate, as each tile prefetches its part of the upcoming panel.
template <class F>
void multiply(const Matrix& matrix, const Patch& patch, const Operand& operand, const Buffer& y, const char* upcoming) {
  const Block& block = *patch.block;
  const char* panel = block.panel(patch.panel);
  const int tiles = ceil_div(patch.rows, kTileRows);
  if (tiles == 1) upcoming = panel + kPrefetchBytes;  // one tile prefetches just ahead: the next panel is adjacent
  Lookahead ahead{upcoming, size_t(2) * ceil_div(F::kStepInputs / F::kWordWeights * sizeof(Words), tiles)};
  Stretch stretch{matrix.groups.data(), 0, block.groups, reinterpret_cast<const Words*>(panel) + 2};
  alignas(kLineBytes) Totals totals[kBandRows];

  if constexpr (F::kParts > 1) {
    if (tiles >= kTilesToUnpack) {
      constexpr int most = kUnpackedBytes / (F::kParts * group_bytes<F>(kGroupInputs));
      Words unpacked[kUnpackedBytes / sizeof(Words)];
      for (; stretch.first < block.groups; stretch.first += most) {
        stretch.count = least(most, block.groups - stretch.first);
        const Words* end = unpack<F>(stretch, unpacked);
        const Stretch ready{stretch.groups, stretch.first, stretch.count, unpacked};
        sweep<Unpacked<F>>(matrix, patch, ready, operand, y, ahead, totals);
        stretch.words = end;
      }
      return;
    }
  }
  sweep<F>(matrix, patch, stretch, operand, y, ahead, totals);
}

}  // namespace
}  // namespace tierserve
