// What the NEON sets share: all but their dot products.
#pragma once

#include <arm_neon.h>

#include "kernels/tiles/vector.h"

namespace nibble {
namespace {

struct ArmFloats : Vectors<4> {
  // The intrinsics' own types, since GCC copies a register to convert from a look-alike.
  using Floats = float32x4_t;
  using Ints = int32x4_t;

  static constexpr int kFloatRows = 6, kFloatSums = 24;
  static constexpr bool kFollowsStreams = true;

  static NIBBLE_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

  static NIBBLE_INLINE Floats at_least(Floats least, Floats x) { return vmaxq_f32(least, x); }

  static NIBBLE_INLINE Floats load_halves(const Half* x) {
    return vcvt_f32_f16(load<float16x4_t>(x));
  }

  // GCC 12 would widen the lanes one at a time.
  static NIBBLE_INLINE Ints widen_shorts(Shorts x) { return (Ints)vmovl_u16(x); }

  static NIBBLE_INLINE void store_halves(Half* out, Floats x) { store(out, vcvt_f16_f32(x)); }

  // Left to itself, clang adds the codes up one at a time.
  static NIBBLE_INLINE int32_t round_block(const float* x, float inverse, int8_t* codes) {
    const auto four = [&](int at) {
      return (int16x8_t)(load<Floats>(x + at) * inverse + kRounder);
    };
    const auto eight = [&](int at) { return (int8x16_t)vuzp1q_s16(four(at), four(at + 4)); };
    const int8x16_t first = vuzp1q_s8(eight(0), eight(8)), second = vuzp1q_s8(eight(16), eight(24));
    store(codes, first);
    store(codes + 16, second);
    return vaddlvq_s16(vpadalq_s8(vpaddlq_s8(first), second));
  }

  // The multipliers of the rows from `row` to the end of their half of the panel, and then junk.
  template <class Codec>
  static NIBBLE_INLINE int8x16_t look_up(Codec, const uint8_t* indices, int row) {
    const auto bytes = load<uint8x16_t>(indices + row % 16);
    const uint8x16_t nibbles = bytes >> (row / 16 * 4) & 15;
    return vqtbl1q_s8(load<int8x16_t>(&Codec::kMultipliers), nibbles);
  }

  // Up to four bits, a block's dots fit in int16, whose multiplication takes half as long on most
  // cores.
  template <class Codec, int Tokens, int Width>
  static NIBBLE_INLINE void add_multiples(ArmFloats, Codec codec, const uint8_t* indices, int row,
                                          const Ints (&dots)[Tokens][Width],
                                          Ints (&sums)[Tokens][Width]) {
    NIBBLE_UNROLL
    for (int v = 0; v < Width; v += 2) {
      const int8x16_t bytes = look_up(codec, indices, row + v / 4 * 16);
      const int16x8_t factors = v % 4 ? vmovl_high_s8(bytes) : vmovl_s8(vget_low_s8(bytes));
      NIBBLE_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        if constexpr (Codec::Codes::kBits <= 4) {
          const int16x8_t both = vuzp1q_s16((int16x8_t)dots[t][v], (int16x8_t)dots[t][v + 1]);
          sums[t][v] = vmlal_s16(sums[t][v], vget_low_s16(both), vget_low_s16(factors));
          sums[t][v + 1] = vmlal_high_s16(sums[t][v + 1], both, factors);
        } else {
          sums[t][v] = vmlaq_s32(sums[t][v], dots[t][v], vmovl_s16(vget_low_s16(factors)));
          sums[t][v + 1] = vmlaq_s32(sums[t][v + 1], dots[t][v + 1], vmovl_high_s16(factors));
        }
      }
    }
  }

