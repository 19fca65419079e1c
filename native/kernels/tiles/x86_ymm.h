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

  template <class Codec>
  static NIBBLE_INLINE Ints load_multipliers(Codec, const uint8_t* indices, int row) {
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(indices + row % 16));
    const __m128i nibbles = _mm_srli_epi16(bytes, row / 16 * 4) & _mm_set1_epi8(15);
    return (Ints)_mm256_cvtepi8_epi32(
        _mm_shuffle_epi8(load<__m128i>(&Codec::kMultipliers), nibbles));
  }

  static NIBBLE_INLINE void store_halves(Half* out, Floats x) {
    store(out, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace
}  // namespace nibble
