// How each instruction set multiplies each type of weight. This file holds all that differs between them.
//
// A format's `dot` adds, to each lane of a sum, the weights in that lane's word times as many inputs.
#pragma once

#include <type_traits>

#include "simd.h"

namespace tierserve {
namespace {

template <class WeightType, class InputType, int32_t offset = 0>
struct Format {
  using Weight = WeightType;
  using Input = InputType;
  static constexpr int kDepth = sizeof(uint32_t) / sizeof(Weight);
  static constexpr bool kIntegerSums = std::is_integral_v<Input>;
  static constexpr int32_t kWeightOffset = offset;  // added to each stored weight
  using Sum = std::conditional_t<kIntegerSums, Ints, Floats>;
};

// Where no instruction takes the narrow type, weights widen to float32 and the inputs stay exact.
template <class Weight>
struct Widened : Format<Weight, float> {
  static INLINE Floats part(Words word, int index) {
    if constexpr (std::is_same_v<Weight, int8_t>) return to_floats(Ints(word << (24 - 8 * index)) >> 24);
    if constexpr (std::is_same_v<Weight, BFloat16>) return Floats(index ? word & 0xFFFF0000 : word << 16);
    return Floats(word);
  }

  static INLINE Floats dot(Floats sum, Words word, const float* x) {
    UNROLL for (int index = 0; index < Widened::kDepth; index++) sum =
        multiply_add(part(word, index), splat(x[index]), sum);
    return sum;
  }
};

using Float32Format = Widened<float>;

#if TIERSERVE_LANES == 16

constexpr int kTileRows = 12;  // 24 sums, 2 weights and an input, in 32 registers

// Both are in assembly because GCC 12 copies the sum to another register and back around the intrinsics.
struct BFloat16Format : Format<BFloat16, BFloat16> {
  static INLINE Floats dot(Floats sum, Words word, const BFloat16* x) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(word), "v"(Words{} + read<uint32_t>(x)));
    return sum;
  }
};

// VNNI wants one side unsigned. Operand::Scale::bias takes the weights' offset out again.
struct Int8Format : Format<int8_t, int8_t, 128> {
  static INLINE Ints dot(Ints sum, Words word, const int8_t* x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(word), "v"(Words{} + read<uint32_t>(x)));
    return sum;
  }
};

#elif TIERSERVE_LANES == 8

constexpr int kTileRows = 5;  // 10 sums, 4 widened weights and an input, in 16 registers

using BFloat16Format = Widened<BFloat16>;

// AVX2's byte product saturates unless signs are moved about, which costs more than widening to 16 bits does.
// A word's even and odd bytes widen in place, so `narrow` orders each four inputs as 0, 2, 1, 3.
INLINE void narrow(int16_t* to, Floats x) {
  const Halves halves = __builtin_convertvector(Ints(x + kRounder), Halves);
  write(to, __builtin_shufflevector(halves, halves, 0, 2, 1, 3, 4, 6, 5, 7));
}

struct Int8Format : Format<int8_t, int16_t> {
  static INLINE Ints dot(Ints sum, Words word, const int16_t* x) {
    const __m256i even = _mm256_srai_epi16(_mm256_slli_epi16(__m256i(word), 8), 8);
    const __m256i odd = _mm256_srai_epi16(__m256i(word), 8);
    sum += Ints(_mm256_madd_epi16(even, _mm256_set1_epi32(read<int32_t>(x))));
    asm("" : "+x"(sum));  // or GCC adds the two products first, and runs out of registers
    return sum + Ints(_mm256_madd_epi16(odd, _mm256_set1_epi32(read<int32_t>(x + 2))));
  }
};

#else

#ifdef __aarch64__
constexpr int kTileRows = 8;  // 16 sums, up to 8 widened weights and the inputs, in 32 registers
#else
constexpr int kTileRows = 4;  // 8 sums leave half of SSE2's 16 registers for the widened weights
#endif

using BFloat16Format = Widened<BFloat16>;
using Int8Format = Widened<int8_t>;

#endif

}  // namespace
}  // namespace tierserve
