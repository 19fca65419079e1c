#include "kernels/tiles/make_tiles.h"
#include "kernels/tiles/x86_quads.h"
#include "kernels/tiles/x86_ymm.h"

namespace nibble {
namespace {

struct Avx2 : Ymm {
  static constexpr int kTileTokens = 4, kTileWidth = 2;

  static NIBBLE_INLINE __m256i quad_of(const void* x, int quad) {
    return _mm256_set1_epi32(load<int32_t>(static_cast<const char*>(x) + 4 * quad));
  }

  static NIBBLE_INLINE Ints widen(__m256i pairs) {
    return (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  }

  // Keeps a sum where it stands. Left free, GCC regroups the additions and runs out of registers.
  template <class Vector>
  static NIBBLE_INLINE Vector pinned(Vector sum) {
    asm("" : "+x"(sum));
    return sum;
  }

  // `stored(quad, v)` gives the codes as they are stored, whose products add up in int16 for a
  // time.
  template <class Codes, int Tokens, int Width, class Stored>
  static NIBBLE_INLINE void add_stored(const Stored& stored, const int8_t* x, ptrdiff_t stride,
                                       Ints (&dots)[Tokens][Width]) {
    constexpr int kQuads = Codes::kProductsInShort / 2;
    __m256i pairs[Tokens][Width] = {};
    NIBBLE_UNROLL
    for (int quad = 0; quad < kBlockQuads; ++quad) {
      __m256i inputs[Tokens];
      NIBBLE_UNROLL
      for (int t = 0; t < Tokens; ++t) inputs[t] = quad_of(x + t * stride, quad);
      NIBBLE_UNROLL
      for (int v = 0; v < Width; ++v) {
        const auto weights = (__m256i)stored(quad, v);
        NIBBLE_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          const __m256i products = _mm256_maddubs_epi16(weights, inputs[t]);
          pairs[t][v] = pinned(quad % kQuads ? _mm256_add_epi16(pairs[t][v], products) : products);
        }
      }
      if ((quad + 1) % kQuads) continue;
      NIBBLE_UNROLL
      for (int i = 0; i < Tokens * Width; ++i)
        dots[i / Width][i % Width] += widen(pairs[i / Width][i % Width]);
    }
  }

  template <int Bits, int Tokens, int Width>
  static NIBBLE_INLINE void add_dots(NarrowCodes<Bits> codec, const uint8_t* codes, const int8_t* x,
                                     ptrdiff_t stride, Ints (&dots)[Tokens][Width]) {
    const auto stored = [&](int quad, int v) __attribute__((always_inline)) {
      return unsigned_quad<Ints>(codec, codes + v * sizeof(Ints), quad);
    };
    add_stored<NarrowCodes<Bits>>(stored, x, stride, dots);
  }

  // The multiply takes one unsigned operand. With signed inputs, each weight's sign moves onto
  // them.
  template <class Input, int Tokens, int Width>
  static NIBBLE_INLINE void add_dots(ByteCodes codec, const uint8_t* codes, const Input* x,
                                     ptrdiff_t stride, Ints (&dots)[Tokens][Width]) {
    NIBBLE_UNROLL
    for (int quad = 0; quad < kBlockColumns / 4; ++quad) {
      NIBBLE_UNROLL
      for (int v = 0; v < Width; ++v) {
        const auto weights = load<__m256i>(codes + quad * codec.quad_bytes + v * sizeof(Ints));
        const __m256i magnitudes = _mm256_abs_epi8(weights);
        NIBBLE_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          const __m256i inputs = quad_of(x + t * stride, quad);
          const __m256i pairs =
              std::is_signed_v<Input>
                  ? _mm256_maddubs_epi16(magnitudes, _mm256_sign_epi8(inputs, weights))
                  : _mm256_maddubs_epi16(inputs, weights);
          dots[t][v] = pinned(dots[t][v] + widen(pairs));
        }
      }
    }
  }

  template <class Codes>
  struct BlockTile;
  struct StripTile;
};

template <class Codes>
struct Avx2::BlockTile {
  static constexpr int kTokens = 2, kQuads = kBlockColumns / 4, kWidth = kPanelRows / kLanes;

  struct Weights {
    Floats scales[kWidth];
    Ints codes[kQuads][kWidth];
  };

  static NIBBLE_INLINE void unpack(Codes codec, const Half* scales, const uint8_t* codes,
                                   Weights& out) {
    NIBBLE_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      out.scales[v] = load_halves(scales + v * kLanes);
      NIBBLE_UNROLL
      for (int quad = 0; quad < kQuads; ++quad)
        out.codes[quad][v] = unsigned_quad<Ints>(codec, codes + v * sizeof(Ints), quad);
    }
  }

