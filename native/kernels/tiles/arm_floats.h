// The float operations that the three NEON sets share.
#pragma once

#include <arm_neon.h>

#include "kernels/tiles/vector.h"

namespace nibble {
namespace {

struct ArmFloats : Vectors<4> {
  static constexpr int kFloatRows = 6, kFloatSums = 24;

  static NIBBLE_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

  static NIBBLE_INLINE Floats load_halves(const Half* x) {
    return vcvt_f32_f16(load<float16x4_t>(x));
  }

  static NIBBLE_INLINE void store_halves(Half* out, Floats x) { store(out, vcvt_f16_f32(x)); }

  // Nibbles are 0 to 15, so they serve as signed bytes as they are.
  static NIBBLE_INLINE int8x16_t low_nibbles(uint8x16_t bytes) { return (int8x16_t)(bytes & 15); }
  static NIBBLE_INLINE int8x16_t high_nibbles(uint8x16_t bytes) { return (int8x16_t)(bytes >> 4); }

  // Columns 4 * quad to 4 * quad + 3 of four rows.
  template <int Bits>
  static NIBBLE_INLINE int8x16_t load_quad(const uint8_t* codes, int quad) {
    const auto bytes = load<uint8x16_t>(codes + quad * Bits / 8 * kQuadBytes);
    if (Bits == 8) return (int8x16_t)bytes;
    return quad % 2 ? high_nibbles(bytes) : low_nibbles(bytes);
  }
};

}  // namespace
}  // namespace nibble
