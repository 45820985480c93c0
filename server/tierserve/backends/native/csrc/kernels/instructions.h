// The instructions that multiply. Each adds, to each lane of a sum, the `kDepth` weights in that lane times as many
// inputs. Those of x86 are in assembly, because GCC copies the sum to another register and back around intrinsics.
#pragma once

#include <type_traits>

#include "simd.h"

namespace tierserve {
namespace {

template <class Self, class InputType, int depth>
struct Instruction {
  using Input = InputType;
  static constexpr int kDepth = depth;
  static constexpr int kLeastInputs = depth;  // that `add` takes at once
  static constexpr bool kIntegerSums = std::is_integral_v<Input>;
  static constexpr bool kUnsignedWeights = kIntegerSums;
  static constexpr bool kBoundsPairs = false;  // whether inputs 2i and 2i + 1 must sum to 128 or less
  using Sum = std::conditional_t<kIntegerSums, Ints, Floats>;

  // `weights(part, column)` is the vector for inputs [part * kDepth, (part + 1) * kDepth) of a column of sums.
  template <int parts, int rows, int columns, class Weights>
  static INLINE void add(Sum (&sums)[rows][columns], const Weights& weights, const Input* x) {
    UNROLL for (int part = 0; part < parts; part++, x += depth) {
      Words vectors[columns];
      UNROLL for (int column = 0; column < columns; column++) vectors[column] = weights(part, column);
      UNROLL for (int row = 0; row < rows; row++) {
        const Words inputs = Words{} + read<uint32_t>(x + row * kGroupInputs);
        UNROLL for (int column = 0; column < columns; column++) sums[row][column] =
            Self::dot(sums[row][column], vectors[column], inputs);
      }
    }
  }

  // What an integer sum starts from, given the amounts that each fourth input is to add to it.
  static INLINE int32_t bias(const int32_t (&amounts)[4]) { return amounts[0] + amounts[1] + amounts[2] + amounts[3]; }

  // Before and after a group, for an instruction that does not keep one whole sum in each lane.
  template <int rows>
  static INLINE void open(Sum (&)[rows][2]) {}
  template <int rows>
  static INLINE void close(Sum (&)[rows][2]) {}
};

struct FloatProduct : Instruction<FloatProduct, float, 1> {
  static INLINE Floats dot(Floats sum, Words weights, Words x) {
#ifdef __AVX2__
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    return sum;
#else
    return multiply_add(Floats(weights), Floats(x), sum);
#endif
  }
};

#ifdef __AVX2__

struct BFloat16Dot : Instruction<BFloat16Dot, BFloat16, 2> {
  static INLINE Floats dot(Floats sum, Words weights, Words x) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    return sum;
  }
};

// VNNI.
struct ByteDot : Instruction<ByteDot, int8_t, 4> {
  static INLINE Ints dot(Ints sum, Words weights, Words x) {
#ifdef __AVXVNNI__
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(x));
#else
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
#endif
    return sum;
  }
};

// vpmaddwd by these adds the two halves of each lane. They stay in memory, as AVX2 has no register to spare.
constexpr Words kOnes = Words{} + 0x00010001;

// Without VNNI, each two products are summed in 16 bits. That is exact if the two inputs' sum fits in a byte, which
// costs the inputs a fifth of a bit, and is a fifth faster than widening the weights.
struct PairDot : Instruction<PairDot, int8_t, 4> {
  static constexpr bool kBoundsPairs = true;

  static INLINE Ints dot(Ints sum, Words weights, Words x) {
    Words product;
    asm volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(product)
        : "v"(weights), "v"(x), "m"(kOnes));
    return sum;
  }
};

// With four-bit weights a whole group is summed in 16 bits. Each half of a lane takes two of every four inputs, and
// ends within 32 * 8 * 127 of zero. It may wrap around on the way.
struct NibbleDot : Instruction<NibbleDot, int8_t, 4> {
  static_assert(kGroupInputs <= 64);

  static INLINE Ints dot(Ints sum, Words weights, Words x) {
    Words product;
    asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(weights), "v"(x));
    return sum;
  }

  static INLINE int32_t bias(const int32_t (&amounts)[4]) {
    return int32_t(uint16_t(amounts[0] + amounts[1]) | uint32_t(amounts[2] + amounts[3]) << 16);
  }

  template <int rows>
  static INLINE void close(Ints (&sums)[rows][2]) {
    UNROLL for (auto& row : sums) UNROLL for (Ints& sum : row) asm("vpmaddwd %1, %0, %0" : "+v"(sum) : "m"(kOnes));
  }
};

#endif
#ifdef __ARM_FEATURE_DOTPROD

struct SignedByteDot : Instruction<SignedByteDot, int8_t, 4> {
  static constexpr bool kUnsignedWeights = false;

  static INLINE Ints dot(Ints sum, Words weights, Words x) {
    return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(weights), int8x16_t(x)));
  }
};

#endif
#ifdef __ARM_FEATURE_MATMUL_INT8

// i8mm multiplies two rows by two outputs, over eight inputs. So within a group, the sums of two rows trade halves:
// the first has both rows' first two outputs. A row that has no partner takes the dot product.
struct ByteMatrix : SignedByteDot {
  static constexpr int kLeastInputs = 8;

  template <int parts, int rows, class Weights>
  static INLINE void add(Ints (&sums)[rows][2], const Weights& weights, const int8_t* x) {
    static_assert(parts == 2);
    UNROLL for (int column = 0; column < 2; column++) {
      const uint32x4_t first = uint32x4_t(weights(0, column)), second = uint32x4_t(weights(1, column));
      const int8x16_t outputs[] = {int8x16_t(vzip1q_u32(first, second)), int8x16_t(vzip2q_u32(first, second))};
      UNROLL for (int row = 0; row < rows / 2 * 2; row++) {
        const int8_t* pair = x + row / 2 * 2 * kGroupInputs;
        const int8x16_t inputs = vcombine_s8(vld1_s8(pair), vld1_s8(pair + kGroupInputs));
        sums[row][column] = Ints(vmmlaq_s32(int32x4_t(sums[row][column]), inputs, outputs[row % 2]));
      }
    }
    if constexpr (rows % 2)
      SignedByteDot::add<parts>(reinterpret_cast<Ints(&)[1][2]>(sums[rows - 1]), weights,
                                x + (rows - 1) * kGroupInputs);
  }

  template <int rows>
  static INLINE void open(Ints (&sums)[rows][2]) {
    UNROLL for (int row = 0; row + 1 < rows; row += 2) UNROLL for (int column = 0; column < 2; column++) {
      const int64x2_t upper = int64x2_t(sums[row][column]), lower = int64x2_t(sums[row + 1][column]);
      sums[row][column] = Ints(vzip1q_s64(upper, lower));
      sums[row + 1][column] = Ints(vzip2q_s64(upper, lower));
    }
  }

  template <int rows>
  static INLINE void close(Ints (&sums)[rows][2]) {
    open(sums);
  }
};

#endif

}  // namespace
}  // namespace tierserve
