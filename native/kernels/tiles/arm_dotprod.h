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

  template <class Codec, int Tokens, int Width>
  static NIBBLE_INLINE void dot(Codec codec, const uint8_t* codes, const Block* x, ptrdiff_t stride,
                                Ints (&dots)[Tokens][Width]) {
    static_assert(Codec::kOffset % Block::kOffset == 0);
    constexpr int kOffsets = Codec::kOffset / Block::kOffset;  // in a stored code
    // Few enough vectors to hold, and enough to hide the latency of sdot.
    constexpr int kStep = Width < 4 ? Width : 4;
    int8x16_t inputs[Tokens];
    NIBBLE_UNROLL
    for (int quad = 0; quad < kBlockColumns / 4; quad += 2) {
      NIBBLE_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        if (quad % 4 == 0) inputs[t] = load<int8x16_t>(x[t * stride].codes + 4 * quad);
      }
      NIBBLE_UNROLL
      for (int first = 0; first < Width; first += kStep) {
        int8x16_t weights[2][kStep];
        load_step(codec, codes + first * sizeof(Ints), quad, weights);
        NIBBLE_UNROLL
        for (int i = 0; i < 2 * kStep; ++i) {
          const int q = i / kStep, v = i % kStep;
          NIBBLE_UNROLL
          for (int t = 0; t < Tokens; ++t) {
            Ints& sum = dots[t][first + v];
            if (quad + q == 0) sum = splat<Ints>(x[t * stride].offset * kOffsets);
            sum = dot4(sum, weights[q][v], inputs[t], (quad + q) % 4);
          }
        }
        pin(dots, first, kStep);
      }
    }
  }
};

}  // namespace
}  // namespace nibble
