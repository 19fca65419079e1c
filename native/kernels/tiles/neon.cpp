// For cores with no dot product, such as the Cortex-A53 and A72: bytes multiply into int16 lanes.
#include "kernels/tiles/arm_floats.h"
#include "kernels/tiles/make_tiles.h"

namespace nibble {
namespace {

struct Neon : ArmFloats {
  static constexpr int kTileTokens = 3, kTileWidth = 2;

  // The products of four rows with one token, four lanes to a row.
  struct Products {
    int16x8_t lower, upper;

    NIBBLE_INLINE void add(bool first, int8x16_t weights, const Block& x, int quad) {
      const auto inputs = (int8x16_t)splat<Ints>(load<int32_t>(x.codes + 4 * quad));
      const int8x8_t a = vget_low_s8(weights), b = vget_low_s8(inputs);
      lower = first ? vmull_s8(a, b) : vmlal_s8(lower, a, b);
      upper = first ? vmull_high_s8(weights, inputs) : vmlal_high_s8(upper, weights, inputs);
    }
  };

  // Quads `first` to `first + Quads` of a tile's width of rows.
  template <int Bits, int Quads, int Tokens>
  static NIBBLE_INLINE void multiply(const uint8_t* codes, const Block* x, ptrdiff_t stride,
                                     int first, Products (&products)[Tokens][kTileWidth]) {
    NIBBLE_UNROLL
    for (int quad = first; quad < first + Quads; ++quad) {
      NIBBLE_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        NIBBLE_UNROLL
        for (int v = 0; v < kTileWidth; ++v) {
          const int8x16_t weights = load_quad<Bits>(codes + v * sizeof(Ints), quad);
          products[t][v].add(quad == first, weights, x[t * stride], quad);
        }
      }
    }
  }

  // Half a block adds up in int16, since 16 * 15 * 127 < 2^15.
  template <int Tokens, int Width>
  static NIBBLE_INLINE void dot_int4(const uint8_t* codes, const Block* x, ptrdiff_t stride,
                                     Ints (&dots)[Tokens][Width]) {
    NIBBLE_UNROLL
    for (int at = 0; at < Width; at += kTileWidth) {
      Products products[Tokens][kTileWidth];
      multiply<4, kBlockColumns / 4>(codes + at * sizeof(Ints), x, stride, 0, products);
      NIBBLE_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        NIBBLE_UNROLL
        for (int v = 0; v < kTileWidth; ++v) {
          const int16x8_t pairs = vpaddq_s16(products[t][v].lower, products[t][v].upper);
          dots[t][at + v] = vpadalq_s16(splat<Ints>(x[t * stride].offset), pairs);
        }
      }
    }
  }

  // Only two products fit in int16, so they are widened after every second quad.
  template <int Tokens, int Width>
  static NIBBLE_INLINE void dot_int8(const uint8_t* codes, const Block* x, ptrdiff_t stride,
                                     Ints (&dots)[Tokens][Width]) {
    NIBBLE_UNROLL
    for (int v = 0; v < Width; ++v) {
      int32x4_t lower[Tokens], upper[Tokens];
      NIBBLE_UNROLL
      for (int quad = 0; quad < kBlockColumns / 4; quad += 2) {
        NIBBLE_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          Products products;
          products.add(true, load_quad<8>(codes + v * sizeof(Ints), quad), x[t * stride], quad);
          products.add(false, load_quad<8>(codes + v * sizeof(Ints), quad + 1), x[t * stride],
                       quad + 1);
          lower[t] = quad ? vpadalq_s16(lower[t], products.lower) : vpaddlq_s16(products.lower);
          upper[t] = quad ? vpadalq_s16(upper[t], products.upper) : vpaddlq_s16(products.upper);
        }
      }
      NIBBLE_UNROLL
      for (int t = 0; t < Tokens; ++t) dots[t][v] = vpaddq_s32(lower[t], upper[t]);
    }
  }
};

}  // namespace

extern const Tiles kNeonTiles = make_tiles<Neon>("neon");

}  // namespace nibble
