// Block products from VNNI's one instruction, at either vector width.
#pragma once

#include "kernels/tiles/x86_quads.h"

namespace nibble {

// Base::dot4(sums, a, b) adds to each lane its four unsigned bytes of a times the signed ones of b.
template <class Base>
struct Vnni : Base {
  using Ints = typename Base::Ints;

  template <class Codec, int Tokens, int Width>
  static NIBBLE_INLINE void dot(Codec codec, const uint8_t* codes, const Block* x, ptrdiff_t stride,
                                Ints (&dots)[Tokens][Width]) {
    static_assert(Codec::kLowest % Block::kOffset == 0);
    constexpr int kOffsets = -Codec::kLowest / Block::kOffset;  // in an unsigned code
    NIBBLE_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      NIBBLE_UNROLL
      for (int v = 0; v < Width; ++v) dots[t][v] = splat<Ints>(x[t * stride].offset) * kOffsets;
    }
    NIBBLE_UNROLL
    for (int quad = 0; quad < kBlockColumns / 4; ++quad) {
      Ints weights[Width];
      NIBBLE_UNROLL
      for (int v = 0; v < Width; ++v) {
        weights[v] = unsigned_quad<Ints>(codec, codes + v * sizeof(Ints), quad);
      }
      NIBBLE_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const auto inputs = splat<Ints>(load<int32_t>(x[t * stride].codes + 4 * quad));
        NIBBLE_UNROLL
        for (int v = 0; v < Width; ++v) dots[t][v] = Base::dot4(dots[t][v], weights[v], inputs);
      }
    }
  }
};

}  // namespace nibble
