// Block products from VNNI's one instruction, at either vector width.
#pragma once

#include "kernels/tiles/vector.h"

namespace nibble {

// Base::dot4(sums, a, b) adds to each lane its four unsigned bytes of a times the signed ones of b.
template <class Base>
struct Vnni : Base {
  using Ints = typename Base::Ints;
  static constexpr int kVectorBytes = sizeof(Ints);

  template <int Tokens, int Width>
  static NIBBLE_INLINE void start(const Block* x, ptrdiff_t stride, int factor,
                                  Ints (&dots)[Tokens][Width]) {
    NIBBLE_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      NIBBLE_UNROLL
      for (int v = 0; v < Width; ++v) dots[t][v] = splat<Ints>(x[t * stride].offset) * factor;
    }
  }

  template <int Tokens, int Width>
  static NIBBLE_INLINE void add_quad(const Ints (&weights)[Width], const Block* x, ptrdiff_t stride,
                                     int quad, Ints (&dots)[Tokens][Width]) {
    NIBBLE_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const auto inputs = splat<Ints>(load<int32_t>(x[t * stride].codes + 4 * quad));
      NIBBLE_UNROLL
      for (int v = 0; v < Width; ++v) dots[t][v] = Base::dot4(dots[t][v], weights[v], inputs);
    }
  }

  template <int Tokens, int Width>
  static NIBBLE_INLINE void dot_int4(const uint8_t* codes, const Block* x, ptrdiff_t stride,
                                     Ints (&dots)[Tokens][Width]) {
    start(x, stride, 1, dots);
    NIBBLE_UNROLL
    for (int quad = 0; quad < kBlockColumns / 4; ++quad) {
      Ints weights[Width];
      NIBBLE_UNROLL
      for (int v = 0; v < Width; ++v) {
        const auto bytes = load<Ints>(codes + quad / 2 * kQuadBytes + v * kVectorBytes);
        weights[v] = bytes >> (quad % 2 * 4) & 0x0f0f0f0f;
      }
      add_quad(weights, x, stride, quad, dots);
    }
  }

  // Flipping the sign bit adds 128 to a code, which 16 times the nibbles' offset takes back.
  template <int Tokens, int Width>
  static NIBBLE_INLINE void dot_int8(const uint8_t* codes, const Block* x, ptrdiff_t stride,
                                     Ints (&dots)[Tokens][Width]) {
    start(x, stride, 16, dots);
    NIBBLE_UNROLL
    for (int quad = 0; quad < kBlockColumns / 4; ++quad) {
      Ints weights[Width];
      NIBBLE_UNROLL
      for (int v = 0; v < Width; ++v) {
        weights[v] = load<Ints>(codes + quad * kQuadBytes + v * kVectorBytes) ^ ~0x7f7f7f7f;
      }
      add_quad(weights, x, stride, quad, dots);
    }
  }
};

}  // namespace nibble
