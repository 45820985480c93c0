// Converts weights, once, and inputs, every step, to the form that the tile reads.
#pragma once

#include <limits>

#include "../kernels.h"
#include "norm.h"
#include "tile.h"

namespace tierserve {
namespace {

// The value of one unit of the integer type that is to hold x. The floor keeps its inverse finite.
template <class Integer>
INLINE float step_for(const float* x, int count) {
  Floats largest = splat(1e-30f);
  for (int i = 0; i < count; i += kLanes) largest = larger(magnitude(load(x + i, count - i)), largest);
  return max_of(largest) * (1.f / std::numeric_limits<Integer>::max());
}

// Fills the last vector with zeros.
template <class T>
INLINE void convert(const float* x, int count, float factor, T* to) {
  for (int i = 0; i < count; i += kLanes) narrow(to + i, load(x + i, count - i) * factor);
}

template <class F>
void pack_panel(const Matrix& matrix, const Block& block, int panel, const float* weights) {
  const int outputs = least(kPanelOutputs, block.stop - block.start - panel * kPanelOutputs);
  for (int output = 0; output < outputs; output++, weights += block.inputs) {
    const int lane = lane_of(matrix.epilogue, output, kPanelOutputs);
    uint32_t* word = reinterpret_cast<uint32_t*>(block.panel(panel)) + lane;
    const float step = std::is_same_v<typename F::Weight, int8_t> ? step_for<int8_t>(weights, block.inputs) : 1;
    write(word, block.scale * step);
    for (int index = 0; index < block.groups; index++) {
      const Group group = matrix.groups[index];
      typename F::Weight narrowed[kGroupInputs];
      convert(weights + group.start, group.size, 1 / step, narrowed);
      for (int i = 0; i < group.size; i += F::kDepth)
        *(word += kPanelOutputs) = read<uint32_t>(narrowed + i) ^ (F::kWeightOffset * 0x01010101u);
    }
  }
}

template <class F>
INLINE void stage_group(const float* x, int count, typename F::Input* to, Operand::Scale& scale) {
  if constexpr (F::kIntegerSums) {
    const float step = step_for<typename F::Input>(x, count), factor = 1 / step;
    Floats total{};
    for (int i = 0; i < count; i += kLanes) {
      const Floats scaled = load(x + i, count - i) * factor;
      narrow(to + i, scaled);
      total += scaled + kRounder - kRounder;
    }
    scale = {step, F::kWeightOffset ? int32_t(sum_of(total) * -F::kWeightOffset) : 0};
  } else {
    convert(x, count, 1, to);
  }
}

template <class F>
void stage(const Matrix& matrix, const Norm* norm, int tier, const float* x, const Operand& operand, int row,
           float* scratch) {
  if (norm) {
    for (const Span& span : norm->spans[tier])
      normalise(x, span, norm->gains[tier], norm->centred, norm->epsilon, scratch);
    x = scratch;
  }
  for (int index = 0, groups = matrix.groups_of_tier[tier]; index < groups; index++) {
    const Group group = matrix.groups[index];
    const size_t slot = size_t(index) * operand.rows + row;
    auto* to = reinterpret_cast<typename F::Input*>(operand.values) + slot * kGroupInputs;
    // A constant size unrolls the usual case.
    if (group.size == kGroupInputs)
      stage_group<F>(x + group.start, kGroupInputs, to, operand.scales[slot]);
    else
      stage_group<F>(x + group.start, group.size, to, operand.scales[slot]);
  }
}

template <class T>
void pack_embedding(const float* values, int count, char* packed) {
  for (int i = 0; i < count; i += kLanes) {
    T narrowed[kLanes];
    narrow(narrowed, load(values + i, count - i));
    std::memcpy(packed + i * sizeof(T), narrowed, least(kLanes, count - i) * sizeof(T));
  }
}

template <class T>
void embed(const char* packed, int count, float scale, float* values) {
  for (int i = 0; i < count; i++) values[i] = widen(read<T>(packed + i * sizeof(T))) * scale;
}

}  // namespace
}  // namespace tierserve
