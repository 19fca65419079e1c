// smmla multiplies two tokens by two rows over eight columns, twice the work of an sdot. Its sums
// are the same integers, so an odd number of tokens can take sdot and no bit changes. So do int8
// weights, whose shuffles would use up all that smmla saves.
#include "kernels/tiles/arm_dotprod.h"
#include "kernels/tiles/make_tiles.h"

namespace nibble {
namespace {

struct I8mm : Dotprod {
  // Quads 0 and 2, or 1 and 3, of 16 columns: first one token's, then the other's.
  static NIBBLE_INLINE int8x16_t pair_inputs(const int8_t* first, const int8_t* second, bool odd) {
    const auto a = load<int32x4_t>(first), b = load<int32x4_t>(second);
    return (int8x16_t)(odd ? vuzp2q_s32(a, b) : vuzp1q_s32(a, b));
  }

  // The same 16 columns of rows 0 and 1, or 2 and 3. Low nibbles are quads 0 and 2, high 1 and 3.
  static NIBBLE_INLINE uint8x16_t pair_rows(const uint8_t* codes, bool upper) {
    const auto a = load<int32x4_t>(codes), b = load<int32x4_t>(codes + kQuadBytes);
    return (uint8x16_t)(upper ? vzip2q_s32(a, b) : vzip1q_s32(a, b));
  }

  template <int Tokens, int Width>
  static NIBBLE_INLINE void dot_pairs(const uint8_t* codes, const Block* x, ptrdiff_t stride,
                                      Ints (&dots)[Tokens][Width]) {
    // Each is two tokens by two rows.
    int32x4_t squares[Tokens / 2][2 * Width];
    NIBBLE_UNROLL
    for (int column = 0; column < kBlockColumns; column += 16) {
      NIBBLE_UNROLL
      for (int r = 0; r < 2 * Width; ++r) {
        const auto bytes = pair_rows(codes + column / 8 * kQuadBytes + r / 2 * sizeof(Ints), r % 2);
        NIBBLE_UNROLL
        for (int t = 0; t + 1 < Tokens; t += 2) {
          const Block &a = x[t * stride], &b = x[(t + 1) * stride];
          int32x4_t& square = squares[t / 2][r];
          if (column == 0) square = vcombine_s32(vdup_n_s32(a.offset), vdup_n_s32(b.offset));
          const int8_t *first = a.codes + column, *second = b.codes + column;
          square = vmmlaq_s32(square, pair_inputs(first, second, false), low_nibbles(bytes));
          square = vmmlaq_s32(square, pair_inputs(first, second, true), high_nibbles(bytes));
        }
      }
      pin(squares);
    }
    NIBBLE_UNROLL
    for (int t = 0; t + 1 < Tokens; t += 2) {
      NIBBLE_UNROLL
      for (int v = 0; v < Width; ++v) {
        const auto lower = (int64x2_t)squares[t / 2][2 * v];
        const auto upper = (int64x2_t)squares[t / 2][2 * v + 1];
        dots[t][v] = (Ints)vzip1q_s64(lower, upper);
        dots[t + 1][v] = (Ints)vzip2q_s64(lower, upper);
      }
    }
  }

  template <int Tokens, int Width>
  static NIBBLE_INLINE void dot_int4(const uint8_t* codes, const Block* x, ptrdiff_t stride,
                                     Ints (&dots)[Tokens][Width]) {
    if constexpr (Tokens % 2 == 0) {
      dot_pairs(codes, x, stride, dots);
    } else {
      Dotprod::dot_int4(codes, x, stride, dots);
    }
  }
};

}  // namespace

extern const Tiles kNeonI8mmTiles = make_tiles<I8mm>("neon-i8mm");

}  // namespace nibble
