// Converts weights, once, and inputs, every step, to the form that the tile reads.
#pragma once

#include "../kernels.h"
#include "norm.h"
#include "quantize.h"
#include "tile.h"

namespace tierserve {
namespace {

// The scale at which x fits in int8, and with `pairs` the sum of each pair too. Its minimum keeps its inverse finite.
// Magnitudes are compared by their bits, so that a NaN counts as the largest and makes the scale NaN. Otherwise
// rounding to an integer would hide it.
template <bool pairs = false>
INLINE float step_for(const float* x, int count) {
  Ints largest = Ints(splat(1e-30f));
  const auto take = [&](Floats values) {
    const Ints bits = Ints(magnitude(values));
    largest = bits > largest ? bits : largest;
  };
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = load(x + i, count - i);
    take(values);
    if constexpr (pairs) take(values + Floats(Longs(values) >> 32));
  }
  const int32_t bits = max_of(largest);
  return read<float>(&bits) * (1.f / 127);
}

// The bytes of one group in a panel: a vector of scales, if it has any, and then its words. Each lane of the scales
// holds two in bfloat16: the left vector's output has the low half, and the right's the high half.
template <class F>
constexpr size_t group_bytes(int inputs) {
  return (F::kGroupScales + 2 * round_up(inputs, F::kStepInputs) / F::kWordWeights) * sizeof(Words);
}

// A weight's bits as they are stored. An integer type takes whole numbers.
template <class F>
INLINE Words encode(Floats weights) {
  if constexpr (F::kBits == 32)
    return Words(weights);
  else if constexpr (F::kBits == 16)
    return to_bfloat16(weights);
  else
    return (Words(weights + kRounder) + F::kOffset) & ((1 << F::kBits) - 1);
}

// The panel must be zeros to begin with.
template <class F>
void pack_panel(const Matrix& matrix, const Block& block, int panel, const float* weights) {
  const int outputs = least(kPanelOutputs, block.stop - block.start - panel * kPanelOutputs);
  Floats steps[2] = {splat(1), splat(1)};
  if constexpr (F::kBits == 8)
    for (int output = 0; output < outputs; output++) {
      const int lane = lane_of(matrix.epilogue, output, kPanelOutputs);
      steps[lane / kLanes][lane % kLanes] = step_for(weights + size_t(output) * block.inputs, block.inputs);
    }
  Words* packed = reinterpret_cast<Words*>(block.panel(panel));
  for (Floats step : steps) *packed++ = Words(block.scale * step);

  for (int index = 0; index < block.groups; index++) {
    const Group group = matrix.groups[index];
    Floats columns[2][kGroupInputs] = {};
    for (int output = 0; output < outputs; output++) {
      const int lane = lane_of(matrix.epilogue, output, kPanelOutputs);
      const float* from = weights + size_t(output) * block.inputs + group.start;
      float* to = reinterpret_cast<float*>(columns[lane / kLanes]) + lane % kLanes;
      for (int i = 0; i < group.size; i++) to[i * kLanes] = from[i];
    }
    if constexpr (F::kGroupScales)
      *packed++ = Words(quantize_group(columns[0], group.size)) >> 16 | Words(quantize_group(columns[1], group.size));
    for (int first = 0; first < round_up(group.size, F::kStepInputs); first += F::kWordWeights)
      for (int column = 0; column < 2; column++, packed++) {
        const Floats factor = 1 / steps[column];
        UNROLL for (int i = 0; i < F::kWordWeights; i++) *packed |=
            encode<F>(columns[column][first + i] * factor) << F::shift_of(i);
      }
  }
}

// Fills up with zeros as far as the tile reads.
template <class F>
INLINE void stage_group(const float* x, int count, typename F::Input* to, Operand::Scale& scale) {
  const int padded = round_up(count, F::kStepInputs);
  if constexpr (F::kIntegerSums) {
    const float step = step_for<F::kBoundsPairs>(x, count), factor = 1 / step;
    Floats total{};
    for (int i = 0; i < padded; i += kLanes) {
      const Floats scaled = load(x + i, count - i) * factor;
      narrow(to + i, scaled);
      total += nearest(scaled);
    }
    const auto four = fold_to_four(total * float(-F::kOffset), [](auto a, auto b) { return a + b; });
    scale = {step, F::bias({int32_t(four[0]), int32_t(four[1]), int32_t(four[2]), int32_t(four[3])})};
  } else {
    for (int i = 0; i < padded; i += kLanes) narrow(to + i, load(x + i, count - i));
    scale = {1, 0};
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
  const int groups = matrix.groups_of_tier[tier];
  if (const float* factors = matrix.input_factors[tier]) {
    const int inputs = matrix.groups[groups - 1].start + matrix.groups[groups - 1].size;
    for (int i = 0; i < inputs; i += kLanes)
      store(scratch + i, load(x + i, inputs - i) * load(factors + i, inputs - i), inputs - i);
    x = scratch;
  }
  for (int index = 0; index < groups; index++) {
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
