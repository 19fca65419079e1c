#include <immintrin.h>

#include "kernels/tiles/make_tiles.h"
#include "kernels/tiles/x86_vnni.h"

namespace nibble {
namespace {

struct Avx512Vnni : Vectors<16> {
  // 12 vectors of integer products and 12 of float sums, out of 32 registers.
  static constexpr int kTileTokens = 6, kTileWidth = 2, kStripTokens = 12;
  static constexpr int kFloatRows = 6, kFloatSums = 24;

  static NIBBLE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  // The masked forms are the same instructions, and spare GCC 12 a false warning.
  static NIBBLE_INLINE Floats load_halves(const Half* x) {
    return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(x));
  }

  static NIBBLE_INLINE Floats at_least(Floats least, Floats x) {
    return _mm512_maskz_max_ps(0xffff, least, x);
  }

  // The permutation reads only the low four bits of each lane.
  template <class Codec, int Width>
  static NIBBLE_INLINE void load_multipliers(Codec, const uint8_t* indices, int,
                                             Ints (&out)[Width]) {
    static_assert(Width * kLanes == kPanelRows);
    const __m512i table = _mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(&Codec::kMultipliers));
    const auto bytes = (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(indices));
    NIBBLE_UNROLL
    for (int v = 0; v < Width; ++v)
      out[v] = (Ints)_mm512_maskz_permutexvar_epi32(0xffff, (__m512i)(bytes >> 4 * v), table);
  }

  static NIBBLE_INLINE void store_halves(Half* out, Floats x) {
    store(out, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
  }

  static NIBBLE_INLINE Ints dot4(Ints sums, Ints a, Ints b) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
  }
};

}  // namespace

extern const Tiles kAvx512VnniTiles = make_tiles<Vnni<Avx512Vnni>>("avx512-vnni");

}  // namespace nibble
