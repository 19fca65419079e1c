// For cores with no dot product, such as the Cortex-A53 and A72: bytes multiply into int16 lanes.
#include "kernels/tiles/arm_floats.h"
#include "kernels/tiles/make_tiles.h"

namespace nibble {
namespace {

struct Neon : ArmFloats {
  static constexpr int kTileTokens = 3, kTileWidth = 2;

  // Two quads times one token. `products` are four lanes a row, so two vectors to one of weights.
  static NIBBLE_INLINE void multiply(const int8x16_t (&weights)[2][kTileWidth], const void* codes,
                                     bool fresh, int16x8_t (&products)[2 * kTileWidth]) {
    NIBBLE_UNROLL
    for (int q = 0; q < 2; ++q) {
      auto x = (int8x16_t)splat<Ints>(load<int32_t>(static_cast<const char*>(codes) + 4 * q));
      asm("" : "+w"(x));  // clang, knowing the halves equal, would shuffle the weights instead
      NIBBLE_UNROLL
      for (int v = 0; v < kTileWidth; ++v) {
        const int8x16_t w = weights[q][v];
        int16x8_t &lower = products[2 * v], &upper = products[2 * v + 1];
        if (fresh && q == 0) {
          lower = vmull_s8(vget_low_s8(w), vget_low_s8(x));
          upper = vmull_high_s8(w, x);
        } else {
          lower = vmlal_s8(lower, vget_low_s8(w), vget_low_s8(x));
          upper = vmlal_high_s8(upper, w, x);
        }
      }
    }
  }

  // Each lane gets a product from every quad. Up to four bits, two lanes then still add up in
  // int16.
  template <int Bits, int Tokens, int Width>
  static NIBBLE_INLINE void add_dots(NarrowCodes<Bits> codec, const uint8_t* codes, const int8_t* x,
                                     ptrdiff_t stride, Ints (&dots)[Tokens][Width]) {
    constexpr int kProducts = NarrowCodes<Bits>::kProductsInShort;
    NIBBLE_UNROLL
    for (int first = 0; first < Width; first += kTileWidth) {
      int16x8_t products[Tokens][2 * kTileWidth];
      NIBBLE_UNROLL
      for (int quad = 0; quad < kBlockQuads; quad += 2) {
        int8x16_t weights[2][kTileWidth];
        load_step(codec, codes + first * sizeof(Ints), quad, weights);
        NIBBLE_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          multiply(weights, x + t * stride + 4 * quad, quad % kProducts == 0, products[t]);
        }
        pin(products);
        if ((quad + 2) % kProducts && quad + 2 < kBlockQuads) continue;
        NIBBLE_UNROLL
        for (int i = 0; i < Tokens * kTileWidth; ++i) {
          const int t = i / kTileWidth, v = i % kTileWidth;
          const int16x8_t lower = products[t][2 * v], upper = products[t][2 * v + 1];
          Ints& dot = dots[t][first + v];
          dot = kProducts > kBlockQuads ? vpadalq_s16(dot, vpaddq_s16(lower, upper))
                                        : dot + vpaddq_s32(vpaddlq_s16(lower), vpaddlq_s16(upper));
        }
      }
    }
  }

  // Only two products fit in int16, so each step widens its own.
  template <class Input, int Tokens, int Width>
  static NIBBLE_INLINE void add_dots(ByteCodes codec, const uint8_t* codes, const Input* x,
                                     ptrdiff_t stride, Ints (&dots)[Tokens][Width]) {
    NIBBLE_UNROLL
    for (int first = 0; first < Width; first += kTileWidth) {
      int32x4_t sums[Tokens][2 * kTileWidth];
      NIBBLE_UNROLL
      for (int quad = 0; quad < kBlockColumns / 4; quad += 2) {
        int8x16_t weights[2][kTileWidth];
        load_step(codec, codes + first * sizeof(Ints), quad, weights);
        NIBBLE_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          int16x8_t products[2 * kTileWidth];
          multiply(weights, x + t * stride + 4 * quad, true, products);
          NIBBLE_UNROLL
          for (int i = 0; i < 2 * kTileWidth; ++i) {
            sums[t][i] = quad ? vpadalq_s16(sums[t][i], products[i]) : vpaddlq_s16(products[i]);
          }
        }
        pin(sums);
      }
      NIBBLE_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        NIBBLE_UNROLL
        for (int v = 0; v < kTileWidth; ++v) {
          dots[t][first + v] += vpaddq_s32(sums[t][2 * v], sums[t][2 * v + 1]);
        }
      }
    }
  }
};

}  // namespace

extern const Tiles kNeonTiles = make_tiles<Neon>("neon");

}  // namespace nibble
