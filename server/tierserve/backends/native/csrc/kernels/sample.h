// sampling.py's sample, in a few passes over the logits and with no sort.
#pragma once

#include "../kernels.h"
#include "simd.h"

namespace tierserve {
namespace {

constexpr int kNotFinite = -1;  // sampling.py's NOT_FINITE

INLINE Words scramble(Words words) {
  words = (words ^ (words >> 16)) * 0x85EBCA6B;
  words = (words ^ (words >> 13)) * 0xC2B2AE35;
  return words ^ (words >> 16);
}

INLINE Floats gumbel_noise(uint64_t key, int first_id) {
  const Words words = scramble(scramble(Words(lane_indices() + first_id) ^ uint32_t(key)) + uint32_t(key >> 32));
  return -log(-log((to_floats(Ints(words >> 9)) + 0.5f) * 0x1p-23f));
}

// The first id at which value(id) is largest. It is a valid id even if all values are NaN.
template <class Value>
INLINE int argmax(int ids, const Value& value) {
  Floats best = splat(-INFINITY);
  Ints best_ids{};
  for (int i = 0; i < ids; i += kLanes) {
    const Floats values = value(i);
    best_ids = values > best ? lane_indices() + i : best_ids;
    best = larger(values, best);
  }
  return -max_of(best == max_of(best) ? -best_ids : Ints{} - ids);
}

// A floor that keeps the k highest scores and their ties. Scores are at most 0, so the bits of their
// magnitudes are in order, and a bisection on those ends within 31 passes.
inline float top_k_floor(const float* scores, int ids, int k) {
  const auto floor_at = [](int32_t bits) { return -read<float>(&bits); };
  int32_t low = 0, high = 0x7F800000;  // infinity
  while (low < high) {
    const int32_t middle = low + (high - low) / 2;
    Ints counts{};
    for (int i = 0; i < ids; i += kLanes) counts -= load(scores + i) >= floor_at(middle);
    const int kept = sum_of(counts);
    if (kept == k) return floor_at(middle);
    if (kept > k)
      high = middle;
    else
      low = middle + 1;
  }
  return floor_at(low);
}

inline float mass_from(const float* scores, const float* masses, int ids, float floor) {
  Floats total{};
  for (int i = 0; i < ids; i += kLanes) total += load(scores + i) >= floor ? load(masses + i) : Floats{};
  return sum_of(total);
}

inline int sample(const float* logits, int ids, const Draw& draw, float* scratch) {
  const auto logit = [&](int i) { return load(logits + i, ids - i, -INFINITY); };
  const int likeliest = argmax(ids, [&](int i) { return smaller(logit(i), splat(INFINITY)); });  // a NaN wins
  if (!__builtin_isfinite(logits[likeliest])) return kNotFinite;
  if (draw.temperature == 0) return likeliest;

  const size_t padded = round_up(ids, kLanes);
  float *scores = scratch, *noisy = scratch + padded, *masses = scratch + 2 * padded;
  for (int i = 0; i < ids; i += kLanes) {
    const Floats score = (logit(i) - logits[likeliest]) / draw.temperature;
    store(scores + i, score);
    store(noisy + i, score + gumbel_noise(draw.key, i));
    if (draw.top_p < 1) store(masses + i, exp2(score * kLog2E));
  }
  float floor = 0 < draw.top_k && draw.top_k < ids ? top_k_floor(scores, ids, draw.top_k) : -INFINITY;
  const float nucleus = draw.top_p < 1 ? draw.top_p * mass_from(scores, masses, ids, floor) : INFINITY;
  floor = __builtin_fmaxf(floor, __builtin_logf(draw.min_p));

  // The winner is in the nucleus if the ids above it do not fill it. If they do, nothing at or below it is in
  // either, and the floor rises past it. A round succeeds with a chance of top_p at least.
  for (;;) {
    const int winner =
        argmax(ids, [&](int i) { return load(scores + i) >= floor ? load(noisy + i) : splat(-INFINITY); });
    if (!(scores[winner] >= floor)) return likeliest;
    if (!(draw.top_p < 1) || scores[winner] == 0) return winner;
    floor = __builtin_nextafterf(scores[winner], 0);
    if (mass_from(scores, masses, ids, floor) < nucleus) return winner;
  }
}

}  // namespace
}  // namespace tierserve
