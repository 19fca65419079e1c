// What AVX2 and AVX-VNNI share.
#pragma once

#include <immintrin.h>

#include "kernels/tiles/vector.h"

namespace nibble {
namespace {

struct Ymm : Vectors<8> {
  static constexpr int kFloatRows = 6, kFloatSums = 12;

  static NIBBLE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static NIBBLE_INLINE Floats at_least(Floats least, Floats x) { return _mm256_max_ps(least, x); }

  static NIBBLE_INLINE Floats load_halves(const Half* x) {
    return _mm256_cvtph_ps(load<__m128i>(x));
  }

  // All 32 are looked up at once, and are cheapest to widen as they are loaded again.
  template <class Codec, int Width>
  static NIBBLE_INLINE void load_multipliers(Codec, const uint8_t* indices, int row,
                                             Ints (&out)[Width]) {
    const auto twice = [](const void* bytes) {
      return _mm256_broadcastsi128_si256(load<__m128i>(bytes));
    };
    const Ints nibbles = (Ints)twice(indices) >> Ints{0, 0, 0, 0, 4, 4, 4, 4} & 0x0f0f0f0f;
    alignas(32) int8_t bytes[kPanelRows];
    store(bytes, _mm256_shuffle_epi8(twice(&Codec::kMultipliers), (__m256i)nibbles));
    asm("" : "+m"(bytes));
    NIBBLE_UNROLL
    for (int v = 0; v < Width; ++v) {
      const auto* eight = reinterpret_cast<const __m128i*>(bytes + row + v * kLanes);
      out[v] = (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(eight));
    }
  }

  static NIBBLE_INLINE void store_halves(Half* out, Floats x) {
    store(out, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace
}  // namespace nibble
