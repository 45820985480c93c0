#pragma once

#include "simd.h"

namespace tierserve {
namespace {

// y = gain * x normalised, over the span. Lanes count from the span's start, so a wider tier changes no bit.
inline void normalise(const float* x, Span span, const float* gain, bool centred, float epsilon, float* y) {
  const float count = float(span.stop - span.stats_start);
  float mean = 0;
  if (centred) {
    Floats total{};
    for (int i = span.stats_start; i < span.stop; i += kLanes) total += load(x + i, span.stop - i);
    mean = sum_of(total) / count;
  }
  Floats squares{};
  for (int i = span.stats_start; i < span.stop; i += kLanes) {
    const Floats deviation = load(x + i, span.stop - i, mean) - mean;
    squares = multiply_add(deviation, deviation, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_of(squares) / count + epsilon);
  for (int i = span.start; i < span.stop; i += kLanes) {
    const int left = span.stop - i;
    store(y + i, (load(x + i, left) - mean) * scale * load(gain + i, left), left);
  }
}

inline void add_norm(const Norm& norm, int tier, float* x, float* y) {
  for (const Span& span : norm.spans[tier]) {
    normalise(x, span, norm.gains[tier], norm.centred, norm.epsilon, x);
    for (int i = span.start; i < span.stop; i += kLanes) {
      const int left = span.stop - i;
      store(y + i, load(y + i, left) + load(x + i, left), left);
    }
  }
}

}  // namespace
}  // namespace tierserve
