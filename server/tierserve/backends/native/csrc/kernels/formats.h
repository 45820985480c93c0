// The table of formats: which instruction multiplies each type of weight, on each instruction set.
#pragma once

#include "instructions.h"

namespace tierserve {
namespace {

template <class Weight>
constexpr int kBitsOf = std::is_same_v<Weight, Int4> ? 4 : 8 * sizeof(Weight);

// Each lane of a vector holds one 32-bit word of one output's weights. Where the instruction takes wider weights
// than are stored, a word unpacks into several parts.
template <class WeightType, class Multiplier>
struct Format : Multiplier {
  using Weight = WeightType;
  using Multiplier::kDepth;
  static constexpr int kBits = kBitsOf<Weight>, kWordWeights = 32 / kBits, kParts = kWordWeights / kDepth;
  static constexpr int kStepInputs = kWordWeights > Multiplier::kLeastInputs ? kWordWeights : Multiplier::kLeastInputs;
  static constexpr bool kGroupScales = std::is_same_v<Weight, Int4>;

  // Added to each weight, where unpacking or the instruction needs it unsigned. Operand::Scale::bias takes it out.
  static constexpr int kOffset =
      Multiplier::kIntegerSums && (kParts > 1 || Multiplier::kUnsignedWeights) ? 1 << (kBits - 1) : 0;

  // Where in its word a weight lies. The parts are interleaved, so that one shift and one mask unpack each.
  static constexpr int shift_of(int index) { return (index % kDepth * kParts + index / kDepth) * kBits; }

  static INLINE Words part(Words word, int index) {
    if constexpr (kParts == 1)
      return word;
    else if constexpr (std::is_same_v<Weight, BFloat16>)
      return Words(widen_half(word, index));
    else if constexpr (!Multiplier::kIntegerSums)
      return Words(to_floats(Ints(word << (32 - kBits * (index + 1))) >> (32 - kBits)));
    else
      return word >> (4 * index) & 0x0F0F0F0F;
  }
};

// A format's weights once their parts have been written out, one to a word.
template <class F>
struct Unpacked : F {
  static constexpr int kWordWeights = F::kDepth, kParts = 1;
  static INLINE Words part(Words word, int) { return word; }
};

// Where no instruction takes a narrow type, its weights widen to float32 and the inputs stay exact.
template <class ForBFloat16 = FloatProduct, class ForInt8 = FloatProduct, class ForInt4 = ForInt8>
struct Entry {
  using Float32Format = Format<float, FloatProduct>;
  using BFloat16Format = Format<BFloat16, ForBFloat16>;
  using Int8Format = Format<int8_t, ForInt8>;
  using Int4Format = Format<Int4, ForInt4>;
};

#if defined(__AVX512BF16__)
using Formats = Entry<BFloat16Dot, ByteDot>;  // avx512
#elif defined(__AVX512VNNI__) || defined(__AVXVNNI__)
using Formats = Entry<FloatProduct, ByteDot>;  // avx512-vnni, avx-vnni
#elif defined(__AVX2__)
using Formats = Entry<FloatProduct, PairDot, NibbleDot>;  // avx512-bw, avx2
#elif defined(__ARM_FEATURE_MATMUL_INT8)
using Formats = Entry<FloatProduct, ByteMatrix>;  // neon-i8mm
#elif defined(__ARM_FEATURE_DOTPROD)
using Formats = Entry<FloatProduct, SignedByteDot>;  // neon-dot
#else
using Formats = Entry<>;  // portable
#endif

// A row takes two registers. Two more hold weights, one an input, and one a product.
#if defined(__AVX512F__)
constexpr int kTileRows = 12;
#elif defined(__AVX2__)
constexpr int kTileRows = 6;
#elif defined(__aarch64__)
constexpr int kTileRows = 8;
#else
constexpr int kTileRows = 4;  // SSE2 overwrites an operand, and so needs copies
#endif

}  // namespace
}  // namespace tierserve
