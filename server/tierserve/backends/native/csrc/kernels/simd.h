// Vectors of TIERSERVE_LANES lanes, in the vector extensions of GCC and Clang, and a little mathematics on them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#include "../model.h"

#if TIERSERVE_LANES > 4
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace tierserve {
namespace {  // each instruction set compiles a copy of its own

constexpr int kLanes = TIERSERVE_LANES;
constexpr float kLog2E = 1.44269504f;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

INLINE int least(int a, int b) { return a < b ? a : b; }

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float value) { return value - Floats{}; }

INLINE Ints lane_indices() {
  static constexpr int32_t indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(indices);
}

#if TIERSERVE_LANES == 16
INLINE __mmask16 first_lanes(int count) { return count > 0 ? (1 << count) - 1 : 0; }
INLINE Floats load_part(const float* from, int count, float rest) {
  return _mm512_mask_loadu_ps(splat(rest), first_lanes(count), from);
}
INLINE void store_part(float* to, Floats values, int count) { _mm512_mask_storeu_ps(to, first_lanes(count), values); }
#else
__attribute__((noinline, cold)) Floats load_part(const float* from, int count, float rest) {
  Floats values = splat(rest);
  for (int lane = 0; lane < count; lane++) values[lane] = from[lane];
  return values;
}
__attribute__((noinline, cold)) void store_part(float* to, Floats values, int count) {
  for (int lane = 0; lane < count; lane++) to[lane] = values[lane];
}
#endif

// Loads `count` floats, or a whole vector if there are more. The other lanes hold `rest`.
INLINE Floats load(const float* from, int count = kLanes, float rest = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return read<Floats>(from);
  return load_part(from, count, rest);
}

INLINE void store(float* to, Floats values, int count = kLanes) {
  if (__builtin_expect(count >= kLanes, 1)) return write(to, values);
  store_part(to, values, count);
}

// The build turns contraction off, so a sum rounds alike in every copy of a loop. This is the only fused operation.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if TIERSERVE_LANES == 16
  return _mm512_fmadd_ps(a, b, c);
#elif TIERSERVE_LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
  return a * b + c;
#endif
}

// Both give `b` if either is NaN.
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Combines a vector's halves, and the result's, until four lanes are left.
template <class Vector, class Combine>
INLINE auto fold_to_four(Vector x, Combine combine) {
  if constexpr (sizeof x == 16) {
    return x;
  } else {
    typedef std::remove_reference_t<decltype(x[0])> Half __attribute__((vector_size(sizeof x / 2)));
    Half halves[2];
    std::memcpy(halves, &x, sizeof x);
    return fold_to_four(combine(halves[0], halves[1]), combine);
  }
}

// Combines all lanes, in a fixed order.
template <class Vector, class Combine>
INLINE auto fold(Vector x, Combine combine) {
  const auto four = fold_to_four(x, combine);
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

template <class Vector>
INLINE auto sum_of(Vector x) {
  return fold(x, [](auto a, auto b) { return a + b; });
}

template <class Vector>
INLINE auto max_of(Vector x) {
  return fold(x, [](auto a, auto b) { return a > b ? a : b; });
}

// Adding this leaves the nearest integer in the low bits of a float.
constexpr float kRounder = 0x1.8p23f;

// 2^x within 2e-7, and exactly 0 below 2^-100, which keeps slow subnormal numbers out of later products.
// A NaN that arithmetic produced gives NaN.
INLINE Floats exp2(Floats x) {
  const Floats capped = smaller(splat(126), x), rounded = capped + kRounder, rest = capped - (rounded - kRounder);
  Floats series = splat(1.540353e-4f);  // Taylor's coefficients, ln(2)^n / n!
  UNROLL for (float coefficient : {1.333356e-3f, 9.618129e-3f, 5.550411e-2f, 0.2402265f, 0.6931472f, 1.f}) series =
      multiply_add(series, rest, splat(coefficient));
  return x < -100.f ? Floats{} : Floats(Words(series) + (Words(rounded) << 23));
}

INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp2(x * -kLog2E)); }

// GELU in its tanh form: x (1 + tanh u) / 2 is x sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
INLINE Floats gelu(Floats x) { return x * sigmoid(x * (1.59576912f + 0.07135482f * x * x)); }

// ln x of a positive, normal x = m 2^e, with m near 1: ln m = 2 artanh((m - 1) / (m + 1)).
INLINE Floats log(Floats x) {
  const Ints exponent = (Ints(x) - 0x3F3504F3) >> 23;  // those are the bits of sqrt(1/2)
  const Floats m = Floats(Words(x) - (Words(exponent) << 23)), t = (m - 1.f) / (m + 1.f);
  Floats series = splat(2.f / 9);
  UNROLL for (float coefficient : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) series =
      multiply_add(series, t * t, splat(coefficient));
  return multiply_add(to_floats(exponent), splat(0.69314718f), series * t);
}

// The bits of the nearest bfloat16, in the low half of each word.
INLINE Words to_bfloat16(Floats x) { return (Words(x) + 0x7FFF + ((Words(x) >> 16) & 1)) >> 16; }

// Each stores a whole vector in a narrower type, rounding to the nearest.
INLINE void narrow(float* to, Floats x) { store(to, x); }

INLINE void narrow(BFloat16* to, Floats x) {
#ifdef __AVX512BF16__
  write(to, _mm512_cvtneps_pbh(x));
#else
  write(to, __builtin_convertvector(to_bfloat16(x), Halves));
#endif
}

// Left to itself, GCC converts lane by lane.
INLINE void narrow(int8_t* to, Floats x) {
#if TIERSERVE_LANES == 16
  write(to, _mm512_maskz_cvtepi32_epi8(0xFFFF, __m512i(x + kRounder)));
#elif TIERSERVE_LANES == 8
  const __m256i words = _mm256_cvtps_epi32(x);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(shorts, shorts));
#else
  const Halves halves = __builtin_convertvector(Ints(x + kRounder), Halves);
  write(to, __builtin_convertvector(halves, Bytes));
#endif
}

// The bfloat16 in the low or the high half of each word.
INLINE Floats widen_half(Words x, bool high) { return Floats(high ? x & 0xFFFF0000 : x << 16); }

INLINE float widen(float x) { return x; }

INLINE float widen(BFloat16 x) {
  const uint32_t bits = uint32_t(x.bits) << 16;
  return read<float>(&bits);
}

}  // namespace
}  // namespace tierserve