  // Calls emit(quad, vector, first, second) with each code of a block times its row's multiplier,
  // for one vector of rows and two quads at a time.
  template <class Codec, class Emit>
  static NIBBLE_INLINE void multiply_out(Codec codec, const uint8_t* indices,
                                         const uint8_t* __restrict codes, const Emit& emit) {
    using Codes = typename Codec::Codes;
    const int8x16_t offset = vdupq_n_s8(Codes::kOffset);
    const int8x16_t halves[] = {look_up(codec, indices, 0), look_up(codec, indices, 16)};
    NIBBLE_UNROLL
    for (int v = 0; v < kPanelRows / kLanes; v += 2) {
      const int8x16_t half = halves[v / 4];
      const int8x16_t twice = v % 4 ? vzip2q_s8(half, half) : vzip1q_s8(half, half);
      const int8x16_t factors[] = {vzip1q_s8(twice, twice), vzip2q_s8(twice, twice)};
      int8x16_t weights[kBlockQuads / 2][2][2];  // all are read first, so that each plane is once
      NIBBLE_UNROLL
      for (int step = 0; step < kBlockQuads / 2; ++step)
        load_step(Codes{}, codes + v * sizeof(Ints), 2 * step, weights[step]);
      NIBBLE_UNROLL
      for (int i = 0; i < kBlockQuads; ++i) {
        const int step = i / 2, which = i % 2;
        emit(2 * step, v + which, (weights[step][0][which] - offset) * factors[which],
             (weights[step][1][which] - offset) * factors[which]);
      }
    }
  }

  // Ends a step: these sums are due now, and later loads wait. Left free, compilers unpack a whole
  // block before they multiply, and run out of registers.
  template <class Vector, int Rows, int Columns>
  static NIBBLE_INLINE void pin(Vector (&sums)[Rows][Columns], int first = 0, int count = Columns) {
    NIBBLE_UNROLL
    for (int i = 0; i < Rows * count; ++i)
      asm volatile("" : : "w"(sums[i / count][first + i % count]));
  }

  // What a step multiplies: two quads, from `quad` on, of `Width` vectors of rows.
  template <class Codes, int Width>
  static NIBBLE_INLINE void load_step(Codes codec, const uint8_t* codes, int quad,
                                      int8x16_t (&weights)[2][Width]) {
    NIBBLE_UNROLL
    for (int v = 0; v < Width; ++v) {
      weights[0][v] = load_quad(codec, codes + v * sizeof(Ints), quad);
      weights[1][v] = load_quad(codec, codes + v * sizeof(Ints), quad + 1);
    }
  }

  // Stored codes are below 128, so they serve as signed bytes as they are. Fields are joined at the
  // top of the byte, where most already lie.
  template <int Bits>
  static NIBBLE_INLINE int8x16_t load_quad(NarrowCodes<Bits> codec, const uint8_t* rows, int quad) {
    uint8x16_t joined{};
    bool is_first = true;
    NIBBLE_UNROLL
    for (int i = kMaxFields - 1; i >= 0; --i) {
      const auto [plane, shift, bits] = codec.kLayout.quads[quad][i];
      if (bits == 0) continue;
      const auto bytes = load<uint8x16_t>(rows + plane * kQuadBytes);
      if (shift == 0) return (int8x16_t)(bytes & ((1 << Bits) - 1));
      const uint8x16_t top = bytes << (8 - shift - bits);
      joined = is_first ? top : put_below(top, bits, joined);
      is_first = false;
    }
    return (int8x16_t)(joined >> (8 - Bits));
  }

  static NIBBLE_INLINE int8x16_t load_quad(ByteCodes codec, const uint8_t* rows, int quad) {
    return load<int8x16_t>(rows + quad * codec.quad_bytes);
  }

  // The top `bits` of each byte of `top`, and then `rest`. The intrinsic wants a literal.
  static NIBBLE_INLINE uint8x16_t put_below(uint8x16_t top, int bits, uint8x16_t rest) {
    if (bits == 1) return vsriq_n_u8(top, rest, 1);
    return bits == 2 ? vsriq_n_u8(top, rest, 2) : vsriq_n_u8(top, rest, 3);
  }
};

// The part of an StripTile for instructions that take four columns of each row.
struct ArmQuads {
  static constexpr int kDepth = 4, kInputOffset = 0;
  using Weights = int8x16_t[kBlockColumns / 4][kPanelRows / 4];

  template <class Codec, class Totals>
  static NIBBLE_INLINE void unpack(Codec codec, const uint8_t* indices, const uint8_t* codes,
                                   Weights& out, Totals&) {
    ArmFloats::multiply_out(codec, indices, codes,
                            [&](int quad, int v, int8x16_t first, int8x16_t second) {
                              out[quad][v] = first, out[quad + 1][v] = second;
                            });
  }
};

}  // namespace
}  // namespace nibble