  template <int Tokens>
  static NIBBLE_INLINE void multiply(const Weights& weights, const Block* x, FloatSums* sums) {
    Ints dots[Tokens][kWidth];
    start_dots<Avx2, Codes>([&](int t) { return x[t].offset; }, dots);
    add_stored<Codes>([&](int quad, int v) { return weights.codes[quad][v]; }, x->codes,
                      sizeof(Block), dots);
    NIBBLE_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const auto input_scale = splat<Floats>(x[t].scale);
      NIBBLE_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        float* sum = sums[t] + v * kLanes;
        const Floats dot = __builtin_convertvector(dots[t][v], Floats);
        store(sum, fma(dot, weights.scales[v] * input_scale, load<Floats>(sum)));
      }
    }
  }

  static void arrange(FloatSums*) {}
};

// Whole bytes would overflow the 16-bit products. So the codes stay as they are, and the
// multipliers take the place of the ones in the instruction that widens a block's sums.
struct Avx2::StripTile {
  static constexpr int kTokens = 4, kTokenStep = 2, kDepth = kBlockColumns, kInputOffset = 128;
  static constexpr int kQuads = kBlockColumns / 4, kWidth = kPanelRows / kLanes;

  struct Weights {
    __m256i codes[kQuads][kWidth];
    Ints multipliers[kWidth];
    int quads_in_short;  // how many add up in int16: a block of 4-bit codes, as 16 * 8 * 255 < 2^15
  };

  template <class Codec>
  static NIBBLE_INLINE void unpack(Codec codec, const uint8_t* indices, const uint8_t* codes,
                                   Weights& out, Words (&totals)[kWidth]) {
    using Codes = typename Codec::Codes;
    out.quads_in_short = Codes::kProductsInShort / 2;
    load_multiplier_pairs<Avx2>(codec, indices, out.multipliers);
    NIBBLE_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      Planes<Ints, Codes::kBits> planes;
      __m256i halves[2] = {};  // four stored codes add up in a byte
      NIBBLE_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        const auto stored = (__m256i)planes.read_quad(codes + v * sizeof(Ints), quad);
        halves[quad / 4] = _mm256_add_epi8(halves[quad / 4], stored);
        out.codes[quad][v] = _mm256_sub_epi8(stored, _mm256_set1_epi8(Codes::kOffset));
      }
      __m256i total = _mm256_set1_epi16(-Codes::kOffset * kBlockColumns / 2);
      for (const __m256i half : halves)
        total = _mm256_add_epi16(total, _mm256_maddubs_epi16(half, _mm256_set1_epi8(1)));
      totals[v] += (Words)_mm256_madd_epi16(total, (__m256i)out.multipliers[v]);
    }
  }

  template <int Tokens>
  static void multiply(const Weights* weights, int blocks, const int8_t* x, IntegerSums* sums) {
    if (weights->quads_in_short == 8) return multiply<Tokens, 8>(weights, blocks, x, sums);
    if (weights->quads_in_short == 4) return multiply<Tokens, 4>(weights, blocks, x, sums);
    multiply<Tokens, 2>(weights, blocks, x, sums);
  }

  template <int Tokens, int Quads>
  static NIBBLE_TILE void multiply(const Weights* weights, int blocks, const int8_t* x,
                                   IntegerSums* sums) {
    for (const Weights* end = weights + blocks; weights < end;
         ++weights, x += kBlockColumns * kTokens) {
      NIBBLE_UNROLL
      for (int step = 0; step < 2 * kQuads / Quads; ++step) {
        const int first = step % 2 * 2, first_quad = step / 2 * Quads;
        asm volatile("" : "+r"(x), "+r"(sums));  // or one step's values are spilled for the next
        __m256i pairs[Tokens][2];
        NIBBLE_UNROLL
        for (int i = 0; i < Quads * Tokens; ++i) {
          const int quad = first_quad + i / Tokens, t = i % Tokens;
          const __m256i four = quad_of(x + t * kDepth, quad);
          NIBBLE_UNROLL
          for (int v = 0; v < 2; ++v) {
            const __m256i products = _mm256_maddubs_epi16(four, weights->codes[quad][first + v]);
            pairs[t][v] = pinned(i < Tokens ? products : _mm256_add_epi16(pairs[t][v], products));
          }
        }
        NIBBLE_UNROLL
        for (int i = 0; i < 2 * Tokens; ++i) {
          const int t = i / 2, v = first + i % 2;
          uint32_t* sum = sums[t] + v * kLanes;
          store(sum, load<Words>(sum) + (Words)_mm256_madd_epi16(pairs[t][i % 2],
                                                                 (__m256i)weights->multipliers[v]));
        }
      }
    }
  }
};

}  // namespace

extern const Tiles kAvx2Tiles = make_tiles<Avx2>("avx2");

}  // namespace nibble
