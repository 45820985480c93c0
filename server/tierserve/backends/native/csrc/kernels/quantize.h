// backends/quantize.py's int4, for a vector of outputs at a time.
#pragma once

#include "simd.h"

namespace tierserve {
namespace {

INLINE Floats nearest(Floats x) { return x + kRounder - kRounder; }
INLINE Floats nearest_level(Floats x) { return nearest(smaller(larger(x, splat(-8)), splat(7))); }

// The scale that best fits a group, where each lane is an output. The sums are of whole numbers below 2^24, so they
// are exact, and every processor finds the same scale.
inline Floats search_scale(const Floats* weights, int count) {
  Floats highest = splat(1e-30f), lowest{};
  for (int i = 0; i < count; i++) highest = larger(weights[i], highest), lowest = smaller(weights[i], lowest);
  const Floats unit = (highest >= -lowest ? highest : lowest) * (1.f / 1024), inverse = 1 / unit;
  Floats units[kGroupInputs], importances[kGroupInputs];
  for (int i = 0; i < count; i++) {
    units[i] = nearest(weights[i] * inverse);
    importances[i] = 1 + nearest(units[i] * units[i] * 0x1p-16f);
  }
  Floats best_gain{}, best_fit{};
  for (float peak_level : {7.f, 7.5f, 8.f, 8.25f, 8.5f, 9.f}) {
    Floats products{}, squares{};
    for (int i = 0; i < count; i++) {
      const Floats level = nearest_level(units[i] * (peak_level / -1024)), weighted = importances[i] * level;
      products += weighted * units[i];
      squares += weighted * level;
    }
    const Floats fit = products / larger(squares, splat(1)), gain = fit * products;
    best_fit = gain > best_gain ? fit : best_fit;
    best_gain = larger(gain, best_gain);
  }
  return Floats(to_bfloat16(best_fit * unit) << 16);
}

// Replaces the weights by their levels, from -8 to 7, and gives the scale.
inline Floats quantize_group(Floats* weights, int count) {
  const Floats scale = search_scale(weights, count), inverse = scale == 0 ? Floats{} : 1 / scale;
  for (int i = 0; i < count; i++) weights[i] = nearest_level(weights[i] * inverse);
  return scale;
}

}  // namespace
}  // namespace tierserve
