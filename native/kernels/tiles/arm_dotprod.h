// Block products from sdot, whose by-lane form takes a quad of inputs with no broadcast.
#pragma once

#include "kernels/tiles/arm_floats.h"

namespace nibble {
namespace {

struct Dotprod : ArmFloats {
  // 8 vectors of integer products and 8 of float sums, out of 32 registers.
  static constexpr int kTileTokens = 4, kTileWidth = 2;

  // The intrinsic wants its lane as a literal. Unrolling leaves one case.
  static NIBBLE_INLINE Ints dot4(Ints sums, int8x16_t weights, int8x16_t inputs, int lane) {
    if (lane == 0) return vdotq_laneq_s32(sums, weights, inputs, 0);
    if (lane == 1) return vdotq_laneq_s32(sums, weights, inputs, 1);
    if (lane == 2) return vdotq_laneq_s32(sums, weights, inputs, 2);
    return vdotq_laneq_s32(sums, weights, inputs, 3);
  }

  template <int Bits, int Tokens, int Width>
  static NIBBLE_INLINE void dot(const uint8_t* codes, const Block* x, ptrdiff_t stride,
                                Ints (&dots)[Tokens][Width]) {
    NIBBLE_UNROLL
    for (int quad = 0; quad < kBlockColumns / 4; ++quad) {
      NIBBLE_UNROLL
      for (int v = 0; v < Width; ++v) {
        const int8x16_t weights = load_quad<Bits>(codes + v * sizeof(Ints), quad);
        NIBBLE_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          const Block& block = x[t * stride];
          if (quad == 0) dots[t][v] = splat<Ints>(Bits == 4 ? block.offset : 0);
          const auto inputs = load<int8x16_t>(block.codes + quad / 4 * 16);
          dots[t][v] = dot4(dots[t][v], weights, inputs, quad % 4);
        }
      }
    }
  }

  template <class Dots>
  static NIBBLE_INLINE void dot_int4(const uint8_t* codes, const Block* x, ptrdiff_t stride,
                                     Dots& dots) {
    dot<4>(codes, x, stride, dots);
  }

  template <class Dots>
  static NIBBLE_INLINE void dot_int8(const uint8_t* codes, const Block* x, ptrdiff_t stride,
                                     Dots& dots) {
    dot<8>(codes, x, stride, dots);
  }
};

}  // namespace
}  // namespace nibble
